"""Attention in one call of a GPU's flash kernel. Operands are [tokens of all rows, heads, width]."""

from torch import Tensor

from truemesh import _torch
from truemesh.kernels.tiles import Mask, plan_varlen


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    plan = plan_varlen(mask, q.device)
    return _torch.gpu_flash(q, _picked(k, plan), _picked(v, plan), plan, scale)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    plan = plan_varlen(mask, q.device)
    dq, dk, dv = _torch.gpu_flash_backward(grad, q, _picked(k, plan), _picked(v, plan), out, lse, plan, scale)
    if plan.keys is not None:
        dk, dv = (t.new_zeros(k.shape).index_add_(0, plan.keys, t) for t in (dk, dv))
    return dq, dk, dv


def _picked(x: Tensor, plan: _torch.VarlenPlan) -> Tensor:
    return x if plan.keys is None else x.index_select(0, plan.keys)
