"""A short causal convolution of each channel by itself, which starts anew at each packed document."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.kernels.places import DOCUMENT_STRIDE
from truemesh.kernels.precision import sum_dtype
from truemesh.spmd import register_signature


def convolve(x: Tensor, weight: Tensor, places: Tensor) -> Tensor:
    """`x` is [rows, tokens, channels]. `weight` is [channels, taps], and its last tap is the token's own."""
    return (_in_plain_ops if torch.compiler.is_compiling() else convolution)(x, weight, places)


def _in_plain_ops(x: Tensor, weight: Tensor, places: Tensor) -> Tensor:
    """For the compiler, which fuses them into one pass."""
    taps = _taps(weight)
    out = x * taps[0]
    for back, reaches in _steps_back(places, len(taps)):
        out = out + F.pad(x[:, :-back] * reaches, (0, 0, back, 0)) * taps[back]
    return out.to(x.dtype)


@torch.library.custom_op("truemesh::convolve", mutates_args=())
def convolution(x: Tensor, weight: Tensor, places: Tensor) -> Tensor:
    taps = _taps(weight)
    out = x * taps[0]
    for back, reaches in _steps_back(places, len(taps)):
        out[:, back:].addcmul_(x[:, :-back] * reaches, taps[back])
    return out.to(x.dtype).contiguous()


@torch.library.custom_op("truemesh::convolve_backward", mutates_args=())
def convolve_backward(grad: Tensor, x: Tensor, weight: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    taps = _taps(weight)
    dx, dtaps = grad * taps[0], torch.zeros_like(taps)
    dtaps[0] = (grad * x).sum((0, 1), dtype=taps.dtype)
    for back, reaches in _steps_back(places, len(taps)):
        later = grad[:, back:] * reaches
        dx[:, :-back].addcmul_(later, taps[back])
        dtaps[back] = later.mul_(x[:, :-back]).sum((0, 1), dtype=taps.dtype)
    return dx.to(x.dtype).contiguous(), dtaps.flip(0).T.to(weight.dtype).contiguous()


@convolution.register_fake
def _(x: Tensor, weight: Tensor, places: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@convolve_backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *convolve_backward(grad, *ctx.saved_tensors), None


convolution.register_autograd(_backward, setup_context=_save)
register_signature(convolution, "b T c, c K, b T -> b T c", backward=convolve_backward)


def _taps(weight: Tensor) -> Tensor:
    """[tokens back, channels], in the precision of sums."""
    return weight.T.flip(0).to(sum_dtype(weight.dtype)).contiguous()


def _steps_back(places: Tensor, taps: int) -> Iterator[tuple[int, Tensor]]:
    """Each distance, and for the tokens from there on, whether it stays within their document."""
    positions = (places % DOCUMENT_STRIDE).unsqueeze(-1)
    for back in range(1, min(taps, places.shape[1])):
        yield back, positions[:, back:] >= back
