"""Attention over whole rows in cuDNN's kernel, which uses Hopper's own instructions. Operands are as in `flash`.

torch has an op for packed documents too, but that builds cuDNN's graph again in every call.
"""

import torch
from torch import Tensor

from truemesh._torch import attention as torch_attention
from truemesh.kernels.branches import documents
from truemesh.kernels.tiles import Mask

# Other lengths depend on the version of cuDNN.
_TILE = 128


def widest_head(generation: int) -> int:
    """Before Hopper it has no lead over the flash kernel. After it, wider heads depend on the version of cuDNN."""
    return 0 if generation < 9 else 256 if generation == 9 else 128


def suits(mask: Mask) -> bool:
    """Whether each row is one document, under a plain causal mask."""
    if torch.are_deterministic_algorithms_enabled():  # which only the flash kernel's backward heeds
        return False
    rows, tokens = mask.keys.shape
    is_plain = mask.causal and mask.window is None and mask.queries == mask.keys
    return is_plain and tokens % _TILE == 0 and len(documents(mask.keys).starts) == rows


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = torch_attention.cudnn_attention(*_by_row(mask, q, k, v), scale=scale)
    return _by_token(out), _by_token(lse)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    grads = torch_attention.cudnn_attention_backward(*_by_row(mask, grad, q, k, v, out, lse), scale=scale)
    dq, dk, dv = map(_by_token, grads)
    return dq, dk, dv


def _by_row(mask: Mask, *tensors: Tensor) -> list[Tensor]:
    """[tokens of all rows, heads, ...] -> [rows, heads, tokens, ...]"""
    return [t.unflatten(0, mask.keys.shape).transpose(1, 2) for t in tensors]


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).contiguous()
