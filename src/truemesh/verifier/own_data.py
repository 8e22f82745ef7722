"""The data against its files as they are read plainly: the recipe's own, in rows of their true length, and made-up."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from truemesh.batch import NO_TARGET
from truemesh.console import console
from truemesh.data.builtin import PYTHON_DOCS
from truemesh.data.example_corpus import ExampleCorpus
from truemesh.data.examples import Answer, targets_in
from truemesh.data.mixture import ROUND
from truemesh.data.packing import MOST_HELD_ROWS
from truemesh.data.rows import AnyCorpus, Part, Rows
from truemesh.data.sources import DataSource
from truemesh.data.token_files import TokenFile
from truemesh.data.token_rows import CUT_REACH, TokenCorpus
from truemesh.data.tokenizer_files import has_tokenizer, open_tokenizer_files
from truemesh.errors import InputError, RunError, first_line
from truemesh.models.family import has_tower
from truemesh.models.source import ModelSource
from truemesh.remote import is_url
from truemesh.run.data import all_sources, training_corpora, training_rows, validation_rows
from truemesh.run.job import Job
from truemesh.run.settings import Settings
from truemesh.verifier import thresholds
from truemesh.verifier.gaps import FaultOrGap, NotCovered
from truemesh.verifier.own_text import faults_in_text

# What a few seconds allow. A row that names images costs far more than its bytes.
_MOST_BYTES, _MOST_BYTES_WITH_IMAGES, _MOST_TOKENS, _MOST_ROWS = 1 << 21, 1 << 17, 1 << 22, 1 << 13
# So many rows do not fall into the same order by chance.
_ORDERED_ROWS, _EPOCHS = 16, 4
_LONGER = 1000
# Of Megatron's .idx.
_INDEX_HEADER_BYTES = 34


def fault_in_data(settings: Settings, source: ModelSource, cache: Path) -> str | None:
    """Raises NotCovered once all that can be checked has been."""
    settings = settings.changed("data", cache=str(cache))
    gaps = []
    try:
        with console.capture():  # the run says what there is to say of it
            for found in _all_faults(settings, source):
                if isinstance(found, str):
                    return found
                gaps.append(str(found))
    except (InputError, RunError, OSError) as error:
        gaps.append(f"the recipe's data: {first_line(error).rstrip('.')}")
    if gaps:
        raise NotCovered("; ".join(dict.fromkeys(gaps)))
    return None


def fault_in_tokenising(job: Job, cache: Path) -> str | None:
    """A miniature's files were read in one piece. Read in many, as large ones are, they must give the same rows."""
    if job.has_examples:  # which are always read in one
        return None
    settings = job.settings.changed("data", cache=str(cache))
    with console.capture(), thresholds.using(thresholds.OF_TOKENISING):
        corpora = training_corpora(settings, job.source)
    for part, corpus in zip(job.rows.parts, corpora, strict=True):
        if not np.array_equal(_pairs(_documents(part.corpus)), _pairs(_documents(corpus))):
            return "A file that is tokenised in many chunks has other tokens than in one."
    return None


def _all_faults(settings: Settings, model: ModelSource) -> Iterator[FaultOrGap]:
    trained = [source for source, is_trained in all_sources(settings.data) if is_trained]
    _refuse_what_takes_long(trained, model)
    corpora = training_corpora(settings, model)
    # Token files need none.
    tokenizer = functools.cache(lambda: open_tokenizer_files(model.files)) if has_tokenizer(model.files) else None
    yield from _faults_in_files(settings, tokenizer, trained, corpora)
    held = None if settings.data.validation else validation_rows(settings, model, corpora)
    yield from _faults(settings, training_rows(settings, corpora), held)
    if others := [source for source, is_trained in all_sources(settings.data) if not is_trained]:
        _refuse_what_takes_long(others, model)
        rows = validation_rows(settings, model)
        assert rows
        yield from _faults_in_files(settings, tokenizer, others, [part.corpus for part in rows.parts])


def _refuse_what_takes_long(sources: list[DataSource], model: ModelSource) -> None:
    if others := [each.name for each in sources if each.is_data_set or is_url(each.path) or each.path == PYTHON_DOCS]:
        raise InputError(f"{others[0]} is no file on this machine")
    most = _MOST_BYTES_WITH_IMAGES if has_tower(model.config) else _MOST_BYTES
    if sum(file.size for source in sources for file in source.named_files() if not file.has_tokens) > most:
        raise InputError(f"it has more than {most >> 10:,} KiB to tokenise")


def _faults_in_files(
    settings: Settings, tokenizer: Callable[[], Any] | None, sources: list[DataSource], corpora: list[AnyCorpus]
) -> Iterator[FaultOrGap]:
    files = [file for source in sources for file in source.files(Path(settings.data.cache))]
    of_rows = [corpus for corpus in corpora if not isinstance(corpus, TokenCorpus)]
    read = {name for corpus in of_rows for name in corpus.files}
    yield from (f"{file.name} is not read." for file in files if not (file.has_tokens or file.name in read))
    for corpus in of_rows:
        if isinstance(corpus, ExampleCorpus) and corpus.shape == "labelled":
            yield from _faults_in_trading(corpus, max(2, settings.train.batch))
        if tokenizer is not None:
            yield from faults_in_text(corpus, tokenizer(), settings, files)


def _faults_in_trading(corpus: ExampleCorpus, size: int) -> Iterator[str]:
    """KTO's reference point takes each of the first so many prompts with the answer to another."""
    examples = [corpus.example(index) for index in range(min(size, corpus.documents))]

    def split(answer: Answer) -> tuple[bytes, bytes]:
        """The tokens of its prompt, and its targets."""
        first = targets_in(document := answer[0])[0]
        return document.tokens[: first + 1].tobytes(), document.targets[first:].tobytes()

    own = [split(example.answers[0]) for example in examples]
    for example, (prompt, _) in zip(examples, own, strict=True):
        others, (asked, traded) = [answer for other, answer in own if other != prompt], split(example.answers[1])
        # It may have been cut to fit.
        if others and not (asked == prompt and any(answer.startswith(traded) for answer in others)):
            yield f"The prompt of {example.where} is not given the answer to another, for KTO's reference point."


def _faults(settings: Settings, rows: Rows, held: Rows | None) -> Iterator[FaultOrGap]:
    if epochs := settings.train.epochs:
        entries = settings.data.train
        weights = [max(entry.weights.values()) for entry in entries] if entries[0].weights else [1.0] * len(rows.parts)
        size = sum(len(part) for part, weight in zip(rows.parts, weights, strict=True) if weight)
        taken, due = settings.rows_before(settings.steps_for(len(rows))), math.ceil(round(epochs * size, 6))
        if not due <= taken < max(1, due) + settings.train.batch:
            yield f"The run takes {taken:,} rows, and train.epochs = {epochs:g} asks for {due:,}."
    yield from _faults_in_shares(settings, rows)
    if settings.data.train[0].weights:
        longer = _made_longer(settings, settings.steps_for(len(rows)))
        faults = _faults_in_shares(longer, training_rows(longer, [part.corpus for part in rows.parts]))
        yield from (f"With {_LONGER:,} steps for each of the recipe's: {fault}" for fault in faults)
    large = []
    for number, part in enumerate(rows.parts):
        own_held, name = held.parts[number] if held else None, part.corpus.name
        starts = {repr([part.where(epoch * len(part) + at) for at in range(_ORDERED_ROWS)]) for epoch in range(_EPOCHS)}
        # The rows of one long document are all of one place.
        is_varied = len({repr(part.where(at)) for at in range(_ORDERED_ROWS)}) == _ORDERED_ROWS
        if settings.data.shuffle and is_varied and len(starts) < _EPOCHS:
            yield f"Two epochs of {name} start with the same rows."
        if own_held:
            every = replace(own_held, is_held=False)
            if own_held.where(len(own_held) - 1) != every.where((len(own_held) - 1) * len(every) // len(own_held)):
                yield f"The rows that are validated on are not spread over all that {name} holds out."
        if (
            part.corpus.tokens > _MOST_TOKENS
            or len(part) > _MOST_ROWS
            or (own_held and len(own_held) >= MOST_HELD_ROWS)
        ):
            large.append(name)
        elif isinstance(part.corpus, ExampleCorpus):
            both = [Rows.of(each) for each in (part, own_held) if each]
            numbers = [number for each in both for _, number in each.origins(range(len(each)))]
            if sorted(numbers) != [*range(part.corpus.documents)]:
                yield f"An epoch of {name} and the rows that are held out do not have each example once."
        else:
            yield from _faults_in_targets(settings, part, own_held)
    if large:
        yield NotCovered(f"whether an epoch of {large[0]} has each target once, since it is too large to read whole")


def _made_longer(settings: Settings, steps: int) -> Settings:
    """In a short run, the mixture's rounding is as large as what a wrong weight, or a misplaced change of one, does."""
    entries = [
        entry.model_copy(update={"weight": {str(step * _LONGER): weight for step, weight in entry.weights.items()}})
        for entry in settings.data.train
    ]
    return settings.changed("data", train=entries).changed("train", steps=steps * _LONGER, epochs=None)


def _faults_in_shares(settings: Settings, rows: Rows) -> Iterator[str]:
    """At the run's last step."""
    entries, last = settings.data.train, settings.steps_for(len(rows))
    if not entries[0].weights:
        if [*rows.given(len(rows))] != [*map(len, rows.parts)]:
            yield "An epoch does not have each row of the sources once."
        return
    changes = sorted({step for entry in entries for step in entry.weights if step < last})
    weights, due = np.zeros(len(entries)), np.zeros(len(entries))
    for start, stop in itertools.pairwise([*changes, last]):
        weights = np.array([entry.weights.get(start, was) for entry, was in zip(entries, weights, strict=True)])
        due += weights / weights.sum() * (settings.rows_before(stop) - settings.rows_before(start))
    count = settings.rows_before(last)
    # Each change of the weights cuts a round short, and a round has a whole number of turns for each.
    slack = len(entries) * (len(changes) + 2 * count / ROUND)
    for part, given, own in zip(rows.parts, rows.given(count), due, strict=True):
        if abs(given - own) > slack:
            yield f"{part.corpus.name} gives {given:,} of the run's rows, and its weight asks for {own:,.0f}."


def _faults_in_targets(settings: Settings, part: Part, held: Part | None) -> Iterator[str]:
    """An epoch's rows and the held ones have each token with its target, as often as the documents do."""
    data, corpus = settings.data, part.corpus
    are_tokens = isinstance(corpus, TokenCorpus)
    # Unpacked rows lose their tails. Held ones are always packed, and a 2-D array's may have several documents.
    cuts_documents = not (data.pack or held or are_tokens)
    longest = data.seq_len if cuts_documents else None
    expected = _pairs((tokens[:longest], targets[:longest]) for tokens, targets in _documents(corpus))
    token_files = corpus.shards if isinstance(corpus, TokenCorpus) else ()
    may_lack = sum(_may_cut_a_document(each, data.hold_out) for each in token_files) if held else 0
    if not (data.pack or cuts_documents) or (are_tokens and data.skip_bad):
        may_lack = len(expected)
    of_held = [document[:2] for index in range(len(held)) for document in held.row(index)] if held else []
    for epoch in range(2):
        own = [document[:2] for index in range(len(part)) for document in part.row(epoch * len(part) + index)]
        found = _pairs(own + of_held)
        counts = [np.searchsorted(each, found, "right") - np.searchsorted(each, found) for each in (found, expected)]
        what = f"Epoch {epoch + 1} of {corpus.name}" + ", with the rows that are held out," * bool(held)
        if (counts[0] > counts[1]).any():
            token, target = divmod(int(found[(counts[0] > counts[1]).argmax()]), 1 << 32)
            yield f"{what} has the token {token} with the target {target} more often than the data does."
        if len(found) < len(expected) - may_lack:
            yield f"{what} has {len(found):,} of the data's {len(expected):,} targets."


def _may_cut_a_document(shard: TokenFile, hold_out: float) -> bool:
    """Holding out does so only if it finds no document's start to move back to."""
    trained = shard.tokens - max(2, round(hold_out * shard.tokens))
    return max(map(len, _documents_in(shard))) >= min(trained, CUT_REACH)


def _pairs(documents: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Each token that has a target, with that in one number, in rising order."""
    tokens, targets = (np.concatenate(each).astype(np.int64) for each in zip(*documents, strict=True))
    return np.sort(((tokens << 32) + targets)[targets != NO_TARGET])


def _documents(corpus: AnyCorpus) -> list[tuple[np.ndarray, np.ndarray]]:
    if isinstance(corpus, TokenCorpus):
        return [(ids[:-1], ids[1:]) for shard in corpus.shards for ids in _documents_in(shard)]
    ends = corpus.array("ends")[:-1]
    return [*zip(*(np.split(corpus.array(name), ends) for name in ("tokens", "targets")), strict=True)]


def _documents_in(shard: TokenFile) -> list[np.ndarray]:
    ids = np.fromfile(shard.file.path, shard.dtype, offset=shard.offset).astype(np.int64)
    if index := shard.file.index:
        sequences, count = np.fromfile(index.path, "<u8", 2, offset=_INDEX_HEADER_BYTES - 16).tolist()
        lengths = np.fromfile(index.path, "<i4", sequences, offset=_INDEX_HEADER_BYTES)
        bounds = np.fromfile(index.path, "<i8", count, offset=_INDEX_HEADER_BYTES + 12 * sequences)
        return np.split(ids, np.append(0, lengths.cumsum())[bounds])
    rows = ids.reshape(-1, shard.width or len(ids))
    return [document for row in rows for document in np.split(row, np.flatnonzero(row == shard.end_token) + 1)]
