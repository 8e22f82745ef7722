"""Tasks whose loss is a function of answers' log-probabilities."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from truemesh.batch import Batch
from truemesh.console import warn
from truemesh.data.example_rows import Shape
from truemesh.data.example_tokens import Reading
from truemesh.data.examples import Example
from truemesh.data.rows import Rows
from truemesh.engine import RankEngine
from truemesh.errors import InputError
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.sharing import why_no_sharing
from truemesh.models.fallback.model import has_plain_head
from truemesh.models.family import is_fallback
from truemesh.models.source import ModelSource
from truemesh.parallel.exact import exact_total
from truemesh.run.evaluation import in_batches, of_each_source
from truemesh.run.job import Job
from truemesh.run.tasks.packed import Answers, PackedExamples
from truemesh.run.tasks.reference import Reference
from truemesh.run.tasks.task import MakeInput, Task, Worked
from truemesh.spmd import I, Mesh, P, R, S, redistribute

Given = Mapping[str, Tensor]
# A smaller margin is a tie, as a share of the values that it compares. Before the first update all are, and rounding
# would decide them.
_TIE = 1e-6
# The dimensions of the two kinds of term that a loss may return.
_BY_EXAMPLE, _BY_TARGET = 1, 3


def wins(margin: Tensor, size: Tensor) -> Tensor:
    return margin > _TIE * size.detach().abs().clamp(min=1)


class AnswersTask(Task):
    """A subclass names the shape of its rows, and writes `loss`."""

    shape: ClassVar[Shape] = "pairs"
    # The names in `given` that have a value for each target, and not one for each answer.
    per_target: ClassVar[Sequence[str]] = ()

    @property
    def has_reference(self) -> bool:
        return True

    @property
    def temperature(self) -> float:
        return 1.0

    def loss(self, logprobs: Tensor, given: Given) -> dict[str, Tensor]:
        """The "loss" and any metrics. Each is [examples], and is averaged over the step's examples, or it is as
        `logprobs`, and is averaged over the step's targets.

        `logprobs` is [examples, answers, targets], with zeros where `given["mask"]` is false. `given["reference"]` is
        [examples, answers]: their sums in the model as it started. Some examples are padding, and are left out after.
        """
        raise NotImplementedError

    def with_values(self, examples: list[Example]) -> list[Example]:
        """What the loss is to be given. Every rank has all the step's examples, and may run the model."""
        if not self.has_reference:
            return examples
        return [
            each.with_values(reference=sums) for each, sums in zip(examples, self.reference.sums(examples), strict=True)
        ]

    def reading(self, source: ModelSource) -> Reading:
        return Reading(self.shape)

    def prepare(self, source: ModelSource, data: Sequence[Rows]) -> Any:
        model = source.build(Mesh())
        if not (self.scores or has_plain_head(model)):
            raise InputError(f'The task "{self.settings.task}" needs a Head, with its own forward, as the last unit.')
        if data and (
            self.settings.lora.dropout or any(isinstance(each, nn.Dropout) and each.p for each in model.modules())
        ):
            warn("Dropout is off in this task, which compares log-probabilities that must not differ by chance.")
        if data and not (self.settings.data.pack or model.has_only_known_layers() or is_fallback(source.config)):
            warn("Answers share rows even without data.pack, so the model's own layers must keep documents apart.")
        if data and self.shape != "labelled":
            has_images = any(part.corpus.images for rows in data for part in rows.parts)
            if cause := why_no_sharing(model, self.settings.data.seq_len) or "it has images" * has_images:
                warn(f"A prompt is read again for each of its answers, which is slower, where {cause}.")

    def start(self, job: Job, engine: RankEngine, poll: Callable[[], object]) -> None:
        super().start(job, engine, poll)
        engine.model.eval()
        self.reference, train = Reference(job, engine, self.temperature), self.settings.train
        if self.has_reference and self.shape != "prompts":
            steps = range(engine.steps_done * train.batch, train.steps * train.batch) if engine.optim else None
            wanted = [(job.rows, range(len(job.rows)) if steps is None else steps)]
            held = [(job.validation, range(len(job.validation)))] if job.validation else []
            self.reference.compute_ahead(wanted + held, poll)

    def load(self, step: int) -> list[Example]:
        return self.job.rows.examples(self.settings.rows_of_step(step))

    def forward_backward(self, step: int, loaded: list[Example]) -> Worked:
        packed, answers = self._packed(examples := self.with_values(loaded))
        return Worked(packed.batches, self._backward(self.engine, packed.batches, answers, _counts(examples)))

    def validate(self, rows: Rows) -> dict[str, Any]:
        return of_each_source(rows, self._validate)

    def rehearse(self, engine: RankEngine, batch: Batch, make: MakeInput) -> Mapping[str, Tensor]:
        engine.model.eval()
        rows, by_row = len(batch.tokens), {engine.mesh.dp: S(0)}
        places = make((rows, 3, 1 if self.shape == "labelled" else 2, 5), torch.int64, by_row)
        values = _MadeUp(places, self.per_target, lambda shape: make(shape, sum_dtype(engine.options.dtype), by_row))
        batch = batch._replace(temperature=self.temperature)
        return self._backward(engine, [batch], [Answers(places, values)], _counts([]))

    def _packed(self, examples: list[Example]) -> tuple[PackedExamples, list[Answers]]:
        packed = PackedExamples(examples, self.job, self.mesh, self.temperature)
        dtype = sum_dtype(self.engine.options.dtype)
        answers = [packed.answers(index, dtype) for index in range(len(packed.batches))]
        if not examples:
            zeros = partial(torch.zeros, dtype=dtype, device=self.mesh.device)
            answers = [each._replace(values=_MadeUp(each.tokens, self.per_target, zeros)) for each in answers]
        return packed, answers

    def _backward(
        self, engine: RankEngine, batches: Sequence[Batch], answers: Sequence[Answers], counts: Mapping[int, int]
    ) -> dict[str, Tensor]:
        """`counts` are the whole step's, so that no mesh or micro-batch changes what a term weighs."""
        mesh, terms = engine.mesh, list[Tensor]()
        kinds = self._kinds(answers[0], engine)

        def loss(index: int, by_token: Tensor) -> Tensor:
            sums = self._sums(by_token, answers[index], mesh)
            means = {name: sums[name] / counts[ndim] for name, ndim in kinds.items()}
            terms.append(torch.stack(list(means.values())).detach())
            return means["loss"]

        engine.forward_backward(batches, loss)
        return {
            name: mean for name, mean in zip(kinds, _total(terms, len(kinds), engine), strict=True) if name != "loss"
        }

    def _validate(self, rows: Rows) -> dict[str, Any]:
        totals, counts, size = dict[str, float](), Counter[int](), self.settings.train.batch
        for batch in in_batches(rows, size, rows.examples, self.mesh, self.poll):
            packed, answers = self._packed(examples := self.with_values(batch))
            kinds, results = self._kinds(answers[0], self.engine), self.engine.logprobs(packed.batches)
            terms = [
                torch.stack([*self._sums(each, answers[at], self.mesh).values()]) for at, each in enumerate(results)
            ]
            for name, total in zip(kinds, _total(terms, len(kinds), self.engine).tolist(), strict=True):
                totals[name] = totals.get(name, 0.0) + total
            counts.update(_counts(examples))
        means = {name: totals[name] / counts[ndim] for name, ndim in kinds.items()}
        return means | {"examples": counts[_BY_EXAMPLE], "tokens": counts[_BY_TARGET]}

    def _terms(self, logprobs: Tensor, answers: Answers) -> dict[str, Tensor]:
        answers.values["mask"] = answers.mask
        return self.loss(logprobs, answers.values)

    def _kinds(self, answers: Answers, engine: RankEngine) -> dict[str, int]:
        """The terms' dimensions, by name. Only a pipeline's last stage would learn them from the real call."""
        zeros = torch.zeros_like(answers.mask, dtype=sum_dtype(engine.options.dtype))
        terms = self._terms(zeros, answers)
        if "loss" not in terms or any(each.shape not in (zeros.shape, zeros.shape[:1]) for each in terms.values()):
            found = ", ".join(f"{name} {list(each.shape)}" for name, each in terms.items())
            raise InputError(
                f'{type(self).__name__}.loss must return "loss" and any metrics, each of the shape '
                f"{list(zeros.shape[:1])} or {list(zeros.shape)}. It returned {found}."
            )
        return {name: each.ndim for name, each in terms.items()}

    def _sums(self, by_token: Tensor, answers: Answers, mesh: Mesh) -> dict[str, Tensor]:
        """This rank's terms. The ranks of cp all have whole rows, and one of them speaks for all."""
        terms, mask = self._terms(answers.pick(by_token, mesh.cp), answers), answers.mask
        masks = {_BY_EXAMPLE: mask[:, 0, 0], _BY_TARGET: mask}
        sums = {name: each.to(by_token.dtype).where(masks[each.ndim], 0).sum() for name, each in terms.items()}
        return {name: redistribute(each, mesh.cp, R, P) for name, each in sums.items()}


class _MadeUp(dict[str, Tensor]):
    """What a loss is given where there is no example to tell which values it reads."""

    def __init__(self, tokens: Tensor, per_target: Sequence[str], make: Callable[[Sequence[int]], Tensor]) -> None:
        self.shape, self.per_target, self.make = tokens.flatten(0, 1).shape, per_target, make

    def __missing__(self, name: str) -> Tensor:
        return self.make(self.shape if name in self.per_target else self.shape[:-1])


def _counts(examples: Sequence[Example]) -> dict[int, int]:
    return {_BY_EXAMPLE: max(1, len(examples)), _BY_TARGET: max(1, sum(example.targets for example in examples))}


def _total(terms: list[Tensor], size: int, engine: RankEngine) -> Tensor:
    """Over all ranks. Only the last stage has terms."""
    mesh, dtype = engine.mesh, sum_dtype(engine.options.dtype)
    if engine.options.reproducible:
        return exact_total(terms, mesh, size).to(dtype)
    own = torch.stack(terms).sum(0) if terms else torch.zeros(size, dtype=dtype, device=mesh.device)
    return redistribute(redistribute(engine.pipeline.as_a_term(own), mesh.pp, P, I), mesh.dp_cp, P, I)
