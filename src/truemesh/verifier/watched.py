"""The real engine, watched at each stage of a step."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truemesh.batch import Batch
from truemesh.engine import RankEngine, Scores, Totals
from truemesh.errors import SharedRunError
from truemesh.losses import Loss
from truemesh.parallel.shard import Piece
from truemesh.verifier import precision
from truemesh.verifier.comparison import Comparison, documents
from truemesh.verifier.dropout import Dropout, warning_of_random_numbers
from truemesh.verifier.probe import Recording
from truemesh.verifier.random_weights import router_weights
from truemesh.verifier.trials import Trial


@dataclass
class Watch:
    """What one rank notes in one trial, through all its legs."""

    trial: Trial
    comparison: Comparison
    # The step in which to record what each module does.
    probed: int | None
    leg: int = 0
    recording: Recording = field(default_factory=Recording)
    dropout: Dropout = field(default_factory=Dropout)
    # What shows without a second run, in words.
    faults: list[str] = field(default_factory=list)
    has_stepped: threading.Event = field(default_factory=threading.Event)

    def see(self, step: int, stage: str, pieces: Mapping[str, Piece], like: str = "") -> None:
        # After a rounded update, tokens may choose other experts.
        if self.trial.has_reference and (self.trial.dtype == "float64" or step == 1):
            self.comparison.see(step, stage, pieces, like)


class WatchedEngine(RankEngine):
    def __init__(self, watch: Watch, *rest: Any) -> None:
        super().__init__(*rest)
        self.watch, self.is_rounded = watch, self.options.dtype != torch.float64
        self.whole_step: Sequence[Batch] | None = None

    def begin(self) -> None:
        """Once it has its first weights, and before a task reads them."""
        trial, weights = self.watch.trial, self._weights() | self._buffers()
        for name in trial.weights.keys() & weights.keys() if self.watch.comparison.is_reference else ():
            weights[name].values.copy_(trial.weights[name])
        self.watch.see(1, "initial weights", weights)
        for name in router_weights(self.model) if trial.dtype != "float64" else ():
            if name in self.shards:
                self.shards[name].tensor.zero_()

    def forward_backward(self, batches: Sequence[Batch], loss: Loss | None = None) -> Totals:
        watch, number = self.watch, self.steps_done + 1
        if number == watch.probed:
            watch.recording.watch(self.model)
        if not watch.trial.job.has_examples:  # which are packed to suit the mesh
            watch.see(number, "rows", documents(batches, self.mesh))
        if number == 1 and self.options.dtype == torch.bfloat16:
            watch.faults += precision.faults_in_sums(self, batches, partial(self._part_of, batches, loss is not None))
        if watch.comparison.is_reference:
            with warning_of_random_numbers(self.model) if number == 1 else nullcontext():
                return super().forward_backward(batches, loss)
        watch.dropout.now = watch.leg, number
        try:
            return super().forward_backward(batches, loss)
        finally:
            watch.dropout.now = None

    def step(self, also: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        watch, see = self.watch, partial(self.watch.see, number := self.steps_done + 1)
        # Last parameter first, as the backward meets them.
        shards = reversed(self.shards.items())
        see("gradient", {name: shard.piece(grad) for name, shard in shards if (grad := shard.grad) is not None})
        norm = precision.gradient_norm(self) if self.is_rounded else 0.0
        before = None if sum(each.targets for each in self.pending) else self.copy_of_state()
        metrics = super().step(also)
        see("loss", {name: Piece.whole(value) for name, value in metrics.items() if name != "grad_norm"})
        see("gradient norm", {"gradient norm": Piece.whole(metrics["grad_norm"])})
        see("buffer", self._buffers())
        see("updated weights", self._weights())
        if watch.trial.dtype != "float64":
            see("moments", self._moments())
        if before is not None:
            watch.faults += [f"Step {number} has no target, and changes {key}" for key in self.changed_since(before)]
        elif self.is_rounded:
            watch.faults += precision.faults_in_norm(metrics["grad_norm"], norm) + precision.faults_in_state(self)
        if number in {leg.start for leg in watch.trial.legs} and watch.comparison.is_reference:
            watch.see(number + 1, "state after resuming", self.state.pieces())
        watch.has_stepped.set()
        if not watch.comparison.is_reference and watch.comparison.has_parted():
            raise SharedRunError("The runs have parted.")
        return metrics

    def evaluate(self, batches: Any) -> Scores:
        dropout = self.watch.dropout
        dropout.now, dropout.is_evaluating = (self.watch.leg, self.steps_done), True
        try:
            return super().evaluate(batches)
        finally:
            dropout.now, dropout.is_evaluating = None, False

    def copy_of_state(self) -> dict[str, Tensor]:
        """Of what is trained or moved."""
        frozen = {f"weights/{name}" for name, shard in self.shards.items() if not shard.parameter.requires_grad}
        return {key: piece.values.clone() for key, piece in self.state.pieces().items() if key not in frozen}

    def changed_since(self, state: Mapping[str, Tensor]) -> list[str]:
        """The first of its keys, if any."""
        return [key for key, values in self.copy_of_state().items() if not torch.equal(values, state[key])][:1]

    def _part_of(
        self, whole: Sequence[Batch], has_own_loss: bool, part: Sequence[Batch]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        restore, self.whole_step = self.snapshot(), whole
        totals = super().forward_backward(part, (lambda _, y: y.sum()) if has_own_loss else None)
        grads = {
            name: shard.piece(grad).values.clone()
            for name, shard in self.shards.items()
            if (grad := shard.grad) is not None
        }
        restore()
        self.whole_step = None
        return totals.loss, grads

    def _count(self, batches: Sequence[Batch]) -> tuple[Tensor, ...]:
        return super()._count(self.whole_step or batches)

    def _weights(self) -> dict[str, Piece]:
        return {name: shard.piece(shard.tensor) for name, shard in self.shards.items()}

    def _buffers(self) -> dict[str, Piece]:
        return {name: Piece.whole(buffer) for name, buffer in self.model.named_buffers()}

    def _moments(self) -> dict[str, Piece]:
        """They show the clipped gradient's size, which Adam's update hides."""
        return {key: piece for key, piece in self.state.pieces().items() if key.startswith(("exp_avg/", "momentum"))}
