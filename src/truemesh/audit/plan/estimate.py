"""A layout's figures. Layouts that run the same layers on the same tokens share one trace."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from truemesh.audit.holdings import Holdings
from truemesh.audit.kinds import kinds_of
from truemesh.audit.plan import memory, timing
from truemesh.audit.plan.hardware import Hardware
from truemesh.audit.plan.links import Links
from truemesh.audit.plan.orders import order_of
from truemesh.audit.plan.profile import PARTS, Profile
from truemesh.audit.plan.tracing import Tracer
from truemesh.audit.traffic import Transfer, bytes_by_axis, of_busiest_rank
from truemesh.layers.embedding import Embedding
from truemesh.layers.model import Model
from truemesh.models.custom import is_custom
from truemesh.models.source import ModelSource
from truemesh.parallel.partition import partition
from truemesh.parallel.weights import Engine
from truemesh.spmd import Mesh, ShardingError
from truemesh.train.defaults import holds_by_default
from truemesh.train.patterns import freeze
from truemesh.train.recipe import MeshTable, Recipe
from truemesh.train.step import engine_of, splits_backward

# What an estimate from a trace that is at hand takes, and what building a unit does, in traced ops.
_ESTIMATE_WORK, _UNIT_WORK = 4, 12


class Layout(NamedTuple):
    """What the planner chooses."""

    mesh: MeshTable
    micro_batch: int
    recompute: str
    hold_weights: bool = False

    def applied_to(self, recipe: Recipe) -> Recipe:
        keys = {key: value for key, value in self._asdict().items() if key != "mesh"}
        return recipe.changed("train", **keys).model_copy(update={"mesh": self.mesh})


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
    ranks: list[int]
    seconds_outside_passes: float


class Estimator:
    """`recipe` is settled, and `model` is built on one device."""

    def __init__(self, recipe: Recipe, source: ModelSource, model: Model, hardware: Hardware) -> None:
        self.recipe, self.source, self.model, self.hardware = recipe, source, model, hardware
        freeze(model, recipe)
        self.kind_of = kinds_of(model)
        # A measure of the time spent so far that is the same on every machine.
        self.work = 0
        self._tracers: dict[Hashable, Tracer] = {}
        self._profiles: dict[Hashable, Profile] = {}
        self._placed: dict[Hashable, _Placed] = {}
        self._built_depths: set[int] = set()
        self._stages = functools.cache(functools.partial(partition, model, seq_len=recipe.data.seq_len or 0))

    def estimate(self, layout: Layout) -> Estimate:
        recipe, self.work = layout.applied_to(self.recipe), self.work + _ESTIMATE_WORK
        mesh, train = recipe.mesh, recipe.train
        holdings, links, ranks, outside = self._place(recipe)
        profile, passes = self._profile(recipe, holdings), train.passes(mesh)
        if mesh.pp == 1:
            parts = memory.peak_without_a_pipeline(holdings, profile, passes)
            seconds, bubble = timing.passes_without_a_pipeline(holdings, profile, links, passes)
        else:
            self._check_pipeline(mesh, holdings, profile)
            order = order_of(mesh.schedule, mesh.pp, passes, splits_backward(self.model, train))
            parts = memory.peak_in_a_pipeline(holdings, profile, passes, order, len(ranks), mesh.schedule != "1f1b")
            seconds, bubble = timing.passes_in_a_pipeline(holdings, profile, links, passes, order, ranks)
        return Estimate(
            layout,
            parts,
            fits=bool(parts.sum() <= self.hardware.usable_bytes),
            tokens_per_s=float(train.batch * (recipe.data.seq_len or 0) / (seconds + outside)),
            bubble=float(bubble * seconds / (seconds + outside)),
            sent=functools.partial(_sent, holdings, profile, ranks, passes),
        )

    def least_memory(self, layout: Layout) -> float:
        """What the state and the gradients take on an average rank. It needs no trace."""
        holdings = self._place(layout.applied_to(self.recipe)).holdings
        return (memory.state_of(holdings).sum() + memory.gradients_of(holdings).sum()) / layout.mesh.pp

    def whole_state(self) -> float:
        """The same, on one device."""
        return self.least_memory(Layout(self.recipe.mesh, 1, "none"))

    def would_hold(self, layout: Layout) -> bool:
        return holds_by_default(layout.applied_to(self.recipe), self.model, self.hardware.memory_gib * 2**30)

    def _check_pipeline(self, table: MeshTable, holdings: Holdings, profile: Profile) -> None:
        """The traces are of no pipeline, and a user's model may not suit one."""
        if not is_custom(self.source.config):
            return
        if table.pp not in self._built_depths:
            self.source.build(Mesh(**table.layout))
            self._built_depths.add(table.pp)
        names, sizes = [*self.model.units], profile.result_bytes[holdings.inventory.kind_numbers]
        stream = sizes[[isinstance(unit, Embedding) for unit in self.model.units.values()]][:1]
        for last in np.flatnonzero(np.diff(holdings.stage_of)):
            if (sizes[last] != stream).any():
                raise ShardingError(f"{names[last]} ends a stage, and does not give the embedding's width and dtype")

    def _tracer(self, recipe: Recipe) -> Tracer:
        table = recipe.mesh
        if (key := _layers_key(table)) not in self._tracers:
            # With all the data ranks that it can have, in case a user's layer sums over them.
            widest = table.model_copy(update={"pp": 1, "dp_shard": table.dp_shard * table.pp})
            self._tracers[key] = Tracer(
                recipe.model_copy(update={"mesh": widest}), self.source, self.hardware, self.kind_of
            )
            self.work += _UNIT_WORK * len(self.kind_of)
        return self._tracers[key]

    def _place(self, recipe: Recipe) -> _Placed:
        table, engine = recipe.mesh, engine_of(recipe)
        ranks = table.stage_ranks
        key = (*table.layout.values(), *ranks, engine.graph.holds, engine.name == "graph" and engine.graph.accumulates)
        if key not in self._placed:
            mesh = Mesh(**table.layout)
            stages = self._stages(len(ranks))
            holdings, links = Holdings(self._tracer(recipe).inventory, mesh, stages, engine), Links(mesh, self.hardware)
            self._placed[key] = _Placed(holdings, links, ranks, timing.seconds_outside_passes(holdings, links, ranks))
        return self._placed[key]

    def _profile(self, recipe: Recipe, holdings: Holdings) -> Profile:
        train, engine = recipe.train, engine_of(recipe)
        is_untied = recipe.mesh.pp > 1 and bool(holdings.inventory.shared)
        key = (_layers_key(recipe.mesh), train.micro_batch, train.recompute, is_untied, _engine_key(engine, holdings))
        if key not in self._profiles:
            self._profiles[key] = self._tracer(recipe).profile(recipe, engine)
            self.work += self._profiles[key].ops
        return self._profiles[key]


def _layers_key(table: MeshTable) -> Hashable:
    return table.tp, table.cp, table.ep, table.sequence_parallel, table.ranks > table.tp * table.cp


def _engine_key(engine: Engine, holdings: Holdings) -> Any:
    """What the trace sees of the weight engine."""
    options, mesh = engine.graph, holdings.mesh
    if engine.name == "graph" and not options.holds:
        return mesh.dp_replicate.size, mesh.dp_shard.size, options.accumulates and mesh.dp_replicate.size > 1
    by_graph = ~holdings.by_fsdp2 & holdings.counts.any((0, 2, 3))
    return *by_graph, options.holds and by_graph.any() and holdings.narrow != holdings.wide


def _sent(holdings: Holdings, profile: Profile, ranks: list[int], passes: int) -> dict[str, int]:
    mesh = holdings.mesh
    traced = [
        [Transfer(call.kind, getattr(mesh, call.axis), call.size, times, "") for call, times in calls.items()]
        for calls in profile.calls
    ]
    return bytes_by_axis(
        of_busiest_rank(holdings, ranks, passes, memory.crossing_bytes(holdings, profile), traced), mesh
    )
