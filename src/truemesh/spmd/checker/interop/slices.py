"""Ops that are given the rank: taking its slice of a whole, and making an input from it."""

import operator
from dataclasses import replace
from typing import Any

from truemesh import _torch
from truemesh.spmd.checker.dims import tidy
from truemesh.spmd.checker.interop.history import History
from truemesh.spmd.checker.interop.notes import Differs, Op, Results, listed, moved, noted, unchecked
from truemesh.spmd.checker.interop.tables import Table, combine, slices_at, value_at
from truemesh.spmd.checker.tensor_type import Type
from truemesh.spmd.types import I, P, S

# The arguments that may differ in an op that makes an input. Any other may decide a shape or a place.
_VALUES = ("other", "fill_value", "value", "s", "exponent", "alpha", "mean", "std", "from", "to", "self")


def own_slice(op: Op, history: History) -> Results:
    if op.name == "arange" and op["step"] in (None, 1) and op["start"] is not None:
        return (
            _counted_from(op["start"], op.shape)
            if combine(operator.sub, op["end"], op["start"]) == op.shape[0]
            else None
        )
    if op.name == "add" and op["alpha"] == 1 and len(op.operands) == 1 and history.counts_from_zero(op["self"]):
        return _counted_from(op["other"], op.shape)
    if op.name not in ("slice", "select", "slice_backward", "select_backward"):
        return None
    backward, selects = op.name.endswith("backward"), op.name.startswith("select")
    x = op["grad_output" if backward else "self"]
    shape = op.shape if backward else x.shape
    if isinstance(op["dim"], Table) or op["step"] not in (None, 1):
        return None
    dim, start = op["dim"] % len(shape), op["index" if selects else "start"]
    length = 1 if selects else combine(lambda a, b: len(range(shape[dim])[a:b]), start, op["end"])
    sizes = slices_at(start, length)
    if not sizes or len(start.values) * length != shape[dim]:
        return None
    readings = op.store.readings(x)
    if backward:
        readings = [_with_own_dimension(each, dim, len(sizes)) for each in readings] if selects else readings
        return [moved(readings, sizes, S(dim), P, True)]
    if readings[0].fresh:  # a random weight that is cut up is a stand-in
        readings = [replace(each, varies=frozenset()) for each in readings]
    readings = moved(readings, sizes, I, S(dim), op.call.backward)
    if selects and len(shape) - 1 == dim:
        return None
    return [[_merged_with_next(each, dim) for each in readings] if selects else readings]


def _merged_with_next(x: Type, dim: int) -> Type:
    return replace(x, dims=(*x.dims[:dim], tidy(x.dims[dim] + x.dims[dim + 1]), *x.dims[dim + 2 :]))


def _with_own_dimension(x: Type, dim: int, atoms: int) -> Type:
    outer = tuple(factor for factor in x.dims[dim][:atoms] if factor.atom)
    return replace(x, dims=(*x.dims[:dim], outer, x.dims[dim][len(outer) :], *x.dims[dim + 1 :]))


def _counted_from(start: Any, shape: tuple[int, ...]) -> Results:
    length = shape[0] if len(shape) == 1 else None
    sizes = slices_at(combine(operator.sub, start, value_at(start, {})), length)
    return [moved([Type.replicated([len(start.values) * shape[0]])], sizes, I, S(0), False)] if sizes else None


def made_from_rank(op: Op) -> Results:
    """Factories, and ops on nothing but their results, make an input. What it is, is for `assert_type` to say."""
    tables = {name: table for name, value in op.call.args.items() for table in tables_in(value)}
    notes = [note for tensor in op.operands.values() if (note := op.note(tensor))]
    is_like = op.name.endswith("_like") or op.name.startswith("new_")
    are_inputs = all(op.plain(t)[0].fresh or isinstance(op.note(t), Differs) for t in op.operands.values())
    if op.call.backward or not (is_like or are_inputs) or not op.call.shapes or tables.keys() - set(_VALUES):
        return None
    if not all(isinstance(note, Differs) and not note.is_received for note in notes):
        return None
    atoms = frozenset().union(*(each.atoms for each in (*tables.values(), *notes)))
    note = Differs(atoms, notes[0].why if notes else f"it was made from the rank at {op.typer.locator.last}")
    return [noted([replace(Type.replicated(shape), fresh=True)], note) for shape in op.call.shapes]


def refuse_numbers(op: Op) -> None:
    for name, value in op.call.args.items():
        for table in tables_in(value):
            raise unchecked(
                f"is given a number that differs between the ranks of {listed(table.atoms)}: {name} is {table}"
            )


def tables_in(value: Any) -> list[Table]:
    return [leaf for leaf in _torch.flatten_tree(value)[0] if isinstance(leaf, Table)]
