"""A layout's figures."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from truemesh.check.holdings import TRAINED, Holdings
from truemesh.check.traffic import Transfer, bytes_by_axis, of_busiest_rank
from truemesh.data.rows import Rows
from truemesh.layers.model import Model
from truemesh.models.source import ModelSource
from truemesh.parallel.blocks import block_names
from truemesh.parallel.options import RECOMPUTE_MODES, BlockModes
from truemesh.parallel.schedules import splits_backward
from truemesh.plan import memory, timing
from truemesh.plan.hardware import Hardware
from truemesh.plan.muon import peak_of_the_update
from truemesh.plan.orders import Order, order_of
from truemesh.plan.passes import OtherPasses, Pass
from truemesh.plan.profile import GRADIENTS, PARTS, Profile
from truemesh.plan.recomputation import choose_modes
from truemesh.plan.traces import Traces
from truemesh.plan.workload import Shape, Workload
from truemesh.run.micro_batch import default_micro_batch
from truemesh.run.recipe import MeshTable
from truemesh.run.resolving import holds_by_default
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import task_class

# What an estimate from a trace that is at hand takes, in traced ops.
_ESTIMATE_WORK = 4


class Layout(NamedTuple):
    """What the planner chooses."""

    mesh: MeshTable
    micro_batch: int
    recompute: str
    hold_weights: bool = False

    def applied_to(self, settings: Settings) -> Settings:
        keys = {key: value for key, value in self._asdict().items() if key != "mesh"}
        return settings.changed("train", **keys).model_copy(update={"mesh": self.mesh})


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    # At the peak of the fullest rank, in the order of PARTS.
    parts: np.ndarray
    fits: bool
    tokens_per_s: float
    bubble: float
    # What the busiest rank sends in a step, by axis.
    sent: Callable[[], dict[str, int]]
    # "training", and what else the task runs.
    passes: Mapping[str, Pass]
    # What recompute = "auto" has come to.
    block_modes: BlockModes = ()

    @property
    def memory(self) -> float:
        return float(self.parts.sum())

    @property
    def parts_by_name(self) -> dict[str, float]:
        return dict(zip(PARTS, self.parts.tolist(), strict=True))

    @property
    def rank(self) -> tuple[float, ...]:
        """Lower is better: the fastest of those that fit, and then those that come nearest to it."""
        return (0, -self.tokens_per_s, self.memory) if self.fits else (1, self.memory, -self.tokens_per_s)


class Estimator:
    """`model` is built on one device. `rows` is the data of a task that has examples, if that can be read.

    With `has_many_calls`, a step may have any number of calls of `forward_backward`, as an Engine's may.
    """

    def __init__(
        self,
        settings: Settings,
        source: ModelSource,
        model: Model,
        hardware: Hardware,
        rows: Rows | None = None,
        has_many_calls: bool = False,
    ) -> None:
        self.settings, self.source, self.model, self.hardware = settings, source, model, hardware
        self.workload = Workload(task := task_class(settings)(settings), model, rows)
        self.traces = Traces(source, model, hardware, settings.data.seq_len, has_picks=bool(self.workload.kind))
        self.others = OtherPasses(self.workload, self.traces, task.prepare(source, []))
        self.has_many_calls, self._estimates = has_many_calls, 0

    @property
    def work(self) -> int:
        """A measure of the time spent so far that is the same on every machine."""
        return self._estimates * _ESTIMATE_WORK + self.traces.work + (self.others.exist and self.others.frozen.work)

    def estimate(self, layout: Layout, block_modes: BlockModes = ()) -> Estimate:
        """Under recompute = "auto" it chooses the blocks' modes, unless they are given."""
        if layout.recompute == "auto" and not block_modes:
            plain, names = self.estimate(layout._replace(recompute="none")), block_names(self.model)
            if plain.fits or not names:
                return replace(plain, layout=layout, block_modes=tuple((name, "none") for name in names))
            block_modes = self._chosen_modes(layout.applied_to(self.settings))
        settings = layout.applied_to(self.settings).changed("train", block_modes=block_modes)
        holdings, links, outside = self.traces.place(settings)
        shapes = fullest, usual, scale = self.workload.shapes(settings, holdings.mesh)
        at_most, profile = (self.traces.profile(settings, shape) for shape in (fullest, usual))
        holdings, count = self._in_modes(holdings, block_modes), usual.micro_batches
        parts = max(self._peaks(settings, holdings, at_most, fullest), key=sum)
        if settings.mesh.pp == 1:
            seconds, bubble = timing.seconds_without_a_pipeline(holdings, profile, links, count), 0.0
        else:
            seconds, bubble = timing.seconds_in_a_pipeline(
                holdings, profile, links, count, self._order(settings, usual)
            )
        if holdings.by_muon.any():
            parts = max(parts, peak_of_the_update(holdings, self.others.resident(settings)), key=sum)
        passes = {"training": Pass(seconds * scale + outside, parts)}
        passes |= self.others.passes(settings, shapes) if self.others.exist else {}
        parts, in_all = max((each.parts for each in passes.values()), key=sum), sum(each[0] for each in passes.values())
        return Estimate(
            layout,
            parts,
            fits=bool(parts.sum() <= self.hardware.usable_bytes),
            tokens_per_s=float(self.workload.tokens / in_all),
            bubble=float(bubble * seconds * scale / in_all),
            sent=functools.partial(_sent, holdings, profile, count),
            passes=passes,
            block_modes=block_modes,
        )

    def least_memory(self, layout: Layout) -> float:
        """What the state, the gradients and a second model take on an average rank. It needs no trace."""
        holdings = self.traces.place(settings := layout.applied_to(self.settings)).holdings
        each = memory.state_of(holdings), memory.gradients_of(holdings), self.others.resident(settings)
        return sum(part.sum() for part in each) / layout.mesh.pp

    def whole_state(self) -> float:
        """The same, on one device."""
        return self.least_memory(Layout(self.settings.mesh, 1, "none"))

    def default_micro_batch(self, settings: Settings) -> int:
        return default_micro_batch(settings, self.model, self.hardware.memory_gib * 2**30)

    def would_hold(self, layout: Layout) -> bool:
        return holds_by_default(layout.applied_to(self.settings), self.model, self.hardware.memory_gib * 2**30)

    def _peaks(self, settings: Settings, holdings: Holdings, profile: Profile, shape: Shape) -> np.ndarray:
        """In training, as [pipeline rank, PARTS]."""
        self._estimates += 1
        beside, count = self.others.beside_training(settings, shape), shape.micro_batches
        beside = beside + np.outer(memory.buckets_of(holdings, self.hardware.device), GRADIENTS)
        if self.has_many_calls:  # of any size, each with the earlier ones' gradients set aside
            earlier = holdings.shards(TRAINED).sum(1) * holdings.wide
            beside, count = beside + np.outer(memory.by_stage(holdings, earlier), GRADIENTS), max(2, count)
        if settings.mesh.pp == 1:
            return memory.peak_without_a_pipeline(holdings, profile, count) + beside
        self.traces.check_depth(settings.mesh)
        return memory.peaks_in_a_pipeline(holdings, profile, count, self._order(settings, shape), beside)

    def _in_modes(self, holdings: Holdings, block_modes: BlockModes) -> Holdings:
        places = {name: RECOMPUTE_MODES.index(mode) for name, mode in block_modes}
        return holdings.in_modes(np.array([places.get(name, 0) for name in self.model.units])) if places else holdings

    def _chosen_modes(self, settings: Settings) -> BlockModes:
        holdings, links, _ = self.traces.place(settings)
        shape = self.workload.shapes(settings, holdings.mesh).fullest
        profile, units = self.traces.profile(settings, shape), self.model.units
        # [block, unit]. A module that is several units has one mode.
        blocks, names = list(dict.fromkeys(self.model.blocks)), block_names(self.model)
        runs = np.array([[unit is block for unit in units.values()] for block in blocks])
        places = [blocks.index(units[name]) for name in names]

        def named(modes: np.ndarray) -> BlockModes:
            return tuple(zip(names, (RECOMPUTE_MODES[mode] for mode in modes[places]), strict=True))

        def peaks(modes: np.ndarray) -> np.ndarray:
            chosen = settings.changed("train", block_modes=named(modes))
            return self._peaks(chosen, holdings.in_modes(modes @ runs), profile, shape).sum(1)

        alike = [holdings.in_modes(np.full(len(units), mode)) for mode in range(len(RECOMPUTE_MODES))]
        kept = np.array([profile.forward_gain[each.inventory.kind_numbers].sum(1) for each in alike])
        seconds = np.array([timing.unit_seconds(each, profile, links).sum(0) for each in alike])
        ranks = np.array(holdings.stage_ranks)[holdings.stage_of[runs.argmax(1)]]
        return named(choose_modes(runs @ kept.T, runs @ seconds.T, ranks, peaks, self.hardware.usable_bytes))

    def _order(self, settings: Settings, shape: Shape) -> Order:
        mesh = settings.mesh
        return order_of(mesh.schedule, mesh.pp, shape.micro_batches, splits_backward(self.model, settings.options))


def _sent(holdings: Holdings, profile: Profile, micro_batches: int) -> dict[str, int]:
    mesh = holdings.mesh
    traced = [
        [Transfer(call.kind, getattr(mesh, call.axis), call.size, times, "") for call, times in calls.items()]
        for calls in profile.calls
    ]
    transfers = of_busiest_rank(holdings, micro_batches, memory.crossing_bytes(holdings, profile), traced)
    return bytes_by_axis(transfers, mesh)
