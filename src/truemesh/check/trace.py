"""One rank's real training step, run on fake tensors under the checker."""

import hashlib
import math
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truemesh.batch import Batch, token_multiple
from truemesh.check.holdings import Holdings, Inventory
from truemesh.check.kinds import keep_one_of_each, kinds_of
from truemesh.check.stages import AllStages
from truemesh.check.traffic import Transfer, of_busiest_rank
from truemesh.data.patches import Placed, lay_out_images
from truemesh.engine import RankEngine
from truemesh.layers.model import Model, Named
from truemesh.layers.parameter import Layer, share
from truemesh.models.fallback.outline import outline
from truemesh.models.family import is_fallback
from truemesh.models.source import ModelSource
from truemesh.parallel.partition import partition
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import task_class
from truemesh.spmd import Axis, I, Mesh, P, R, S, collectives
from truemesh.spmd.checker.mode import Checker, Collective
from truemesh.spmd.mesh import ROWS, TOKENS
from truemesh.spmd.types import Sharding, normalised


class Case(Enum):
    """What a rank is given in the step."""

    FULL = ""
    # Empty tensors have no types, so only the collectives of such a trace are of use.
    STARVED = "when it has no image and its experts get no token"
    NO_IMAGES = "in a step without images"
    FEW_TARGETS = "in a step with few targets"


@dataclass
class Trace:
    mesh: Mesh
    checker: Checker
    case: Case
    # The units of each pipeline stage.
    stages: list[list[str]]
    # The files whose code asked which rank it runs on.
    rank_readers: set[str]
    # For each unit, the one that was run in its place.
    kind_of: dict[str, str]
    inventory: Inventory
    # The types that each module took and returned, in the order of the calls.
    modules: dict[str, list[str]] = field(default_factory=dict)
    # A digest of each buffer and tensor attribute, which the types take to be the same on every rank.
    constants: dict[str, str] = field(default_factory=dict)
    # Of what one rank hands to the next stage for a micro-batch.
    crossing_bytes: int = 0
    # What is sent once a step follows from the declarations.
    of_micro_batch: list[Collective] = field(default_factory=list)

    @property
    def repeats(self) -> dict[str, list[str]]:
        """The units that were run, each with the later ones that it stands for."""
        return {
            kind: [name for name, each in self.kind_of.items() if each == kind != name]
            for kind in dict.fromkeys(self.kind_of.values())
        }

    def transfers(self, settings: Settings) -> list[Transfer]:
        """Of the pipeline rank that sends the most in a step. The trace has one micro-batch."""
        options, kinds = settings.options, self.inventory.kinds
        of_kinds = [Counter[tuple[str, Axis, int, str]]() for _ in kinds]
        for kind, axis, shape, dtype, site in self.of_micro_batch:
            module = site.module.partition(" ")[0]
            # A tied weight is gathered before the first unit.
            unit = next((number for number, name in enumerate(kinds) if f"{module}.".startswith(f"{name}.")), 0)
            where = f"{site.stage} of {module}" if module else str(site)
            of_kinds[unit][kind, axis, math.prod(shape) * dtype.itemsize, where] += 1
        traced = [[Transfer(*key[:3], times, key[3]) for key, times in calls.items()] for calls in of_kinds]
        holdings = Holdings(self.inventory, self.mesh, self.stages, options, settings.optim.kind)
        return of_busiest_rank(holdings, settings.micro_batches, self.crossing_bytes, traced)


def trace_step(settings: Settings, source: ModelSource, rank: int, case: Case = Case.FULL) -> Trace:
    """Raises ShardingError."""
    trace = _trace(settings, source, rank, case, each_kind_once=True)
    return trace if _repeats_get_the_same(trace) else _trace(settings, source, rank, case, each_kind_once=False)


def _repeats_get_the_same(trace: Trace) -> bool:
    """A unit stands for its like only if it, and all that lie between them, keep the type that they are given."""
    units = list(trace.kind_of)
    for first, later in trace.repeats.items():
        between = units[units.index(first) : units.index(later[-1])] if later else []
        if len({kind for name in between for kind in trace.modules.get(trace.kind_of[name], ())}) > 1:
            return False
    return True


def _trace(settings: Settings, source: ModelSource, rank: int, case: Case, each_kind_once: bool) -> Trace:
    mesh = Mesh(**settings.mesh.layout, rank=rank)
    checker = Checker({}, starved=True) if case is Case.STARVED else Checker(mesh.atoms)
    mesh.report_to(checker)
    readers = _watch_ranks(mesh)
    model = outline(source.build(mesh), mesh) if is_fallback(source.config) else source.build(mesh)
    stages = partition(model, len(settings.mesh.stage_ranks), settings.data.seq_len)
    kind_of = {name: name for name in model.units}
    if each_kind_once:
        kind_of = kinds_of(model, settings.train.block_modes, has_picks=case is Case.FEW_TARGETS)
    trace = Trace(mesh, checker, case, stages, readers, kind_of, Inventory(model, kind_of))
    keep_one_of_each(model, kind_of)
    _watch_modules(model, trace)
    for prefix, module in model.named_modules():
        for name, value in [*module.named_buffers(recurse=False), *vars(module).items()]:
            if isinstance(value, Tensor) and not value.is_meta:
                content = value.detach().flatten().contiguous().view(torch.uint8).numpy()
                trace.constants[f"{prefix}.{name}"] = hashlib.sha256(content.data).hexdigest()

    # FSDP2's flat buffers are opaque, so the checker reads the engine whose gathers are ordinary ops.
    holds = settings.options.holds_weights or settings.train.weights == "fsdp2"
    options = settings.options._replace(weights="graph", compile="none", holds_weights=holds)
    # So are those of a reproducible run, whose sums have the types of the plain ones.
    options = options._replace(reproducible=False)
    all_stages = partial(AllStages, units=[[name for name in names if name in model.units] for names in stages])
    batch = sample_batch(settings, source, mesh, case, targets=0.5 if case is Case.FEW_TARGETS else 1.0)
    task = task_class(settings)(settings)
    with checker.running():
        engine = RankEngine(model, mesh, options, settings.optim_options, make_pipeline=all_stages)
        _type_state(engine, checker)
        by_token: dict[Axis, Sharding] = {mesh.dp: S(ROWS), mesh.cp: S(TOKENS)}
        typed = batch.map(lambda t: _input(checker, t.shape, t.dtype, by_token))
        of_task = task.rehearse(engine, typed, partial(_input, checker))
        _check_gradients(engine, checker)
        assert isinstance(engine.pipeline, AllStages)
        trace.crossing_bytes, trace.of_micro_batch = engine.pipeline.crossing_bytes, engine.pipeline.of_micro_batch
        if mesh.pp.size > 1:
            engine.pipeline.tell_stages_apart(engine.metrics)
        kept = {f"The step's {name}": value for name, value in engine.step(of_task).items()}

        everywhere: dict[Axis, Sharding] = {mesh.pp: I, mesh.dp_cp: I, mesh.tp: I}
        for name, tensor in (kept | {f"After the step, the buffer {n}": b for n, b in model.named_buffers()}).items():
            checker.expect(tensor, everywhere, name, tell_i_from_r=False)
        for name, shard in engine.shards.items():
            checker.expect(shard.parameter, shard.types, f"After the step, {name}", tell_i_from_r=False)
    return trace


def _type_state(engine: RankEngine, checker: Checker) -> None:
    for name, shard in (engine.shards | engine.pipeline.copies).items():
        checker.assert_type(shard.parameter, shard.types, name)
    for stage in engine.pipeline.stages:
        for name, weight in stage.weights.graph.gathered.items():
            if weight.once:
                checker.assert_type(weight.sink, weight.sink_types, name)
    for name, buffer in list(engine.model.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        setattr(engine.model.get_submodule(owner), attribute, _input(checker, buffer.shape, buffer.dtype, {}))


def _check_gradients(engine: RankEngine, checker: Checker) -> None:
    """Some sums are taken after the backward, where no hook sees them. All must be done before the update."""
    for name, shard in engine.shards.items():
        if (grad := shard.parameter.grad) is not None:
            summed = {axis: I if sharding is R else sharding for axis, sharding in shard.types.items()}
            site = checker.readings(grad)[0].origin
            checker.expect(grad, summed, f"The gradient of {name}", tell_i_from_r=False, site=site)


def sample_batch(settings: Settings, source: ModelSource, mesh: Mesh, case: Case, targets: float = 1.0) -> Batch:
    """For its shapes, with that share of targets. Where there are images, one fills about a quarter of each row."""
    multiple = token_multiple(mesh.cp.size, mesh.tp.size)
    rows, tokens = settings.train.micro_batch, share(settings.data.seq_len, multiple) * multiple
    positions, images = np.zeros((rows, tokens), np.int64), None
    form = None if case is Case.NO_IMAGES else source.image_format(settings.data.max_pixels)
    if form:
        side = max(1, math.isqrt(tokens // 4))
        # One feature a patch stands for them all, to save the memory.
        narrow, pixels = replace(form, patch_size=1, frames=1), np.zeros(((side * form.merge_size) ** 2, 3), np.float32)
        placed = [Placed(row, 0, (0, tokens), (side, side), pixels) for row in range(rows * (case is Case.FULL))]
        images = lay_out_images(placed, positions, narrow, multiple)
    ids = torch.from_numpy(positions)
    batch = Batch(ids, ids, ids, ids, images).looking_ahead(source.mtp_depths).share_of(0, mesh.cp.size)
    if 0 < targets < 1:
        picks = torch.arange(math.ceil(targets * batch.tokens.numel())).unsqueeze(0)
        batch = batch._replace(picks=picks, ahead=tuple(each._replace(picks=picks) for each in batch.ahead))
    return batch.map(lambda t: t[..., :1].expand(-1, -1, form.patch_features) if form and t.is_floating_point() else t)


def _input(checker: Checker, shape: Any, dtype: torch.dtype, types: Mapping[Axis, Sharding]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    checker.assert_type(tensor, dict(types))
    return tensor


def _watch_ranks(mesh: Mesh) -> set[str]:
    """A set that gains each file that reads a rank's number, but for the collectives and the step's seed.

    The types already take random numbers to differ between ranks.
    """
    readers: set[str] = set()

    def noting(owner: object, name: str) -> Any:
        is_watched = name == "rank" and (code := sys._getframe(1).f_code) is not RankEngine._seeded.__code__
        if is_watched and code.co_filename != collectives.__file__:
            readers.add(code.co_filename)
        return object.__getattribute__(owner, name)

    for owner in [*(value for value in vars(mesh).values() if isinstance(value, Axis)), mesh]:
        object.__setattr__(owner, "__class__", type(type(owner).__name__, (type(owner),), {"__getattribute__": noting}))
    return readers


def _watch_modules(model: Model, trace: Trace) -> None:
    names = {module: name for name, module in model.named_modules() if name and not isinstance(module, nn.Identity)}
    trace.checker.locator.module_names = names
    for module, name in names.items():
        module.register_forward_pre_hook(partial(_at_boundary, trace, name))
        module.register_forward_hook(partial(_at_boundary, trace, name))


def _at_boundary(trace: Trace, name: str, module: nn.Module, args: tuple[Any, ...], *output: Any) -> None:
    """Hold a layer to its contract, and note the types for --explain."""
    tensor = next(iter(output or args), None)
    tensor = tensor.x if isinstance(tensor, Named) else tensor
    if not isinstance(tensor, Tensor):
        return
    if isinstance(module, Layer) and module.contract:
        on_tp = normalised(module.contract.returns if output else module.contract.takes, tensor.shape)
        subject = f"By its contract, the {'result' if output else 'input'} of {name} ({type(module).__name__})"
        wanted: dict[Axis, Sharding] = {trace.mesh.dp: S(ROWS) if tensor.ndim else P, trace.mesh.tp: on_tp}
        if name in trace.kind_of:  # inside a unit, a layer may be given whole rows
            wanted = {trace.mesh.cp: S(TOKENS) if tensor.ndim else P} | wanted
        # A wrong result is shown at the last line that the layer ran, and not at its caller's.
        trace.checker.expect(tensor, wanted, subject, site=trace.checker.locator.last if output else None)
    if len(seen := trace.modules.setdefault(name, [])) < 2:
        seen.append(trace.checker.describe(tensor))
