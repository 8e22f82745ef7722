"""Placing a corpus's documents in rows of a fixed length."""

import bisect
import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from truemesh.batch import NO_TARGET
from truemesh.data.corpus import Corpus, key_of
from truemesh.data.documents import Document
from truemesh.data.example_corpus import ExampleCorpus
from truemesh.data.image_index import ImageIndex
from truemesh.data.images import ImageFormat
from truemesh.data.permutation import permuted
from truemesh.data.shards import Shard
from truemesh.data.table import Figures, Table, TableWriter, cached_table
from truemesh.data.workers import Share, on_every_host
from truemesh.errors import InputError

# Rows that still take documents. More would pack tighter, and stray further from the documents' order.
_OPEN_ROWS = 64
# Documents of a shard that are packed together. The rows of a large corpus depend on it.
_WINDOW = 1 << 16
# Of the rows that data.hold_out takes from a large corpus or from token files, at most so many are validated on.
MOST_HELD_ROWS = 1024


class Layout(NamedTuple):
    """Of the documents that are left when the share `hold_out` is taken away, or with `held`, of that share."""

    seq_len: int
    pack: bool
    # None keeps the files' order.
    seed: int | None
    hold_out: float = 0.0
    held: bool = False


@dataclass(frozen=True)
class Packing:
    """Holds only paths and numbers, so it is cheap to hand to the ranks."""

    corpus: Corpus
    # One for the corpus, or one for each shard. They have the `pieces` of all rows, and each row's `bounds` in those.
    tables: tuple[Table, ...]
    seq_len: int
    seed: int | None
    is_held: bool

    @classmethod
    def of(
        cls, corpus: Corpus, seq_len: int, pack: bool, seed: int | None, hold_out: float = 0.0, held: bool = False
    ) -> "Packing":
        layout = Layout(seq_len, pack, seed, hold_out, held)
        if corpus.is_by_file:
            if share_out := on_every_host.get():
                share_out(functools.partial(_help, corpus.shards, layout, corpus.image_format))
            tables = tuple(pack_shard(shard, layout, corpus.image_format) for shard in corpus.shards)
        else:
            build = functools.partial(_pack_whole, corpus, layout)
            tables = (cached_table(corpus.folder, "rows", [key_of(corpus.shards), layout], build),)
        if not (packing := cls(corpus, tables, seq_len, seed, held)).count("windows_with_targets"):
            raise InputError(
                f"data.hold_out leaves no target on one side in {corpus.name}. Give data.validation in its place."
                if pack
                else f"No document has a target in its first {seq_len} tokens. Raise data.seq_len."
            )
        return packing

    def __len__(self) -> int:
        """Rows in one epoch."""
        rows = self.first_rows[-1]
        return min(rows, MOST_HELD_ROWS) if self.is_held and self.corpus.is_by_file else rows

    def count(self, name: str) -> int:
        """Of the `tokens` in its rows, its documents that are `cut`, their `lost_targets`, or the `other` documents."""
        return sum(table.figures[name] for table in self.tables)

    def row(self, index: int) -> list[Document]:
        return [self.corpus.piece(*piece) for piece in self.pieces_of(index)]

    def lengths(self, index: int) -> list[int]:
        return [length for _, length in self.pieces_of(index)]

    def where(self, index: int) -> list[str]:
        return [self.corpus.where(start) for start, _ in self.pieces_of(index)]

    def shared_paths(self) -> list[Path]:
        return [self.tables[0].path]

    def pieces_of(self, index: int) -> list[list[int]]:
        """The start and length of each piece of a row. The indices count on through the epochs."""
        epoch, row = divmod(index, len(self))
        if self.seed is not None and self.corpus.is_by_file:
            row = permuted(row, len(self), self.seed, epoch)
        elif self.seed is not None:
            row = int(_permutation(len(self), self.seed, epoch + 1)[row])
        else:  # evenly spread, where only some are validated on
            row = row * self.first_rows[-1] // len(self)
        number = bisect.bisect_right(self.first_rows, row) - 1
        table, row = self.tables[number], row - self.first_rows[number]
        pieces = table.read("pieces", *table.read("bounds", row, row + 2).tolist()).tolist()
        return [[self.corpus.starts[number] + start, length] for start, length in pieces]

    @functools.cached_property
    def first_rows(self) -> list[int]:
        return [*itertools.accumulate((table.count("bounds") - 1 for table in self.tables), initial=0)]


def pack_shard(shard: Shard, layout: Layout, form: ImageFormat | None) -> Table:
    """A window of documents at a time. The seed orders only the rows, so this serves for every seed."""
    layout = layout._replace(seed=None if layout.seed is None else 0)

    def windows() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        end = 0
        for first in range(0, shard.table.count("ends"), _WINDOW):
            ends, checksums = (shard.table.read(name, first, first + _WINDOW) for name in ("ends", "checksums"))
            yield np.append(end, ends), (checksums < np.float64(layout.hold_out * 2**32)) == layout.held
            end = ends[-1]

    def build(writer: TableWriter) -> Figures:
        _refuse_images_longer_than(layout.seq_len, shard, form)
        return _write_rows(writer, shard, shard.table.figures["repeats_history"], windows(), layout)

    return cached_table(shard.table.path.parent, "shard-rows", [key_of([shard]), layout], build)


def _help(shards: Sequence[Shard], layout: Layout, form: ImageFormat | None, share: Share) -> None:
    for shard in shards[share.number :: share.among]:
        if shard.table.path.exists():  # or this host does not share the cache
            pack_shard(shard, layout, form)


def _pack_whole(corpus: Corpus, layout: Layout, writer: TableWriter) -> Figures:
    for shard in corpus.shards:
        _refuse_images_longer_than(layout.seq_len, shard, corpus.image_format)
    window = np.append(0, corpus.array("ends")), held_out(corpus, layout.hold_out) == layout.held
    return _write_rows(writer, corpus, corpus.repeats_history, [window], layout)


def _write_rows(
    writer: TableWriter,
    text: Corpus | Shard,
    repeats_history: bool,
    windows: Iterable[tuple[np.ndarray, np.ndarray]],
    layout: Layout,
) -> Figures:
    """A window has the bounds of its documents, and whether each is chosen."""
    (seq_len, pack, seed, *_), before = layout, 0
    counts = Counter(dict.fromkeys(["tokens", "cut", "lost_targets", "other", "windows_with_targets"], 0))

    def targets_in(piece: np.ndarray) -> int:
        return int(np.count_nonzero(text.piece(*piece.tolist()).targets != NO_TARGET))

    writer.add("bounds", np.zeros(1, np.int64))
    for number, (bounds, chosen) in enumerate(windows):
        starts, lengths = bounds[:-1][chosen], np.diff(bounds)[chosen]
        if isinstance(text, ExampleCorpus):  # none is cut, and its number stands for its start
            pieces = np.stack([np.flatnonzero(chosen), lengths], axis=1)
            counts.update(windows_with_targets=1)
        else:
            pieces = cut_documents(starts, lengths, seq_len, keep_tails=pack)
            if repeats_history:  # most pieces of a long conversation would be history alone
                pieces = pieces[np.fromiter(map(targets_in, pieces), bool, len(pieces))]
            tails = np.stack([starts + seq_len, lengths - seq_len], axis=1)[lengths > seq_len]
            counts.update(cut=len(tails), lost_targets=0 if pack else sum(map(targets_in, tails)))
            counts.update(windows_with_targets=any(map(targets_in, pieces)))
        if seed is not None:
            pieces = pieces[_permutation.__wrapped__(len(pieces), seed, number)]
        rows = assign_rows(pieces[:, 1], seq_len) if pack else np.arange(len(pieces))
        # Every rank looks up all of a step's rows, so the blocks are small.
        writer.add("pieces", pieces[np.argsort(rows, kind="stable")].astype(np.int64), 128)
        writer.add("bounds", before + np.cumsum(np.bincount(rows)))
        counts.update(tokens=int(pieces[:, 1].sum()), other=len(chosen) - len(lengths))
        before += len(pieces)
    return dict(counts)


def held_out(corpus: Corpus, share: float) -> np.ndarray:
    """Whether each document is. That goes by its tokens, so its copies go with it, and no seed has a say."""
    checksums = corpus.array("checksums")
    if not share:
        return np.zeros(len(checksums), bool)
    if len(distinct := np.unique(checksums)) < 2:
        raise InputError(
            f"data.hold_out takes whole documents, and {corpus.name} has only one. Give data.validation in its place."
        )
    return checksums < distinct[min(max(1, round(share * len(distinct))), len(distinct) - 1)]


def cut_documents(starts: np.ndarray, lengths: np.ndarray, seq_len: int, keep_tails: bool) -> np.ndarray:
    """[pieces, 2] of start and length. A document that fits in a row is one piece; a longer one is cut into several."""
    # A document's last token has no target, so alone it would make a piece that teaches nothing.
    counts = np.maximum(1, -(-(lengths - 1) // seq_len)) if keep_tails else np.ones_like(lengths)
    document = np.repeat(np.arange(len(starts)), counts)
    offsets = (np.arange(len(document)) - (np.cumsum(counts) - counts)[document]) * seq_len
    return np.stack([starts[document] + offsets, np.minimum(lengths[document] - offsets, seq_len)], axis=1)


def assign_rows(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """The row of each piece: the open row that it fills best, else a new one."""
    rows = np.empty(len(lengths), np.int64)
    open_rows: list[tuple[int, int]] = []  # (room, row), sorted
    row_count = 0
    for piece, length in enumerate(map(int, lengths)):
        best = bisect.bisect_left(open_rows, (length, 0))
        if best < len(open_rows):
            room, row = open_rows.pop(best)
        else:
            room, row = seq_len, row_count
            row_count += 1
        rows[piece] = row
        bisect.insort(open_rows, (room - length, row))
        if len(open_rows) > _OPEN_ROWS:
            del open_rows[0]
    return rows


def even_rows(lengths: np.ndarray, seq_len: int, multiple_of: int) -> np.ndarray:
    """The row of each piece, in few rows of about one length. A piece that is longer than `seq_len` lets all be."""
    room, rows = max(seq_len, int(lengths.max(initial=0))), np.empty(len(lengths), np.int64)
    count = max(1, -(-int(lengths.sum()) // room))
    while True:
        count += -count % multiple_of
        filled = [(0, row) for row in range(count)]
        for piece in np.argsort(-lengths, kind="stable").tolist():
            length, rows[piece] = filled[0]
            heapq.heapreplace(filled, (length + int(lengths[piece]), filled[0][1]))
        if max(filled)[0] <= room:
            return rows
        count += 1 + count // 32


def _refuse_images_longer_than(seq_len: int, shard: Shard, form: ImageFormat | None) -> None:
    if form and (images := ImageIndex(shard.table)):
        _, (height, width), path = images.largest()
        if height * width > seq_len:
            pixels = seq_len // 2 * (form.patch_size * form.merge_size) ** 2
            raise InputError(
                f"The image {path} makes {height * width:,} tokens, and a row has {seq_len:,}. Raise data.seq_len, or "
                f"shrink large images to half a row with --data.max-pixels {pixels}."
            )


@functools.lru_cache(maxsize=64)
def _permutation(count: int, seed: int, stream: int) -> np.ndarray:
    # NumPy promises RandomState's numbers for ever, and not Generator's; a resumed run needs the same order.
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32, stream]).permutation(count)
