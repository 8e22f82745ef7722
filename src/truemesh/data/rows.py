"""The endless sequence of rows that a run trains on. Row k depends only on the data and the seed."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from truemesh.data.album import Album
from truemesh.data.batch import NO_TARGET, PADDING_DOCUMENT, Batch
from truemesh.data.corpus import Corpus
from truemesh.data.images import ImageFormat
from truemesh.data.packing import Packing
from truemesh.data.patches import Placed, lay_out_images
from truemesh.errors import InputError, RunError
from truemesh.kernels.places import DOCUMENT_STRIDE

# A mixture's pattern repeats after about so many rows. Changing it changes the rows of every run on a mixture.
_ROUND = 1 << 18


@dataclass(frozen=True)
class Rows:
    """The parts take turns, evenly spread, and each goes through epochs of its own."""

    parts: tuple[Packing, ...]
    # Each part's turns in a round.
    turns: tuple[int, ...]

    @classmethod
    def of(cls, *parts: Packing, weights: Sequence[float] = ()) -> "Rows":
        """Without weights, an epoch has each row once."""
        turns = [max(1, round(_ROUND * (weight / sum(weights)))) for weight in weights] or map(len, parts)
        return cls(parts, tuple(turns) if len(parts) > 1 else (1,))

    def __len__(self) -> int:
        """Rows in one epoch: as many as the parts have together."""
        return sum(map(len, self.parts))

    @property
    def seq_len(self) -> int:
        return self.parts[0].seq_len

    @property
    def shares(self) -> list[float]:
        return [turns / sum(self.turns) for turns in self.turns]

    def batch(
        self, indices: Sequence[int | None], multiple_of: int = 1, with_images: bool = False, decode: bool = True
    ) -> Batch:
        """The rows at these indices, which count on through the epochs. None gives a row of padding alone.

        Rows are padded on to a multiple of `multiple_of` tokens, so that they can be split between ranks. Without
        `decode`, the images are laid out and their patches have no features.
        """
        shape = (len(indices), -(-self.seq_len // multiple_of) * multiple_of)
        tokens, positions, documents = (np.zeros(shape, np.int64) for _ in range(3))
        targets = np.full(shape, NO_TARGET, np.int64)
        for row, (corpus, pieces) in enumerate(map(self._pieces, indices)):
            used, all_tokens, all_targets = 0, corpus.array("tokens"), corpus.array("targets")
            for start, length in pieces:
                tokens[row, used : used + length] = all_tokens[start : start + length]
                targets[row, used : used + length] = all_targets[start : start + length]
                used += length
            lengths = [*(length for _, length in pieces), shape[1] - used]
            documents[row] = np.repeat([*range(len(pieces)), PADDING_DOCUMENT], lengths)
            positions[row] = np.concatenate([np.arange(length) for length in lengths])
        places = documents * DOCUMENT_STRIDE + positions
        form = self.parts[0].corpus.image_format
        form = form if decode or not form else replace(form, frames=0)
        images = (
            lay_out_images(list(self._images(indices, form)), positions, form, multiple_of)
            if with_images and form
            else None
        )
        return Batch._make([*map(torch.from_numpy, (tokens, targets, positions, places)), images])

    def have_images(self, indices: Sequence[int | None]) -> bool:
        rows = map(self._pieces, indices if any(part.corpus.images for part in self.parts) else ())
        return any(
            Album(corpus.folder).within(start, start + length) for corpus, pieces in rows for start, length in pieces
        )

    def _images(self, indices: Sequence[int | None], form: ImageFormat) -> Iterator[Placed]:
        for row, (corpus, pieces) in enumerate(map(self._pieces, indices)):
            used, album = 0, Album(corpus.folder)
            for start, length in pieces:
                for first, grid, path in map(album.entry, album.within(start, start + length)):
                    try:
                        pixels = form.patches(path, grid)
                    except InputError as error:
                        raise RunError(f"The data has changed since the run began: {error}") from None
                    yield Placed(row, used + first - start, (used, used + length), grid, pixels)
                used += length

    def _pieces(self, index: int | None) -> tuple[Corpus, list[list[int]]]:
        if index is None:
            return self.parts[0].corpus, []
        rounds, place = divmod(index, sum(self.turns))
        part, turn = _round(self.turns)[place].tolist()
        return self.parts[part].corpus, self.parts[part].pieces_of(rounds * self.turns[part] + turn)


@functools.lru_cache(maxsize=2)
def _round(turns: tuple[int, ...]) -> np.ndarray:
    """[rows, 2]: the part that each row comes from, and how many turns that has had before."""
    parts, own = np.repeat(np.arange(len(turns)), turns), np.concatenate([np.arange(count) for count in turns])
    return np.stack([parts, own], 1)[np.argsort((own + 0.5) / np.array(turns)[parts], kind="stable")]
