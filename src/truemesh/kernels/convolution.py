"""A short causal convolution of each channel by itself, which starts anew at each packed document."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.tiles import DOCUMENT_STRIDE
from truemesh.spmd import register_signature


@torch.library.custom_op("truemesh::convolve", mutates_args=())
def convolve(x: Tensor, weight: Tensor, places: Tensor) -> Tensor:
    """`x` is [rows, tokens, channels]. `weight` is [channels, taps], and its last tap is the token's own."""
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


@convolve.register_fake
def _(x: Tensor, weight: Tensor, places: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@convolve_backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


convolve.register_autograd(lambda ctx, grad: (*convolve_backward(grad, *ctx.saved_tensors), None), setup_context=_save)
register_signature(convolve, "b T c, c K, b T -> b T c", backward=convolve_backward)


def _taps(weight: Tensor) -> Tensor:
    """[tokens back, channels], in the precision of sums."""
    return weight.T.flip(0).to(sum_dtype(weight.dtype)).contiguous()


def _steps_back(places: Tensor, taps: int) -> Iterator[tuple[int, Tensor]]:
    """Each distance, and for the tokens from there on, whether it stays within their document."""
    positions = (places % DOCUMENT_STRIDE).unsqueeze(-1)
    for back in range(1, min(taps, places.shape[1])):
        yield back, positions[:, back:] >= back
