"""Attention on a CPU, in its flash kernel, one tile at a time. Operands are [tokens of all rows, heads, width]."""

from typing import Any

from torch import Tensor

from truemesh._torch import attention as torch_attention
from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.tiles import Mask, Tile, keys_of_tiles, picked, plan_tiles, summed_back


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    kernel = torch_attention.cpu_flash
    k, v = (picked(t, keys_of_tiles(mask.keys, q.device)) for t in (k, v))
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=sum_dtype(q.dtype))
    for tile in plan_tiles(mask):
        masking = _masking(tile, mask, q)
        results = kernel(tile.of_queries(q), tile.of_keys(k), tile.of_keys(v), scale=scale, **masking)
        for whole, part in zip((out, lse), results, strict=True):
            tile.of_queries(whole).copy_(part)
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = torch_attention.cpu_flash_backward
    dq, count, tokens = q.new_empty(q.shape), len(k), keys_of_tiles(mask.keys, q.device)
    k, v = picked(k, tokens), picked(v, tokens)
    dk, dv = (t.new_zeros(t.shape, dtype=lse.dtype) for t in (k, v))
    for tile in plan_tiles(mask):
        rows, keys = tile.of_queries, tile.of_keys
        masking = _masking(tile, mask, q)
        parts = kernel(rows(grad), rows(q), keys(k), keys(v), rows(out), rows(lse), scale=scale, **masking)
        rows(dq).copy_(parts[0])
        keys(dk).add_(parts[1])
        keys(dv).add_(parts[2])
    return dq, summed_back(dk, tokens, count), summed_back(dv, tokens, count)


def _masking(tile: Tile, mask: Mask, like: Tensor) -> dict[str, Any]:
    """For the kernel: what to add to the scores, and whether it is to hide later keys by itself."""
    if mask.causal and tile.is_plain_causal(mask.window):
        return {"mask": None, "causal": True}
    return {"mask": tile.mask(mask.window, like) if mask.causal else None}
