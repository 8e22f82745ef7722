"""Documents, tokenised once into memory-mapped files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from truemesh.console import console, note, warn
from truemesh.data.album import Album, AlbumWriter, Document
from truemesh.data.batch import NO_TARGET
from truemesh.data.builtin import PYTHON_DOCS, write_python_docs
from truemesh.data.cache import cached_folder, content_digest, mapped
from truemesh.data.images import ImageFormat
from truemesh.data.readers import Row, find_files, read_rows
from truemesh.data.tokenizer import Tokenizer
from truemesh.errors import InputError
from truemesh.files import file_digest, json_digest, read_json_object

# `tokens` and `targets` have an entry for each token; `ends` has each document's end in them.
_DTYPES = {"tokens": np.int32, "targets": np.int32, "ends": np.int64}
# Characters and ids handed to the tokenizer at once: enough to use its threads, and little memory.
_GROUP_SIZE = 1 << 20


@dataclass(frozen=True)
class Corpus:
    folder: Path
    documents: int
    tokens: int
    skipped: int
    # Of the tokens themselves, so that it survives moving or re-saving the files.
    fingerprint: str
    images: int
    image_format: ImageFormat | None

    def array(self, name: str) -> np.ndarray:
        return mapped(self.folder / name, _DTYPES[name])


def open_corpus(
    patterns: Sequence[str], tokenizer: Tokenizer, vocab_size: int, cache: Path, form: ImageFormat | None = None
) -> Corpus:
    """Tokenise the files, unless the cache already holds these contents under this tokenizer."""
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the cache folder {cache}: {error.strerror}. Set data.cache.") from None
    paths = find_files(
        [str(write_python_docs(cache)) if name == PYTHON_DOCS else name for name in patterns], report_others=True
    )
    key = [[(path.suffix.lower(), content_digest(path, cache)) for path in paths], tokenizer.fingerprint, vocab_size]
    if form:  # images are named relative to their data file
        key += [repr(form), [str(path.absolute().parent) for path in paths]]
    build = partial(_build, paths=paths, tokenizer=tokenizer, vocab_size=vocab_size, form=form)
    folder = cached_folder(cache, "corpus", key, build, lambda built: Album(built).is_current())
    corpus = Corpus(folder, **read_json_object(folder / "corpus.json"), images=len(Album(folder)), image_format=form)
    if corpus.skipped:
        warn(f"Skipped {corpus.skipped:,} empty documents in {', '.join(patterns)}.")
    return corpus


def _build(folder: Path, paths: list[Path], tokenizer: Tokenizer, vocab_size: int, form: ImageFormat | None) -> None:
    counts = {"documents": 0, "tokens": 0, "skipped": 0}
    has_target = False
    with (
        (folder / "tokens").open("wb") as tokens_file,
        (folder / "targets").open("wb") as targets_file,
        (folder / "ends").open("wb") as ends_file,
        AlbumWriter.into(folder, form) as album,
    ):
        for row, document in _tokenised(_rows_with_progress(paths), tokenizer, form):
            ids, labels = album.add(row, *document, offset=counts["tokens"])
            if not ids:
                counts["skipped"] += 1
                continue
            _check_vocabulary(row, ids, vocab_size)
            targets = np.array([*(labels or ids)[1:], NO_TARGET], np.int32)
            has_target = has_target or bool((targets != NO_TARGET).any())
            counts["documents"] += 1
            counts["tokens"] += len(ids)
            tokens_file.write(np.array(ids, np.int32).tobytes())
            targets_file.write(targets.tobytes())
            ends_file.write(np.int64(counts["tokens"]).tobytes())
    if not has_target:
        names = ", ".join(map(str, paths[:3]))
        raise InputError(f"Nothing to predict in {names}: every document is empty, one token long, or labelled -100.")
    images = [Album(folder).fingerprint, repr(form)] if len(Album(folder)) else []
    fingerprint = json_digest([*(file_digest(folder / name) for name in _DTYPES), *images])
    (folder / "corpus.json").write_text(json.dumps({**counts, "fingerprint": fingerprint}))


def _rows_with_progress(paths: list[Path]) -> Iterator[Row]:
    sizes = [path.stat().st_size for path in paths]
    columns = ("Tokenising", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    if not console.is_terminal and sum(sizes) > 1e5:
        note(f"Tokenising {sum(sizes) / 1e6:,.1f} MB")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=sum(sizes))
        done = 0

        def show(position: int) -> None:
            progress.update(task, completed=done + position)

        for path, size in zip(paths, sizes, strict=True):
            yield from read_rows(path, show)
            done += size


def _tokenised(rows: Iterator[Row], tokenizer: Tokenizer, form: ImageFormat | None) -> Iterator[tuple[Row, Document]]:
    for group in _groups(rows):
        texts = [row for row in group if row.text.strip()]
        if not tokenizer.exists and (first := next((row for row in group if row.text.strip() or row.messages), None)):
            raise InputError(
                f"{first.where} is text, but the model has no tokenizer. Set model.tokenizer to a folder, a hub id "
                'or "bytes", or give rows of input_ids.'
            )
        encoded = iter(tokenizer.encode([row.text for row in texts]) if texts else ())
        for row in group:
            if row.messages:
                yield row, tokenizer.encode_chat(row, form)
            else:
                yield row, (next(encoded) if row.text.strip() else row.input_ids, row.labels)


def _groups(rows: Iterator[Row]) -> Iterator[list[Row]]:
    group: list[Row] = []
    size = 0
    for row in rows:
        group.append(row)
        size += 1 + len(row.text) + len(row.input_ids) + 1000 * len(row.messages)
        if size >= _GROUP_SIZE:
            yield group
            group, size = [], 0
    yield group


def _check_vocabulary(row: Row, ids: Sequence[int], vocab_size: int) -> None:
    labels = [label for label in row.labels or () if label != NO_TARGET]
    for kind, values in (("token", ids), ("label", labels)):
        if values and not 0 <= min(values) <= max(values) < vocab_size:
            value = next(value for value in values if not 0 <= value < vocab_size)
            fix = "Tokenise with this model's tokenizer." if row.input_ids else "The tokenizer does not fit this model."
            raise InputError(f"{row.where}: {kind} {value} is outside the model's vocabulary of {vocab_size}. {fix}")
