"""Mamba-2's selective scan. For each head, from a state S of zeros at the start of each packed document:

    S = exp(decay) * S + x B'
    out = S C

Only the inputs are kept for the backward.
"""

from typing import Any

import torch
from torch import Tensor

from truemesh.devices import is_gpu
from truemesh.kernels import mamba_chunks
from truemesh.kernels.gradients import by_autograd
from truemesh.kernels.places import is_first
from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.trials import report_slow_path
from truemesh.spmd import register_signature


@torch.library.custom_op("truemesh::selective_scan", mutates_args=())
def selective_scan(x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor, kernels: str) -> Tensor:
    """`x` is [rows, tokens, groups, heads of a group, width], and `decay` is that without the width.

    `B` and `C` are [rows, tokens, groups, state size]. `kernels` is a value of the recipe's `train.kernels`.
    """
    if kernels == "auto" and is_gpu(x.device):
        report_slow_path(
            "Mamba-2's scan runs as plain matmuls, which is slower than a fused kernel: truemesh has none."
        )
    forward = _recurrent if kernels == "reference" else mamba_chunks.forward
    return forward(x, decay, B, C, places).to(x.dtype).contiguous()


@torch.library.custom_op("truemesh::selective_scan_backward", mutates_args=())
def selective_scan_backward(
    grad: Tensor, x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor, kernels: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = [x, decay, B, C]
    if kernels == "reference":
        grads = by_autograd(_recurrent, grad, inputs, places)
    else:
        grads = mamba_chunks.backward(grad, x, decay, B, C, places)
    dx, ddecay, dB, dC = (each.to(like.dtype).contiguous() for each, like in zip(grads, inputs, strict=True))
    return dx, ddecay, dB, dC


@selective_scan.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@selective_scan_backward.register_fake
def _(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(t.new_empty(t.shape) for t in inputs[:4])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.kernels = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *selective_scan_backward(grad, *ctx.saved_tensors, ctx.kernels), None, None


selective_scan.register_autograd(_backward, setup_context=_save)
register_signature(
    selective_scan, "b T g h P, b T g h, b T g N, b T g N, b T -> b T g h P", backward=selective_scan_backward
)


def _recurrent(x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor) -> Tensor:
    x, decay, B, C = (t.to(sum_dtype(x.dtype)) for t in (x, decay, B, C))
    kept = decay.exp() * ~is_first(places)[..., None, None]
    state, outs = x.new_zeros(len(x), *x.shape[2:], B.shape[-1]), []
    for value, keep, write, read in zip(*(t.unbind(1) for t in (x, kept, B, C)), strict=True):
        state = state * keep[..., None, None] + torch.einsum("bghp,bgn->bghpn", value, write)
        outs.append(torch.einsum("bghpn,bgn->bghp", state, read))
    return torch.stack(outs, 1)
