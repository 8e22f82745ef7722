"""A lookup in a split vocabulary, as Megatron writes it for the embedding and the cross-entropy.

Each rank shifts the ids by its start, looks them up in its slice, and zeroes the results for the ids that it does not
own. What is left is a term of a sum. The notes follow those steps, and each is about the ids in row-major order.
"""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from truemesh.spmd.checker.algebra import elementwise
from truemesh.spmd.checker.dims import atoms_of, leading_atoms
from truemesh.spmd.checker.errors import Refusal
from truemesh.spmd.checker.interop.history import History
from truemesh.spmd.checker.interop.notes import (
    KEEP_ORDER,
    Op,
    Results,
    Untyped,
    as_if_whole,
    moved,
    noted,
    unchecked,
)
from truemesh.spmd.checker.interop.tables import Table, combine, slices_at
from truemesh.spmd.checker.store import Note, combinations, survivors
from truemesh.spmd.checker.tensor_type import Type
from truemesh.spmd.checker.transitions import expect, give
from truemesh.spmd.types import I, P, S

_FIX = (
    "For a split vocabulary: mask = (ids < start) | (ids >= end), with start = rank * n and end = start + n. Look up "
    "ids - start, with zeros under the mask. Zero the results under the mask, and sum them over the ranks."
)
_LOST = Untyped("a tensor that was made from the rank", _FIX)


@dataclass(frozen=True)
class _OfIds(Note):
    ids: object
    count: int
    # The ids from `start` up to `end`. Either may be a Table.
    start: Any
    end: Any

    def to(self, kind: type, *more: Any) -> Any:
        return kind(self.ids, self.count, self.start, self.end, *more)

    @property
    def sizes(self) -> dict[str, int] | None:
        """Of the atoms whose ranks share out the ids, if they do."""
        return slices_at(self.start, combine(operator.sub, self.end, self.start))

    def refusal(self) -> Refusal | None:
        return _LOST.refusal()

    def elsewhere(self) -> Note | None:
        return _LOST


class _Shifted(_OfIds):
    """The ids less `start`."""


class _Local(_OfIds):
    """The same, for the ids in the range. The others have been replaced."""


@dataclass(frozen=True)
class _Mask(_OfIds):
    # Whether it is true for the ids in the range, or for the others.
    inside: bool


@dataclass(frozen=True)
class _Picked(_OfIds):
    """Right for the ids in the range. For the others it has some element of `source`."""

    source: object

    def refusal(self) -> Refusal:
        return Refusal("reads what was looked up in one rank's slice, not yet zeroed for the other ranks' ids", _FIX)


class _Owned(_OfIds):
    """Zero but for the ids in the range, and so a term of a sum."""

    def refusal(self) -> None:
        return None

    def elsewhere(self) -> None:
        return None


def looked_up(op: Op, history: History) -> Results:
    if any(op.note(t) and not isinstance(op.note(t), _OfIds) for t in op.operands.values()):
        return None
    found = _kept(op) or _of_ids(op, history) or _of_masks(op) or _masked(op) or _indexed(op, history)
    return [found] if found else None


def _kept(op: Op) -> list[Type] | None:
    x = op["src"] if op.name == "copy" else op["self"]
    note, keeps = op.note(x), op.name in (*KEEP_ORDER, "copy", "slice", "as_strided", "neg", "expand")
    if not note or not keeps or not _is_aligned(note, x, op.shape):
        return None
    if op.name in ("slice", "as_strided") and (op.shape != x.shape or op["stride"] not in (None, list(x.stride()))):
        return None
    if op.name == "neg" and not isinstance(note, _Owned):
        return None
    return noted(op.plain(x) if op.name == "as_strided" else op.by_rule()[0], note)


def _is_aligned(note: _OfIds, x: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether the first dimensions of the result are still those of the ids."""
    if x.numel() == math.prod(shape):
        return True
    own = (1,) * (len(shape) - x.ndim) + tuple(x.shape)
    return any(own[:n] == shape[:n] and math.prod(own[:n]) == note.count for n in range(len(own) + 1))


def _of_ids(op: Op, history: History) -> list[Type] | None:
    """Shifting the ids, comparing them with a bound, and clamping them."""
    x, number = op["self"], op["other"]
    if not isinstance(x, Tensor) or x.is_floating_point() or len(op.operands) > 1 or op["alpha"] not in (None, 1):
        return None
    note = op.note(x) or _Shifted(history.values_of(x), x.numel(), 0, math.inf)
    if type(note) is not _Shifted or not (op.note(x) or isinstance(number, Table)):
        return None
    if op.name in ("add", "sub"):
        note = replace(note, start=combine(operator.add if op.name == "sub" else operator.sub, note.start, number))
    elif op.name in ("lt", "le", "gt", "ge"):
        bound = combine(lambda a, b: a + b + (op.name in ("le", "gt")), note.start, number)
        note = replace(note, start=bound).to(_Mask, op.name in ("gt", "ge"))
    elif op.name == "clamp" and op["min"] == 0 and isinstance(op["max"], int):
        note = replace(note, end=combine(operator.add, note.start, op["max"] + 1)).to(_Local)
    else:
        return None
    return noted(op.by_rule()[0], note)


def _of_masks(op: Op) -> list[Type] | None:
    first, second, name = op.note(op["self"]), op.note(op["other"]), op.name.split("_")[-1]
    if not isinstance(first, _Mask):
        return None
    is_one = not isinstance(op["other"], Tensor) and op["other"] == 1 and op["alpha"] == 1
    if (name == "not" and op["self"].dtype == torch.bool) or (name == "rsub" and is_one):
        return noted(op.by_rule()[0], replace(first, inside=not first.inside))
    if name not in ("and", "or") or not isinstance(second, _Mask) or first.ids is not second.ids:
        return None
    if op["self"].shape != op["other"].shape:
        return None
    # `a | b` is `~(~a & ~b)`, and the ids below a bound are a range as well.
    inside, ranges = name == "and", []
    for mask in (first, second):
        if mask.inside != inside and mask.end != math.inf:
            return None
        ranges.append((mask.start, mask.end) if mask.inside == inside else (-math.inf, mask.start))
    starts, ends = zip(*ranges, strict=True)
    return noted(op.by_rule()[0], _Mask(first.ids, first.count, combine(max, *starts), combine(min, *ends), inside))


def _masked(op: Op) -> list[Type] | None:
    """Keeping a tensor for the ids in the range, with something else for the others."""
    if op.name == "masked_fill":
        x, mask, filler, inside = op["self"], op["mask"], op["value"], False
    elif op.name in ("index_put", "_index_put_impl") and not op["accumulate"] and len(op.operands) == 3:
        x, mask, filler, inside = op["self"], op["indices"][0], op["values"], False
    elif op.name == "where":
        mask, inside = op["condition"], getattr(op.note(op["condition"]), "inside", True)
        x, filler = (op["self"], op["other"]) if inside else (op["other"], op["self"])
    elif op.name == "mul" and len(op.operands) == 2:
        (x, mask), filler, inside = sorted(op.operands.values(), key=lambda t: isinstance(op.note(t), _Mask)), 0, True
    else:
        return None
    note, own = op.note(mask), op.note(x)
    if not isinstance(note, _Mask) or op.note(filler) or isinstance(filler, Table) or not (sizes := note.sizes):
        return None
    if note.inside != inside or not ("index_put" in op.name or _is_aligned(note, mask, op.shape)):
        return None
    if own and (own.ids is not note.ids or own.start != note.start or tuple(x.shape) != op.shape):
        return None
    if op["indices"]:  # without the `:` of x[mask, :]
        op = replace(op, call=replace(op.call, args=op.call.args | {"indices": [mask]}))
    result = op.by_rule()[0]
    if type(own) is _Shifted:
        return noted(result, note.to(_Local))
    is_zero = op.plain(filler)[0].any_sum if isinstance(filler, Tensor) else filler == 0
    if not is_zero or (own and (own.end != note.end or not isinstance(own, _Picked | _Owned))):
        return None
    if isinstance(own, _Owned):
        return noted(result, own)
    if own or not result[0].split.keys() & sizes.keys():
        terms = moved(result, sizes, I, P, op.call.backward)
        return noted([replace(each, origin=op.typer.locator.last) for each in terms], note.to(_Owned))
    return None


def _indexed(op: Op, history: History) -> list[Type] | None:
    """Reading a slice by local ids, and adding into one."""
    if op.name in ("add", "sub") and isinstance(picked := op.note(op["self"]), _Picked):
        terms = _terms(op, op["other"], picked) if getattr(op["other"], "shape", None) == op.shape else None
        return noted(op.by_rule({"other": terms})[0], picked) if terms else None
    index = next((t for t in op.operands.values() if isinstance(op.note(t), _Local)), None)
    if index is None or not (sizes := (note := op.note(index)).sizes):
        return None
    width, rows = combine(operator.sub, note.end, note.start), op["indices"] if op.name.count("index") else None

    def own_slice(x: Tensor, dim: int) -> list[Type]:
        found = survivors(lambda each: expect(each, list(sizes), S(dim), op.call.backward), op.store.readings(x))
        if x.shape[dim] != width or not atoms_of(found[0].dims[dim]) == leading_atoms(found[0].dims[dim]) == (*sizes,):
            raise Refusal(f"looks up ranges of {width} ids in slices of another size or order", _FIX)
        return [as_if_whole(each, sizes) for each in found]

    def split(found: list[Type], dim: int) -> list[Type]:
        return [replace(give(each, list(sizes), S(dim)), fresh=False, any_sum=False) for each in found]

    if op.name == "embedding" or (op.name == "index" and len(rows or ()) == 1):
        name = "weight" if op.name == "embedding" else "self"
        return noted(op.by_rule({name: own_slice(op[name], 0)})[0], note.to(_Picked, None))
    if op.name == "gather":
        return noted(op.by_rule({"self": own_slice(op["self"], op["dim"] % index.ndim)})[0], note.to(_Picked, None))
    if op.name == "embedding_dense_backward" and op.shape[0] == width:
        terms = _terms(op, op["grad_output"], note)
        return split(op.by_rule({"grad_output": terms})[0], 0) if terms else None
    if op.name == "scatter_add" and op["src"].shape == index.shape and (terms := _terms(op, op["src"], note)):
        dim = op["dim"] % index.ndim
        return split(op.by_rule({"self": own_slice(op["self"], dim), "src": terms})[0], dim)
    if not rows or rows[-1] is not index:
        return None
    x = op["self"]
    if len(rows) == 1:
        terms = _terms(op, op["values"], note) if op["accumulate"] else None
        return split(op.by_rule({"self": own_slice(x, 0), "values": terms})[0], 0) if terms else None
    # x[arange(n), ids] takes one element of each row, as gather does.
    if x.ndim != 2 or rows[0] is None or not history.counts_from_zero(rows[0]):
        return None
    if not rows[0].shape == index.shape == x.shape[:1]:
        return None
    columns = [[replace(each, dims=each.dims[:1]) for each in own_slice(x, 1)], op.plain(index)]
    if op.name == "index":
        return noted(_side_by_side(op, columns, (0,)), note.to(_Picked, history.values_of(x)))
    # An overwrite must put back, for the other ranks' ids, what it read.
    puts_back = not op["accumulate"] and op.note(op["values"]) == note.to(_Picked, history.values_of(x))
    values = op.plain(op["values"]) if puts_back else _terms(op, op["values"], note) if op["accumulate"] else None
    if not values:
        return None
    rest = Type.replicated([width]).dims
    return split([replace(t, dims=t.dims + rest) for t in _side_by_side(op, [*columns, values], (0, 2))], 1)


def _terms(op: Op, x: Tensor, of: _OfIds) -> list[Type] | None:
    """The type of the sum over the ranks, if `x` is zero for the ids that a rank does not own."""
    sizes = of.sizes or {}
    if op.note(x) == of.to(_Mask, True):
        return op.plain(x)
    if op.note(x) == of.to(_Owned):
        return moved(op.plain(x), sizes, P, I, op.call.backward)
    if op.note(x) is None:
        raise unchecked("adds into one rank's slice for ids that the rank does not own", _FIX)
    return None


def _side_by_side(op: Op, columns: list[list[Type]], linear: tuple[int, ...]) -> list[Type]:
    return survivors(lambda each: elementwise(op.call, each, op.shape[:1], [linear]), combinations(columns))
