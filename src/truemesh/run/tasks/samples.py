"""Tasks that learn from the model's own samples."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truemesh.data.example_tokens import Reading
from truemesh.data.examples import Example
from truemesh.data.rows import Rows
from truemesh.engine import RankEngine
from truemesh.errors import InputError
from truemesh.models.source import ModelSource
from truemesh.run.evaluation import of_each_source
from truemesh.run.job import Job
from truemesh.run.tasks.answers import AnswersTask
from truemesh.run.tasks.rewards import Judging
from truemesh.run.tasks.rollouts import Group, Rollouts, figures, split_to_fit
from truemesh.run.tasks.task import Worked


class SamplesTask(AnswersTask):
    """Its loss is also given each sample's "advantage", and each target's log-probability when "sampled"."""

    shape, per_target = "prompts", ("sampled", "reference")
    why_no_target = "grpo.drop_cut left no sample. It and any like it change nothing. Raise grpo.max_tokens."
    # Whether the step now running is the first on its samples.
    is_on_policy = True

    @property
    def has_reference(self) -> bool:
        return self.settings.grpo.beta > 0

    @property
    def temperature(self) -> float:
        return self.settings.grpo.temperature

    def advantages(self, rewards: Tensor) -> Tensor:
        """Of one whole group, in which NaN stands for a sample that no reward would score."""
        raise NotImplementedError

    def reading(self, source: ModelSource) -> Reading:
        return Reading(self.shape, room=self.settings.grpo.max_tokens)

    def prepare(self, source: ModelSource, data: Sequence[Rows]) -> Judging:
        super().prepare(source, data)
        if self.settings.train.skip_spikes:
            raise InputError(
                "train.skip_spikes goes by the loss, which says nothing of a step on samples. Leave it out."
            )
        return Judging.of(self.settings, source, data)

    def identity(self, prepared: Judging) -> dict[str, Any]:
        return {"grpo.updates": self.settings.grpo.updates}

    def start(self, job: Job, engine: RankEngine, poll: Callable[[], object]) -> None:
        super().start(job, engine, poll)
        self.rollouts, self.examples, self.figures = Rollouts(job, engine), list[Example](), dict[str, Tensor]()

    def forward_backward(self, step: int, loaded: list[Example]) -> Worked:
        first = step - (step - 1) % self.settings.grpo.updates
        self.is_on_policy = step == first
        if self.is_on_policy or not self.figures:
            groups = self.rollouts.of_step(first, loaded, is_resumed=not self.is_on_policy)
            self.examples = self._examples(groups)
            self.figures = {
                name: torch.full((), value, dtype=torch.float64, device=self.mesh.device)
                for name, value in figures(groups).items()
            }
        batches, metrics = super().forward_backward(step, self.examples)
        return Worked(batches, {**self.figures, **metrics})

    def with_values(self, examples: list[Example]) -> list[Example]:
        return examples

    def validate(self, rows: Rows) -> dict[str, Any]:
        return of_each_source(rows, lambda part: self.rollouts.validate(part, self.poll))

    def _examples(self, groups: list[Group]) -> list[Example]:
        """Each group has its advantages before it is split between rows or ranks."""
        seq_len, drops_cut = self.settings.data.seq_len, self.settings.grpo.drop_cut
        whole = (group.example(self.advantages(group.rewards).tolist(), drops_cut) for group in groups)
        examples = [part for each in whole for part in split_to_fit(each, seq_len, self.job.shares_prompts)]
        if not self.has_reference:
            return examples
        found = self.reference.logprobs(examples)
        return [each.with_values(reference=own) for each, own in zip(examples, found, strict=True)]
