"""Attention within packed documents.

It is a custom op so that the compiler sees fixed shapes while the document boundaries change from batch to batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.tiles import Tile, plan_tiles
from truemesh.spmd import compat, register_signature


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_places: Tensor,
    key_places: Tensor,
    window: int | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    kernel: Callable[..., Sequence[Tensor]] | None = None,
) -> Tensor:
    """Operands are [rows, tokens, heads, width]; `k` and `v` may have fewer heads, each serving adjacent query heads.

    The places are [rows, tokens] (see `tiles`). With a `window`, a query sees that many keys, its own included.
    `sinks` has a score for each head, which takes part in the softmax and has no value. `kernel` stands in for
    `attention`.
    """
    scale, widths = scale or q.shape[-1] ** -0.5, (q.shape[-1], v.shape[-1])
    # The flash kernels need keys and values of one width.
    q, k, v = (t if t.shape[-1] == max(widths) else F.pad(t, (0, max(widths) - t.shape[-1])) for t in (q, k, v))
    out = (kernel or attention)(q, k, v, query_places, key_places, sinks, window, causal, scale)[0]
    return out if widths[1] == max(widths) else out[..., : widths[1]]


@torch.library.custom_op("truemesh::attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_places: Tensor,
    key_places: Tensor,
    sinks: Tensor | None,
    window: int | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output, and the logsumexp of each query's scores."""
    out, lse = _without_sinks(q, k, v, query_places, key_places, window, causal, scale)
    if sinks is None:
        return out, lse
    # The backward kernels rebuild the weights from the logsumexp, so they need not know of the sinks.
    total = torch.logaddexp(lse, sinks.to(lse.dtype))
    return out.mul_((lse - total).exp_().unsqueeze(-1)), total


def _without_sinks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_places: Tensor,
    key_places: Tensor,
    window: int | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    rows = q.shape[:2]
    bounds = _gpu_flash_bounds(q, k, v, query_places, key_places, window)
    q, k, v = _flat(q, k, v)
    if bounds is not None:
        out, lse = compat.gpu_flash(q, k, v, bounds, rows[1], causal, scale)
        return out.unflatten(0, rows), lse.unflatten(0, rows)

    flash = _has_cpu_flash(q)
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=sum_dtype(q.dtype))
    for tile in plan_tiles(query_places, key_places, window, flash, causal):
        kernel = compat.cpu_flash if flash else _plain_forward
        results = kernel(
            tile.of_queries(q), tile.of_keys(k), tile.of_keys(v), *_masking(tile, window, causal, q, flash), scale
        )
        for whole, part in zip((out, lse), results, strict=True):
            tile.of_queries(whole).copy_(part)
    return out.unflatten(0, rows), lse.unflatten(0, rows)


@torch.library.custom_op("truemesh::attention_backward", mutates_args=())
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    query_places: Tensor,
    key_places: Tensor,
    window: int | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    shapes = q.shape, k.shape, v.shape
    bounds = _gpu_flash_bounds(q, k, v, query_places, key_places, window)
    grad, q, k, v, out, lse = _flat(grad, q, k, v, out, lse)
    if bounds is not None:
        dq, dk, dv = compat.gpu_flash_backward(grad, q, k, v, out, lse, bounds, shapes[0][1], causal, scale)
    else:
        flash = _has_cpu_flash(q)
        dq = q.new_empty(q.shape)
        dk, dv = (t.new_zeros(t.shape, dtype=lse.dtype) for t in (k, v))
        for tile in plan_tiles(query_places, key_places, window, flash, causal):
            kernel = compat.cpu_flash_backward if flash else _plain_backward
            rows, keys = tile.of_queries, tile.of_keys
            masking = _masking(tile, window, causal, q, flash)
            parts = kernel(rows(grad), rows(q), keys(k), keys(v), rows(out), rows(lse), *masking, scale)
            rows(dq).copy_(parts[0])
            keys(dk).add_(parts[1])
            keys(dv).add_(parts[2])
    return dq.view(shapes[0]), dk.to(k.dtype).view(shapes[1]), dv.to(v.dtype).view(shapes[2])


@attention.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=sum_dtype(q.dtype))


@attention_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, query_places, key_places, sinks, *ctx.options = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(q, k, v, *output, query_places, key_places, sinks)


def gradient_of_sinks(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor | None:
    if sinks is None:
        return None
    return -((sinks - lse).exp() * (grad * out).sum(-1, dtype=lse.dtype)).sum((0, 1)).to(sinks.dtype)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, sinks = ctx.saved_tensors
    dsinks = gradient_of_sinks(grad, saved[3], saved[4], sinks)
    return *attention_backward(grad, *saved, *ctx.options), None, None, dsinks, None, None, None


attention.register_autograd(_backward, setup_context=_save)
register_signature(attention, "b t h D, b S h D, b S h D, b t, b S, h -> b t h D, b t h", backward=attention_backward)


def _flat(*tensors: Tensor) -> list[Tensor]:
    """Rows joined into one run of tokens. The flash kernels misread a last dimension that is not dense."""
    return [t.contiguous().flatten(0, 1) for t in tensors]


def _has_cpu_flash(q: Tensor) -> bool:
    return q.is_cpu and compat.HAS_CPU_FLASH


def _gpu_flash_bounds(
    q: Tensor, k: Tensor, v: Tensor, query_places: Tensor, key_places: Tensor, window: int | None
) -> Tensor | None:
    """Where the documents start and end, if one call of the GPU's flash kernel can do the whole batch."""
    if window is not None or query_places.shape != key_places.shape or not compat.has_gpu_flash(q, k, v):
        return None
    starts = (query_places.diff(prepend=query_places[:, :1]) != 1).flatten()
    return torch.cat([starts, starts.new_ones(1)]).nonzero().flatten().int()


def _masking(tile: Tile, window: int | None, causal: bool, like: Tensor, flash: bool) -> tuple[Tensor | None, bool]:
    """What to add to the scores, and whether the kernel is to hide later keys by itself."""
    if not causal or (flash and tile.is_plain_causal(window)):
        return None, causal
    return tile.mask(window, like), False


def _widen(q: Tensor, *tensors: Tensor) -> list[Tensor]:
    """In the precision of sums, with a head for each query head."""
    return [t.repeat_interleave(q.shape[1] // t.shape[1], 1).to(sum_dtype(q.dtype)) for t in (q, *tensors)]


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = q @ k.mT * scale
    return scores if mask is None else scores + mask


def _plain_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """For the devices and dtypes that have no flash kernel."""
    q, k, v = _widen(q, k, v)
    scores = _scores(q, k, mask, scale)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def _plain_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    groups = (k.shape[1], -1)
    q, k, v, out, grad = _widen(q, k, v, out, grad)
    weights = (_scores(q, k, mask, scale) - lse[..., None]).exp()
    dscores = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
    return dscores @ k, (dscores.mT @ q).unflatten(1, groups).sum(2), (weights.mT @ grad).unflatten(1, groups).sum(2)
