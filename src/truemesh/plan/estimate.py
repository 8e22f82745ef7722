"""A layout's figures. Layouts that run the same layers on the same tokens share one trace."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from truemesh.check.holdings import Holdings
from truemesh.check.kinds import kinds_of
from truemesh.check.traffic import Transfer, bytes_by_axis, of_busiest_rank
from truemesh.layers.model import Model
from truemesh.models.custom import is_custom
from truemesh.models.source import ModelSource
from truemesh.parallel.options import Options
from truemesh.parallel.partition import partition
from truemesh.parallel.schedules import splits_backward
from truemesh.plan import memory, timing
from truemesh.plan.hardware import Hardware
from truemesh.plan.links import Links
from truemesh.plan.orders import order_of
from truemesh.plan.profile import PARTS, Profile
from truemesh.plan.tracing import Tracer
from truemesh.run.recipe import MeshTable
from truemesh.run.resolving import holds_by_default
from truemesh.run.settings import Settings
from truemesh.spmd import Mesh

# What an estimate from a trace that is at hand takes, and what building a unit does, in traced ops.
_ESTIMATE_WORK, _UNIT_WORK = 4, 12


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


class _Placed(NamedTuple):
    holdings: Holdings
    links: Links
    seconds_once_a_step: float


class Estimator:
    """`model` is built on one device."""

    def __init__(self, settings: Settings, source: ModelSource, model: Model, hardware: Hardware) -> None:
        self.settings, self.source, self.model, self.hardware = settings, source, model, hardware
        self.kind_of = kinds_of(model)
        # A measure of the time spent so far that is the same on every machine.
        self.work = 0
        self._tracers: dict[Hashable, Tracer] = {}
        self._profiles: dict[Hashable, Profile] = {}
        self._placed: dict[Hashable, _Placed] = {}
        self._built_depths: set[int] = set()
        self._stages = functools.cache(functools.partial(partition, model, seq_len=settings.data.seq_len))

    def estimate(self, layout: Layout) -> Estimate:
        settings, self.work = layout.applied_to(self.settings), self.work + _ESTIMATE_WORK
        mesh, train = settings.mesh, settings.train
        holdings, links, outside = self._place(settings)
        profile, micro_batches = self._profile(settings, holdings), settings.micro_batches
        if mesh.pp == 1:
            parts = memory.peak_without_a_pipeline(holdings, profile, micro_batches)
            seconds, bubble = timing.seconds_without_a_pipeline(holdings, profile, links, micro_batches), 0.0
        else:
            self._check_depth(mesh)
            order = order_of(mesh.schedule, mesh.pp, micro_batches, splits_backward(self.model, settings.options))
            parts = memory.peak_in_a_pipeline(holdings, profile, micro_batches, order, mesh.schedule != "1f1b")
            seconds, bubble = timing.seconds_in_a_pipeline(holdings, profile, links, micro_batches, order)
        return Estimate(
            layout,
            parts,
            fits=bool(parts.sum() <= self.hardware.usable_bytes),
            tokens_per_s=float(train.batch * settings.data.seq_len / (seconds + outside)),
            bubble=float(bubble * seconds / (seconds + outside)),
            sent=functools.partial(_sent, holdings, profile, micro_batches),
        )

    def least_memory(self, layout: Layout) -> float:
        """What the state and the gradients take on an average rank. It needs no trace."""
        holdings = self._place(layout.applied_to(self.settings)).holdings
        return (memory.state_of(holdings).sum() + memory.gradients_of(holdings).sum()) / layout.mesh.pp

    def whole_state(self) -> float:
        """The same, on one device."""
        return self.least_memory(Layout(self.settings.mesh, 1, "none"))

    def would_hold(self, layout: Layout) -> bool:
        return holds_by_default(layout.applied_to(self.settings), self.model, self.hardware.memory_gib * 2**30)

    def _check_depth(self, table: MeshTable) -> None:
        """The traces are of no pipeline, and a user's model may refuse one."""
        if is_custom(self.source.config) and table.pp not in self._built_depths:
            self.source.build(Mesh(**table.layout))
            self._built_depths.add(table.pp)

    def _tracer(self, settings: Settings) -> Tracer:
        table = settings.mesh
        if (key := _layers_key(table)) not in self._tracers:
            # With all the data ranks that it can have, in case a user's layer sums over them.
            widest = table.model_copy(update={"pp": 1, "dp_shard": table.dp_shard * table.pp})
            self._tracers[key] = Tracer(
                settings.model_copy(update={"mesh": widest}), self.source, self.hardware, self.kind_of
            )
            self.work += _UNIT_WORK * len(self.kind_of)
        return self._tracers[key]

    def _place(self, settings: Settings) -> _Placed:
        table, options = settings.mesh, settings.options
        adds_up_in_graph = options.weights == "graph" and options.accumulates
        key = (*table.layout.values(), *table.stage_ranks, options.holds_weights, adds_up_in_graph)
        if key not in self._placed:
            mesh, stages = Mesh(**table.layout), self._stages(len(table.stage_ranks))
            holdings = Holdings(self._tracer(settings).inventory, mesh, stages, options)
            links = Links(mesh, self.hardware)
            self._placed[key] = _Placed(holdings, links, timing.seconds_once_a_step(holdings, links))
        return self._placed[key]

    def _profile(self, settings: Settings, holdings: Holdings) -> Profile:
        train, options = settings.train, settings.options
        is_untied = settings.mesh.pp > 1 and bool(holdings.inventory.shared)
        key = (
            _layers_key(settings.mesh),
            train.micro_batch,
            train.recompute,
            is_untied,
            _engine_key(options, holdings),
        )
        if key not in self._profiles:
            self._profiles[key] = self._tracer(settings).profile(settings)
            self.work += self._profiles[key].ops
        return self._profiles[key]


def _layers_key(table: MeshTable) -> Hashable:
    return table.tp, table.cp, table.ep, table.sequence_parallel, table.ranks > table.tp * table.cp


def _engine_key(options: Options, holdings: Holdings) -> Any:
    """What the trace sees of the weight engine."""
    mesh = holdings.mesh
    if options.weights == "graph" and not options.holds_weights:
        return mesh.dp_replicate.size, mesh.dp_shard.size, options.accumulates and mesh.dp_replicate.size > 1
    by_graph = ~holdings.by_fsdp2 & holdings.counts.any((0, 2, 3))
    return *by_graph, options.holds_weights and by_graph.any() and holdings.narrow != holdings.wide


def _sent(holdings: Holdings, profile: Profile, micro_batches: int) -> dict[str, int]:
    mesh = holdings.mesh
    traced = [
        [Transfer(call.kind, getattr(mesh, call.axis), call.size, times, "") for call, times in calls.items()]
        for calls in profile.calls
    ]
    transfers = of_busiest_rank(holdings, micro_batches, memory.crossing_bytes(holdings, profile), traced)
    return bytes_by_axis(transfers, mesh)
