"""A pipeline under the checker. One run plays all the stages in turn, in place of torch's schedule."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from truemesh.data.batch import Batch
from truemesh.layers.model import Model
from truemesh.parallel.pipeline import Pipeline
from truemesh.parallel.schedules import Schedule
from truemesh.spmd import I, Mesh, P, S, ShardingError
from truemesh.spmd.mesh import ROWS, TOKENS
from truemesh.train.recipe import Recipe
from truemesh.train.step import Trainer, make_pipeline


class _AllStages(Pipeline):
    def runs(self, stage: int) -> bool:
        return True


class _InTurn(Schedule):
    def run(self, batches: Sequence[Batch], targets: Tensor) -> Tensor:
        mesh, (batch,) = self.pipeline.mesh, batches
        ends: list[tuple[Any, Tensor]] = []
        for stage in (stage for stage in self.pipeline.stages.values() if stage.units):
            x = ends[-1][1].detach().requires_grad_() if ends else None
            ends.append((x, stage(batch, None if x is None else x.clone())))
        loss = ends[-1][1] / targets
        loss.backward()
        for (x, _), (_, y) in zip(ends[:0:-1], ends[-2::-1], strict=True):
            if y.requires_grad:
                y.backward(x.grad)

        loss, tied = loss.detach(), {name for tie in self.pipeline.ties for name in (tie.name, tie.copy)}
        leaves: list[Tensor | None] = [
            p for stage in self.pipeline.stages.values() for name, p in stage.named_parameters() if name in tied
        ]
        leaves += [router.tally for stage in self.pipeline.stages.values() for router in stage.routers]
        for term in (loss, *(leaf.grad for leaf in leaves if leaf is not None)):
            _as_a_term(term, mesh)
        return loss


def _as_a_term(tensor: Tensor | None, mesh: Mesh) -> None:
    """What one stage has of a sum over all of them is a term, and the others' terms may be zero."""
    if tensor is not None:
        mesh.pp.checker.retype(tensor, mesh.pp, I, P)


class StagedTrainer(Trainer):
    """`units` has the whole model's stages, of which `model` may lack the units that repeat."""

    def __init__(self, model: Model, mesh: Mesh, recipe: Recipe, units: list[list[str]]) -> None:
        self.units = [[name for name in names if name in model.units] for names in units]
        super().__init__(model, mesh, recipe)

    def update(self, number: int, loss: Tensor) -> Tensor:
        # From here on it matters that each stage has other parameters: together they are slices of one long list.
        for shard in self.shards.values():
            for tensor in (shard.parameter, shard.parameter.grad):
                if tensor is not None:
                    self.mesh.pp.checker.retype(tensor, self.mesh.pp, I, S(0))
        return super().update(number, loss)

    def _make_schedule(self) -> Schedule:
        pipeline = make_pipeline(self.model, self.mesh, self.recipe, self.units, _AllStages)
        return _InTurn(pipeline, self.recipe.mesh.schedule, split_backward=False)


def check_crossing(pipeline: Pipeline, name: str, y: Tensor, batch: Batch) -> None:
    """`y`, the result of unit `name`, goes to the next stage, which can only take it for the stream."""
    mesh, wanted = pipeline.mesh, pipeline.stream_like(batch)
    subject = f"What {name} hands to the next pipeline stage"
    if (y.shape, y.dtype) != (wanted.shape, wanted.dtype):
        raise ShardingError(
            f"{subject} is {y.dtype}{list(y.shape)} on a rank, and that stage receives "
            f"{wanted.dtype}{list(wanted.shape)}\n"
            "  fix: Between units, keep the stream at the embedding's width and in the dtype that it was given in."
        )
    mesh.pp.checker.expect(y, {mesh.dp: S(ROWS), mesh.cp: S(TOKENS), mesh.tp: mesh.stream}, subject)
