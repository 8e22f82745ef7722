"""Steps of the kinds that a long run meets, and that chance would seldom give in a few."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple
from unittest.mock import patch

import numpy as np

from truemesh.batch import NO_TARGET
from truemesh.data.corpus import Corpus
from truemesh.data.documents import Document
from truemesh.data.rows import Rows
from truemesh.sampling.drafts import Draft, Sampling


class Step(NamedTuple):
    """Of pairs and prompts, only `rows` holds."""

    # "ragged" ones divide neither between the data ranks nor into micro-batches. The others are then empty.
    rows: Literal["all", "few", "ragged"] = "all"
    # Filled rows leave nothing to pack again, and short ones are packed into a few. Documents of equal length share
    # their attention's tiles. Single tokens end at every edge of cp's chunks. The last three have no images.
    length: Literal["as given", "filled", "short", "equal", "one token"] = "as given"
    targets: Literal["as given", "all", "few", "in one row", "none"] = "as given"
    is_whole: bool = False


@dataclass(frozen=True)
class VariedRows(Rows):
    batch: int
    data_ranks: int
    packs: bool
    steps: tuple[Step, ...]

    def __getitem__(self, index: int) -> list[Document]:
        step = self._step(index)
        documents = super().__getitem__(index) if index % self.batch < self._count(step) else []
        if documents and step.length == "filled":
            more = self._made_up(documents[-1], self.seq_len - sum(len(each.tokens) for each in documents))
            tokens, targets = (np.append(own, added) for own, added in zip(documents[-1][:2], more[:2], strict=True))
            documents[-1] = documents[-1]._replace(tokens=tokens, targets=targets)
        elif documents and step.length != "as given":
            third = self.seq_len // 3
            equal = [third, third, *[2] * (third // 2)]
            kinds = {"short": [third - index % 3], "equal": equal, "one token": [1] * self.seq_len}
            lengths = kinds[step.length][: None if self.packs else 1]
            documents = [self._made_up(documents[0], length, seed) for seed, length in enumerate(lengths)]
        is_that_row = index % self.batch == self._count(step) // 2
        kind = step.targets if step.targets != "in one row" else "all" if is_that_row else "none"
        return [each._replace(targets=_targets(each, kind)) for each in documents]

    def lengths(self, index: int) -> list[int]:
        lengths = [len(document.tokens) for document in self[index]]
        # As the rows of token files, whose documents stay together.
        return [sum(lengths)] if lengths and self._step(index).is_whole else lengths

    def _pieces(self, index: int) -> tuple[Corpus, list[list[int]]]:
        corpus, pieces = super()._pieces(index)
        return corpus, pieces if index % self.batch < self._count(self._step(index)) else []

    def _step(self, index: int) -> Step:
        return self.steps[index // self.batch] if index // self.batch < len(self.steps) else Step()

    def _count(self, step: Step) -> int:
        ragged = self.batch - (2 * self.data_ranks - 1 if self.batch > 2 * self.data_ranks else 1)
        return max(1, {"all": self.batch, "few": self.batch // 4, "ragged": ragged}[step.rows])

    def _made_up(self, like: Document, length: int, seed: int = 0) -> Document:
        form = self.parts[0].corpus.image_format
        text, draw = like.tokens[like.tokens != form.token] if form else like.tokens, np.random.default_rng(seed)
        text = text.astype(np.int64) if len(text) else np.zeros(1, np.int64)
        targets = np.where(draw.random(length) < 0.6, draw.choice(text, length), NO_TARGET)
        tokens = draw.choice(text, length)
        tokens[-2:-1] = 0  # which is easily taken for none
        return Document(tokens, targets)


def is_made_to_end(prompt: int, ids: list[int], sampling: Sampling) -> bool:
    """All samples of some prompts end together, and so leave the cache early. A few others end just at the limit."""
    return (prompt % 3 == 1 and len(ids) == 3) or (len(ids) == sampling.max_tokens and ids[-1] % 4 == 0)


@contextmanager
def ending_samples() -> Iterator[None]:
    plainly = Draft.add

    def add(draft: Draft, token: int, logprob: float, sampling: Sampling) -> None:
        plainly(draft, token, logprob, sampling)
        draft.is_finished |= is_made_to_end(draft.prompt, draft.ids, sampling)

    with patch.object(Draft, "add", add):
        yield


def _targets(document: Document, kind: str) -> np.ndarray:
    targets, token = document.targets, int(document.tokens[0])
    if kind == "all":
        return np.where(targets == NO_TARGET, token, targets)
    if kind == "few":
        return np.where(np.arange(len(targets)) >= len(targets) * 3 // 4, token, NO_TARGET)
    return np.full_like(targets, NO_TARGET) if kind == "none" else targets
