"""Losses, as functions of per-token log-probabilities.

Cross-entropy is not among them: `Head` has it built in, which saves making the logits again in the backward.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

# Of a micro-batch's number and this rank's [rows, tokens] of its log-probabilities: a term of the loss.
Loss = Callable[[int, Tensor], Tensor]


def weighted(weights: Sequence[Tensor]) -> Loss:
    """With any loss's gradient at these log-probabilities as the weights, this has the same gradient."""
    return lambda index, logprobs: (weights[index] * logprobs).sum()
