"""One rank's model, and the training step."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from truemesh.data.batch import NO_TARGET, Batch
from truemesh.kernels.blas import fastest_matmul
from truemesh.layers.model import Model
from truemesh.parallel.blocks import compile_blocks, compile_whole, recompute_blocks
from truemesh.parallel.graph import GraphOptions
from truemesh.parallel.partition import partition
from truemesh.parallel.pipeline import Pipeline
from truemesh.parallel.schedules import Schedule
from truemesh.parallel.shard import Piece
from truemesh.parallel.weights import Engine, Weights
from truemesh.spmd import I, Mesh, P, compat, redistribute
from truemesh.state import gradients
from truemesh.state.contents import State
from truemesh.state.optimizer import AdamW
from truemesh.train.balance import Balancer
from truemesh.train.device import dtype_of
from truemesh.train.flops import FlopCounter
from truemesh.train.learning_rate import lr_scale
from truemesh.train.patterns import assign_groups, freeze
from truemesh.train.recipe import Recipe, TrainTable


class StepResult(NamedTuple):
    """The same on every rank."""

    loss: Tensor
    grad_norm: Tensor
    targets: Tensor
    # For a model with experts: their load, and the auxiliary loss.
    balance: dict[str, Tensor]

    def by_name(self) -> dict[str, Tensor]:
        return {"loss": self.loss, "grad_norm": self.grad_norm, "targets": self.targets, **self.balance}


def parallelise(model: Model, mesh: Mesh, recipe: Recipe) -> Weights:
    train = recipe.train
    _prepare_blocks(model, train)
    weights = Weights(model, mesh, engine_of(recipe))
    if train.compile == "full":
        compile_whole(model, train.compiler)
    return weights


def stage_units(model: Model, recipe: Recipe) -> list[list[str]]:
    return partition(model, len(recipe.mesh.stage_ranks), recipe.data.seq_len or 0)


def make_pipeline(
    model: Model, mesh: Mesh, recipe: Recipe, units: list[list[str]], kind: type[Pipeline] = Pipeline
) -> Pipeline:
    train = recipe.train
    _prepare_blocks(model, train)
    pipeline = kind(model, mesh, units, recipe.mesh.schedule, engine_of(recipe))
    for stage in pipeline.stages.values():
        if train.compile == "full" and stage.units:
            compile_whole(stage, train.compiler)
    return pipeline


def engine_of(recipe: Recipe) -> Engine:
    train, mesh, base = recipe.train, recipe.mesh, recipe.lora.base
    # As FSDP2 does in a pipeline. Otherwise each micro-batch under way would keep a cast of the weights that it leaves.
    holds = bool(train.hold_weights) or (train.weights == "fsdp2" and mesh.pp > 1)
    options = GraphOptions(holds, train.passes(mesh) > 1, train.recompute != "none")
    return Engine(train.weights, dtype_of(train), options, base and getattr(torch, base))


def splits_backward(model: Model, train: TrainTable) -> bool:
    # A recomputed or compiled block would run all of its backward in each half of a split one.
    # torch cannot split it at all where a weight is used twice, as it may be in a user's model.
    return train.recompute == train.compile == "none" and model.uses_weights_once and compat.can_split_backward()


def _prepare_blocks(model: Model, train: TrainTable) -> None:
    model.use_kernels(train.kernels)
    recompute_blocks(model, train.recompute)
    if train.compile == "blocks":
        compile_blocks(model, train.compiler, train.device or "cpu")


def count_targets(batches: Sequence[Batch], mesh: Mesh) -> Tensor:
    """Over all the ranks that have different tokens."""
    own = torch.stack([(batch.targets != NO_TARGET).sum() for batch in batches]).sum()
    return redistribute(own, mesh.dp_cp, P, I)


class Trainer:
    """A sharded model with its optimizer. The weights start as zeros, for the caller to fill."""

    def __init__(self, model: Model, mesh: Mesh, recipe: Recipe) -> None:
        self.model, self.mesh, self.recipe = model, mesh, recipe
        freeze(model, recipe)
        # These are of the whole model, from which a pipeline then takes the other stages away.
        groups, self.balancer = assign_groups(recipe.optim, model.declared()), Balancer(model, mesh, recipe)
        self.flops = FlopCounter(model, recipe.data.seq_len or 1)
        self.schedule = self._make_schedule() if mesh.pp.size > 1 else None
        self.weights = self.schedule.pipeline.weights if self.schedule else [parallelise(model, mesh, recipe)]
        self.shards = self.schedule.pipeline.shards if self.schedule else self.weights[0].shards
        self.optimizer = AdamW(self.shards, groups, (recipe.optim.betas[0], recipe.optim.betas[1]), recipe.optim.eps)
        self._unrounded: dict[str, Piece] = {}

    @property
    def state(self) -> State:
        return State(self.model, self.mesh, self.shards, self.optimizer, self._unrounded)

    def step(self, number: int, batches: Sequence[Batch]) -> StepResult:
        """Step `number` (from 1), on this rank's micro-batches. The clipped gradients stay until the next step."""
        for shard in self.shards.values():
            shard.parameter.grad = None
        targets = count_targets(batches, self.mesh)
        run = partial(self._through_pipeline, self.schedule) if self.schedule else self._accumulate
        with fastest_matmul(self.mesh.device, dtype_of(self.recipe.train)):
            loss = redistribute(run(batches, targets.clamp(min=1)), self.mesh.dp_cp, P, I)
        gradients.sum_over_tp(self.shards.values(), self.mesh)
        norm = self.update(number, loss)
        return StepResult(loss, norm, targets, self.balancer.finish_step((loss + norm).isfinite()))

    def update(self, number: int, loss: Tensor) -> Tensor:
        """Clip the finished gradients, and apply them if they and the loss are finite. Returns their norm."""
        optim, shards = self.recipe.optim, self.shards.values()
        norm = gradients.global_norm(shards, self.mesh)
        if optim.clip:
            gradients.clip(shards, norm, optim.clip)
        self.optimizer.step(lr_scale(optim, number, self.recipe.train.steps), (loss + norm).isfinite())
        return norm

    def _accumulate(self, batches: Sequence[Batch], targets: Tensor) -> Tensor:
        losses, (weights,) = [], self.weights
        with weights.step():
            for index, batch in enumerate(batches):
                weights.announce_pass(is_last=index == len(batches) - 1)
                # Divided by the whole step's targets, so that every sum of gradients is a plain sum.
                loss = self.model(batch) / targets
                if loss.requires_grad:  # not if only a vision tower is trained, and the step has no image
                    loss.backward()
                losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _through_pipeline(self, schedule: Schedule, batches: Sequence[Batch], targets: Tensor) -> Tensor:
        schedule.pipeline.send_tied_weights()
        with ExitStack() as stack:
            for weights in self.weights:
                stack.enter_context(weights.step())
            loss = schedule.run(batches, targets)
        schedule.pipeline.sum_tied_gradients()
        return redistribute(loss, self.mesh.pp, P, I)

    def _make_schedule(self) -> Schedule:
        pipeline = make_pipeline(self.model, self.mesh, self.recipe, stage_units(self.model, self.recipe))
        return Schedule(pipeline, self.recipe.mesh.schedule, splits_backward(self.model, self.recipe.train))
