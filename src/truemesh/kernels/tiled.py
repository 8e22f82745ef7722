"""Attention one tile at a time, on any device. Operands are [tokens of all rows, heads, width]."""

from typing import Any

from torch import Tensor

from truemesh._torch import attention as torch_attention
from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.tiles import Mask, Tile, keys_of_tiles, picked, plan_tiles, summed_back


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    flash = q.is_cpu and torch_attention.HAS_CPU_FLASH
    kernel = torch_attention.cpu_flash if flash else _plain_forward
    k, v = (picked(t, keys_of_tiles(mask.keys, q.device)) for t in (k, v))
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=sum_dtype(q.dtype))
    for tile in plan_tiles(mask, flash):
        masking = _masking(tile, mask, q, flash)
        results = kernel(tile.of_queries(q), tile.of_keys(k), tile.of_keys(v), scale=scale, **masking)
        for whole, part in zip((out, lse), results, strict=True):
            tile.of_queries(whole).copy_(part)
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    flash = q.is_cpu and torch_attention.HAS_CPU_FLASH
    kernel = torch_attention.cpu_flash_backward if flash else _plain_backward
    dq, count, tokens = q.new_empty(q.shape), len(k), keys_of_tiles(mask.keys, q.device)
    k, v = picked(k, tokens), picked(v, tokens)
    dk, dv = (t.new_zeros(t.shape, dtype=lse.dtype) for t in (k, v))
    for tile in plan_tiles(mask, flash):
        rows, keys = tile.of_queries, tile.of_keys
        masking = _masking(tile, mask, q, flash)
        parts = kernel(rows(grad), rows(q), keys(k), keys(v), rows(out), rows(lse), scale=scale, **masking)
        rows(dq).copy_(parts[0])
        keys(dk).add_(parts[1])
        keys(dv).add_(parts[2])
    return dq, summed_back(dk, tokens, count), summed_back(dv, tokens, count)


def _masking(tile: Tile, mask: Mask, like: Tensor, flash: bool) -> dict[str, Any]:
    """For the kernel: what to add to the scores, and whether it is to hide later keys by itself."""
    if flash and mask.causal and tile.is_plain_causal(mask.window):
        return {"mask": None, "causal": True}
    return {"mask": tile.mask(mask.window, like) if mask.causal else None}


def _widen(q: Tensor, *tensors: Tensor) -> list[Tensor]:
    """In the precision of sums, with a head for each query head."""
    return [t.repeat_interleave(q.shape[1] // t.shape[1], 1).to(sum_dtype(q.dtype)) for t in (q, *tensors)]


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = q @ k.mT * scale
    return scores if mask is None else scores + mask


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """For the devices and dtypes that have no flash kernel."""
    q, k, v = _widen(q, k, v)
    scores = _scores(q, k, mask, scale)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def _plain_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    groups = (k.shape[1], -1)
    q, k, v, out, grad = _widen(q, k, v, out, grad)
    weights = (_scores(q, k, mask, scale) - lse[..., None]).exp()
    dscores = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
    return dscores @ k, (dscores.mT @ q).unflatten(1, groups).sum(2), (weights.mT @ grad).unflatten(1, groups).sum(2)
