"""Attention in one call of a GPU's flash kernel. Operands are [tokens of all rows, heads, width]."""

from torch import Tensor

from truemesh.kernels.tiles import Sight, Stretches, plan_stretches
from truemesh.spmd import compat


def forward(q: Tensor, k: Tensor, v: Tensor, sight: Sight, scale: float) -> tuple[Tensor, Tensor]:
    plan = plan_stretches(sight, q.device)
    return compat.gpu_flash(q, _picked(k, plan), _picked(v, plan), _bounds(plan), sight.window, sight.causal, scale)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, sight: Sight, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    plan = plan_stretches(sight, q.device)
    keys, values = _picked(k, plan), _picked(v, plan)
    dq, dk, dv = compat.gpu_flash_backward(
        grad, q, keys, values, out, lse, _bounds(plan), sight.window, sight.causal, scale
    )
    if plan.keys is not None:
        dk, dv = (t.new_zeros(k.shape).index_add_(0, plan.keys, t) for t in (dk, dv))
    return dq, dk, dv


def _picked(x: Tensor, plan: Stretches) -> Tensor:
    return x if plan.keys is None else x.index_select(0, plan.keys)


def _bounds(plan: Stretches) -> tuple[Tensor, Tensor, int, int]:
    return plan.query_bounds, plan.key_bounds, *plan.longest
