"""The bytes that a rank sends in a step, if collectives run as rings."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from truemesh.check.holdings import ALL, R_ON_TP, SPLIT_ON_TP, TRAINED, UPDATED, Holdings
from truemesh.layers.parameter import share
from truemesh.spmd import Axis, Mesh
from truemesh.spmd.mesh import axis_of

_FLOAT64 = _INT64 = 8


class Transfer(NamedTuple):
    kind: str
    axis: Axis
    # The bytes that a rank puts in, each time.
    size: int
    times: int
    where: str

    @property
    def sent(self) -> float:
        return self.times * sent_of(self.kind, self.axis.size, self.size)


def sent_of(kind: str, ranks: int, size: float) -> float:
    """What leaves a rank that puts in `size` bytes."""
    if kind == "send":
        return size
    return size * (ranks - 1) * {"all-gather": ranks, "all-reduce": 2}.get(kind, 1) / ranks


def bytes_by_axis(transfers: Iterable[Transfer], mesh: Mesh) -> dict[str, int]:
    totals = dict.fromkeys([*mesh.sizes, "ep"], 0.0)
    for transfer in transfers:
        totals[mesh_key(transfer.axis, mesh)] += transfer.sent
    return {key: round(total) for key, total in totals.items()}


def mesh_key(axis: Axis, mesh: Mesh) -> str:
    """An axis that is no key of [mesh] is booked to dp_shard if it covers that, else to its innermost key."""
    keys = [axis_of(atom) for atom in axis.atoms if mesh.atoms[atom] > 1]
    return "ep" if axis.name == "ep" else "dp_shard" if "dp_shard" in keys else keys[-1]


def of_busiest_rank(
    holdings: Holdings, micro_batches: int, crossing: int, traced: list[list[Transfer]]
) -> list[Transfer]:
    """For a micro-batch, `crossing` bytes pass between two stages, and a unit of each kind sends what `traced` has."""
    inventory, stages, of_ranks = holdings.inventory, len(holdings.stage_ranks), []
    for rank in range(holdings.mesh.pp.size):
        own = holdings.stages_on(rank)
        kinds = np.bincount(inventory.kind_numbers[np.isin(holdings.stage_of, own)], minlength=len(inventory.kinds))
        sends = sum(0 <= other < stages and other not in own for stage in own for other in (stage - 1, stage + 1))
        between = Transfer("send", holdings.mesh.pp, crossing, sends, "the stream and its gradient, between stages")
        of_units = [
            each._replace(times=each.times * count)
            for count, of_kind in zip(kinds.tolist(), traced, strict=True)
            for each in (of_kind if count else ())
            if holdings.is_sent(each.kind, each.axis)
        ]
        in_order = int(holdings.ordered_gradients()[np.isin(holdings.stage_of, own)].sum())
        of_grads = Transfer("all-to-all", holdings.mesh.dp, in_order, 1, "gradients, to be added in order")
        of_a_micro_batch = [*of_units, *_of_fsdp2_in_a_micro_batch(holdings), of_grads, between]
        of_the_step = [
            *(each._replace(times=each.times * micro_batches) for each in of_a_micro_batch),
            *once_a_step(holdings, own),
        ]
        of_ranks.append([each for each in of_the_step if each.sent])
    return max(of_ranks, key=lambda transfers: sum(each.sent for each in transfers))


def once_a_step(holdings: Holdings, stages: list[int]) -> list[Transfer]:
    """Of the rank that has these stages."""
    mesh, counts = holdings.mesh, holdings.counts[np.isin(holdings.stage_of, stages)].sum(0).tolist()
    sizes: Counter[tuple[str, Axis, str]] = Counter()
    of_muon = _of_muon(holdings, stages)
    for kind, axis, size, where in (*_of_weights(holdings, counts), *_of_the_update(holdings, counts), *of_muon):
        sizes[kind, axis, where] += size * (axis.size > 1)
    packed = holdings.packed[np.isin(holdings.stage_of, stages)].sum(0).tolist()
    for axis, size in zip(holdings.axes, packed, strict=True):
        if holdings.holds_packed and axis.size > 1:
            sizes["all-gather", axis, "packed weights, for the whole step"] += size
    for tie in holdings.ties:
        if (tie.stage in stages) != (tie.copy_stage in stages) and (tie.stage in stages or tie.is_trained):
            size = tie.elements * holdings.master_bytes(tie.is_trained)
            sizes["send", mesh.pp, "tied weights, or their gradient"] += size
    return [Transfer(kind, axis, size, 1, where) for (kind, axis, where), size in sizes.items() if size]


def _of_fsdp2_in_a_micro_batch(holdings: Holdings) -> Iterator[Transfer]:
    # A pipeline stage keeps its weights, and sums their gradients, through the whole step.
    if holdings.mesh.pp.size > 1:
        return
    weights, grads = holdings.shards(ALL) * holdings.narrow, holdings.shards(TRAINED).sum(0) * holdings.wide
    again = weights[holdings.regathered()].sum(0)
    for group in np.flatnonzero(holdings.by_fsdp2):
        axis, whose = holdings.axes[group], "experts' " * group
        yield Transfer("all-gather", axis, int(weights[:, group].sum()), 1, f"{whose}weights, for the forward (FSDP2)")
        yield Transfer("all-gather", axis, int(again[group]), 1, f"{whose}weights, for the backward (FSDP2)")
        yield Transfer("reduce-scatter", axis, int(grads[group]) * axis.size, 1, f"{whose}gradients (FSDP2)")


def _of_weights(holdings: Holdings, counts: list[list[list[int]]]) -> Iterator[tuple[str, Axis, int, str]]:
    mesh, options, is_fsdp2 = holdings.mesh, holdings.options, holdings.options.weights == "fsdp2"
    for axis, by_type in zip(holdings.axes, counts, strict=True):
        weights, grads = (sum(each[which] for each in by_type) for which in (ALL, TRAINED))
        if mesh.pp.size > 1 if is_fsdp2 else options.once_a_step(over_replicas=False):
            yield "all-gather", axis, weights * holdings.narrow, "weights, for the whole step"
            if not options.reproducible:
                yield "reduce-scatter", axis, grads * holdings.wide * axis.size, "gradients of the whole step"
        if options.reproducible:
            part = share(grads, mesh.dp_replicate.size) * holdings.wide
            yield "all-gather", mesh.dp_replicate, part, "gradients of the whole step"
        elif is_fsdp2 or options.once_a_step(over_replicas=True):
            yield "all-reduce", mesh.dp_replicate, grads * holdings.wide, "gradients of the whole step"


def _of_muon(holdings: Holdings, stages: list[int]) -> Iterator[tuple[str, Axis, int, str]]:
    """Of the first rank, which owns the most. A copy goes back in slices, which are then gathered."""
    for axes, parcels in holdings.muon_rounds(stages):
        for number, parcel in enumerate(parcels):
            held = parcel.shard_elements
            for axis, split in zip(axes, parcel.splits, strict=True):
                size = (held if split else share(held, axis.size)) * holdings.narrow
                if split:
                    yield "all-to-all", axis, size, "matrices, to their owners (Muon)"
                    held = held // split.held * split.length
                else:
                    yield "all-gather", axis, size, "updates, for a matrix's copies (Muon)"
                number, owner = divmod(number, axis.size)
                if owner:
                    break
                yield "all-to-all", axis, size * axis.size, "updates, from their owners (Muon)"


def _of_the_update(holdings: Holdings, counts: list[list[list[int]]]) -> Iterator[tuple[str, Axis, int, str]]:
    mesh, totals = holdings.mesh, "the counts of tokens, the loss and the norm"
    yield "all-reduce", mesh.dp_cp, (3 + holdings.inventory.mtp_depths) * _INT64 + holdings.wide, totals
    yield "all-reduce", mesh.pp, holdings.wide + _FLOAT64, totals
    for group, (axis, tp) in enumerate(zip(holdings.axes, (mesh.tp, mesh.expert_tp), strict=True)):
        updated = [each[UPDATED] for each in counts[group]]
        yield "all-reduce", tp, updated[R_ON_TP] * holdings.wide, "gradients of the parameters that are R"
        # The norm has a sum for each set of axes that parameters are split over.
        for axes, count in (([axis, tp], updated[SPLIT_ON_TP]), ([axis], sum(updated) - updated[SPLIT_ON_TP])):
            for each in [*axes, *[mesh.ep] * group] if count else ():
                yield "all-reduce", each, _FLOAT64, totals
    for axis in (mesh.tp, mesh.dp_cp, mesh.pp):
        yield "all-reduce", axis, holdings.inventory.reported * _FLOAT64, "metrics, and the routers' counts"
