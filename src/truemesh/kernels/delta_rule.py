"""The gated delta rule. For each head, from a state S of zeros at the start of each packed document:

    S = exp(decay) * S
    S = S + k (beta * (v - k S))
    out = q S

Only the inputs are kept for the backward.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from truemesh.console import warn
from truemesh.kernels import delta_chunks
from truemesh.kernels.places import DOCUMENT_STRIDE, is_first, on_host
from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.tiles import document_bounds
from truemesh.spmd import compat, register_signature


@torch.library.custom_op("truemesh::delta_rule", mutates_args=())
def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor, kernels: str) -> Tensor:
    """`q`, `k` and `v` are [rows, tokens, heads, width]; `q` and `k` may have fewer heads, each serving adjacent ones.

    `decay` and `beta` are [rows, tokens, heads]. `kernels` is a value of the recipe's `train.kernels`.
    """
    forward, (q, k) = _differentiable(v, kernels) or delta_chunks.forward, _for_each_head(q, k, v)
    return forward(q, k, v, decay, beta, places).to(v.dtype).contiguous()


@torch.library.custom_op("truemesh::delta_rule_backward", mutates_args=())
def delta_rule_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor, kernels: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = [*_for_each_head(q, k, v), v, decay, beta]
    if forward := _differentiable(v, kernels):
        grads = _by_autograd(forward, grad, inputs, places)
    else:
        grads = delta_chunks.backward(grad, *inputs, places=places)
    if q.shape[2] != v.shape[2]:
        grads[:2] = (each.unflatten(2, (q.shape[2], -1)).sum(3) for each in grads[:2])
    dq, dk, dv, ddecay, dbeta = (
        each.to(like.dtype).contiguous() for each, like in zip(grads, (q, k, v, decay, beta), strict=True)
    )
    return dq, dk, dv, ddecay, dbeta


@delta_rule.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape)


@delta_rule_backward.register_fake
def _(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(t.new_empty(t.shape) for t in inputs[:5])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.kernels = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *delta_rule_backward(grad, *ctx.saved_tensors, ctx.kernels), None, None


delta_rule.register_autograd(_backward, setup_context=_save)
register_signature(delta_rule, "b T h K, b T h K, b T h V, b T h, b T h, b T -> b T h V", backward=delta_rule_backward)


def _for_each_head(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [t if t.shape[2] == v.shape[2] else t.repeat_interleave(v.shape[2] // t.shape[2], 2) for t in (q, k)]


def _differentiable(v: Tensor, kernels: str) -> Callable[..., Tensor] | None:
    """The implementation to use, if it is one whose backward comes from autograd."""
    if kernels == "reference":
        return _recurrent
    return _fused if kernels == "auto" and _suits_fused(v) and _fused_works(v.device, v.dtype) else None


def _recurrent(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor) -> Tensor:
    q, k, v, decay, beta = (t.to(sum_dtype(v.dtype)) for t in (q, k, v, decay, beta))
    kept = decay.exp() * ~is_first(places).unsqueeze(-1)
    state, outs = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for query, key, value, keep, rate in zip(*(t.unbind(1) for t in (q, k, v, kept, beta)), strict=True):
        state = state * keep[..., None, None]
        error = value - torch.einsum("bhk,bhkv->bhv", key, state)
        state = state + torch.einsum("bhk,bhv->bhkv", key, rate[..., None] * error)
        outs.append(torch.einsum("bhk,bhkv->bhv", query, state))
    return torch.stack(outs, 1)


def _suits_fused(v: Tensor) -> bool:
    return v.is_cuda and v.dtype == torch.bfloat16


@functools.cache
def _fused_kernel() -> Any:
    """flash-linear-attention's, if that is installed."""
    try:
        return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    except ImportError:
        return None


@functools.cache
def _fused_works(device: torch.device, dtype: torch.dtype) -> bool:
    """With some versions of Triton its backward is wrong or raises, so it is tried once against ours."""
    if _fused_kernel() is None:
        return False
    draw = torch.Generator().manual_seed(0)
    q, k, v, grad = F.normalize(torch.randn(4, 1, 200, 2, 128, generator=draw), dim=-1).to(device, dtype)
    decay, beta = torch.rand(2, 1, 200, 2, generator=draw).to(device)
    inputs, index = [q, k, v, -decay / 10, beta.to(dtype)], torch.arange(200, device=device)[None]
    places = index // 130 * DOCUMENT_STRIDE + index % 130
    try:
        pairs = zip(
            _by_autograd(_fused, grad, inputs, places), delta_chunks.backward(grad, *inputs, places=places), strict=True
        )
        fault = (
            "" if all((got - right).norm() < 0.05 * right.norm() for got, right in pairs) else "gives wrong gradients"
        )
    except Exception as error:
        fault = f"fails ({error})"
    if fault:
        warn(f"flash-linear-attention {fault} here, so the delta rule runs in PyTorch.")
    return not fault


@functools.cache
def _parameters_of(kernel: Any) -> list[str]:
    return list(inspect.signature(kernel).parameters)


def _by_autograd(forward: Callable[..., Tensor], grad: Tensor, inputs: list[Tensor], places: Tensor) -> list[Tensor]:
    # Hooks of its own, or what it saves would go to those of a recomputed block around it.
    with compat.autograd_inside_an_op(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        inputs = [t.detach().requires_grad_() for t in inputs]
        out = forward(*inputs, places)
        return list(torch.autograd.grad(out, inputs, grad.to(out.dtype)))


def _fused(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor) -> Tensor:
    kernel, known = _fused_kernel(), on_host(places)
    bounds = {"cu_seqlens": document_bounds(known, places.device)}
    if "cu_seqlens_cpu" in _parameters_of(kernel):  # without it, the kernel waits to read them back
        bounds["cu_seqlens_cpu"] = document_bounds(known, torch.device("cpu"))
    joined = (t.flatten(0, 1).unsqueeze(0) for t in (q, k, v, decay, beta))
    return kernel(*joined, scale=1.0, **bounds)[0].view(v.shape)
