"""Sums over ranks whose bits do not depend on which rank has which terms, or on their order.

The terms are scaled by the largest of them, and added as integers. Each is then off by at most 2**-52 of the largest.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.parallel.shard import Shard
from truemesh.spmd import Axis, I, Mesh, P, redistribute
from truemesh.spmd.collectives import overall_maximum

# What the largest term becomes, and how many such terms an int64 can add.
_FULL_SCALE, _RUN = 2.0**52, 1 << 10
# Longer sums are kept as a high and a low half.
_HALF_BITS = 31
# Keeps a scale within float32.
_LEAST = 1e-30
# Elements at a time: what fits a CPU's cache, and what is worth a GPU's launch.
_CPU_SLAB, _GPU_SLAB = 1 << 16, 1 << 24


def exact_sums(terms: Sequence[Tensor], axes: Sequence[Axis]) -> Tensor:
    """The sum of each of these float64 vectors, over all ranks of `axes`. Ranks may have any number of terms."""
    largest = _overall_largest(torch.stack([F.pad(each.abs(), (0, 1)).amax() for each in terms]), axes)
    scales = _FULL_SCALE / largest
    halves = torch.stack([_halves(_runs(each * scale)) for each, scale in zip(terms, scales, strict=True)])
    return (_joined(_summed(halves, axes)) / scales).where(largest.isfinite(), torch.nan)


def exact_total(terms: Sequence[Tensor], mesh: Mesh, size: int = 1) -> Tensor:
    """Of the micro-batches' terms, each of `size` elements. Only the last stage has any."""
    nothing = torch.zeros(size, dtype=torch.float64, device=mesh.device)
    columns = torch.stack([nothing, *(term.double().view(size) for term in terms)]).unbind(1)
    return exact_sums(columns, (mesh.dp_cp, mesh.pp))


def exact_norm(shards: Iterable[Shard], mesh: Mesh) -> Tensor:
    """As `global_norm`, with the same bits however the gradient is cut."""
    grads: dict[tuple[Axis, ...], list[Tensor]] = defaultdict(list)
    bounds = [torch.zeros((), dtype=torch.float64, device=mesh.device)]  # a stage may have nothing to train
    for shard in shards:
        if (grad := shard.grad) is not None:
            grads[shard.split_over].append(grad.flatten())
            bounds += grad.aminmax() if grad.numel() else ()
    largest = _overall_largest(torch.stack(bounds).abs().amax(), (mesh.dp_cp, mesh.pp))
    # A float32 gradient is multiplied by exactly the scale that is divided out again.
    scale = (_FULL_SCALE**0.5 / largest).float()
    size = _CPU_SLAB if mesh.device.type == "cpu" else _GPU_SLAB
    halves = torch.zeros(2, dtype=torch.int64, device=mesh.device)
    for axes, own in grads.items():
        runs = [_runs((slab * scale).square_()) for grad in own for slab in grad.split(size)]
        halves += _summed(_halves(torch.cat(runs)), axes)
    return (_joined(_summed(halves, [mesh.pp])).sqrt() / scale).where(largest.isfinite(), torch.nan)


def _overall_largest(own: Tensor, axes: Sequence[Axis]) -> Tensor:
    own = own.nan_to_num(torch.inf, torch.inf)  # a collective's maximum may drop a NaN
    for axis in axes:
        own = overall_maximum(own, axis)
    return own.clamp(min=_LEAST)


def _runs(scaled: Tensor) -> Tensor:
    """The sums of short runs of a vector's terms, as integers."""
    whole = scaled.long()
    return (F.pad(whole, (0, padding)) if (padding := -len(whole) % _RUN) else whole).view(-1, _RUN).sum(1)


def _halves(runs: Tensor) -> Tensor:
    return torch.stack([(runs >> _HALF_BITS).sum(), (runs & (2**_HALF_BITS - 1)).sum()])


def _summed(halves: Tensor, axes: Sequence[Axis]) -> Tensor:
    for axis in axes:
        halves = redistribute(halves, axis, P, I)
    return halves


def _joined(halves: Tensor) -> Tensor:
    """The carry comes first: what the low half holds depends on how the terms fell into runs."""
    high, low = halves.unbind(-1)
    return (high + (low >> _HALF_BITS)).double() * 2**_HALF_BITS + (low & (2**_HALF_BITS - 1)).double()
