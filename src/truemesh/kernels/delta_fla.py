"""The gated delta rule in the Triton kernels of flash-linear-attention (fla)."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.devices import send
from truemesh.kernels import delta_chunks
from truemesh.kernels.branches import documents, has_branches, ranges, tree
from truemesh.kernels.gradients import by_autograd
from truemesh.kernels.places import DOCUMENT_STRIDE, HostPlaces, kept, on_host
from truemesh.kernels.trials import fault_in, report_slow_path

_CHUNK = 64
# The documents on which the trial compares it with plain code.
_TRIAL_LENGTHS = (130, 70)
# Where the second leaves the first, in the trial for rows with branches.
_TRIAL_FORK = 90
# Why it cannot run, if it cannot, by device, dtype, heads, widths, and whether there are branches.
_FAULTS: dict[Any, str] = {}


def forward(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, places: Tensor) -> Tensor:
    """Differentiable. The operands are those of `delta_rule`."""
    joined, host = [t.flatten(0, 1).unsqueeze(0) for t in (q, k, v, decay, beta)], on_host(places)
    # With gradients the backward follows at once, so what it needs is kept and not made again.
    kernel = functools.partial(_kernel(), scale=1.0, disable_recompute=torch.is_grad_enabled())
    if not has_branches(host):
        return kernel(*joined, **_plan(host, v.device))[0].view(v.shape)

    (levels, order), outs, states = _levels(host, v.device), [], None
    for level in levels:
        out, states = kernel(
            *(t.index_select(1, level.tokens) for t in joined),
            initial_state=None if states is None else states.index_select(0, level.parents),
            output_final_state=level is not levels[-1],
            **level.plan,
        )
        outs.append(out)
    return torch.cat(outs, 1).index_select(1, order).view(v.shape)


def takes(k: Tensor, v: Tensor, places: Tensor, work: str = "The delta rule") -> bool:
    branched = has_branches(on_host(places))
    key = v.device, v.dtype, k.shape[2:], v.shape[2:], branched
    if key not in _FAULTS:
        _FAULTS[key] = _why_not(k, v, branched)
    if _FAULTS[key]:
        report_slow_path(f"{work} runs in plain PyTorch, which is much slower: {_FAULTS[key]}.")
    return not _FAULTS[key]


@functools.cache
def _kernel() -> Any:
    return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


class _Level(NamedTuple):
    """One call of the kernel: pieces of documents that start from the states which the call before left."""

    tokens: Tensor
    parents: Tensor
    plan: dict[str, Any]


@kept
def _levels(places: HostPlaces, device: torch.device) -> tuple[list[_Level], Tensor]:
    """Also where each token is among the results of all levels."""
    pieces, levels, above = tree(places, longest=DOCUMENT_STRIDE), [], 0
    for level in pieces.levels:
        indices = ranges(pieces.starts[level], pieces.lengths[level]), pieces.parents[level] - above
        tokens, parents = (send(torch.from_numpy(each), device) for each in indices)
        levels.append(_Level(tokens, parents, _plan_for(pieces.lengths[level], device)))
        above = level.start
    return levels, send(torch.from_numpy(np.argsort(ranges(pieces.starts, pieces.lengths))), device)


@kept
def _plan(places: HostPlaces, device: torch.device) -> dict[str, Any]:
    return _plan_for(documents(places).lengths, device)


def _plan_for(lengths: np.ndarray, device: torch.device) -> dict[str, Any]:
    """fla would work these out itself, and wait for the device to do so."""
    bounds, counts = torch.from_numpy(np.append(0, lengths.cumsum())), -(-lengths // _CHUNK)
    # Of each chunk: its document, and its number within that.
    chunks = np.stack([np.repeat(np.arange(len(counts)), counts), ranges(np.zeros_like(counts), counts)], 1)
    return {
        "cu_seqlens": send(bounds, device),
        "cu_seqlens_cpu": bounds,
        "chunk_indices": send(torch.from_numpy(chunks), device),
        "chunk_size": _CHUNK,
    }


def _why_not(k: Tensor, v: Tensor, branched: bool) -> str:
    if v.dtype != torch.bfloat16:
        return "flash-linear-attention needs train.dtype = bfloat16"
    try:
        _kernel()
    except ImportError as error:
        return f"flash-linear-attention is not installed ({error}). Install truemesh[fla]"
    return (fault := fault_in(lambda: _trial(k, v, branched))) and f"flash-linear-attention {fault}"


def _trial(keys: Tensor, values: Tensor, branched: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """With some versions of Triton its backward is wrong. fla tunes itself in its first call, so that has full size."""
    compared, device, draw = sum(_TRIAL_LENGTHS), values.device, torch.Generator().manual_seed(0)
    lengths = [*_TRIAL_LENGTHS, max(0, values.shape[:2].numel() - compared)]
    places = torch.cat([number * DOCUMENT_STRIDE + torch.arange(n) for number, n in enumerate(lengths)])[None]
    places[:, lengths[0] : compared] += _TRIAL_FORK * branched

    def drawn(*features: int) -> Tensor:
        return torch.randn(1, compared, *features, generator=draw).to(device)

    q, k, v, grad = (F.normalize(drawn(*t.shape[2:]), dim=-1).to(t.dtype) for t in (keys, keys, values, values))
    inputs = [q, k, v, -drawn(v.shape[2]).sigmoid() / 10, drawn(v.shape[2]).sigmoid().to(v.dtype)]
    right = delta_chunks.backward(grad, *inputs, places=places[:, :compared].to(device))
    repeated = (torch.arange(places.shape[1]) % compared).to(device)
    got = by_autograd(forward, grad[:, repeated], [t[:, repeated] for t in inputs], places)
    return zip((each[:, :compared] for each in got), right, strict=True)
