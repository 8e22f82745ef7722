"""Reading and writing by index. An index means a place in the whole, so the indexed dimension must be whole."""

from dataclasses import replace

import torch

from truemesh.spmd.checker.algebra import Call, Operand, add, contract, elementwise, letters
from truemesh.spmd.checker.errors import no_rule
from truemesh.spmd.checker.registry import rule
from truemesh.spmd.checker.tensor_type import Type


def _index_letters(ndim: int) -> list[str]:
    return [f"i{letter}" for letter in letters(ndim)]


def _written(call: Call, target: Operand, values: Operand, indices: list[Operand], accumulate: bool) -> Type:
    """Adding makes a pending sum where the indices are split. Overwriting needs all of them."""
    if accumulate:
        contract(call, [target], target[1], call.shapes[0], [(0,)])
        return add(call, target[0], contract(call, [values, *indices], target[1], call.shapes[0], [(0,)]))
    operands = [
        (t, [letter.capitalize() if letter[0] == "i" else letter for letter in own])
        for t, own in (target, values, *indices)
    ]
    return contract(call, operands, target[1], call.shapes[0], [(0, 1)])


def _values(call: Call, *names: str) -> Type:
    value = next(call[name] for name in names if name in call.args)
    return value if isinstance(value, Type) else Type.constant((), zero=value == 0)


@rule("embedding")
def embedding(call: Call) -> Type:
    own = letters(call["indices"].ndim)
    return contract(call, [(call["weight"], "Ve"), (call["indices"], own)], [*own, "e"], call.shapes[0], [(0,)])


@rule("embedding_dense_backward")
def embedding_backward(call: Call) -> Type:
    ndim = call["indices"].ndim
    own = letters(ndim, range(ndim) if call["scale_grad_by_freq"] else ())
    return contract(call, [(call["grad_output"], [*own, "e"]), (call["indices"], own)], "Ve", call.shapes[0], [(0,)])


def _along_index(call: Call) -> tuple[list[str], list[str]]:
    """The letters of `self`, and of the tensor that has an entry for each index."""
    own = letters(call["self"].ndim, [call["dim"]])
    return own, ["i" if letter.isupper() else letter for letter in own]


@rule("index_select")
def index_select(call: Call) -> Type:
    own, picked = _along_index(call)
    index = (call["index"], ["i" if own else "I"] * call["index"].ndim)
    return contract(call, [(call["self"], own), index], picked, call.shapes[0], [(0,)])


@rule("index_add", "index_copy", "index_fill")
def index_write(call: Call) -> Type:
    own, picked = _along_index(call)
    values, index = _values(call, "source", "value"), call["index"]
    source = (values, picked[len(picked) - values.ndim :])
    return _written(call, (call["self"], own), source, [(index, ["i"] * index.ndim)], call.name == "index_add")


def _gather_letters(call: Call) -> tuple[list[str], list[str]]:
    """Where the index is shorter than the tensors, it names their first elements, which needs them whole."""
    x, dim = call["self"], call["dim"]
    shapes = [t.shape for t in call.tensors().values() if t.ndim]
    if any(len(shape) != x.ndim for shape in shapes) or (x.ndim and not call["index"].ndim):
        raise no_rule(" for an index with another number of dimensions")
    own = letters(x.ndim, [dim, *(d for d in range(x.ndim) if len({shape[d] for shape in shapes}) > 1)])
    along = "i" if len({shape[dim] for shape in shapes[1:]}) == 1 else "I"
    return own, [along if d == dim % x.ndim else letter for d, letter in enumerate(own)]


@rule("gather")
def gather(call: Call) -> Type:
    own, picked = _gather_letters(call)
    return contract(call, [(call["self"], own), (call["index"], picked)], picked, call.shapes[0], [(0,)])


@rule("scatter", "scatter_add")
def scatter(call: Call) -> Type:
    if call.args.get("reduce") not in (None, "add"):
        raise no_rule(f" for reduce={call['reduce']!r}")
    own, picked = _gather_letters(call)
    values = _values(call, "src", "value")
    adds = call.name == "scatter_add" or call.args.get("reduce") == "add"
    return _written(call, (call["self"], own), (values, picked[: values.ndim]), [(call["index"], picked)], adds)


def _advanced(call: Call) -> tuple[list[str], list[Operand], list[str]]:
    """The letters of `self`, the index operands, and the letters of `self[indices]`."""
    given = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise no_rule(" for a boolean mask, whose result's size depends on the values; torch.where has one")
    own = letters(call["self"].ndim, given)
    rest = list(filter(str.islower, own))
    # As in NumPy: adjacent indices stay in their place, and scattered ones go to the front.
    at = min(given) if max(given) - min(given) == len(given) - 1 else 0
    picked = [*rest[:at], *_index_letters(max(index.ndim for index in given.values())), *rest[at:]]
    return own, [(index, _index_letters(index.ndim)) for index in given.values()], picked


@rule("index")
def index(call: Call) -> Type:
    own, indices, picked = _advanced(call)
    return contract(call, [(call["self"], own), *indices], picked, call.shapes[0], [(0,)])


@rule("index_put", "_index_put_impl")
def index_put(call: Call) -> Type:
    x, values, (mask, *others) = call["self"], call["values"], call["indices"]
    if not others and mask.dtype == torch.bool and not values.ndim and not call["accumulate"]:
        mask = replace(mask, dims=mask.dims + ((),) * (x.ndim - mask.ndim))
        return elementwise(call, [x, values, mask], x.shape, [(0, 1)])
    own, indices, picked = _advanced(call)
    spare = max(0, values.ndim - len(picked))  # leading dimensions of size 1
    source = (values, (["N"] * spare + picked)[len(picked) + spare - values.ndim :])
    return _written(call, (x, own), source, indices, call["accumulate"])
