"""The gated delta rule in the Triton kernels of flash-linear-attention (fla)."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.devices import send
from truemesh.kernels import delta_chunks
from truemesh.kernels.gradients import by_autograd
from truemesh.kernels.places import DOCUMENT_STRIDE, HostPlaces, on_host
from truemesh.kernels.trials import fault_in, report_slow_path

_CHUNK = 64
# The documents on which the trial compares it with plain code.
_TRIAL_LENGTHS = (130, 70)
# Why it cannot run, if it cannot, by device, dtype, heads and widths.
_FAULTS: dict[Any, str] = {}


def forward(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor) -> Tensor:
    """Differentiable. The operands are those of `delta_rule`."""
    joined = (t.flatten(0, 1).unsqueeze(0) for t in (q, k, v, decay, beta))
    plan = _plan(on_host(places), v.device)
    # With gradients the backward follows at once, so what it needs is kept and not made again.
    return _kernel()(*joined, scale=1.0, disable_recompute=torch.is_grad_enabled(), **plan)[0].view(v.shape)


def takes(k: Tensor, v: Tensor) -> bool:
    key = v.device, v.dtype, k.shape[2:], v.shape[2:]
    if key not in _FAULTS:
        _FAULTS[key] = _why_not(k, v)
    if _FAULTS[key]:
        report_slow_path(f"The delta rule runs in plain PyTorch, which is much slower: {_FAULTS[key]}.")
    return not _FAULTS[key]


@functools.cache
def _kernel() -> Any:
    return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


@functools.lru_cache(maxsize=64)
def _plan(places: HostPlaces, device: torch.device) -> dict[str, Any]:
    """fla would work these out itself, and wait for the device to do so."""
    flat = places.flattened()
    positions = flat % DOCUMENT_STRIDE
    bounds = torch.from_numpy(np.append(np.flatnonzero(positions == 0), len(flat)))
    # Of each chunk: its document, and its number within that.
    chunks = np.stack([np.cumsum(positions == 0) - 1, positions // _CHUNK], 1)[positions % _CHUNK == 0]
    return {
        "cu_seqlens": send(bounds, device),
        "cu_seqlens_cpu": bounds,
        "chunk_indices": send(torch.from_numpy(chunks), device),
        "chunk_size": _CHUNK,
    }


def _why_not(k: Tensor, v: Tensor) -> str:
    if v.dtype != torch.bfloat16:
        return "flash-linear-attention needs train.dtype = bfloat16"
    try:
        _kernel()
    except ImportError as error:
        return f"flash-linear-attention is not installed ({error}). Install truemesh[fla]"
    return (fault := fault_in(lambda: _trial(k, v))) and f"flash-linear-attention {fault}"


def _trial(keys: Tensor, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """With some versions of Triton its backward is wrong. fla tunes itself in its first call, so that has full size."""
    compared, device, draw = sum(_TRIAL_LENGTHS), values.device, torch.Generator().manual_seed(0)
    lengths = [*_TRIAL_LENGTHS, max(0, values.shape[:2].numel() - compared)]
    places = torch.cat([number * DOCUMENT_STRIDE + torch.arange(n) for number, n in enumerate(lengths)])[None]

    def drawn(*features: int) -> Tensor:
        return torch.randn(1, compared, *features, generator=draw).to(device)

    q, k, v, grad = (F.normalize(drawn(*t.shape[2:]), dim=-1).to(t.dtype) for t in (keys, keys, values, values))
    inputs = [q, k, v, -drawn(v.shape[2]).sigmoid() / 10, drawn(v.shape[2]).sigmoid().to(v.dtype)]
    right = delta_chunks.backward(grad, *inputs, places=places[:, :compared].to(device))
    repeated = (torch.arange(places.shape[1]) % compared).to(device)
    got = by_autograd(forward, grad[:, repeated], [t[:, repeated] for t in inputs], places)
    return zip((each[:, :compared] for each in got), right, strict=True)
