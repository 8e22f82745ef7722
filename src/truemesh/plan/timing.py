"""How long a step takes: the units' ops, the collectives that nothing hides, and a pipeline's waiting."""

import functools

import numpy as np

from truemesh.check.holdings import ALL, TRAINED, UPDATED, Holdings
from truemesh.check.traffic import once_a_step
from truemesh.plan.links import Links
from truemesh.plan.memory import by_rank, by_stage, crossing_bytes
from truemesh.plan.muon import seconds_to_orthogonalise
from truemesh.plan.orders import Order
from truemesh.plan.profile import Profile

# Passes over a parameter's size: one for the norm, and eight for AdamW, which also writes the clipped gradient.
_UPDATE_PASSES = 9
# Muon has fifteen in the place of those eight.
_MORE_PASSES_OF_MUON = 7


def seconds_once_a_step(holdings: Holdings, links: Links) -> float:
    """Of the slowest rank. Without a pipeline, FSDP2's sum over dp_replicate is part of the last micro-batch."""
    mesh, slowest = holdings.mesh, 0.0
    is_in_a_micro_batch = mesh.pp.size == 1 and holdings.by_fsdp2.any()
    updated = holdings.shards(UPDATED).sum(1) * holdings.wide
    of_stages = np.bincount(holdings.stage_of, updated, len(holdings.stage_ranks))
    # The rank with the most to update has the most to send too.
    own = holdings.stages_on(int(np.bincount(holdings.stage_ranks, of_stages).argmax()))
    for transfer in once_a_step(holdings, own):
        if not (is_in_a_micro_batch and transfer.axis is mesh.dp_replicate):
            slowest += links.seconds(transfer.kind, transfer.axis, transfer.size)
    by_muon = by_stage(holdings, holdings.by_muon)[own].sum() * holdings.wide
    moved = _UPDATE_PASSES * of_stages[own].sum() + _MORE_PASSES_OF_MUON * by_muon
    slowest += seconds_to_orthogonalise(holdings, own, links.hardware)
    return slowest + moved / links.hardware.memory_gb_per_s / 1e9


def seconds_without_a_pipeline(holdings: Holdings, profile: Profile, links: Links, micro_batches: int) -> float:
    forward, backward = unit_seconds(holdings, profile, links)
    if not holdings.by_fsdp2.any():
        return micro_batches * (forward.sum() + backward.sum())
    weights, grads = holdings.shards(ALL) * holdings.narrow, holdings.shards(TRAINED) * holdings.wide
    gather = _by_unit(holdings, links, "all-gather", weights)
    regather = np.zeros_like(gather)
    regather[holdings.regathered()] = gather[holdings.regathered()]
    scatter = _by_unit(holdings, links, "reduce-scatter", grads * holdings.ranks)
    replicas = _by_unit(holdings, links, "all-reduce", grads)
    # Weights are copied out of one buffer for each half of the micro-batch, and gradients into another.
    copies = 2 * np.stack([weights, weights + grads]) @ (holdings.ranks * holdings.by_fsdp2)
    forward, backward = np.stack([forward, backward]) + copies / links.hardware.memory_gb_per_s / 1e9

    overlapped = functools.partial(_overlapped, links)
    usual, last = (overlapped(backward[::-1], regather[::-1], sums[::-1]) for sums in (scatter, scatter + replicas))
    return micro_batches * overlapped(forward, gather, 0 * gather) + (micro_batches - 1) * usual + last


def seconds_in_a_pipeline(
    holdings: Holdings, profile: Profile, links: Links, micro_batches: int, order: Order
) -> tuple[float, float]:
    """Also returns the bubble. The busiest rank sets the pace, and the schedule's waiting comes on top."""
    of_units = unit_seconds(holdings, profile, links).sum(0)
    if holdings.narrow != holdings.wide:  # each micro-batch adds its gradients to wider ones
        added = holdings.shards(TRAINED) @ (holdings.ranks * holdings.by_fsdp2) * (holdings.narrow + 2 * holdings.wide)
        of_units += added / links.hardware.memory_gb_per_s / 1e9
    sending = 2.0 * links.seconds("send", holdings.mesh.pp, crossing_bytes(holdings, profile))
    stages = np.bincount(holdings.stage_of, of_units, len(holdings.stage_ranks)) + sending
    busy = np.bincount(holdings.stage_ranks, stages) * micro_batches
    seconds = busy.max() + order.waiting * stages.mean()
    return seconds, 1 - busy.mean() / seconds


def seconds_of_a_forward(holdings: Holdings, profile: Profile, links: Links, micro_batches: int) -> float:
    """With no backward, and without what is gathered once for all the micro-batches."""
    forward, mesh = unit_seconds(holdings, profile, links)[0], holdings.mesh
    if mesh.pp.size == 1:
        weights = holdings.shards(ALL) * holdings.narrow
        gather = _by_unit(holdings, links, "all-gather", weights)
        copies = 2 * weights @ (holdings.ranks * holdings.by_fsdp2) / links.hardware.memory_gb_per_s / 1e9
        return micro_batches * _overlapped(links, forward + copies, gather, 0 * gather)
    stages = by_stage(holdings, forward) + links.seconds("send", mesh.pp, crossing_bytes(holdings, profile))
    # A rank with two stages sees one micro-batch through both before it takes the next.
    return stages.sum() + (micro_batches - 1) * (stages.max() if len(stages) == mesh.pp.size else stages.sum())


def seconds_to_gather(holdings: Holdings, links: Links) -> float:
    """All of a rank's weights, once."""
    sizes = by_rank(holdings, by_stage(holdings, holdings.shards(ALL) * holdings.narrow)).max(0)
    return sum(links.seconds("all-gather", axis, size) for axis, size in zip(holdings.axes, sizes, strict=True))


def _overlapped(links: Links, work: np.ndarray, before: np.ndarray, after: np.ndarray) -> float:
    """On a GPU, a unit runs while the next is gathered and the last is reduced."""
    if links.hardware.device == "cpu":
        return work.sum() + before.sum() + after.sum()
    beside = np.pad(before[1:], (0, 1)) + np.pad(after[:-1], (1, 0))
    return before[0] + np.maximum(work, beside).sum() + after[-1]


def unit_seconds(holdings: Holdings, profile: Profile, links: Links) -> np.ndarray:
    """[forward or backward, unit]. A layer waits for its own collectives."""
    seconds = profile.seconds.copy()
    for kind, calls in enumerate(profile.calls):
        for call, times in calls.items():
            axis = getattr(holdings.mesh, call.axis)
            if holdings.is_sent(call.kind, axis):
                seconds[int(call.in_backward), kind] += times * links.seconds(call.kind, axis, call.size)
    seconds = seconds[:, holdings.inventory.kind_numbers]
    if (sizes := holdings.ordered_gradients()).any():
        seconds[1] += [links.seconds("all-to-all", holdings.mesh.dp, size) for size in sizes.tolist()]
    return seconds


def _by_unit(holdings: Holdings, links: Links, kind: str, sizes: np.ndarray) -> np.ndarray:
    """The seconds of FSDP2's collectives of a kind, which are given `sizes` as [unit, dense or per expert]."""
    seconds = np.zeros(len(sizes))
    for group in np.flatnonzero(holdings.by_fsdp2):
        axis = holdings.mesh.dp_replicate if kind == "all-reduce" else holdings.axes[group]
        of_size = {size: links.seconds(kind, axis, size) for size in set(sizes[:, group].tolist())}
        seconds += [of_size[size] for size in sizes[:, group].tolist()]
    return seconds
