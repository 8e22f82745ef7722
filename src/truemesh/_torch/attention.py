"""torch's raw attention kernels. They return the logsumexp, so a custom op's backward needs no second forward."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from truemesh._torch import _aten

HAS_CPU_FLASH = hasattr(_aten, "_scaled_dot_product_flash_attention_for_cpu_backward")


def cpu_flash(*operands: Tensor, scale: float, mask: Tensor | None, causal: bool = False) -> tuple[Tensor, Tensor]:
    """The queries, keys and values are [documents, heads, tokens, width]."""
    return _aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, causal, attn_mask=mask, scale=scale)


def cpu_flash_backward(
    *operands: Tensor, scale: float, mask: Tensor | None, causal: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the result's gradient, the forward's operands, and its two results."""
    return _aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *operands, 0.0, causal, attn_mask=mask, scale=scale
    )


class VarlenPlan(NamedTuple):
    """Runs of queries, each with its own run of keys, whose last is the last query's own if attention is causal."""

    # Those of the runs of queries and of keys, and a length that no run of each exceeds.
    bounds: tuple[Tensor, Tensor, int, int]
    # Which keys make up those runs. None if that is all of them in order.
    keys: Tensor | None
    window: int | None
    causal: bool


def gpu_flash(q: Tensor, k: Tensor, v: Tensor, plan: VarlenPlan, scale: float) -> tuple[Tensor, Tensor]:
    """Tokens come before heads. `k` and `v` have only the plan's keys."""
    bounds, _, window, causal = plan
    out, lse, *_ = _aten._flash_attention_forward(q, k, v, *bounds, 0.0, causal, False, scale=scale, **_window(window))
    return out, lse.mT[_sequence_and_position(bounds[0], len(q))] if lse.ndim == 3 else lse.T.contiguous()


def gpu_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, plan: VarlenPlan, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    bounds, _, window, causal = plan
    if _pads_logsumexp(q.device, q.dtype):
        padded = lse.new_zeros(len(bounds[0]) - 1, lse.shape[1], bounds[2])
        padded.mT[_sequence_and_position(bounds[0], len(q))] = lse
    else:
        padded = lse.T.contiguous()
    random_state, unused = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
    return _aten._flash_attention_backward(
        grad, q, k, v, out, padded, *bounds, 0.0, causal, random_state, unused, scale=scale, **_window(window)
    )


def _window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


@functools.cache
def _pads_logsumexp(device: torch.device, dtype: torch.dtype) -> bool:
    """CUDA's kernel gives [heads, tokens]. Some of ROCm's give [sequences, heads, longest]."""
    x, bounds = torch.zeros(2, 1, 64, dtype=dtype, device=device), torch.arange(3, dtype=torch.int32, device=device)
    return _aten._flash_attention_forward(x, x, x, bounds, bounds, 1, 1, 0.0, True, False)[1].ndim == 3


def _sequence_and_position(bounds: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    token = torch.arange(tokens, device=bounds.device)
    sequence = torch.searchsorted(bounds.long(), token, right=True) - 1
    return sequence, token - bounds[sequence]


def cudnn_attention(*operands: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Causal. The queries, keys and values are [rows, heads, tokens, width]."""
    out, lse, *_ = _aten._scaled_dot_product_cudnn_attention(*operands, None, True, 0.0, True, scale=scale)
    return out, lse.flatten(2)


def cudnn_attention_backward(*operands: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Of the result's gradient, the forward's operands, and its two results."""
    *others, lse = operands
    seed, tokens = lse.new_empty((), dtype=torch.int64), lse.shape[2]
    return _aten._scaled_dot_product_cudnn_attention_backward(
        *others, lse.contiguous().unsqueeze(-1), seed, seed, None, None, None, tokens, tokens, 0.0, True, scale=scale
    )
