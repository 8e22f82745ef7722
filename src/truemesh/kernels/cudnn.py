"""Attention over whole rows in cuDNN's kernel, which uses Hopper's own instructions. Operands are as in `flash`.

torch has an op for packed documents too, but that builds cuDNN's graph again in every call.
"""

import functools

from torch import Tensor

from truemesh.kernels.places import DOCUMENT_STRIDE
from truemesh.kernels.tiles import Sight
from truemesh.spmd import compat

# Wider heads and other lengths depend on the version of cuDNN.
WIDEST_HEAD, _TILE = 128, 128


@functools.lru_cache(maxsize=64)
def suits(sight: Sight) -> bool:
    """Whether each row is one document, under a plain causal mask."""
    rows, tokens = sight.keys.shape
    is_plain = sight.causal and sight.window is None and sight.queries == sight.keys
    return is_plain and tokens % _TILE == 0 and (sight.keys.flattened() % DOCUMENT_STRIDE == 0).sum() == rows


def forward(q: Tensor, k: Tensor, v: Tensor, sight: Sight, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = compat.cudnn_attention(*_by_row(sight, q, k, v), scale=scale)
    return _by_token(out), _by_token(lse)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, sight: Sight, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = map(_by_token, compat.cudnn_attention_backward(*_by_row(sight, grad, q, k, v, out, lse), scale=scale))
    return dq, dk, dv


def _by_row(sight: Sight, *tensors: Tensor) -> list[Tensor]:
    """[tokens of all rows, heads, ...] -> [rows, heads, tokens, ...]"""
    return [t.unflatten(0, sight.keys.shape).transpose(1, 2) for t in tensors]


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).contiguous()
