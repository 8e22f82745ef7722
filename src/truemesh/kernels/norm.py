"""Norms over the last dimension. On a CPU, torch's RMS norm is a dozen passes over the tokens, and keeps two copies."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from truemesh import _torch


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # The compiler and the checker, whose tensors are subclasses, know torch's own op.
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    if not (x.is_cpu and x.dtype.itemsize >= 4 and x.dtype == weight.dtype):
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    return _RmsNorm.apply(x, weight, eps)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """As layer norm's kernel gives it for a mean of 0, without that one's term for the mean."""
        (x, weight, scale), grad = ctx.saved_tensors, grad.contiguous()
        dx, dweight = _torch.layer_norm_backward(grad, x, scale, weight, ctx.needs_input_grad[1])
        return dx.add_((grad @ weight).unsqueeze(-1) * scale / x.shape[-1]), dweight, None


def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """torch's CPU kernel sums the weights' gradients in the input's dtype. In bfloat16 that loses most tokens."""
    if not (x.is_cpu and x.dtype == torch.bfloat16):
        return F.layer_norm(x, shape, weight, bias, eps)
    weight, bias = (None if each is None else each.float() for each in (weight, bias))
    return F.layer_norm(x.float(), shape, weight, bias, eps).to(x.dtype)
