"""Examples, tokenised once into a table with an item of JSON for each."""

import hashlib
import itertools
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truemesh.batch import NO_TARGET
from truemesh.data import left_out
from truemesh.data.corpus import Corpus, listed, warn_of_empty
from truemesh.data.documents import Document, Image
from truemesh.data.example_rows import EXAMPLE_KEYS, OTHER_PROMPTS, Record, Shape
from truemesh.data.example_tokens import ExampleEncoder, TooLong, mismatched
from truemesh.data.examples import Example, length_of
from truemesh.data.image_index import ImageIndex, add_images, digest_line, noted
from truemesh.data.messages import BadRow, is_learnt
from truemesh.data.shapes import FileRow
from truemesh.data.shards import COUNTS, Shard, check_unchanged, digests_of, summed, without_names
from truemesh.data.sources import DataSource
from truemesh.data.table import Figures, TableWriter, cached_table
from truemesh.data.tokenising import Keeping, announce, contents_key, own_names, records_of, showing_progress
from truemesh.errors import InputError
from truemesh.files import file_digest, json_digest


@dataclass(frozen=True)
class ExampleCorpus(Corpus):
    """What a Corpus says of a document, this says of an example, whose length has its prompt once."""

    shape: Shape
    # Of prompts: the keys that any row has.
    columns: list[str]

    def example(self, number: int) -> Example:
        where, answers, values, row = self.shards[0].table.item("examples", number)
        documents = [[_document(*each) for each in answer] for answer in answers]
        return Example(where, documents, values, row, (self.fingerprint, number))

    def where(self, start: int) -> str:
        return self.example(start).where

    def labelled(self, index: int) -> Iterator[tuple[list[int], list[int]]]:
        for tokens, targets, *_ in _own_answers(self.example(index), self.shape).documents:
            ids, labels = tokens.tolist(), [NO_TARGET, *targets.tolist()]
            if self.shape == "scored":  # the token that is scored is shown as the target
                yield ids, [*labels[1:-1], ids[-1]]
            else:
                yield (ids, labels[:-1]) if self.shape == "prompts" else (ids + labels[-1:], labels)


def open_examples(
    sources: Sequence[DataSource], encoder: ExampleEncoder, cache: Path, keeping: Keeping
) -> ExampleCorpus:
    """All files make one shard, since examples trade answers with their neighbours."""
    (name, groups), shape, empty = listed(sources, cache), encoder.reading.shape, list[int]()
    files = [file for group in groups for file in group]
    digests = [digest for group in groups for digest in digests_of(group, cache)]

    def records() -> Iterator[Record]:
        with showing_progress(files) as show:
            for at, line, record in records_of(files, cache, (*EXAMPLE_KEYS, *OTHER_PROMPTS), empty, show, is_prompts):
                yield Record(record, f"{files[at].name}:{line}", files[at].path.parent, cache, own_names(files[at]))

    def build(writer: TableWriter) -> Figures:
        announce(files)
        figures = _Writer(encoder, keeping).write(writer, name, records())
        check_unchanged(files, digests, cache)
        return without_names(figures, files) | {"empty_files": empty}

    is_prompts, named = shape == "prompts", tuple(zip((file.name for file in files), digests, strict=True))
    key = [named, contents_key(files, digests, encoder.form), encoder.tokenizer.fingerprint, encoder.vocab_size]
    key += [keeping, encoder.reading, encoder.seq_len]
    table = cached_table(cache / "tokens", "examples", key, build, lambda built: ImageIndex(built).is_current())
    figures = (shard := Shard(table, named)).figures
    own = {key: figures[key] for key in ("fingerprint", "columns")}
    corpus = ExampleCorpus(name, table.path.parent, (shard,), encoder.form, **summed([figures]), **own, shape=shape)
    warn_of_empty(corpus)
    return corpus


class _Writer:
    def __init__(self, encoder: ExampleEncoder, keeping: Keeping) -> None:
        self.encoder, self.keeping = encoder, keeping
        self.account: left_out.LeftOut = {}
        self.counts = Counter(dict.fromkeys(COUNTS, 0))
        self.turn_ends: set[int] = set()
        self.checksums: list[int] = []

    def write(self, writer: TableWriter, name: str, records: Iterator[Record]) -> Figures:
        ends, columns, digest, of_images = [], dict[str, Any](), hashlib.sha256(), hashlib.sha256()
        for example in self._with_mismatches(self._examples(records)):
            own = _own_answers(example, self.encoder.reading.shape)
            self.counts.update(documents=1, tokens=length_of(own.laid_out(True)), targets=own.targets)
            ends.append(self.counts["tokens"])
            columns |= dict.fromkeys(example.row)
            add_images(writer, images := [image for document in own.documents for image in noted(document, 0)])
            of_images.update(b"".join(map(digest_line, images)))
            answers = [
                [[*map(np.ndarray.tolist, each[:2]), each.images] for each in answer] for answer in example.answers
            ]
            writer.add_item("examples", [example.where, answers, example.values, example.row])
            tokens = [[each[:2] for each in answer] for answer in answers[: len(own.answers)]]
            essence = tokens, example.values, {**example.row, "images": None}
            digest.update(json.dumps(essence, default=str, sort_keys=True).encode())
        if not ends:
            raise InputError(" ".join([f"There is no row to learn from in {name}.", *left_out.described(self.account)]))
        writer.add("ends", np.array(ends, np.int64))
        writer.add("checksums", np.array(self.checksums, np.uint32))
        return {
            **self.counts,
            "repeats_history": False,
            "left_out": self.account,
            "turn_ends": sorted(self.turn_ends),
            "fingerprint": json_digest([digest.hexdigest(), of_images.hexdigest()]),
            "columns": list(columns),
        }

    def _examples(self, records: Iterator[Record]) -> Iterator[Example]:
        for record in records:
            if record.is_blank:
                self.counts["skipped"] += 1
                continue
            try:
                rows = list(record.examples(self.encoder.reading.shape))
                encoded = [*map(self.encoder.encode, rows)]
            except (BadRow, InputError) as error:
                self._leave_out(record.where, error)
                continue
            kinds = (kind for row in rows for side in row.sides for kind in side.left_out)
            left_out.add(self.account, dict.fromkeys(kinds), record.where)
            for row, (example, turn_ends) in zip(rows, encoded, strict=True):
                self.counts["conversations"] += bool(row.sides[0].messages)
                self.turn_ends |= turn_ends
                self.checksums.append(_checksum(row.sides[0]))
                yield example

    def _leave_out(self, where: str, error: Exception) -> None:
        message = f"{where}: {error}" if isinstance(error, BadRow) else str(error)
        if isinstance(error, TooLong) and self.keeping.most_tokens:
            left_out.add(self.account, ["too_long"], where)
        elif self.keeping.skips_bad:
            left_out.add(self.account, ["bad"], message)
        elif isinstance(error, TooLong):
            raise InputError(f"{message} Raise data.seq_len, or drop such rows with data.drop_long.") from None
        else:
            raise InputError(f"{message} To skip bad rows, set data.skip_bad.") from None

    def _with_mismatches(self, examples: Iterator[Example]) -> Iterator[Example]:
        size = self.encoder.reading.trading
        while chunk := list(itertools.islice(examples, size or 1)):
            yield from mismatched(chunk, self.encoder.seq_len) if size else chunk


def _own_answers(example: Example, shape: Shape) -> Example:
    return example.only(slice(1)) if shape == "labelled" else example


def _checksum(row: FileRow) -> int:
    """Of its prompt, so that rows with one prompt are held out together. A row without one goes by its answer."""
    ids = row.input_ids[: row.labels.count(NO_TARGET) or None] if row.labels else row.input_ids
    text = (row.plain[0] or row.plain[1]) if row.plain else row.text
    messages = [*itertools.takewhile(lambda each: not is_learnt(each), row.messages)] or row.messages
    return zlib.crc32(json.dumps([ids, text, messages, [*map(file_digest, row.images)]], default=str).encode())


def _document(tokens: list[int], targets: list[int], images: list[Any]) -> Document:
    placed = [Image(start, tuple(grid), Path(path)) for start, grid, path in images]
    return Document(np.array(tokens, np.int32), np.array(targets, np.int32), placed)
