"""One rank's model, and the training step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from truemesh.data.batch import NO_TARGET, Batch
from truemesh.layers.model import Model
from truemesh.parallel.blocks import compile_blocks, recompute_blocks
from truemesh.parallel.shard import Shard
from truemesh.parallel.weights import shard_weights, sum_replicas_in_next_backward
from truemesh.spmd import I, Mesh, P, redistribute
from truemesh.state import gradients
from truemesh.state.contents import State
from truemesh.state.optimizer import AdamW
from truemesh.train.balance import Balancer
from truemesh.train.recipe import Recipe, TrainTable
from truemesh.train.schedule import assign_groups, frozen_by, lr_scale


class StepResult(NamedTuple):
    """The same on every rank."""

    loss: Tensor
    grad_norm: Tensor
    targets: Tensor
    # For a model with experts: their load, and the auxiliary loss.
    balance: dict[str, Tensor]

    def by_name(self) -> dict[str, Tensor]:
        return {"loss": self.loss, "grad_norm": self.grad_norm, "targets": self.targets, **self.balance}


def parallelise(model: Model, mesh: Mesh, train: TrainTable) -> dict[str, Shard]:
    model.use_kernels(train.kernels)
    recompute_blocks(model, train.recompute)
    if train.compile == "blocks":
        compile_blocks(model, train.compiler)
    return shard_weights(model, mesh, getattr(torch, train.dtype or "float32"), train.weights)


def count_targets(batches: Sequence[Batch], mesh: Mesh) -> Tensor:
    """Over all the data ranks."""
    own = torch.stack([(batch.targets != NO_TARGET).sum() for batch in batches]).sum()
    return redistribute(own, mesh.dp, P, I)


class Trainer:
    """A sharded model with its optimizer. The weights start as zeros, for the caller to fill."""

    def __init__(self, model: Model, mesh: Mesh, recipe: Recipe) -> None:
        self.model, self.mesh, self.recipe = model, mesh, recipe
        for name in frozen_by(recipe.model.freeze, model.declared()):
            model.get_parameter(name).requires_grad_(False)
        self.shards = parallelise(model, mesh, recipe.train)
        groups = assign_groups(recipe.optim, model.declared())
        self.optimizer = AdamW(self.shards, groups, (recipe.optim.betas[0], recipe.optim.betas[1]), recipe.optim.eps)
        self.balancer = Balancer(model, mesh, recipe)

    @property
    def state(self) -> State:
        return State(self.model, self.shards, self.optimizer)

    def step(self, number: int, batches: Sequence[Batch]) -> StepResult:
        """Step `number` (from 1), on this rank's micro-batches. The clipped gradients stay until the next step."""
        for shard in self.shards.values():
            shard.parameter.grad = None
        targets = count_targets(batches, self.mesh)
        loss = self._accumulate(batches, targets.clamp(min=1))
        gradients.sum_over_tp(self.shards.values(), self.mesh)
        return StepResult(loss, self.update(number), targets, self.balancer.finish_step())

    def update(self, number: int) -> Tensor:
        """Clip the finished gradients and apply them. Returns their norm before clipping."""
        optim, shards = self.recipe.optim, self.shards.values()
        norm = gradients.global_norm(shards)
        if optim.clip:
            gradients.clip(shards, norm, optim.clip)
        self.optimizer.step(lr_scale(optim, number, self.recipe.train.steps))
        return norm

    def _accumulate(self, batches: Sequence[Batch], targets: Tensor) -> Tensor:
        losses = []
        for index, batch in enumerate(batches):
            sum_replicas_in_next_backward(self.model, index == len(batches) - 1)
            # Divided by the whole step's targets, so that every sum of gradients is a plain sum.
            loss = self.model(batch) / targets
            loss.backward()
            losses.append(loss.detach())
        return redistribute(torch.stack(losses).sum(), self.mesh.dp, P, I)
