"""A reward model: one score for each answer, which is to be higher for the chosen one."""

import torch.nn.functional as F
from torch import Tensor

from truemesh.data.example_tokens import Reading
from truemesh.models.source import ModelSource
from truemesh.run.tasks.answers import AnswersTask, Given, wins


class Reward(AnswersTask):
    shape, scores = "scored", True

    @property
    def has_reference(self) -> bool:
        return False

    def reading(self, source: ModelSource) -> Reading:
        return Reading(self.shape, pad_id=source.pooling_pad_id)

    def loss(self, logprobs: Tensor, given: Given) -> dict[str, Tensor]:
        """Each answer has one target, and its score stands in for that one's log-probability."""
        chosen, rejected = logprobs.sum(-1).unbind(1)
        loss = -F.logsigmoid(chosen - rejected - given["margin"][:, 0])
        return {
            "loss": loss + self.settings.reward.center * (chosen + rejected).square(),
            "margin": chosen - rejected,
            "accuracy": wins(chosen - rejected, chosen),
            "score": (chosen + rejected) / 2,
        }
