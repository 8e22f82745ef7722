"""Making the shards that the cache lacks. One process reads the files and writes, and workers tokenise."""

import functools
import itertools
import math
import multiprocessing
import operator
import pickle
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from truemesh.batch import NO_TARGET
from truemesh.console import console, note
from truemesh.data import left_out
from truemesh.data.cache import entry_name, writing_to
from truemesh.data.documents import Document, Tokenised, tokenise
from truemesh.data.formats import kind_of, read_records
from truemesh.data.image_index import ImageIndex, Noted, add_images, noted
from truemesh.data.images import ImageFormat
from truemesh.data.shapes import ROW_KEYS, parse_row
from truemesh.data.shards import Shard, check_unchanged, digests_of, known_digests, summed, with_codes, without_names
from truemesh.data.sources import DataFile
from truemesh.data.table import Figures, Table, TableWriter
from truemesh.data.tokenizer import Tokenizer
from truemesh.data.workers import MOST_WORKERS, Share, alongside, in_order, on_every_host, usable_cores
from truemesh.errors import InputError, RunError
from truemesh.files import staging_path

Group = Sequence[DataFile]
# Is told how far the reading of a file has come.
Show = Callable[[DataFile, float], None]
# Of pickled records, handed to a worker at once.
_CHUNK_BYTES = 1 << 18
# So much is read up front, to tell new files from those that were only moved or touched.
_QUICK_BYTES = 1 << 28
# The least time between two marks, from the last of which an interrupted shard goes on.
_MARK_SECONDS = 1.0


class Keeping(NamedTuple):
    """Which rows are left out, where by default a bad one is refused and a long one is cut."""

    skips_bad: bool = False
    most_tokens: int | None = None


class Tokenising(NamedTuple):
    """All that a shard depends on besides its files, and where it goes."""

    tokenizer: Tokenizer
    vocab_size: int
    cache: Path
    form: ImageFormat | None
    keeping: Keeping

    def path_of(self, files: Group, digests: Sequence[str]) -> Path:
        key = [contents_key(files, digests, self.form), self.tokenizer.fingerprint, self.vocab_size, self.keeping]
        return self.cache / "tokens" / entry_name("shard", key)


def _find(path: Path, files: Group, digests: Sequence[str]) -> Shard | None:
    if (table := Table.find(path)) and ImageIndex(table).is_current():
        return Shard(table, tuple(zip((file.name for file in files), digests, strict=True)))
    return None


def contents_key(files: Group, digests: Sequence[str], form: ImageFormat | None) -> list[Any]:
    contents = [(kind_of(file.path), digest, file.columns) for file, digest in zip(files, digests, strict=True)]
    # Images are named relative to their data file.
    return [contents, repr(form), [str(file.path.absolute().parent) for file in files]] if form else contents


def shards_of(groups: Sequence[Group], how: Tokenising) -> list[Shard]:
    """From the cache. Processes that want the same take different files, and finish those of one that dies."""
    digests = [known_digests(files, how.cache) for files in groups]
    if _bytes([files for files, known in zip(groups, digests, strict=True) if not known]) <= _QUICK_BYTES:
        digests = [known or digests_of(files, how.cache) for files, known in zip(groups, digests, strict=True)]
    pairs = zip(groups, digests, strict=True)
    shards = [_find(how.path_of(files, known), files, known) if known else None for files, known in pairs]
    missing = [files for files, shard in zip(groups, shards, strict=True) if not shard]
    announce([file for files in missing for file in files])
    share_out, is_much = on_every_host.get(), len(missing) > 1 and _bytes(missing) > MOST_WORKERS * _CHUNK_BYTES
    if is_much and (share_out or usable_cores() > MOST_WORKERS):
        work = functools.partial(_help, missing, how, failed := how.cache / "tokens" / f".failed-{uuid.uuid4()}")
        (share_out or operator.call)(work)
        failed.unlink(missing_ok=True)
    tell = functools.cache(note)
    while numbers := [number for number, shard in enumerate(shards) if not shard]:
        for at, shard in (made := _Pass([groups[number] for number in numbers], how).run(usable_cores())).items():
            shards[numbers[at]] = shard
        if not made:
            tell("Waiting for other processes, which are tokenising the files that are left")
            time.sleep(0.2)
    return [shard for shard in shards if shard]


def _help(groups: Sequence[Group], how: Tokenising, failed: Path, share: Share | None = None) -> None:
    """All take files in order, and none after a failure. So the first bad file is soon the first that is missing."""
    readers = min(len(groups), math.ceil(usable_cores() / MOST_WORKERS))

    def read() -> None:
        try:
            _Pass(groups, how, failed.exists).run(usable_cores() // readers)
        except (InputError, RunError, OSError):  # whoever does what is left meets it again, and reports it
            with suppress(OSError):
                failed.touch()

    if failed.parent.exists():  # or this host does not share the cache
        with alongside(read, readers - 1):
            read()


class _Chunk(NamedTuple):
    group: int
    # The number of each one's file, its line, and its pickle.
    records: list[tuple[int, int, bytes]]
    # Of a group's last chunk: the files that have no rows.
    empty_files: list[int] | None = None

    def is_large(self) -> bool:
        """The tokenizer aborts its process if memory runs out, so that had better be a worker's."""
        return any(len(record) > 16 * _CHUNK_BYTES for *_, record in self.records[-1:])


class _Result(NamedTuple):
    chunk: _Chunk
    arrays: dict[str, np.ndarray]
    images: list[Noted]
    figures: Figures


class _Pass:
    """Through the groups, past those that another process is at."""

    def __init__(self, groups: Sequence[Group], how: Tokenising, must_stop: Callable[[], bool] = bool) -> None:
        self.groups, self.how, self.must_stop = groups, how, must_stop
        self.made: dict[int, Shard] = {}
        # Of each group that is under way: its table, its files' digests, and what holds its lock.
        self.drafts: dict[int, tuple[TableWriter, list[str], ExitStack]] = {}
        self.next_mark = time.monotonic() + _MARK_SECONDS

    def run(self, cores: int) -> dict[int, Shard]:
        workers = min(cores, MOST_WORKERS, 2 + _bytes(self.groups) // _CHUNK_BYTES)
        try:
            with (
                showing_progress([file for files in self.groups for file in files]) as show,
                closing(self._chunks(show)) as chunks,  # type: ignore[type-var]
                closing(in_order(self._tokenised, chunks, workers, _Chunk.is_large)) as results,  # type: ignore[type-var]
            ):
                for result in results:
                    self._write(result)
        except BrokenExecutor:
            name = self.groups[min(self.drafts, default=0)][0].name
            raise RunError(f"A process ended while it tokenised {name}, most likely for want of memory.") from None
        finally:
            for *_, held in self.drafts.values():
                held.close()
        return self.made

    def _chunks(self, show: Show) -> Iterator[_Chunk]:
        for group, files in enumerate(self.groups):
            if self.must_stop() or not (writer := self._claim(group, files)):
                continue
            if done := writer.figures.get("records", 0):
                note(f"Going on with {files[0].name} after {done:,} rows")
            empty: list[int] = []
            records, size, read = [], 0, records_of(files, self.how.cache, ROW_KEYS, empty, show)
            for file, line, record in itertools.islice(read, done, None):
                records.append((file, line, pickled := pickle.dumps(record)))
                if (size := size + len(pickled)) >= _CHUNK_BYTES:
                    yield _Chunk(group, records)
                    records, size = [], 0
            yield _Chunk(group, records, empty)

    def _claim(self, group: int, files: Group) -> TableWriter | None:
        # By name and not by contents, so that only the process that takes a file reads it.
        key = [[(file.name, file.columns) for file in files], self.how.tokenizer.fingerprint]
        draft = staging_path(self.how.cache / "tokens" / entry_name("shard", key))
        with writing_to(draft), ExitStack() as held:
            try:
                held.enter_context(FileLock(draft.with_suffix(".lock"), timeout=0))
            except Timeout:
                return None
            path = self.how.path_of(files, digests := digests_of(files, self.how.cache))
            if shard := _find(path, files, digests):
                self.made[group] = shard
                return None
            writer = held.enter_context(closing(TableWriter(path, draft)))
            self.drafts[group] = writer, digests, held.pop_all()
        return writer

    def _tokenised(self, chunk: _Chunk) -> _Result:
        """A worker's part."""
        tokenizer, vocab_size, cache, form, keeping = self.how
        files = self.groups[chunk.group]
        about = {at: (files[at].path.parent, cache, own_names(files[at])) for at in {each[0] for each in chunk.records}}
        rows = (parse_row(pickle.loads(row), f"{files[at].name}:{line}", *about[at]) for at, line, row in chunk.records)
        figures: Figures = {"conversations": 0, "skipped": 0, "repeats_history": False, "left_out": {}}
        documents, facts, images, turn_ends, end = [], [], [], set[int](), 0
        for (file, line, _), each in zip(chunk.records, tokenise(rows, tokenizer, vocab_size, form), strict=True):
            figures["skipped"] += not (each.documents or each.row.error or each.row.left_out)
            if not (kept := _kept(each, keeping, figures["left_out"])):
                continue
            turn_ends.update(each.turn_ends)
            figures["repeats_history"] |= len(each.documents) > 1
            figures["conversations"] += bool(each.row.messages)
            # One for the whole row, so that its turns are held out together.
            checksum = zlib.crc32(each.documents[-1].tokens.tobytes())
            for document, first_label in kept:
                images += noted(document, end)
                documents.append(document)
                facts.append((end := end + len(document.tokens), first_label, checksum, file, line))
        tokens, targets = (np.concatenate([np.empty(0, np.int32), *(each[at] for each in documents)]) for at in (0, 1))
        table = np.array(facts, np.int64).reshape(-1, 5)
        arrays = {"tokens": with_codes(tokens, targets), "ends": table[:, 0], "places": table[:, 3:]}
        arrays |= {"first_labels": table[:, 1].astype(np.int32), "checksums": table[:, 2].astype(np.uint32)}
        figures |= {"documents": len(facts), "tokens": end, "targets": int(np.count_nonzero(targets != NO_TARGET))}
        figures |= {"turn_ends": turn_ends, "records": len(chunk.records)}
        return _Result(chunk._replace(records=[]), arrays, images, figures)

    def _write(self, result: _Result) -> None:
        (group, _, empty_files), arrays, images, figures = result
        files, (writer, digests, held) = self.groups[group], self.drafts[group]
        before = writer.figures.get("tokens", 0)
        for name, rows in (arrays | {"ends": arrays["ends"] + before}).items():
            writer.add(name, rows, 4096 if name == "tokens" else 256)
        add_images(writer, images, before)
        parts = [writer.figures, figures] if writer.figures else [figures]
        writer.figures = summed(parts) | {"records": sum(part["records"] for part in parts)}
        if empty_files is not None:
            try:
                check_unchanged(files, digests, self.how.cache)
            except InputError:
                writer.unmark()
                raise
            writer.figures = without_names(writer.figures, files) | {"empty_files": empty_files}
            writer.finish()
            if shard := _find(writer.path, files, digests):
                self.made[group] = shard
            self.drafts.pop(group)
            held.close()
        elif (now := time.monotonic()) >= self.next_mark:
            writer.mark()
            self.next_mark = now + max(_MARK_SECONDS, 100 * (time.monotonic() - now))


def records_of(
    files: Group, cache: Path, keys: Sequence[str], empty: list[int], show: Show, every_column: bool = False
) -> Iterator[tuple[int, int, Any]]:
    """Each with the number of its file, and its line. Files that have none are added to `empty`."""
    for number, file in enumerate(files):
        line, wanted = None, {*(own_names(file).values() or keys)}
        with file.local(cache) as path:
            for line, record in read_records(path, file.name, wanted, functools.partial(show, file), every_column):
                yield number, line, record
        empty += [number] * (line is None)


def own_names(file: DataFile) -> dict[str, str]:
    return {key: name.strip().lower() for key, name in file.columns.items()}


def _bytes(groups: Sequence[Group]) -> int:
    return sum(file.size for files in groups for file in files)


def _kept(tokenised: Tokenised, keeping: Keeping, account: left_out.LeftOut) -> list[tuple[Document, int]]:
    """The row's documents to train on, each with its first label. The rest goes into `account`."""
    row, documents, first_labels, _ = tokenised
    if row.error and not keeping.skips_bad:
        raise InputError(f"{row.error} To skip bad rows, set data.skip_bad.")
    if row.error:
        left_out.add(account, ["bad"], row.error)
        return []
    fitted = (_fitted(document, keeping.most_tokens) for document in documents)
    kept = [(document, label) for document, label in zip(fitted, first_labels, strict=True) if document]
    too_long = ["too_long"] * (len(documents) - len(kept))
    left_out.add(account, row.left_out + too_long, row.where)
    return kept


def _fitted(document: Document, most_tokens: int | None) -> Document | None:
    """None if it is too long. What follows its last target does not count."""
    if most_tokens is None or len(document.tokens) <= most_tokens:
        return document
    if document.images or (document.targets[most_tokens - 1 :] != NO_TARGET).any():
        return None
    return Document(document.tokens[:most_tokens], document.targets[:most_tokens])


def announce(files: Group) -> None:
    if not console.is_terminal and (size := _bytes([files])) > 1e5:
        note(f"Tokenising {size / 1e6:,.1f} MB")


@contextmanager
def showing_progress(files: Group) -> Iterator[Show]:
    if not console.is_terminal or multiprocessing.parent_process():
        yield lambda file, share: None
        return
    columns, sizes = ("Tokenising", BarColumn(), DownloadColumn(), TimeRemainingColumn()), [each.size for each in files]
    before = dict(zip(map(id, files), itertools.accumulate(sizes, initial=0), strict=False))
    # A worker must not print through the bar, whose lock it may have been forked with.
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as progress:
        task = progress.add_task("", total=sum(sizes))
        yield lambda file, share: progress.update(task, completed=before[id(file)] + share * file.size)
