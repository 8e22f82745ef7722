"""torch gathers and scatters along the first dimension alone. These follow the rearranging that serves for another."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from truemesh.spmd.checker.dims import reshapes
from truemesh.spmd.checker.errors import Refusal
from truemesh.spmd.checker.interop.notes import KEEP_ORDER, Op, Results, Untyped, noted, unchecked
from truemesh.spmd.checker.store import Note
from truemesh.spmd.checker.tensor_type import Type

# Stands among the dimensions of a slice for the rank that it came from.
_RANK = -1
_FIX = "Join the ranks' slices, in order, along the dimension that was split: torch.cat(out.chunk(ranks), dim)."
_PART = Untyped("a part of what was gathered from the ranks", _FIX)


@dataclass(frozen=True, eq=False)
class Gathered:
    """Slices of `shape` from each of the `ranks`, which make `whole` when they are joined along `dim`."""

    whole: list[Type]
    shape: tuple[int, ...]
    dim: int
    ranks: int

    def size(self, label: int) -> int:
        return self.ranks if label == _RANK else self.shape[label]

    def order(self, rank_at: int) -> tuple[int, ...]:
        labels = [*range(rank_at), _RANK, *range(rank_at, len(self.shape))]
        return tuple(label for label in labels if self.size(label) > 1)

    def laid(self, order: tuple[int, ...], shape: Sequence[int]) -> list[Type]:
        """The type of a tensor that has the slices' dimensions in this order."""
        if order == self.order(self.dim):
            if self.whole[0].shape == tuple(shape):
                return self.whole
            if found := [replace(x, dims=dims) for x in self.whole for dims, _ in reshapes(x.dims, shape, False)]:
                return found
        return noted([Type.replicated(shape)], Stacked(self, order))

    def piece(self, index: int, shape: Sequence[int]) -> list[Type]:
        return noted([Type.replicated(shape)], Piece(self, index))


@dataclass(frozen=True)
class Stacked(Note):
    of: Gathered
    order: tuple[int, ...]

    def refusal(self) -> Refusal:
        return Refusal(f"reads slices of dimension {self.of.dim} that were joined along another dimension", _FIX)

    def elsewhere(self) -> Note:
        return _PART


@dataclass(frozen=True)
class Piece(Note):
    of: Gathered
    index: int
    is_own: bool = field(default=False, compare=False)

    def refusal(self) -> Refusal | None:
        problem = f"reads the slice that was gathered from rank {self.index}, by itself"
        return None if self.is_own else unchecked(problem, _FIX)

    def elsewhere(self) -> Note | None:
        return None if self.is_own else _PART


def rearranged(op: Op) -> Results:
    if op.name in ("cat", "stack"):
        return _joined(op)
    note = op.note(op["self"])
    if isinstance(note, Piece):
        keeps = op.name in KEEP_ORDER and not note.is_own and op.shape == op["self"].shape
        return [note.of.piece(note.index, op.shape)] if keeps else None
    if not isinstance(note, Stacked):
        return None
    if op.name in KEEP_ORDER:
        return [note.of.laid(note.order, op.shape)]
    labels = _labels_by_dimension(note, op["self"].shape)
    if labels and op.name in ("permute", "transpose", "t"):
        order = list(op["dims"] or range(len(labels)))
        if op.name != "permute":
            first, second = (0, -1) if op.name == "t" else (op["dim0"], op["dim1"])
            order[first], order[second] = order[second], order[first]
        return [note.of.laid(tuple(itertools.chain(*(labels[dim] for dim in order))), op.shape)]
    if op.name in ("split", "split_with_sizes", "unbind") and note.order == note.of.order(0):
        if op.call.shapes == [note.of.shape] * note.of.ranks and labels and labels[op["dim"]][:1] == [_RANK]:
            return [note.of.piece(index, shape) for index, shape in enumerate(op.call.shapes)]
    elif op.name not in ("permute", "transpose", "t", "slice", "select", "sum"):
        return None
    raise _PART.refusal()


def _joined(op: Op) -> Results:
    notes = [op.note(tensor) for tensor in op["tensors"]]
    if not all(isinstance(note, Piece) for note in notes):
        return None
    of = notes[0].of
    if all(note.is_own for note in notes):
        return None
    if notes != [Piece(of, index) for index in range(of.ranks)]:
        raise Refusal("joins gathered slices in another order than that of the ranks, or not all of them", _FIX)
    return [of.laid(of.order(op["dim"] % len(op.shape)), op.shape)]


def _labels_by_dimension(note: Stacked, shape: Sequence[int]) -> list[list[int]] | None:
    """None if a view has cut through one of the slices' dimensions."""
    rest, found = list(note.order), []
    for size in shape:
        labels: list[int] = []
        while rest and math.prod(map(note.of.size, labels)) < size:
            labels.append(rest.pop(0))
        if math.prod(map(note.of.size, labels)) != size:
            return None
        found.append(labels)
    return found
