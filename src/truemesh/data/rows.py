"""The endless sequence of rows that a run trains on. Row k depends only on the data and the seed."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from truemesh.data.corpus import Corpus
from truemesh.data.documents import Document
from truemesh.data.example_corpus import ExampleCorpus
from truemesh.data.examples import Example
from truemesh.data.images import ImageFormat
from truemesh.data.mixture import Phase, phases_of, turns_of
from truemesh.data.packing import Packing
from truemesh.data.token_rows import TokenCorpus, TokenRows

AnyCorpus = Corpus | TokenCorpus
# The rows of one corpus, whose indices count on through the epochs. It is pickled for the ranks.
Part = Packing | TokenRows


@dataclass(frozen=True)
class Rows:
    """The parts take turns, evenly spread, and each goes through epochs of its own."""

    parts: tuple[Part, ...]
    phases: tuple[Phase, ...]

    @classmethod
    def of(cls, *parts: Part, weights: Sequence[float] = ()) -> "Rows":
        """Without weights, an epoch has each row once."""
        return cls(parts, phases_of([(0, turns_of(weights) or dict(enumerate(map(len, parts))))]))

    def __len__(self) -> int:
        """Rows in one epoch: as many as the parts that are ever used have together."""
        return sum(len(self.parts[number]) for number in {number for phase in self.phases for number in phase.turns})

    @property
    def seq_len(self) -> int:
        return self.parts[0].seq_len

    @property
    def shares(self) -> list[float]:
        """At the start."""
        return [self.phases[0].shares.get(number, 0.0) for number in range(len(self.parts))]

    def given(self, count: int) -> list[int]:
        """How many of the first `count` rows are each part's."""
        counts = self._phase(count).given(count)
        return [counts[number] for number in range(len(self.parts))]

    def __getitem__(self, index: int) -> list[Document]:
        """The indices count on through the epochs."""
        part, own = self._find(index)
        return part.row(own)

    def lengths(self, index: int) -> list[int]:
        """Of a row's pieces. Every rank asks for all of a step's, so none is read."""
        part, own = self._find(index)
        return part.lengths(own)

    def pieces(self, index: int) -> list[list[Document]]:
        """What may move to another row: each document, or all together."""
        return [self[index]] if len(self.lengths(index)) == 1 else [[document] for document in self[index]]

    def source_of(self, index: int) -> tuple[int, int]:
        """The number of a row's part, and its index there."""
        return self._phase(index).find(index)

    def where(self, index: int) -> list[str]:
        """For each of a row's documents, its file and its place there."""
        part, own = self._find(index)
        return part.where(own)

    def examples(self, indices: range) -> list[Example]:
        """Of these rows, if the corpora are of examples."""
        rows = map(self._pieces, indices)
        return [cast(ExampleCorpus, corpus).example(number) for corpus, pieces in rows for number, _ in pieces]

    def origins(self, indices: range) -> list[tuple[str, int]]:
        """Those of their examples, without reading any."""
        return [(corpus.fingerprint, number) for corpus, pieces in map(self._pieces, indices) for number, _ in pieces]

    def image_format(self, indices: range) -> ImageFormat | None:
        """If one of these rows has an image."""
        form = next((part.corpus.image_format for part in self.parts if part.corpus.images), None)
        return form if form and any(document.images for index in indices for document in self[index]) else None

    def _pieces(self, index: int) -> tuple[Corpus, list[list[int]]]:
        part, own = cast(tuple[Packing, int], self._find(index))
        return part.corpus, part.pieces_of(own)

    def _find(self, index: int) -> tuple[Part, int]:
        number, own = self.source_of(index)
        return self.parts[number], own

    def _phase(self, index: int) -> Phase:
        return self.phases[bisect.bisect_right(self.phases, index, key=lambda phase: phase.start) - 1]
