"""Direct preference optimisation, and its variants, on pairs of a chosen and a rejected answer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.run.tasks.answers import AnswersTask, Given, wins


class Dpo(AnswersTask):
    shape = "pairs"

    @property
    def has_reference(self) -> bool:
        return self.settings.dpo.variant in ("sigmoid", "ipo")

    def loss(self, logprobs: Tensor, given: Given) -> dict[str, Tensor]:
        beta, variant = self.settings.dpo.beta, self.settings.dpo.variant
        sums, lengths = logprobs.sum(-1), given["mask"].sum(-1)
        scores = sums - given["reference"] if self.has_reference else sums
        chosen, rejected = (scores if variant == "sigmoid" else scores / lengths).unbind(1)
        if variant == "sigmoid":
            loss = -F.logsigmoid(beta * (chosen - rejected))
        elif variant == "ipo":
            loss = (chosen - rejected - 1 / (2 * beta)).square()
        elif variant == "simpo":
            loss = -F.logsigmoid(beta * (chosen - rejected) - self.settings.dpo.gamma)
        else:
            loss = -chosen - beta * F.logsigmoid(_log_odds(chosen) - _log_odds(rejected))
        return {
            "loss": loss,
            "margin": beta * (chosen - rejected),
            "accuracy": wins(chosen - rejected, (sums if variant == "sigmoid" else sums / lengths).sum(1)),
            "chosen_reward": beta * chosen,
            "rejected_reward": beta * rejected,
        }


def _log_odds(logprob: Tensor) -> Tensor:
    """An answer that is certain, once rounded, would have infinite odds."""
    return logprob - (-logprob.clamp(max=-torch.finfo(logprob.dtype).eps).expm1()).log()
