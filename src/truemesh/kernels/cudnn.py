"""Attention in one call of cuDNN's kernel, which uses Hopper's own instructions. Operands are as in `flash`."""

import functools

import numpy as np
import torch
from torch import Tensor

from truemesh.devices import send
from truemesh.kernels.places import DOCUMENT_STRIDE, HostPlaces
from truemesh.kernels.tiles import Sight
from truemesh.spmd import compat

# torch's op refuses a longest document of 128 tokens or fewer.
_LEAST_LONGEST = 256


def suits(sight: Sight) -> bool:
    """Through torch it has no window, and its causal mask starts from the first key, which is wrong under cp."""
    return sight.window is None and sight.queries == sight.keys


def forward(q: Tensor, k: Tensor, v: Tensor, sight: Sight, scale: float) -> tuple[Tensor, Tensor]:
    return compat.cudnn_attention(q, k, v, *_plan(sight.keys, q.device), sight.causal, scale)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, sight: Sight, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    return compat.cudnn_attention_backward(grad, q, k, v, out, lse, *_plan(sight.keys, q.device), sight.causal, scale)


@functools.lru_cache(maxsize=64)
def _plan(places: HostPlaces, device: torch.device) -> tuple[Tensor, int]:
    """cu_seqlens, and a length that no document exceeds.

    cuDNN builds a kernel for each number of documents and each such length, so both are rounded up to a power of two.
    """
    flat = places.flattened()
    starts = np.flatnonzero(flat % DOCUMENT_STRIDE == 0)
    bounds = np.full(_rounded_up(len(starts)) + 1, len(flat), np.int32)
    bounds[: len(starts)] = starts
    return send(torch.from_numpy(bounds), device), max(_LEAST_LONGEST, _rounded_up(int(np.diff(bounds).max())))


def _rounded_up(count: int) -> int:
    return 1 << (count - 1).bit_length()
