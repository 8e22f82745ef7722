"""The type of every tensor, kept true when an op writes through one view of a storage."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from truemesh.spmd.checker.algebra import Call, elementwise
from truemesh.spmd.checker.dims import Dim, atoms_of, reshapes, whole
from truemesh.spmd.checker.errors import Refusal
from truemesh.spmd.checker.tensor_type import Type

# More true readings of a tensor than this are dropped, the least familiar first.
_READINGS = 8
_COMBINATIONS = 32


class Note:
    """Marks a tensor that is on its way to a type, such as a maximum that is still to be taken over the ranks."""

    def refusal(self) -> Refusal | None:
        """For an op that does not know this note. None if the type is true without it."""
        raise NotImplementedError

    def elsewhere(self) -> "Note | None":
        """What holds of a view that has other elements, or the same in another order."""
        return self


@dataclass(eq=False)
class _Entry:
    # Held so that its id stays its own. Fake tensors take no memory.
    tensor: Tensor
    # Empty after a write that left it no type.
    readings: list[Type]


class Store:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._aliases: dict[int, tuple[object, list[_Entry]]] = {}
        self._familiar: set[tuple[int, int, Dim]] = set()

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._entries

    def readings(self, tensor: Tensor) -> list[Type]:
        found = self.with_notes(tensor)
        if found[0].note is None:
            return found
        if refusal := found[0].note.refusal():
            raise refusal
        return [replace(reading, note=None) for reading in found]

    def note_of(self, tensor: Tensor) -> Any:
        entry = self._entries.get(id(tensor))
        return entry.readings[0].note if entry and entry.readings else None

    def with_notes(self, tensor: Tensor) -> list[Type]:
        """A tensor from outside the checked code is taken to be the same on every rank."""
        if not self.knows(tensor):
            self.set(tensor, [Type.replicated(tensor.shape)])
        entry = self._entries[id(tensor)]
        if entry not in self._sharing(tensor):  # `tensor.data = other`
            twins = (alias for alias in reversed(self._sharing(tensor)) if _same_elements(alias.tensor, tensor))
            entry.readings = next((twin.readings for twin in twins), [Type.replicated(tensor.shape)])
            self._sharing(tensor).append(entry)
        if entry.readings:
            return entry.readings
        raise Refusal(
            "reads a tensor that an in-place write through a view left partly of one type and partly of another",
            "Give the written part the type of the rest, or build the tensor with cat or stack.",
        )

    def set(self, tensor: Tensor, readings: list[Type]) -> None:
        readings = [r if r.dtype == tensor.dtype else replace(r, dtype=tensor.dtype) for r in dict.fromkeys(readings)]
        if len(readings) == 1:
            self._familiar.update(_split_dims(readings[0]))
        else:
            # Errors are reported for the first reading, so it should be the one that the code's author has in mind.
            readings = sorted(readings, key=self._strangeness)[:_READINGS]
        if self.knows(tensor):
            self._entries[id(tensor)].readings = readings
        else:
            self._entries[id(tensor)] = entry = _Entry(tensor, readings)
            self._sharing(tensor).append(entry)

    def write(self, tensor: Tensor, readings: list[Type], call: Call) -> None:
        """Set the type of a tensor that was changed in place, and of all that share its memory."""
        unchanged = self.knows(tensor) and self._entries[id(tensor)].readings == readings
        self.set(tensor, readings)
        if unchanged:
            return
        covers_all = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
        for alias in self._sharing(tensor):
            if alias.tensor is tensor or apart(tensor, alias.tensor):
                continue
            seen = [each for reading in readings for each in seen_through(reading, tensor, alias.tensor)]
            if readings[0].note and not _same_order(tensor, alias.tensor):
                seen = [replace(each, note=each.note.elsewhere()) for each in seen]
            if not covers_all and not _same_elements(tensor, alias.tensor):
                pairs = itertools.product(alias.readings, seen)
                seen = survivors(lambda pair: _merged(call, *pair), pairs, required=False)
            self.set(alias.tensor, seen)

    def _sharing(self, tensor: Tensor) -> list[_Entry]:
        storage = tensor.untyped_storage()
        return self._aliases.setdefault(id(storage), (storage, []))[1]

    def _strangeness(self, reading: Type) -> tuple[int, int]:
        return len(reading.partial), len(_split_dims(reading) - self._familiar)


def _split_dims(reading: Type) -> set[tuple[int, int, Dim]]:
    return {(reading.ndim, index, reading.dims[index]) for index in reading.split.values()}


def combinations(operands: list[list[Type]]) -> Iterator[tuple[Type, ...]]:
    """A reading for each operand. Where there are too many ways, those in which the operands are split alike."""
    if math.prod(map(len, operands)) <= _COMBINATIONS:
        yield from itertools.product(*operands)
        return
    for split in dict.fromkeys(tuple(reading.split.items()) for readings in operands for reading in readings):
        yield tuple(max(readings, key=lambda each: len(each.split.items() & split)) for readings in operands)


def survivors(function: Callable, candidates: Iterable, required: bool = True) -> list:
    """The results for the candidates that `function` accepts. If one is `required` and all are refused, it raises."""
    results, first = [], None
    for candidate in candidates:
        try:
            results.append(function(candidate))
        except Refusal as refusal:
            first = first or refusal
    if required and first and not results:
        raise first
    return results


def seen_through(reading: Type, tensor: Tensor, view: Tensor) -> list[Type]:
    """The readings of `view` where it overlaps `tensor`. None if it does not keep the split dimensions."""
    unused = dict(enumerate(zip(tensor.shape, tensor.stride(), strict=True)))
    dims = []
    for size, stride in zip(view.shape, view.stride(), strict=True):
        match = next((i for i, other in unused.items() if other == (size, stride) or other[0] == size == 1), None)
        dims.append(whole(size, constant=stride == 0) if match is None else reading.dims[match])
        unused.pop(match, None)  # type: ignore[arg-type]
    if len(unused) and tensor.is_contiguous() and view.is_contiguous() and tensor.numel() == view.numel():
        return [replace(reading, dims=dims) for dims, _ in reshapes(reading.dims, view.shape, may_vanish=False)]
    return [] if any(atoms_of(reading.dims[index]) for index in unused) else [replace(reading, dims=tuple(dims))]


def _merged(call: Call, old: Type, written: Type) -> Type:
    merged = elementwise(call, [old, written], old.shape, [(0, 1)])
    note = written.note or (old.note and old.note.elsewhere())
    return replace(merged, note=note, origin=written.origin, fresh=old.fresh and written.fresh)


def _same_order(first: Tensor, second: Tensor) -> bool:
    alike = (first.shape, first.stride()) == (second.shape, second.stride())
    return _same_elements(first, second) and (alike or (first.is_contiguous() and second.is_contiguous()))


def _same_elements(first: Tensor, second: Tensor) -> bool:
    return _extent(first) == _extent(second) and first.numel() == second.numel()


def apart(first: Tensor, second: Tensor) -> bool:
    (first_start, first_stop), (second_start, second_stop) = _extent(first), _extent(second)
    return first_stop <= second_start or second_stop <= first_start


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    return start, start + 1 + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
