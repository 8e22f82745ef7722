"""The real engine, watched at each stage of a step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truemesh.batch import Batch
from truemesh.engine import RankEngine, Totals
from truemesh.errors import SharedRunError
from truemesh.layers.model import reads_images
from truemesh.layers.reporting import LOAD_METRICS
from truemesh.losses import Loss
from truemesh.optim import gradients
from truemesh.parallel.shard import Piece
from truemesh.verifier import invariants, precision
from truemesh.verifier.comparison import Comparison, documents
from truemesh.verifier.dropout import Draw, Dropout, faults_in_rehearsal, warning_of_random_numbers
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
    # The state after each step whose checkpoint is written in the background, in a dtype that rounds.
    to_be_saved: dict[int, dict[str, Tensor]] = field(default_factory=dict)

    def see(self, step: int, stage: str, pieces: Mapping[str, Piece], like: str = "") -> None:
        if not self.compares(step):
            return
        if self.trial.is_smooth or stage in ("initial weights", "rows"):
            self.comparison.see(step, stage, pieces, like)
        elif stage == "gradient":
            self.comparison.see(step, stage, dict.fromkeys(pieces, Piece.whole(torch.ones(()))))

    def compares(self, step: int) -> bool:
        return self.trial.has_reference and step <= self.trial.compared_steps


class WatchedEngine(RankEngine):
    def __init__(self, watch: Watch, *rest: Any) -> None:
        super().__init__(*rest)
        self.watch, self.is_rounded = watch, self.options.dtype != torch.float64
        self.whole_step: Sequence[Batch] | None = None
        # Of the step so far. A task may hand them in over several calls.
        self.batches: list[Batch] = []
        # Of a task's last rehearsal: each micro-batch's tokens, and dropout's draws.
        self.rehearsed: tuple[list[Tensor], list[Draw]] | None = None

    def begin(self) -> None:
        """Once it has its first weights, and before a task reads them."""
        trial, weights = self.watch.trial, self._weights() | self._buffers()
        known = trial.weights.keys() & weights.keys() - self.state.packed.keys()
        for name in known if self.watch.comparison.is_reference else ():
            weights[name].values.copy_(trial.weights[name])
        self.watch.see(1, "initial weights", weights)
        if trial.job.source.small:
            self.watch.faults += invariants.faults_in_start(self)
        if not trial.job.pretrained and self.has_only_known_layers:
            self.watch.faults += invariants.faults_in_draws(self.state)
        for key, piece in self.state.pieces().items() if trial.plan.earlier_updates else ():
            if key.startswith("updates/"):
                piece.values.fill_(trial.plan.earlier_updates)
        self._level_the_routers()

    def forward_backward(self, batches: Sequence[Batch], loss: Loss | None = None) -> Totals:
        watch, number = self.watch, self.steps_done + 1
        self.batches += batches
        if number == watch.probed and not self.pending:
            watch.recording.watch(self.model)
        if watch.comparison.is_reference:
            with warning_of_random_numbers(self.model) if number == 1 else nullcontext():
                return super().forward_backward(batches, loss)
        watch.faults += invariants.faults_in_modes(self.model, watch.trial.job)
        watch.dropout.now, before = (watch.leg, number), len(watch.dropout.draws)
        try:
            # Hooks do not run inside a compiled block.
            with watch.dropout.counting(self.model, watch.faults) if self.options.compile == "none" else nullcontext():
                totals = super().forward_backward(batches, loss)
        finally:
            watch.dropout.now = None
        if loss and self.rehearsed and [*map(id, self.rehearsed[0])] == [id(batch.tokens) for batch in batches]:
            watch.faults += faults_in_rehearsal(self.rehearsed[1], watch.dropout.draws[before:])
        self.rehearsed = None
        if number == 1 and self.options.dtype == torch.bfloat16 and len(self.pending) == 1:
            part_of = partial(self._part_of, batches, loss is not None)
            # A task's own loss cannot be called on a part of its step, so a sum stands in for it.
            with part_of(batches) if loss else nullcontext():
                watch.faults += precision.faults_in_sums(self, batches, part_of)
        return totals

    def rehearse(self, batches: Sequence[Batch]) -> list[Tensor]:
        watch = self.watch
        if watch.comparison.is_reference or watch.dropout.now:
            return super().rehearse(batches)
        with watch.dropout.apart((watch.leg, self.steps_done + 1)) as draws:
            self.rehearsed = [batch.tokens for batch in batches], draws
            return super().rehearse(batches)

    def step(self, also: Mapping[str, Tensor] | None = None, highest_loss: float = torch.inf) -> dict[str, Tensor]:
        watch, see = self.watch, partial(self.watch.see, number := self.steps_done + 1)
        batches, self.batches = self.batches, []
        if not watch.trial.job.has_examples:  # which are packed to suit the mesh
            see("rows", documents(batches, self.mesh))
        has_images = any(batch.images and bool((batch.images.slots >= 0).any()) for batch in batches)
        if watch.comparison.is_reference and not has_images:
            self._leave_out_the_tower()
        # Last parameter first, as the backward meets them.
        shards = reversed(self.shards.items())
        see("gradient", {name: shard.piece(grad) for name, shard in shards if (grad := shard.grad) is not None})
        norm, loss = precision.gradient_norm(self), float(sum(each.loss for each in self.pending))
        is_idle = not sum(each.targets for each in self.pending) or loss > highest_loss
        before = invariants.copy_of(self.state) if is_idle else None
        if self.is_rounded and self.has_only_known_layers and not is_idle:
            watch.faults += invariants.faults_in_reach(self)
        if watch.trial.plan.skip_spikes:  # each rank must have the same, and a resumed run too
            see("spike", {"highest loss": Piece.whole(torch.tensor(min(highest_loss, 2 * loss), dtype=torch.float64))})
        metrics = super().step(also, highest_loss)
        apart = ("grad_norm", *LOAD_METRICS * (not watch.trial.compares_load))
        see("loss", {name: Piece.whole(value) for name, value in metrics.items() if name not in apart})
        see("gradient norm", {"gradient norm": Piece.whole(metrics["grad_norm"])})
        see("buffer", self._buffers())
        see("updated weights", self._weights())
        if watch.trial.dtype != "float64":
            see("moments", self._moments())
        if (number - 1) % (settings := watch.trial.job.settings).grpo.updates == 0:
            limit = watch.comparison.tolerance.limit if watch.trial.is_smooth else math.inf
            limit /= min(1, settings.grpo.temperature) if self.is_rounded else 1  # which magnifies a logit's rounding
            watch.faults += invariants.faults_in_samples(metrics, settings.task, limit)
        if before is not None:
            watch.faults += [
                f"Step {number} is not to be applied, and changes {key}"
                for key in invariants.first_changed(before, self.state)
            ]
        else:
            watch.faults += precision.faults_in_norm(metrics["grad_norm"], norm)
            watch.faults += precision.faults_in_state(self) if self.is_rounded else []
        if kept := [name for name, shard in self.shards.items() if shard.grad is not None]:
            watch.faults.append(f"Step {number} leaves a gradient of {kept[0]} behind")
        if number in {leg.start for leg in watch.trial.plan.legs} and watch.comparison.is_reference:
            watch.see(number + 1, "state after resuming", self.state.pieces())
        if not watch.comparison.is_reference and watch.comparison.has_parted():
            raise SharedRunError("The runs have parted.")
        if watch.compares(number) and watch.trial.is_smooth and not watch.comparison.is_reference:
            trained = {
                name: each for name, each in self._weights().items() if self.shards[name].parameter.requires_grad
            }
            watch.comparison.take_over(number, "updated weights", trained)
        self._level_the_routers()
        if self.is_rounded and settings.checkpoint.background and number < watch.trial.steps:
            watch.to_be_saved[number] = invariants.copy_of(self.state)
        return metrics

    def _level_the_routers(self) -> None:
        """So that no rounding changes a choice of experts."""
        for name in router_weights(self.model) if self.watch.trial.dtype != "float64" else ():
            if name in self.shards:
                self.shards[name].tensor.zero_()

    def _leave_out_the_tower(self) -> None:
        """It has run on a blank image, and sits the step out as if it had not."""
        for unit in filter(reads_images, self.model.units.values()):
            unit.zero_grad()

    @contextmanager
    def _part_of(self, whole: Sequence[Batch], has_own_loss: bool, part: Sequence[Batch]) -> Iterator[None]:
        restore, self.whole_step = self.snapshot(), whole
        gradients.take(self.shards)
        super().forward_backward(part, (lambda _, y: y.sum()) if has_own_loss else None)
        yield
        restore()
        self.whole_step = None

    def _count(self, batches: Sequence[Batch]) -> tuple[Tensor, ...]:
        return super()._count(self.whole_step or batches)

    def _weights(self) -> dict[str, Piece]:
        return {name: shard.piece(shard.tensor) for name, shard in self.shards.items()}

    def _buffers(self) -> dict[str, Piece]:
        return {name: Piece.whole(buffer) for name, buffer in self.model.named_buffers()}

    def _moments(self) -> dict[str, Piece]:
        """They show the clipped gradient's size, which Adam's update hides."""
        return {key: piece for key, piece in self.state.pieces().items() if key.startswith(("exp_avg/", "momentum"))}
