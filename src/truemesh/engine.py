"""One rank's model and optimizer, and the whole training step. Nothing else runs a model.

Every rank makes the same calls, each on its own micro-batches. Gradients add up over `forward_backward` until `step`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truemesh import _torch, devices
from truemesh.batch import Batch
from truemesh.checkpoint.state import State
from truemesh.files import source_digest
from truemesh.kernels import cpp
from truemesh.kernels.blas import fastest_matmul
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.losses import Loss
from truemesh.optim import gradients
from truemesh.optim.adamw import AdamW
from truemesh.optim.balance import balance
from truemesh.optim.muon import Muon
from truemesh.optim.options import OptimOptions
from truemesh.optim.repeatable import RepeatableAdamW, RepeatableMuon
from truemesh.parallel.blocks import wrap_units
from truemesh.parallel.exact import exact_norm, exact_total
from truemesh.parallel.metrics import Metrics
from truemesh.parallel.options import Options
from truemesh.parallel.pipeline import Pipeline
from truemesh.parallel.repeatable import UnitSeeds, repeatable_kernels
from truemesh.parallel.stage import Stage
from truemesh.spmd import I, Mesh, P, redistribute


class Totals(NamedTuple):
    """Over all ranks. They stay on the device, so that the host need not wait for it."""

    loss: Tensor
    targets: Tensor
    # Without padding.
    tokens: Tensor
    rows: Tensor


class Scores(NamedTuple):
    """Of an evaluation, summed over all ranks."""

    loss: float
    targets: int
    # The targets that a Head ranked first, of so many that it was given. A model without one has none.
    hits: int
    ranked: int


class RankEngine:
    """The weights start as zeros, for the caller to fill through `state`. Without `optim`, it only evaluates."""

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        options: Options,
        optim: OptimOptions | None = None,
        seed: int = 0,
        make_pipeline: Callable[[Model, Mesh, Options], Pipeline] = Pipeline,
    ) -> None:
        self.model, self.mesh, self.options, self.optim, self.seed = model, mesh, options, optim, seed
        self.has_only_known_layers, routers = model.has_only_known_layers(), model.routers
        self.has_logits, model.picking = model.has_logits(), model.units_that_can_pick()
        for router in routers:
            router.aux_weight = optim.balancing.aux_loss / len(routers) if optim else 0.0
        self.metrics = Metrics(model, mesh, is_exact=options.reproducible)
        self.unit_seeds = UnitSeeds(model, mesh.device) if options.reproducible else None
        wrap_units(model, options, mesh.device.type, self.metrics)
        declared = model.declared()  # of the whole model, from which the pipeline takes other ranks' stages away
        self.pipeline = make_pipeline(model, mesh, options)
        self.shards = self.pipeline.shards
        muon, adamw = (RepeatableMuon, RepeatableAdamW) if options.reproducible else (Muon, AdamW)
        self.optimizer = optim and (
            muon(self.shards, declared, optim, mesh, options.dtype)
            if optim.kind == "muon"
            else adamw(self.shards, declared, optim)
        )
        self.state = State(model, mesh, self.shards, self.optimizer)
        self.steps_done = 0
        # Of each `forward_backward` since the last step.
        self.pending: list[Totals] = []

    def forward_backward(self, batches: Sequence[Batch], loss: Loss | None = None) -> Totals:
        """Add the gradient of `loss`, summed over the micro-batches of all ranks, or else of the mean cross-entropy."""
        batches = [batch._replace(wants_logprobs=loss is not None) for batch in batches]
        if not self.pipeline.knows_crossings(batches[0]):
            with torch.no_grad(), self._eagerly():
                self.rehearse(batches[:1])
        targets, tokens, rows = self._count(batches)

        def forward(stage: Stage, index: int, x: Any) -> Any:
            with self._seeded(index, stage.index) if loss or self.unit_seeds else nullcontext():
                y = stage.forward(batches[index], x)
            self.metrics.count_forward()
            if not stage.is_last:
                return y
            # Divided by all ranks' targets, so that every sum of gradients is a plain sum.
            return loss(index, y) if loss else y / targets.clamp(min=1)

        # The sums below must not take in the earlier calls' gradients, which have had theirs.
        earlier = gradients.take(self.shards)
        with torch.enable_grad(), self._running(for_backward=True), nullcontext() if loss else self._seeded():
            if self.pipeline.stages[0].count > 1:
                terms = self.pipeline.run_schedule(forward, batches)
            else:
                (stage,), terms = self.pipeline.stages, []
                for index in range(len(batches)):
                    stage.weights.announce_micro_batch(is_last=index == len(batches) - 1)
                    term = forward(stage, index, None)
                    if term.requires_grad:  # not if only a vision tower is trained, and there is no image
                        term.backward()
                    stage.weights.graph.finish_micro_batch()
                    terms.append(term.detach())
        gradients.sum_over_tp(self.shards.values(), self.mesh)
        gradients.add(self.shards, earlier)
        self.pending.append(Totals(self._sum(terms, sum_dtype(self.options.dtype)), targets, tokens, rows))
        return self.pending[-1]

    def step(self, also: Mapping[str, Tensor] | None = None, highest_loss: float = torch.inf) -> dict[str, Tensor]:
        """Clip the gradients, apply them, and clear them. Returns the metrics, with a task's own that are `also` given.

        A step that is not finite, has no target or is above `highest_loss` is counted, and changes nothing: not even by
        decay or momentum.
        """
        assert self.optim and self.optimizer
        totals = Totals(*(torch.stack(values).sum() for values in zip(*self.pending, strict=True)))
        with self._repeatably():
            norm = (exact_norm if self.options.reproducible else gradients.global_norm)(self.shards.values(), self.mesh)
            is_sound = (totals.loss + norm).isfinite() & (totals.targets > 0) & (totals.loss.double() <= highest_loss)
            excess = gradients.excess(norm, self.optim.clip) if self.optim.clip else None
            self.steps_done += 1
            self.optimizer.step(self.optim.schedule.scale(self.steps_done), is_sound, excess)
        gradients.take(self.shards)
        self.pending = []
        metrics, counts = self.metrics.finish_step(totals.tokens, totals.rows)
        load = balance(self.metrics.routers, counts, self.optim.balancing.bias_rate, is_sound)
        return {"loss": totals.loss, "grad_norm": norm, "tokens": totals.targets, **metrics, **load, **(also or {})}

    def evaluate(self, batches: Iterable[Batch]) -> Scores:
        targets, hits = [], torch.zeros(2, dtype=torch.int64, device=self.mesh.device)

        def counted() -> Iterator[Batch]:
            for batch in batches:
                targets.append(batch.counts()[0])
                yield batch._replace(hits=hits)

        with self._evaluating():
            loss = self._sum(self._forward_only(counted()), torch.float64)
        own = torch.stack([torch.stack(targets).sum(), *redistribute(hits, self.mesh.pp, P, I)])
        return Scores(loss.item(), *redistribute(own, self.mesh.dp_cp, P, I).tolist())

    def logprobs(self, batches: Sequence[Batch]) -> list[Tensor]:
        """Of each token's target, and 0 where it has none. Only the last stage's ranks get them."""
        with self._evaluating():
            return self._forward_only(batch._replace(wants_logprobs=True) for batch in batches)

    @contextmanager
    def inferring(self, keeps_weights: bool) -> Iterator[Callable[[Batch], Tensor | None]]:
        """Gives the forward, for many calls of any shape. They change nothing, and only the last stage has results."""

        def forward(batch: Batch) -> Tensor | None:
            y = self.pipeline.run_forward(lambda stage, x: stage.forward(batch, x), batch)
            self.metrics.of_forward.clear()
            return y

        restore = self.snapshot()
        try:
            with (
                self._evaluating(),
                self._seeded(),
                torch.compiler.set_stance("force_eager") if self.options.compile != "none" else nullcontext(),
                self._running(for_backward=False),
                self.pipeline.kept_whole() if keeps_weights else nullcontext(),
            ):
                yield forward
        finally:
            restore()

    def rehearse(self, batches: Sequence[Batch]) -> list[Tensor]:
        """The very results that the forward of the next `forward_backward` will have. It changes nothing.

        With gradients on it runs the same graphs, and it draws the same random numbers, so dropout and routing repeat.
        """
        self._count(batches)
        restore = self.snapshot()
        try:
            return self._forward_only(batches)
        finally:
            restore()

    def snapshot(self) -> Callable[[], None]:
        """Returns what undoes the `forward_backward` calls that follow. No gradient is copied for that."""
        grads = {shard.parameter: shard.parameter.grad for shard in self.shards.values()}
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        pending, totals = self.pending.copy(), self.metrics.totals.copy()

        def restore() -> None:
            for parameter, grad in grads.items():
                parameter.grad = grad
            for name, values in buffers.items():
                self.model.get_buffer(name).detach().copy_(values)
            self.pending, self.metrics.totals = pending, totals

        return restore

    def _forward_only(self, batches: Iterable[Batch]) -> list[Tensor]:
        def forward(index: int, batch: Batch, stage: Stage, x: Any) -> Any:
            with self._seeded(index, stage.index):
                y = stage.forward(batch, x)
            self.metrics.of_forward.clear()
            return y

        with self._running(for_backward=False):
            results = [self.pipeline.run_forward(partial(forward, *each), each[1]) for each in enumerate(batches)]
        return [result for result in results if result is not None]

    def _count(self, batches: Sequence[Batch]) -> tuple[Tensor, ...]:
        own = torch.stack([torch.stack([*batch.counts(), *batch.counts_ahead()]) for batch in batches]).sum(0)
        targets, tokens, rows, *ahead = redistribute(own, self.mesh.dp_cp, P, I).unbind()
        self.metrics.divide_by(tokens, rows, ahead)
        return targets, tokens, rows

    def _sum(self, terms: list[Tensor], dtype: torch.dtype) -> Tensor:
        """Over all ranks. Only the last stage has terms."""
        if self.options.reproducible:
            return exact_total(terms, self.mesh)[0].to(dtype)
        own = torch.stack(terms).sum(dtype=dtype) if terms else torch.zeros((), dtype=dtype, device=self.mesh.device)
        return redistribute(redistribute(own, self.mesh.pp, P, I), self.mesh.dp_cp, P, I)

    def _seeded(self, *place: int) -> Any:
        """Each rank draws its own numbers, and a resumed run draws the same again."""
        if self.unit_seeds and place:
            number = place[0] * self.mesh.dp.size + self.mesh.dp.rank
            return self.unit_seeds.of_micro_batch(hash((self.seed, self.steps_done + 1, len(self.pending), number)))
        seed = hash((self.seed, self.steps_done + 1, self.mesh.rank, *place)) + len(self.pending)
        return devices.seeded(seed, self.mesh.device)

    @contextmanager
    def _running(self, for_backward: bool) -> Iterator[None]:
        self.metrics.of_forward.clear()
        with (
            self._repeatably(),
            fastest_matmul(self.mesh.device, self.options.dtype),
            cpp.allowed() if self.options.builds_kernels else nullcontext(),
            _torch.compiler_settings(source_digest()) if self.options.compile != "none" else nullcontext(),
            self.pipeline.gathered(for_backward),
        ):
            yield

    def _repeatably(self) -> Any:
        return repeatable_kernels(self.mesh.device) if self.options.reproducible else nullcontext()

    def _eagerly(self) -> Any:
        """Compiling it all again without gradients would cost a training run more than it saves."""
        is_compiled_to_train = self.optim and self.options.compile != "none"
        return torch.compiler.set_stance("force_eager") if is_compiled_to_train else nullcontext()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad(), self._eagerly():
                yield
        finally:
            for module, is_training in modes.items():
                module.training = is_training
