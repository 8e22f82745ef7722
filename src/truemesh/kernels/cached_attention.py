"""Attention of one new token in each sequence, to the keys of its prompt and to its own.

The sequences of one prompt share its keys, which are stored once, and read once for them all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from truemesh.kernels.precision import sum_dtype


class Keys(NamedTuple):
    """Both are [prompts or sequences, heads, tokens, width]."""

    k: Tensor
    v: Tensor

    def between(self, start: int, stop: int | None = None) -> "Keys":
        return Keys(self.k[:, :, start:stop], self.v[:, :, start:stop])


class Sharing(NamedTuple):
    """Which prompt each sequence has. A prompt has `seats` for sequences, of which some may be empty."""

    seats: int
    # `prompt * seats + seat` of each sequence. None if they fill all the seats, in order.
    taken: Tensor | None
    # [prompts, 1, 1, tokens]. Prompts end together, and this is -inf before each one's start and 0 from there on.
    bias: Tensor


def attend_cached(
    q: Tensor, prompt: Keys, own: Keys, sharing: Sharing, scale: float, sinks: Tensor | None, unseen: Tensor | None
) -> Tensor:
    """`q` and the result are [sequences, heads, width]. `prompt` may have only the last tokens, or none.

    `unseen` marks the keys that are to be left out, among the own ones followed by the prompt's.
    """
    q, length = (q * scale).unflatten(1, (own.k.shape[1], -1)), prompt.k.shape[2]
    wide = sum_dtype(q.dtype)
    scores = [q @ own.k.mT]
    if length:
        scores.append(_by_sequence((_by_prompt(q, sharing) @ prompt.k.mT).add_(sharing.bias[..., -length:]), sharing))
    if sinks is not None:
        scores.append(sinks.view(*q.shape[1:3], 1).expand(len(q), -1, -1, -1))
    joined = torch.cat(scores, -1)
    if unseen is not None:
        joined[..., : len(unseen)].masked_fill_(unseen, -torch.inf)
    weights = joined.softmax(-1, dtype=wide).to(q.dtype).split([each.shape[-1] for each in scores], -1)
    out = weights[0] @ own.v
    if length:
        out += _by_sequence(_by_prompt(weights[1], sharing) @ prompt.v, sharing)
    return out.flatten(1, 2)


def _by_prompt(x: Tensor, sharing: Sharing) -> Tensor:
    """From [sequences, heads, queries, width] to [prompts, heads, seats * queries, width]."""
    if sharing.taken is not None:
        x = x.new_zeros(len(sharing.bias) * sharing.seats, *x.shape[1:]).index_copy_(0, sharing.taken, x)
    return x.unflatten(0, (-1, sharing.seats)).transpose(1, 2).flatten(2, 3)


def _by_sequence(x: Tensor, sharing: Sharing) -> Tensor:
    x = x.unflatten(2, (sharing.seats, -1)).transpose(1, 2).flatten(0, 1)
    return x if sharing.taken is None else x.index_select(0, sharing.taken)
