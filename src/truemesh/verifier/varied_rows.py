"""Steps of the kinds that a long run meets, and that chance would seldom give in a few."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from truemesh.batch import NO_TARGET
from truemesh.data.documents import Document
from truemesh.data.rows import Rows


class Step(NamedTuple):
    # "ragged" ones divide neither between the data ranks nor into micro-batches. The others are then empty.
    rows: Literal["all", "few", "ragged"] = "all"
    # Filled rows leave nothing to pack again, and short ones are packed into a few. Those have no images.
    length: Literal["as given", "filled", "short"] = "as given"
    targets: Literal["as given", "all", "few", "in one row", "none"] = "as given"
    has_images: bool = True


@dataclass(frozen=True)
class VariedRows(Rows):
    batch: int
    data_ranks: int
    steps: tuple[Step, ...]

    def __getitem__(self, index: int) -> list[Document]:
        number, row = divmod(index, self.batch)
        step = self.steps[number] if number < len(self.steps) else Step()
        ragged = self.batch - (2 * self.data_ranks - 1 if self.batch > 2 * self.data_ranks else 1)
        count = max(1, {"all": self.batch, "few": self.batch // 4, "ragged": ragged}[step.rows])
        documents = super().__getitem__(index) if row < count else []
        if step.length == "short":
            kept = slice(1 + self.seq_len // 4)
            documents = [Document(each.tokens[kept], each.targets[kept]) for each in documents[:1]]
        if documents and step.length == "filled":
            documents[-1] = self._longer(documents[-1], self.seq_len - sum(len(each.tokens) for each in documents))
        kind = step.targets if step.targets != "in one row" else "all" if row == count // 2 else "none"
        documents = [each._replace(targets=_targets(each, kind)) for each in documents]
        return documents if step.has_images else [each._replace(images=()) for each in documents]

    def lengths(self, index: int) -> list[int]:
        return [len(document.tokens) for document in self[index]]

    def _longer(self, document: Document, by: int) -> Document:
        form = self.parts[0].corpus.image_format
        text = document.tokens[document.tokens != form.token] if form else document.tokens
        draw = np.random.default_rng(by)
        tokens, targets = draw.choice(text, by), np.where(draw.random(by) < 0.6, draw.choice(text, by), NO_TARGET)
        return document._replace(
            tokens=np.append(document.tokens, tokens), targets=np.append(document.targets, targets.astype(np.int64))
        )


def _targets(document: Document, kind: str) -> np.ndarray:
    targets = document.targets
    if kind == "all":
        return np.where(targets == NO_TARGET, document.tokens[0], targets)
    if kind == "few":
        return np.where(np.arange(len(targets)) >= len(targets) * 3 // 4, document.tokens[0], NO_TARGET)
    return np.full_like(targets, NO_TARGET) if kind == "none" else targets
