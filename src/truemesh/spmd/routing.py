"""Sending tokens to the experts that they chose, and bringing the results back. No token is dropped.

`dispatch` and `combine` are linear, and each is the other's backward. On an axis of one rank they only permute.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truemesh import _torch
from truemesh.spmd.mesh import Axis, group_of


class Route(NamedTuple):
    """Where each choice of each token goes. Code outside this module reads only `sizes`."""

    # The rows that each of this rank's experts gets, in the order in which they lie.
    sizes: Tensor
    # Two permutations, each followed by its inverse: of this rank's choices by expert, and of the rows that arrive,
    # from an order by sender to an order by expert. The second is absent on one rank.
    orders: tuple[Tensor, ...]
    # The rows for and from each rank.
    sent: tuple[int, ...]
    received: tuple[int, ...]
    shape: tuple[int, ...]
    axis: Axis


def plan_route(choices: Tensor, experts: int, axis: Axis) -> Route:
    """`choices` is [..., choices a token], and holds expert ids. Each rank of `axis` has an equal run of experts."""
    if experts % axis.size:
        raise ValueError(f"cannot split {experts} experts over the {axis.size} ranks of {axis.name}")
    if axis.checker is None:
        return _plan(choices, experts, axis)
    return axis.checker.plan_route(choices, axis, lambda: _plan(choices, experts, axis))


def dispatch(x: Tensor, route: Route) -> Tensor:
    """The rows [rows, features] for this rank's experts.

    `x` is [..., features], to send a token to each of its choices, or [..., choices a token, features].
    """
    if tuple(x.shape[:-1]) not in (route.shape[:-1], route.shape):
        raise ValueError(f"a tensor of shape {tuple(x.shape)} does not fit a route for choices of shape {route.shape}")
    return _Dispatch.apply(x, route)


def dispatch_during(work: Callable[[], Tensor], x: Tensor, route: Route) -> tuple[Tensor, Tensor]:
    """`dispatch(x, route)` and `work()`. The rows travel while the work runs, and so do their gradients."""
    if route.axis.size == 1 or route.axis.checker is not None:
        return dispatch(x, route), work()
    in_flight, ticket = _Depart.apply(x, route)
    result = work()
    return _Arrive.apply(in_flight, ticket, route), result


def combine(rows: Tensor, route: Route) -> Tensor:
    """For each token, the sum of the rows that were sent for it: [..., features]."""
    return _Combine.apply(rows, route)


def by_sender(work: Callable[..., Tensor], route: Route, *dispatched: Tensor) -> Tensor:
    """`work(sender, *rows, sizes)` on each rank's rows apart. Returns the results in the order of `dispatched`."""
    experts = torch.arange(len(route.sizes), device=route.sizes.device)
    chosen = experts.repeat_interleave(route.sizes, output_size=sum(route.received))
    apart = (each.index_select(0, route.orders[3]).split(route.received) for each in (chosen, *dispatched))
    results = [
        work(sender, *rows, (own[:, None] == experts).sum(0))
        for sender, (own, *rows) in enumerate(zip(*apart, strict=True))
    ]
    return torch.cat(results).index_select(0, route.orders[2])


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route) -> Tensor:
        _save(ctx, route)
        ctx.summed = x.ndim == len(route.shape)
        return _to_rows(x, route)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _to_tokens(grad, _saved(ctx), ctx.summed), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route) -> Tensor:
        _save(ctx, route)
        return _to_tokens(rows, route, summed=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _to_rows(grad, _saved(ctx)), None


class _Depart(torch.autograd.Function):
    """With `_Arrive`, a dispatch in two halves. Each half's backward is the other half of a `combine`.

    Gradients in flight have the shape of the rows that were sent, so they go back by way of a `ticket` of that shape.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route) -> tuple[Tensor, Tensor]:
        _save(ctx, route)
        ctx.summed, rows = x.ndim == len(route.shape), _by_expert(x, route)
        in_flight = _torch.start_all_to_all(rows, route.sent, route.received, group_of(route.axis))
        ctx.mark_non_differentiable(in_flight)
        ctx.set_materialize_grads(False)
        return in_flight, rows.new_empty(()).expand_as(rows)

    @staticmethod
    def backward(ctx: Any, _: Tensor, in_flight: Tensor) -> tuple[Tensor, None]:
        return _by_token(_torch.wait_for(in_flight), _saved(ctx), ctx.summed), None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in_flight: Tensor, ticket: Tensor, route: Route) -> Tensor:
        _save(ctx, route)
        return _torch.wait_for(in_flight).index_select(0, route.orders[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, _start_return(grad, _saved(ctx)), None


def _save(ctx: Any, route: Route) -> None:
    ctx.save_for_backward(route.sizes, *route.orders)
    ctx.rest = route.sent, route.received, route.shape, route.axis


def _saved(ctx: Any) -> Route:
    sizes, *orders = ctx.saved_tensors
    return Route(sizes, tuple(orders), *ctx.rest)


def _plan(choices: Tensor, experts: int, axis: Axis) -> Route:
    flat, shape = choices.flatten(), tuple(choices.shape)
    counts = flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat))
    if axis.size == 1:
        return Route(counts, _sorting(flat), (), (), shape, axis)

    local = experts // axis.size
    arriving = _torch.all_to_all(counts, [local] * axis.size, [local] * axis.size, group_of(axis))
    if axis.checker is None:
        # The one place where the host waits for the device.
        totals = torch.cat([counts, arriving]).view(-1, local).sum(1).tolist()
    else:  # fake tensors have no values, so the load is taken to be even, or to miss this rank
        totals = [len(range(rank, len(flat), axis.size)) for rank in range(axis.size)]
        totals += [0] * axis.size if axis.checker.starved else totals
    sent, received = tuple(totals[: axis.size]), tuple(totals[axis.size :])
    for total in totals:
        _torch.assume(total >= 0)
    ids = torch.arange(local, device=flat.device).repeat(axis.size)
    ids = ids.repeat_interleave(arriving, output_size=sum(received))
    return Route(arriving.view(-1, local).sum(0), (*_sorting(flat), *_sorting(ids)), sent, received, shape, axis)


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The stable order and its inverse. With both, every move is a gather, which needs no atomic sums on a GPU."""
    order = keys.argsort(stable=True)
    return order, torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


def _to_rows(x: Tensor, route: Route) -> Tensor:
    def run() -> Tensor:
        rows = _by_expert(x, route)
        if route.axis.size == 1:
            return rows
        arrived = _torch.all_to_all(rows, route.sent, route.received, group_of(route.axis))
        return arrived.index_select(0, route.orders[2])

    return run() if route.axis.checker is None else route.axis.checker.dispatch(x, route, run)


def _to_tokens(rows: Tensor, route: Route, summed: bool) -> Tensor:
    def run() -> Tensor:
        return _by_token(rows if route.axis.size == 1 else _torch.wait_for(_start_return(rows, route)), route, summed)

    return run() if route.axis.checker is None else route.axis.checker.combine(rows, route, summed, run)


def _by_expert(x: Tensor, route: Route) -> Tensor:
    order = route.orders[0] // route.shape[-1] if x.ndim == len(route.shape) else route.orders[0]
    return x.reshape(-1, x.shape[-1]).index_select(0, order)


def _by_token(own: Tensor, route: Route, summed: bool) -> Tensor:
    each = own.index_select(0, route.orders[1]).view(*route.shape, own.shape[-1])
    return each.sum(-2) if summed else each


def _start_return(rows: Tensor, route: Route) -> Tensor:
    by_sender = rows.index_select(0, route.orders[3])
    return _torch.start_all_to_all(by_sender, route.received, route.sent, group_of(route.axis))
