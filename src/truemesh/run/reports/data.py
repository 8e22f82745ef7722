"""`truemesh data`: what the model will learn from."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.text import Text

from truemesh.batch import NO_TARGET
from truemesh.console import printable
from truemesh.data import left_out
from truemesh.data.rows import AnyCorpus, Part, Rows
from truemesh.data.token_files import IndexedFile
from truemesh.data.token_rows import TokenCorpus, TokenRows
from truemesh.data.tokenizer import Tokenizer
from truemesh.run.settings import Settings

# Of a sample: the tokens shown of each stretch, and the stretches.
_SHOWN_TOKENS, _SHOWN_STRETCHES = 300, 24
# Of token files: the tokens and the documents that are read for their lengths, and to find samples.
_READ_TOKENS, _READ_DOCUMENTS = 1 << 22, 1 << 16
_PERCENTILES = {"min": 0, "median": 50, "p95": 95, "max": 100}
_TARGET_MARGIN, _CONTEXT_MARGIN = "  target > ", "         | "


def dumped(corpora: list[AnyCorpus]) -> Iterator[dict[str, list[int]]]:
    for corpus in corpora:
        for ids, labels in itertools.chain.from_iterable(_labelled(corpus)):
            yield {"input_ids": ids, "labels": labels}


def _labelled(corpus: AnyCorpus) -> Iterator[list[tuple[list[int], list[int]]]]:
    """The ids and labels of each document, or of each of an example's."""
    if isinstance(corpus, TokenCorpus):
        return ([(ids.tolist(), ids.tolist())] for ids in corpus.each_document())
    return ([*corpus.labelled(index)] for index in range(corpus.documents))


def figures(settings: Settings, rows: Rows, validation: Rows | None) -> dict[str, Any]:
    sources = [_of_source(*pair) for pair in zip(rows.parts, rows.shares, strict=True)]
    summed = ("documents", "tokens", "targets", "skipped", "cut", "lost_targets", "held_out", "rows")
    return {
        **{key: sum(source[key] for source in sources) for key in summed},
        "efficiency": sum(source["efficiency"] * source["share"] for source in sources),
        "steps_per_epoch": math.ceil(len(rows) / settings.train.batch),
        "validation_rows": len(validation or ()),
        **_if_any(left_out.merged(part.corpus.left_out for part in rows.parts)),
        "sources": sources,
    }


def _if_any(found: left_out.LeftOut) -> dict[str, left_out.LeftOut]:
    return {"left_out": found} if found else {}


def _of_tokens(part: TokenRows, share: float) -> dict[str, Any]:
    """What only reading tells is scaled up from the first tokens."""
    corpus, sizes, read = part.corpus, [], 0
    for ids in itertools.islice(corpus.each_document(), _READ_DOCUMENTS):
        sizes.append(len(ids))
        if (read := read + len(ids)) >= _READ_TOKENS:
            break
    lengths, scale = np.array(sizes), corpus.tokens / read
    is_counted = all(isinstance(shard, IndexedFile) for shard in corpus.shards)
    documents = corpus.documents if is_counted else round(len(lengths) * scale)
    trained = sum(span.stop - span.start for span in part.spans)
    kept = sum(span.documents for span in part.spans) if is_counted else round(documents * trained / corpus.tokens)
    lost = 0 if part.pack else round((lengths - part.seq_len - 1).clip(0).sum() * trained / read)
    return {
        "name": corpus.name,
        "share": share,
        "documents": documents,
        "conversations": 0,
        "images": 0,
        "tokens": corpus.tokens,
        "targets": corpus.tokens - (documents if read < corpus.tokens else len(lengths)),
        "skipped": 0,
        "lengths": _percentiles(lengths),
        "cut": min(kept, round((lengths > part.seq_len).sum() * trained / read)),
        "lost_targets": lost,
        "held_out": documents - kept,
        "rows": len(part),
        "efficiency": min(1.0, (trained - lost) / (len(part) * part.seq_len)),
        **({"estimated_from": read} if read < corpus.tokens else {}),
    }


def _percentiles(lengths: np.ndarray) -> dict[str, int]:
    found = np.percentile(lengths, [*_PERCENTILES.values()], method="nearest").tolist()
    return dict(zip(_PERCENTILES, found, strict=True))


def _of_source(part: Part, share: float) -> dict[str, Any]:
    if isinstance(part, TokenRows):
        return _of_tokens(part, share)
    corpus = part.corpus
    return {
        "name": corpus.name,
        "share": share,
        **{
            key: getattr(corpus, key)
            for key in ("documents", "conversations", "images", "tokens", "targets", "skipped")
        },
        "lengths": dict(zip(_PERCENTILES, corpus.length_percentiles([*_PERCENTILES.values()]), strict=True)),
        "cut": part.count("cut"),
        "lost_targets": part.count("lost_targets"),
        "held_out": part.count("other"),
        **_if_any(corpus.left_out),
        "rows": len(part),
        "efficiency": part.count("tokens") / (len(part) * part.seq_len),
    }


def described(
    settings: Settings, rows: Rows, found: dict[str, Any], tokenizer: Tokenizer, samples: int
) -> Iterator[str | Text]:
    for part, source in zip(rows.parts, found["sources"], strict=True):
        share = f", {source['share']:.1%} of the mixture" if len(rows.parts) > 1 else ""
        yield f"{source['name']}{share}"
        yield from (f"  {label:11}{text}" for label, text in _lines(settings, source).items())
        lines = left_out.described(part.corpus.left_out)
        yield from (f"  {'' if at else 'Left out':11}{line}" for at, line in enumerate(lines))
        for index, documents in itertools.islice(_with_targets(part.corpus), samples):
            for number, (ids, labels) in enumerate(documents):
                yield "  and" if number else f"\n  Document {index + 1}"
                yield from sample(ids, labels, tokenizer)
        yield ""
    checked = f" Validation has {found['validation_rows']:,} rows." if found["validation_rows"] else ""
    yield f"An epoch is {found['steps_per_epoch']:,} steps of {settings.train.batch} rows.{checked}"


def _lines(settings: Settings, source: dict[str, Any]) -> dict[str, str]:
    kinds = [
        f"{source[key]:,} {key.replace('_', ' ')}" for key in ("conversations", "images", "held_out") if source[key]
    ]
    cut = f"{source['cut']:,} documents are longer than a row"
    if source["cut"] and settings.data.pack:
        cut += ". They go on in other rows, which do not see their start"
    elif source["cut"]:
        cut += f", which loses {source['lost_targets']:,} targets"
    return {
        "Documents": f"{source['documents']:,}" + (f" ({', '.join(kinds)})" if kinds else ""),
        "Tokens": f"{source['tokens']:,}, of which {source['targets']:,} are targets",
        "Lengths": ", ".join(f"{name} {length:,}" for name, length in source["lengths"].items()),
        "Rows": f"{source['rows']:,} of {settings.data.seq_len:,} tokens, {source['efficiency']:.1%} full",
        "Skipped": f"{source['skipped']:,} empty documents",
        "Cut": cut,
        **({"Estimated": f"from the first {read:,} tokens"} if (read := source.get("estimated_from")) else {}),
    }


def _with_targets(corpus: AnyCorpus) -> Iterator[tuple[int, list[tuple[list[int], list[int]]]]]:
    """Prompts to sample from have none, and are all shown."""
    most = _READ_DOCUMENTS if isinstance(corpus, TokenCorpus) else None
    for index, documents in enumerate(itertools.islice(_labelled(corpus), most)):
        if not corpus.targets or any(label != NO_TARGET for label in documents[0][1][1:]):
            yield index, documents


def sample(ids: list[int], labels: list[int], tokenizer: Tokenizer) -> Iterator[str | Text]:
    """The margin tells targets from context, so no text of the file's can pass for a mark."""
    is_target = [False, *(label != NO_TARGET for label in labels[1:])]
    groups = itertools.groupby(zip(is_target, ids, strict=True), key=lambda pair: pair[0])
    stretches = [(learnt, [token for _, token in pairs]) for learnt, pairs in groups]
    for learnt, tokens in stretches[:_SHOWN_STRETCHES]:
        shown, more = tokens[:_SHOWN_TOKENS], len(tokens) - _SHOWN_TOKENS
        text = tokenizer.opened.decode(shown) if tokenizer.exists else json.dumps(shown)
        lines = text.removesuffix("\n").split("\n") + [f"... and {more:,} more tokens"] * (more > 0)
        margin, style = (_TARGET_MARGIN, "bold green") if learnt else (_CONTEXT_MARGIN, "dim")
        yield from (Text(margin + printable(line), style) for line in lines)
    if len(stretches) > _SHOWN_STRETCHES:
        yield f"{_CONTEXT_MARGIN}... and {sum(len(tokens) for _, tokens in stretches[_SHOWN_STRETCHES:]):,} more tokens"
