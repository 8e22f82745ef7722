"""Ops that move elements without computing. All are linear."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from truemesh.spmd.checker.algebra import Call, contract, letters
from truemesh.spmd.checker.dims import Dim, atoms_of, is_constant, reshapes, whole
from truemesh.spmd.checker.errors import Refusal
from truemesh.spmd.checker.registry import OneOf, rule
from truemesh.spmd.checker.tensor_type import Type

_OPEN_END = 1 << 62


def _with_dims(x: Type, dims: Iterable[Dim]) -> Type:
    return replace(x, dims=tuple(dims))


def _part_of(x: Type, dim: int, size: int) -> Type:
    """Some of the elements along `dim`."""
    dim %= x.ndim
    if atoms := atoms_of(x.dims[dim]):
        raise Refusal(
            f"cuts or joins along dimension {dim}, which is split over {atoms[-1]}: each rank would take other "
            "elements of the whole",
            f"Gather it first, with redistribute(x, mesh.{atoms[-1]}, S({dim}), R). Give the parts of a fused "
            "projection a dimension of their own that is not split.",
        )
    return _with_dims(x, (*x.dims[:dim], whole(size, is_constant(x.dims[dim])), *x.dims[dim + 1 :]))


def _inserted(x: Type, dim: int) -> Type:
    dim %= x.ndim + 1
    return _with_dims(x, (*x.dims[:dim], (), *x.dims[dim:]))


def _selected(x: Type, dim: int) -> Type:
    return _with_dims(x, (each for index, each in enumerate(_part_of(x, dim, 1).dims) if index != dim % x.ndim))


def _mixed(call: Call, parts: Sequence[Type], dims: Iterable[int]) -> Type:
    """Elements of `parts`, rearranged along `dims`."""
    shape, dims = call.shapes[0], list(dims)
    own = letters(len(shape), dims)
    parts = list(parts)
    for dim in dims if shape else ():
        parts = [_part_of(part, dim, part.shape[dim]) for part in parts]
    return contract(call, [(part, own) for part in parts], own, shape, [range(len(parts))])


@rule("detach", "alias", "_conj")
def same(call: Call) -> Type:
    return call["self"]


@rule("view", "_unsafe_view")
def view(call: Call) -> Type | OneOf:
    x, shape = call["self"], call.shapes[0]
    if call.args.get("dtype", x.dtype) != x.dtype:  # the bits are read anew
        own = letters(x.ndim, () if x.shape == shape else [-1])
        return contract(call, [(x, own)], own, shape)
    if x.shape == shape:
        return x
    # Autograd skips the sum over a broadcast dimension whose local size is 1, and only views it away.
    readings = [
        replace(x, dims=dims, partial=x.partial | gone) for dims, gone in reshapes(x.dims, shape, call.backward)
    ]
    if not readings:
        atom = next(iter(x.split))
        raise Refusal(
            f"gives a shape, {list(shape)}, in which the slices of {atom} are no longer slices of any dimension",
            "Keep the split dimension's boundaries in the new shape, or gather it first.",
        )
    return OneOf(readings)


@rule("squeeze")
def squeeze(call: Call) -> Type | OneOf:
    x, named = call["self"], call.args.get("dim")
    wanted = range(x.ndim) if named is None else [named] if isinstance(named, int) else named
    gone = {dim % x.ndim for dim in wanted if x.ndim and x.shape[dim] == 1}
    if gone & set(x.split.values()):
        return view(call)
    return _with_dims(x, (dim for index, dim in enumerate(x.dims) if index not in gone))


@rule("unsqueeze")
def unsqueeze(call: Call) -> Type:
    return _inserted(call["self"], call["dim"])


@rule("permute", "transpose", "t")
def permute(call: Call) -> Type:
    x = call["self"]
    order = list(call.args.get("dims") or range(x.ndim))
    if call.name != "permute" and x.ndim > 1:
        first, second = call.args.get("dim0", 0), call.args.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return _with_dims(x, (x.dims[index] for index in order))


@rule("expand")
def expand(call: Call) -> Type:
    x, shape = call["self"], call.shapes[0]
    dims = ((),) * (len(shape) - x.ndim) + x.dims
    sizes = (1,) * (len(shape) - x.ndim) + x.shape
    grown = (
        dim if old == new else dim + whole(new, constant=not x.varies)
        for dim, old, new in zip(dims, sizes, shape, strict=True)
    )
    return _with_dims(x, grown)


@rule("repeat")
def repeat(call: Call) -> Type:
    x = call["self"]
    dims = ((),) * (len(call["repeats"]) - x.ndim) + x.dims
    repeated = _with_dims(x, dims)
    for index, count in enumerate(call["repeats"]):
        # Repeating a size of 1 is expanding it. Any other dimension is joined with itself.
        if count != 1:
            repeated = _part_of(repeated, index, call.shapes[0][index])
    return repeated


@rule("slice", "split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def cut(call: Call) -> list[Type]:
    x, dim = call["self"], call["dim"]
    # On a rank x[:4] may be all of x, and still not be all of the whole.
    is_open = call.name != "slice" or (
        not call["start"] and call["step"] == 1 and (call["end"] or _OPEN_END) >= _OPEN_END
    )
    return [x] if is_open and call.shapes == [x.shape] else [_part_of(x, dim, shape[dim]) for shape in call.shapes]


@rule("select", "unbind")
def select(call: Call) -> list[Type]:
    return [_selected(call["self"], call["dim"])] * len(call.shapes)


@rule("slice_backward")
def slice_backward(call: Call) -> Type:
    grad = call["grad_output"]
    return grad if grad.shape == call.shapes[0] else _mixed(call, [grad], [call["dim"]])


@rule("select_backward")
def select_backward(call: Call) -> Type:
    return _mixed(call, [_inserted(call["grad_output"], call["dim"])], [call["dim"]])


@rule("slice_scatter", "select_scatter")
def scatter_part(call: Call) -> Type:
    part = call["src"] if call.name == "slice_scatter" else _inserted(call["src"], call["dim"])
    return _mixed(call, [call["self"], part], [call["dim"]])


@rule("cat")
def cat(call: Call) -> Type:
    parts = [part for part in call["tensors"] if part.shape != (0,)] or call["tensors"]
    return parts[0] if len(parts) == 1 else _mixed(call, parts, [call["dim"]])


@rule("stack")
def stack(call: Call) -> Type:
    return _mixed(call, [_inserted(part, call["dim"]) for part in call["tensors"]], [call["dim"]])


@rule("constant_pad_nd")
def pad(call: Call) -> Type:
    x, amounts = call["self"], call["pad"]
    dims = [-1 - index for index in range(len(amounts) // 2) if any(amounts[2 * index : 2 * index + 2])]
    return _mixed(call, [x, Type.constant(x.shape, zero=call["value"] == 0)], dims)


@rule("flip", "roll")
def reorder(call: Call) -> Type:
    return _mixed(call, [call["self"]], call["dims"] or range(call["self"].ndim))


@rule("tril", "triu")
def triangle(call: Call) -> Type:
    return _mixed(call, [call["self"]], [-2, -1])


@rule("diagonal")
def diagonal(call: Call) -> Type:
    x = call["self"]
    own = letters(x.ndim, [call["dim1"], call["dim2"]])
    return contract(call, [(x, own)], [*filter(str.islower, own), "N"], call.shapes[0], [(0,)])


@rule("diagonal_backward")
def diagonal_backward(call: Call) -> Type:
    own = letters(len(call.shapes[0]), [call["dim1"], call["dim2"]])
    return contract(call, [(call["grad_output"], [*filter(str.islower, own), "N"])], own, call.shapes[0], [(0,)])


@rule("view_as_complex")
def view_as_complex(call: Call) -> Type:
    return _selected(call["self"], -1)


@rule("view_as_real")
def view_as_real(call: Call) -> Type:
    return _with_dims(call["self"], (*call["self"].dims, whole(2)))


@rule("unfold")
def unfold(call: Call) -> Type:
    x = call["self"]
    own = letters(x.ndim, [call["dimension"]])
    return contract(call, [(x, own)], [*own, "N"], call.shapes[0], [(0,)])
