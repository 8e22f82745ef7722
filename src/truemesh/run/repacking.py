"""Which rank runs each document of a step, and in which micro-batch.

The step's documents are those of its rows, whatever the mesh. Documents do not see each other, so moving one to another
row changes the result only by rounding.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from truemesh.data.packing import even_rows
from truemesh.run.dealing import (
    LENGTH_MULTIPLE,
    SHORTEST,
    fewest_micro_batches,
    has_steady_shapes,
    in_turns,
    padded_length,
    row_room,
)
from truemesh.run.settings import Settings
from truemesh.spmd import Mesh

# Rows that are fuller than this are not worth packing again.
_FULL = 0.98
# A document: the number of its row among the step's, and its own in that row.
Origin = tuple[int, int]


class MicroBatch(NamedTuple):
    rows: list[list[Origin]]
    length: int


def as_given(lengths: Sequence[Sequence[int]], settings: Settings, mesh: Mesh) -> list[MicroBatch]:
    """`lengths` has those of each row's documents. Each data rank takes a run of the rows."""
    count, size = len(lengths) // mesh.dp.size, settings.train.micro_batch
    own = _origins(lengths)[mesh.dp.rank * count :][:count]
    return [MicroBatch(own[at : at + size], settings.data.seq_len) for at in range(0, count, size)]


def repacked(lengths: Sequence[Sequence[int]], settings: Settings, mesh: Mesh, keeps_rows: bool) -> list[MicroBatch]:
    """With as little padding as the shapes allow, and never more or larger micro-batches than `as_given` makes."""
    rows = [row for row in _origins(lengths) if row]
    rows = rows if keeps_rows else _packed_again(rows, lengths, settings, mesh)
    # Ranks wait for each other in every micro-batch, so they take rows of like cost together, in a snake.
    rows.sort(key=lambda row: -sum(lengths[at][number] ** 2 for at, number in row))
    count = _rows_of_a_rank(len(rows), settings, mesh)
    rows += [[]] * (count * mesh.dp.size - len(rows))
    turns = np.arange(len(rows)).reshape(count, mesh.dp.size)
    turns[1::2] = turns[1::2, ::-1]
    own, size = [rows[at] for at in turns[:, mesh.dp.rank]], settings.train.micro_batch
    groups = [own[at : at + size] for at in range(0, count, size)]
    return [MicroBatch(group, _length_of(group, lengths, settings)) for group in groups]


def for_any_mesh(
    lengths: Sequence[Sequence[int]], settings: Settings, mesh: Mesh, may_trim: bool, keeps_rows: bool
) -> list[MicroBatch]:
    """For a reproducible run. The mesh decides only which rank runs a micro-batch."""
    rows, length = [row for row in _origins(lengths) if row], settings.data.seq_len
    is_compiled = settings.train.compile != "none"
    if may_trim and not (keeps_rows or settings.data.pack):
        sizes = np.fromiter(itertools.chain(*lengths), np.int64)
        rows = _rows_of(even_rows(sizes, length if is_compiled else row_room(settings), 1), rows)
    if may_trim and not is_compiled:
        longest = max((sum(lengths[at][number] for at, number in row) for row in rows), default=0)
        length = padded_length(longest, settings)
    return [MicroBatch(each, length) for each in in_turns(rows, settings, mesh)]


def _length_of(rows: list[list[Origin]], lengths: Sequence[Sequence[int]], settings: Settings) -> int:
    if has_steady_shapes(settings):
        return settings.data.seq_len
    longest = max(SHORTEST, *(sum(lengths[at][number] for at, number in row) for row in rows))
    multiple = 1 if settings.train.device == "cpu" else LENGTH_MULTIPLE
    return min(longest + -longest % multiple, settings.data.seq_len)


def _origins(lengths: Sequence[Sequence[int]]) -> list[list[Origin]]:
    return [[(at, number) for number in range(len(row))] for at, row in enumerate(lengths)]


def _rows_of_a_rank(rows: int, settings: Settings, mesh: Mesh) -> int:
    own, size = max(1, math.ceil(rows / mesh.dp.size)), settings.train.micro_batch
    if not has_steady_shapes(settings):
        return own
    return size * fewest_micro_batches(own, size, settings)


def _packed_again(
    rows: list[list[Origin]], lengths: Sequence[Sequence[int]], settings: Settings, mesh: Mesh
) -> list[list[Origin]]:
    """In rows of about one length, if there are then no more of them."""
    sizes, seq_len = np.fromiter(itertools.chain(*lengths), np.int64), settings.data.seq_len
    now, fewest = (_rows_of_a_rank(count, settings, mesh) for count in (len(rows), math.ceil(sizes.sum() / seq_len)))
    if fewest == now and (has_steady_shapes(settings) or sizes.sum() >= _FULL * now * mesh.dp.size * seq_len):
        return rows
    # More micro-batches cost one rank nothing, where several would gather their weights for each.
    may_be_short = mesh.size == 1 and not (settings.data.pack or has_steady_shapes(settings))
    row_of = even_rows(sizes, row_room(settings) if may_be_short else seq_len, mesh.dp.size)
    if _rows_of_a_rank(int(row_of.max(initial=0)) + 1, settings, mesh) > now:
        return rows
    return _rows_of(row_of, rows)


def _rows_of(row_of: np.ndarray, rows: list[list[Origin]]) -> list[list[Origin]]:
    """The documents of `rows`, each in the row that `row_of` names."""
    packed: dict[int, list[Origin]] = {}
    for origin, row in zip(itertools.chain(*rows), row_of.tolist(), strict=True):
        packed.setdefault(row, []).append(origin)
    return list(packed.values())
