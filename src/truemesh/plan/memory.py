"""The peak of a rank's tensors in a step: the units' profiles, laid out as the weight engine and the schedule do."""

import itertools

import numpy as np

from truemesh._torch import pipelining as torch_pipelining
from truemesh.check.holdings import ALL, TRAINED, UPDATED, Holdings
from truemesh.parallel.ordered import bucket_elements
from truemesh.plan import orders
from truemesh.plan.profile import (
    ACTIVATIONS,
    ALL_NEW,
    FSDP2_NEW,
    GATHERED,
    GRADIENTS,
    NONE_NEW,
    OPTIMIZER,
    WEIGHTS,
    Profile,
)

# This step's, and the next's, which are sent ahead.
_STEPS_OF_BATCHES = 2
# Two are in flight at most, each as it is sent and as it arrives.
_BUCKETS = 4


def state_of(holdings: Holdings, kept_whole: bool = False) -> np.ndarray:
    """For each unit, what is there all through the step, whatever the micro-batches do, or all through sampling."""
    moments = 2 * holdings.shards(UPDATED).sum(1) - holdings.by_muon  # AdamW has two, and Muon one
    state = np.outer(moments * holdings.wide, OPTIMIZER)
    trained = holdings.shards(TRAINED)
    for is_trained, shards in ((True, trained), (False, holdings.shards(ALL) - trained)):
        size = holdings.master_bytes(is_trained)
        # The graph engine copies a weight only to gather or to cast it.
        is_copied = (holdings.ranks > 1) | (holdings.narrow != size)
        by_graph = is_copied & (kept_whole or holdings.options.holds_weights)
        is_held = np.where(holdings.by_fsdp2, kept_whole or holdings.mesh.pp.size > 1, by_graph)
        state += np.outer(shards.sum(1) * size, WEIGHTS)
        state += np.outer(shards @ (holdings.ranks * is_held) * holdings.narrow, GATHERED)
    held = holdings.packed @ (holdings.ranks * (holdings.ranks > 1)) * holdings.holds_packed
    state += np.outer(held + holdings.unpacked.sum(1) * kept_whole, GATHERED)
    return state + np.outer(holdings.packed.sum(1), WEIGHTS)


def gradients_of(holdings: Holdings) -> np.ndarray:
    """For each unit, the bytes in which the micro-batches' gradients add up."""
    options = holdings.options
    is_whole = np.where(
        holdings.by_fsdp2, holdings.mesh.pp.size > 1, options.holds_weights and not options.reproducible
    )
    return holdings.shards(TRAINED) @ np.where(is_whole, holdings.ranks, 1) * holdings.wide


def buckets_of(holdings: Holdings, device: str) -> np.ndarray:
    """For each stage, the bytes of a reproducible run's gradients that are on their way."""
    mesh = holdings.mesh
    if not holdings.options.reproducible or mesh.dp.size == 1:
        return np.zeros(len(holdings.stage_ranks))
    whole = holdings.shards(TRAINED).sum(1) * mesh.shard.size
    bucket = np.minimum(by_stage(holdings, whole), max(bucket_elements(device), whole.max()))
    return _BUCKETS * bucket * holdings.narrow


def peak_without_a_pipeline(holdings: Holdings, profile: Profile, micro_batches: int) -> np.ndarray:
    kinds, grads = holdings.inventory.kind_numbers, gradients_of(holdings)
    forward, backward = _activations(profile, kinds)
    # From the second micro-batch on, all gradients are there. In the first, those of the later units are.
    present = np.full(len(kinds), grads.sum()) if micro_batches > 1 else grads.sum() - grads.cumsum()
    forward += GRADIENTS * grads.sum() * (micro_batches > 1)
    backward += np.outer(present, GRADIENTS)
    in_forward = profile.forward_peak[kinds]
    in_backward = profile.backward_peaks[FSDP2_NEW if micro_batches > 1 else ALL_NEW][kinds]
    if holdings.by_fsdp2.any():
        moments = _with_fsdp2(holdings, forward, backward, in_forward, in_backward, profile.backward_gain[kinds])
    else:
        moments = [forward + in_forward, backward + in_backward]
    return state_of(holdings).sum(0) + _batches(profile, micro_batches) + _highest(np.concatenate(moments))


def _with_fsdp2(
    holdings: Holdings,
    forward: np.ndarray,
    backward: np.ndarray,
    in_forward: np.ndarray,
    in_backward: np.ndarray,
    backward_gain: np.ndarray,
) -> list[np.ndarray]:
    """FSDP2 gathers a unit into one buffer and copies it out, and reduces its gradients from one that outlasts it.

    A unit's experts are a second group, which is gathered after the first and reduced before it.
    """
    ranks, groups = holdings.ranks * holdings.by_fsdp2, holdings.fsdp2_groups()
    weights = holdings.shards(ALL) * ranks * holdings.narrow
    grads, sums = (holdings.shards(TRAINED) * ranks * size for size in (holdings.narrow, holdings.wide))
    if holdings.mesh.shard.size == holdings.mesh.expert_shard.size:  # one group
        weights, grads, sums = (each.sum(1, keepdims=True) * [1, 0] for each in (weights, grads, sums))
    apart = holdings.is_apart[:, None]
    root_weights, root_grads, root_sums = ((each * ~apart).sum() for each in (weights, grads, sums))
    weights, grads, sums = weights * apart, grads * apart, sums * apart
    buffers, whole = weights * (ranks > 1), weights.sum(1)
    # What is cut along another dimension than the first goes through one more copy.
    recut_weights, recut_grads = (each[:, 1] * holdings.is_cut_across[1] for each in (buffers, grads))

    of_next, of_previous, being_reduced = np.zeros((3, len(whole)))
    of_next[groups[:-1]] = buffers[groups[1:]].sum(1) * (holdings.mesh.ep.size > 1)
    of_previous[groups[1:]] = buffers[groups[:-1]].sum(1)
    reduced = np.flatnonzero(sums.any(1))
    being_reduced[reduced[:-1]] = np.where(sums[:, 0], sums[:, 0], sums[:, 1])[reduced[1:]]
    last_buffer = np.where(buffers[:, 1], buffers[:, 1], buffers[:, 0])

    def moment(base: np.ndarray, gathered: np.ndarray, gradients: np.ndarray | float = 0) -> np.ndarray:
        return base + np.outer(gathered + root_weights, GATHERED) + np.outer(gradients, GRADIENTS)

    return [
        moment(forward, whole + last_buffer + of_next + recut_weights),
        moment(forward + in_forward, whole + last_buffer + of_next),
        moment(backward, whole + last_buffer + of_previous * (recut_weights > 0) + recut_weights, being_reduced),
        moment(backward + in_backward, whole + of_previous, being_reduced),
        moment(backward + backward_gain, of_previous, grads.sum(1) + sums.max(1) + recut_grads),
        forward[:1] + GATHERED * root_weights * (1 + (ranks[0] > 1)),
        backward[:1] + backward_gain[:1] + GRADIENTS * (root_grads + root_sums),
    ]


def peaks_in_a_pipeline(
    holdings: Holdings, profile: Profile, micro_batches: int, order: orders.Order, beside: np.ndarray
) -> np.ndarray:
    """Of each pipeline rank. `beside` is what else each stage holds."""
    stage_count = len(holdings.stage_ranks)
    kinds, grads, stages = holdings.inventory.kind_numbers, gradients_of(holdings), np.arange(stage_count)
    in_stage = (holdings.stage_of == stages[:, None]).astype(float)
    stream = ACTIVATIONS * crossing_bytes(holdings, profile)
    sends_on, sends_back = stages < stage_count - 1, stages > 0
    state = in_stage @ state_of(holdings) + beside
    kept = in_stage @ profile.forward_gain[kinds] + np.outer(sends_back, stream)
    keeps_messages = torch_pipelining.pipeline_keeps_messages()
    if keeps_messages:  # a buffer for each micro-batch that a stage receives, and for each one's gradient
        state += np.outer((sends_on + 1.0 * sends_back) * micro_batches, stream)
    else:  # for those in flight, and for the next gradient
        kept += np.outer(sends_back, stream)
        state += np.outer(sends_on, stream)
    put_off = np.outer(in_stage @ profile.put_off[kinds], ACTIVATIONS)
    of_stages = np.outer(in_stage @ grads, GRADIENTS)

    # What each work adds at most: without the stage's gradients there, and with them.
    added = np.zeros((3, 2, stage_count, len(stream)))
    later = FSDP2_NEW if holdings.narrow != holdings.wide else NONE_NEW
    for stage, (start, stop) in enumerate(itertools.pairwise(holdings.stage_of.searchsorted([*stages, stage_count]))):
        if start < stop:
            own, (forward, backward) = kinds[start:stop], _activations(profile, kinds[start:stop])
            backward -= profile.forward_gain[own].sum(0)
            made = np.outer(grads[start:stop].sum() - grads[start:stop].cumsum(), GRADIENTS)
            added[orders.FORWARD, :, stage] = _highest(forward + profile.forward_peak[own]) + stream
            added[orders.BACKWARD, 0, stage] = _highest(backward + made + profile.backward_peaks[ALL_NEW][own])
            added[orders.BACKWARD, 1, stage] = _highest(backward + profile.backward_peaks[later][own])
    added[orders.WEIGHTS_BACKWARD] = added[orders.BACKWARD]

    own, counts = order.stages, order.counts
    moments = state[own].sum(1)
    for which, each in ((orders.IN_FLIGHT, kept), (orders.PUT_OFF, put_off), (orders.HAS_GRADIENTS, of_stages)):
        moments += np.einsum("ms,msp->mp", counts[..., which], each[own])
    if holdings.options.schedule != "1f1b":  # which alone does not hold what it has sent
        forwards = micro_batches - counts[..., orders.FORWARDS_LEFT]
        backwards = micro_batches - counts[..., orders.BACKWARDS_LEFT]
        # Nothing is sent between two stages of one rank.
        to_next, to_previous = ((own[:, :, None] + step != own[:, None]).all(2) for step in (1, -1))
        sent = backwards * sends_back[own] * to_previous
        if keeps_messages:
            sent += (forwards - counts[..., orders.IN_FLIGHT]) * sends_on[own] * to_next
        moments += np.outer(sent.sum(1), stream)
    has_gradients = counts[own == order.active[:, None]][:, orders.HAS_GRADIENTS]
    moments += added[order.work, has_gradients, order.active]

    # At the end, FSDP2 copies each unit's gradients into the buffer that it reduces.
    largest = (in_stage * (holdings.shards(TRAINED) @ (holdings.ranks * holdings.by_fsdp2)) * holdings.wide).max(1)
    at_the_end = (state + of_stages)[own].sum(1) + np.outer(largest[own].max(1), GRADIENTS)
    moments, ranks = np.concatenate([moments, at_the_end]), np.tile(np.array(holdings.stage_ranks)[own[:, 0]], 2)
    peaks = [_highest(moments[ranks == rank]) for rank in range(holdings.mesh.pp.size)]
    return _batches(profile, micro_batches) + np.array(peaks)


def peak_of_a_forward(holdings: Holdings, profile: Profile, held: np.ndarray) -> np.ndarray:
    """With no backward, on the rank whose peak is highest. `held` is what each stage holds all along."""
    kinds = holdings.inventory.kind_numbers
    forward, backward = _activations(profile, kinds)
    moments, nothing = [forward + profile.forward_peak[kinds]], 0 * backward
    if holdings.by_fsdp2.any() and holdings.mesh.pp.size == 1:
        moments = _with_fsdp2(holdings, forward, nothing, profile.forward_peak[kinds], nothing, nothing)
    of_ranks = by_rank(holdings, held)[np.array(holdings.stage_ranks)[holdings.stage_of]]
    return _highest(np.concatenate([each + of_ranks[: len(each)] for each in moments]))


def by_stage(holdings: Holdings, of_units: np.ndarray) -> np.ndarray:
    return np.eye(len(holdings.stage_ranks))[holdings.stage_of].T @ of_units


def by_rank(holdings: Holdings, of_stages: np.ndarray) -> np.ndarray:
    return np.eye(holdings.mesh.pp.size)[holdings.stage_ranks].T @ of_stages


def crossing_bytes(holdings: Holdings, profile: Profile) -> int:
    """What a stage hands to the next."""
    last_of_first_stage = max(0, (holdings.stage_of == 0).sum() - 1)
    return int(profile.result_bytes[holdings.inventory.kind_numbers[last_of_first_stage]])


def _activations(profile: Profile, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a micro-batch holds as each of these units begins its forward, and its backward."""
    forward, backward = profile.forward_gain[kinds], profile.backward_gain[kinds]
    return forward.cumsum(0) - forward, forward.sum(0) + backward.sum(0) - backward.cumsum(0)


def _batches(profile: Profile, micro_batches: int) -> np.ndarray:
    return ACTIVATIONS * profile.batch_bytes * micro_batches * _STEPS_OF_BATCHES


def _highest(moments: np.ndarray) -> np.ndarray:
    return moments[moments.sum(1).argmax()]
