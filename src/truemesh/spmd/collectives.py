"""Collectives that state the type they take and the type they return."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from truemesh import _torch
from truemesh.spmd import direct
from truemesh.spmd.mesh import Axis, group_of
from truemesh.spmd.types import I, P, S, Sharding, dual, normalised


def redistribute(x: Tensor, axis: Axis, src: Sharding, dst: Sharding) -> Tensor:
    """Turn `x`, which is `src` on `axis`, into the same whole value as `dst`.

    The backward is `redistribute(grad, axis, dual(dst), dual(src))`. On an axis of one rank this returns `x`.
    """
    src, dst = normalised(src, x.shape), normalised(dst, x.shape)
    if axis.size == 1 or src == dst:
        if axis.checker is not None:
            axis.checker.expect(x, {axis: src}, f"The input of redistribute({axis.name}, {src}, {dst})")
        return x
    if isinstance(dst, S) and x.shape[dst.dim] % axis.size:
        raise ValueError(
            f"cannot split dimension {dst.dim}, of size {x.shape[dst.dim]}, over the {axis.size} ranks of {axis.name}"
        )
    return _Redistribute.apply(x, axis, src, dst)


def maximum(x: Tensor, axis: Axis, dim: int) -> Tensor:
    """The maximum over `dim`, which is split over `axis`. Keeps the dimension, and carries no gradient."""
    if axis.size == 1:
        return x.detach().amax(dim, keepdim=True)

    def run() -> Tensor:
        return _torch.all_reduce(x.detach().amax(dim, keepdim=True), "max", group_of(axis))

    return run() if axis.checker is None else axis.checker.maximum(x, axis, dim % x.ndim, run)


def own_maximum(x: Tensor, axis: Axis) -> Tensor:
    """Of all that this rank has of `x`, for `overall_maximum` to complete. No sharding type describes it."""
    return x.detach().amax() if axis.checker is None else axis.checker.untyped(x, axis, lambda: x.detach().amax())


def overall_maximum(x: Tensor, axis: Axis) -> Tensor:
    """Of each element, over the ranks."""

    def run() -> Tensor:
        return _torch.all_reduce(x, "max", group_of(axis)) if axis.size > 1 else x

    return run() if axis.checker is None else axis.checker.untyped(x, axis, run)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, src: Sharding, dst: Sharding) -> Tensor:
        ctx.axis, ctx.src, ctx.dst = axis, src, dst
        if axis.checker is None:
            return _move(x, axis, src, dst)
        return axis.checker.collective(x, axis, src, dst, lambda: _move(x, axis, src, dst))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Redistribute.apply(grad, ctx.axis, dual(ctx.dst), dual(ctx.src)), None, None, None


def _move(x: Tensor, axis: Axis, src: Sharding, dst: Sharding) -> Tensor:
    if isinstance(src, S):
        if isinstance(dst, S):
            even = [len(x) // axis.size if dst.dim == 0 else len(x)] * axis.size
            received = _torch.all_to_all(_stack_slices(x, dst.dim, axis.size), even, even, group_of(axis))
            return _join_slices(received, src.dim, axis.size)
        if dst is P:
            length = x.shape[src.dim]
            around = (axis.rank * length, (axis.size - 1 - axis.rank) * length)
            return F.pad(x, (0, 0) * (x.ndim - 1 - src.dim) + around)
        return _join_slices(_all_gather(x, axis), src.dim, axis.size)
    if src is P:
        if isinstance(dst, S):
            return _reduce_scatter(_stack_slices(x, dst.dim, axis.size), axis)
        return _torch.all_reduce(x, "sum", group_of(axis))
    if isinstance(dst, S):
        length = x.shape[dst.dim] // axis.size
        # A copy, so that the slice does not keep the whole alive.
        return x.narrow(dst.dim, axis.rank * length, length).clone(memory_format=torch.contiguous_format)
    if dst is P:
        return x.clone() if axis.rank == 0 else torch.zeros_like(x)
    return x.view_as(x)


def _all_gather(x: Tensor, axis: Axis) -> Tensor:
    if not direct.suits(x, axis.size):
        return _torch.all_gather(x, axis.size, group_of(axis))
    whole = x.new_empty(axis.size * len(x), *x.shape[1:])
    return direct.all_gather(whole, x.contiguous(), _torch.group_named(group_of(axis)))


def _reduce_scatter(x: Tensor, axis: Axis) -> Tensor:
    if not direct.suits(x, axis.size):
        return _torch.reduce_scatter(x, axis.size, group_of(axis))
    return direct.summed_part(x, group_of(axis))


def _stack_slices(x: Tensor, dim: int, count: int) -> Tensor:
    """Lay the `count` slices of `dim` along dimension 0, the only one that collectives split."""
    return x if dim == 0 else x.unflatten(dim, (count, x.shape[dim] // count)).movedim(dim, 0).flatten(0, 1)


def _join_slices(x: Tensor, dim: int, count: int) -> Tensor:
    return x if dim == 0 else x.unflatten(0, (count, x.shape[0] // count)).movedim(0, dim).flatten(dim, dim + 1)


def pass_on(source: Tensor | None, target: Tensor | None, axis: Axis, sender: int, receiver: int) -> None:
    """Copy the sender's `source` into the receiver's `target`. Each gives None for what it lacks. No gradient."""
    if source is not None and target is not None:  # one rank is both, or the checker plays all
        target.copy_(source)
    elif source is not None:
        dist.send(source.contiguous(), group=_torch.group_named(group_of(axis)), group_dst=receiver)
    elif target is not None:
        dist.recv(target, group=_torch.group_named(group_of(axis)), group_src=sender)


def sum_at(term: Tensor | None, total: Tensor | None, axis: Axis, sender: int, receiver: int) -> None:
    """Of a sum that has terms on two ranks alone: add the sender's `term` into the receiver's `total`."""
    received = None if total is None else torch.empty_like(total)
    pass_on(term, received, axis, sender, receiver)
    if total is not None and received is not None:
        total.add_(received)
        if axis.checker is not None:
            axis.checker.retype(total, axis, P, I)
