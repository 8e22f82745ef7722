"""Mamba-2's selective scan. For each head, from a state S of zeros at the start of each packed document:

    S = exp(decay) * S + x B'
    out = S C

A branch (see `branches`) starts from its trunk's state. Only the inputs are kept for the backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truemesh import _torch
from truemesh.devices import is_gpu
from truemesh.kernels import cpu_scan, delta_fla, mamba_chunks
from truemesh.kernels.gradients import by_autograd
from truemesh.kernels.stepping import token_by_token
from truemesh.spmd import register_signature

# A power of two, which rounds nothing. Its square is far below any precision, and well within bfloat16's range.
_KEY_SCALE = 2.0**-30


@_torch.custom_op("truemesh::selective_scan", mutates_args=())
def selective_scan(x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor, kernels: str) -> Tensor:
    """`x` is [rows, tokens, groups, heads of a group, width], and `decay` is that without the width.

    `B` and `C` are [rows, tokens, groups, state size]. `kernels` is a value of the recipe's `train.kernels`.
    """
    if kernels == "auto" and cpu_scan.suits(*(operands := _as_delta_rule(x, decay, B, C, places))):
        return cpu_scan.forward(*operands).view(x.shape)
    forward = _differentiable(x, B, places, kernels) or mamba_chunks.forward
    return forward(x, decay, B, C, places).to(x.dtype).contiguous()


@_torch.custom_op("truemesh::selective_scan_backward", mutates_args=())
def selective_scan_backward(
    grad: Tensor, x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor, kernels: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = [x, decay, B, C]
    if forward := _differentiable(x, B, places, kernels):
        grads = by_autograd(forward, grad, inputs, places)
    elif kernels == "auto" and cpu_scan.suits(*(operands := _as_delta_rule(x, decay, B, C, places))):
        dC, dB, dx, ddecay = cpu_scan.backward(grad.flatten(2, 3), *operands)
        grads = [dx.view(x.shape), ddecay.view(decay.shape), dB, dC]
    else:
        grads = mamba_chunks.backward(grad, x, decay, B, C, places)
    dx, ddecay, dB, dC = (each.to(like.dtype).contiguous() for each, like in zip(grads, inputs, strict=True))
    return dx, ddecay, dB, dC


@selective_scan.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@selective_scan_backward.register_fake
def _(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(t.new_empty(t.shape) for t in inputs[:4])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.kernels = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *selective_scan_backward(grad, *ctx.saved_tensors, ctx.kernels), None, None


selective_scan.register_autograd(_backward, setup_context=_save)
register_signature(
    selective_scan, "b T g h P, b T g h, b T g N, b T g N, b T -> b T g h P", backward=selective_scan_backward
)


def _differentiable(x: Tensor, B: Tensor, places: Tensor, kernels: str) -> Callable[..., Tensor] | None:
    """The implementation to use, if it is one whose backward comes from autograd."""
    if kernels == "reference":
        return _recurrent
    wanted = kernels == "auto" and is_gpu(x.device)
    return _in_fla if wanted and delta_fla.takes(B, x.flatten(2, 3), places, "Mamba-2's scan") else None


def _in_fla(x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor) -> Tensor:
    """What the delta rule erases goes with the square of its keys. So with tiny keys it only writes, as this scan does.

    fla's kernel for the scan itself refuses an H100 before Triton 3.7.1, and makes the host wait.
    """
    q, k, v, decay, *_ = _as_delta_rule(x, decay, B * _KEY_SCALE, C / _KEY_SCALE, places)
    return delta_fla.forward(q, k, v, decay, v.new_ones(decay.shape), places).view(x.shape)


def _as_delta_rule(x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor) -> tuple[Any, ...]:
    """Queries, keys, values and decays, without a `beta`."""
    return C, B, x.flatten(2, 3), decay.flatten(2, 3), None, places


def step(state: Tensor, x: Tensor, decay: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the next state, for one token of each row: the operands have no dimension of tokens.

    `state` is [rows, groups, heads of a group, width, state size], in the precision of sums.
    """
    decay, B, C = (t.to(state.dtype) for t in (decay, B, C))
    state = torch.addcmul(state * decay.exp()[..., None, None], x.unsqueeze(-1), B[:, :, None, None])
    return (state.flatten(2, 3) @ C.unsqueeze(-1)).view(x.shape).to(x.dtype), state


@torch.no_grad()
def final_states(x: Tensor, decay: Tensor, B: Tensor, places: Tensor, kernels: str) -> Tensor:
    """The state after each document of the flattened rows, padding included, as `step` takes it."""
    if kernels == "reference":
        return _recurrent(x, decay, B, B, places, wants_states=True)
    return mamba_chunks.final_states(x, decay, B, places)


def _recurrent(x: Tensor, decay: Tensor, B: Tensor, C: Tensor, places: Tensor, wants_states: bool = False) -> Tensor:
    return token_by_token(step, (*x.shape[2:], B.shape[3]), (x, decay, B, C), places, wants_states)
