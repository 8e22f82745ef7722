"""What is asked of the sampler, what it gives, and a sample while it is being written."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from truemesh.batch import NO_TARGET
from truemesh.data.documents import Document
from truemesh.data.tokenizer import Tokenizer


class Sampling(NamedTuple):
    max_tokens: int
    # 0 takes the likeliest token.
    temperature: float
    top_p: float
    seed: int
    # The tokens that finish a sample.
    ends: Collection[int] = ()
    # Of a prompt's index and a sample's ids so far: whether that is finished, whatever its last token.
    is_enough: Callable[[int, list[int]], bool] | None = None
    # No id from this one up is drawn: a model's vocabulary may be padded past its tokenizer's.
    known_tokens: int | None = None
    # From the known tokens' logits to one token, in place of the usual draw. For one sample on one device.
    draw: Callable[[Tensor], int] | None = None
    # False if training has a sample's last token only as a target. LongRoPE goes by the length of what is read.
    reads_last_token: bool = True


class Sample(NamedTuple):
    # The new tokens, with the end token if one was drawn.
    ids: list[int]
    # Of each, on the CPU: at the temperature, over the whole vocabulary, and before top_p.
    logprobs: Tensor
    # False if max_tokens has cut it.
    is_finished: bool
    text: str | None = None


@dataclass(eq=False)
class Draft:
    """Sample `number` of the prompt with this index. Every rank has them all."""

    prompt: int
    number: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    is_finished: bool = False

    def add(self, token: int, logprob: float, sampling: Sampling) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        is_enough = sampling.is_enough and sampling.is_enough(self.prompt, self.ids)
        self.is_finished = token in sampling.ends or bool(is_enough)

    def goes_on(self, sampling: Sampling) -> bool:
        return not self.is_finished and len(self.ids) < sampling.max_tokens

    def after(self, prompt: Document) -> Document:
        """The prompt and all that has been drawn, whose tokens are the targets."""
        tokens = np.concatenate([prompt.tokens, np.array(self.ids, prompt.tokens.dtype)])
        targets = np.array([*[NO_TARGET] * (len(prompt.tokens) - 1), *self.ids, NO_TARGET], np.int32)
        return Document(tokens, targets, prompt.images)


class Group(NamedTuple):
    """Drafts that have the same text so far, which is run once for them all."""

    text: Document
    drafts: list[Draft]


def text_of(ids: list[int], prompt: Document, tokenizer: Tokenizer, skips_special: bool = False) -> str:
    """Decoded behind the prompt, since some tokenizers drop the space in front of a text."""
    before, decode = prompt.tokens.tolist(), partial(tokenizer.opened.decode, skip_special_tokens=skips_special)
    start, whole = decode(before), decode(before + ids)
    return whole.removeprefix(start) if whole.startswith(start) else decode(ids)
