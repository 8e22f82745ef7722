"""Attention in one call of a GPU's flash kernel. Operands are [tokens of all rows, heads, width]."""

from torch import Tensor

from truemesh._torch import attention as torch_attention
from truemesh.kernels.branches import has_branches
from truemesh.kernels.tiles import Mask, picked, plan_varlen, summed_back


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    plan = plan_varlen(mask, q.device)
    return torch_attention.gpu_flash(q, picked(k, plan.keys), picked(v, plan.keys), plan, scale)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    plan = plan_varlen(mask, q.device)
    keys = plan.keys
    dq, dk, dv = torch_attention.gpu_flash_backward(grad, q, picked(k, keys), picked(v, keys), out, lse, plan, scale)
    # Without branches a key has at most the two terms of cp's chunks, which need no wider sum.
    dtype = lse.dtype if has_branches(mask.keys) else k.dtype
    return dq, summed_back(dk.to(dtype), keys, len(k)), summed_back(dv.to(dtype), keys, len(v))
