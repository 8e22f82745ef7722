"""Attention within packed documents.

It is a custom op so that the compiler sees fixed shapes while the document boundaries change from batch to batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh import _torch
from truemesh.kernels.attention_choice import kernel_for
from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.tiles import Mask
from truemesh.spmd import register_signature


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

    The places are [rows, tokens] (see `places`). With a `window`, a query sees that many keys, its own included.
    `sinks` has a score for each head, which takes part in the softmax and has no value. `kernel` stands in for
    `attention`.
    """
    scale, widths = scale or q.shape[-1] ** -0.5, (q.shape[-1], v.shape[-1])
    # The flash kernels need keys and values of one width.
    q, k, v = (t if t.shape[-1] == max(widths) else F.pad(t, (0, max(widths) - t.shape[-1])) for t in (q, k, v))
    kernel = attention if kernel is None else kernel  # torch 2.11 cannot trace the truth of a partial
    out = kernel(q, k, v, query_places, key_places, sinks, window, causal, scale)[0]
    return out if widths[1] == max(widths) else out[..., : widths[1]]


@_torch.custom_op("truemesh::attention", mutates_args=())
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
    (queries, keys, values), mask = _flat(q, k, v), Mask.of(query_places, key_places, window, causal)
    results = kernel_for(queries, keys, mask).forward(queries, keys, values, mask, scale)
    out, lse = (t.unflatten(0, q.shape[:2]) for t in results)
    if sinks is None:
        return out, lse
    # The backward kernels rebuild the weights from the logsumexp, so they need not know of the sinks.
    total = torch.logaddexp(lse, sinks.to(lse.dtype))
    return out.mul_((lse - total).exp_().unsqueeze(-1)), total


@_torch.custom_op("truemesh::attention_backward", mutates_args=())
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
    grad, queries, keys, values, out, lse = _flat(grad, q, k, v, out, lse)
    mask = Mask.of(query_places, key_places, window, causal)
    dq, dk, dv = kernel_for(queries, keys, mask).backward(grad, queries, keys, values, out, lse, mask, scale)
    return dq.view(q.shape), dk.to(k.dtype).view(k.shape), dv.to(v.dtype).view(v.shape)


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
