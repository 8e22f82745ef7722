"""Attention in one call of a GPU's flash kernel. Operands are [tokens of all rows, heads, width]."""

import functools

import torch
from torch import Tensor

from truemesh.console import warn
from truemesh.kernels import tiled
from truemesh.kernels.places import DOCUMENT_STRIDE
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


@functools.cache
def is_sound(device: torch.device, dtype: torch.dtype) -> bool:
    """Builds differ in which corner a causal mask starts from, and in having windows, so it is tried once."""
    index = torch.arange(96)[None]
    places = index // 70 * DOCUMENT_STRIDE + index % 70
    grad, q, k, v = torch.randn(4, 96, 4, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    operands, grad, fault = (q[40:], k[:, :2].contiguous(), v[:, :2].contiguous()), grad[40:], ""
    try:
        for window in (None, 9):
            options = Sight.of(places[:, 40:], places, window), 0.125
            results = tiled.forward(*operands, *options)
            right = (*results, *tiled.backward(grad, *operands, *results, *options))
            got = (*forward(*operands, *options), *backward(grad, *operands, *results, *options))
            if not all((a - b).norm() < 0.05 * b.norm() for a, b in zip(got, right, strict=True)):
                fault = "gives wrong results"
    except RuntimeError as error:
        fault = f"fails ({error})"
    if fault:
        warn(f"torch's flash attention {fault} on this GPU, so attention runs as plain matmuls, which is much slower.")
    return not fault
