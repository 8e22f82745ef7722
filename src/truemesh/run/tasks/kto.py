"""Kahneman-Tversky optimisation, on single answers that are labelled good or bad."""

import numpy as np
from torch import Tensor

from truemesh.data.example_tokens import Reading
from truemesh.data.examples import Example
from truemesh.models.source import ModelSource
from truemesh.run.tasks.answers import AnswersTask, Given, wins
from truemesh.run.tasks.packed import PackedExamples


class Kto(AnswersTask):
    shape = "labelled"

    def reading(self, source: ModelSource) -> Reading:
        return Reading(self.shape, trading=max(2, self.settings.train.batch))

    def with_values(self, examples: list[Example]) -> list[Example]:
        """An example's second answer is another prompt's. Those tell how far the model has moved from the reference."""
        examples = super().with_values(examples)
        others = [example._replace(answers=example.answers[1:]) for example in examples]
        found = PackedExamples(others, self.job, self.mesh).logprobs(self.engine)
        moved = [
            now.sum(dtype=np.float64) - each.values["reference"][1]
            for (now,), each in zip(found, examples, strict=True)
        ]
        return [example.only(slice(1)).with_values(kl=[max(0.0, np.mean(moved))]) for example in examples]

    def loss(self, logprobs: Tensor, given: Given) -> dict[str, Tensor]:
        keys, kl, is_good = self.settings.kto, given["kl"][:, 0], given["label"][:, 0] > 0
        log_ratio = (logprobs.sum(-1) - given["reference"])[:, 0]
        margin = keys.beta * (log_ratio - kl).where(is_good, kl - log_ratio)
        value = 1 - margin.sigmoid()
        loss = (keys.desirable_weight * value).where(is_good, keys.undesirable_weight * value)
        accuracy = wins(margin, keys.beta * given["reference"][:, 0])
        return {"loss": loss, "margin": margin, "accuracy": accuracy, "kl": kl}
