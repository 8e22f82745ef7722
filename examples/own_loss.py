"""Preference tuning with a loss of one's own, on four ranks: python examples/own_loss.py"""

import torch
import torch.nn.functional as F

from truemesh import Engine

PAIRS = [
    ("Is the ferry on time?", "Yes, it leaves at nine.", "no idea"),
    ("Can I bring a bicycle?", "Yes, at no charge.", "go away"),
    ("Where do I buy a ticket?", "At the pier, or on board.", "who knows"),
]
rows = [{"prompt": prompt, "completion": answer} for prompt, *answers in PAIRS for answer in answers]


def totals(logprobs):
    """[pairs, 2]: the log-probabilities of the better and of the worse answer."""
    return torch.stack([row.sum() for row in logprobs]).view(-1, 2)


optim = {"lr": 1e-3, "schedule": "constant", "warmup": 0}
with Engine(model={"name": "llama-tiny"}, mesh={"pp": 2, "tp": 2}, optim=optim, train={"device": "cpu"}) as engine:
    reference = totals(engine.logprobs(rows))

    def dpo(logprobs):
        better, worse = (totals(logprobs) - reference).unbind(1)
        return -F.logsigmoid(0.1 * (better - worse)).mean()

    for _ in range(10):
        loss = engine.forward_backward(rows, loss=dpo)
        print(f"step {engine.step()['step']}  loss {loss:.4f}")
