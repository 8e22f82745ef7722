"""The endless sequence of rows that a run trains on. Row k depends only on the data and the seed."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from truemesh.data.album import Album
from truemesh.data.batch import NO_TARGET, PADDING_DOCUMENT, Batch
from truemesh.data.cache import cached_folder, mapped
from truemesh.data.corpus import Corpus
from truemesh.data.images import ImageFormat
from truemesh.data.packing import assign_rows, cut_documents
from truemesh.data.patches import Placed, lay_out_images
from truemesh.errors import InputError, RunError
from truemesh.kernels.places import DOCUMENT_STRIDE


@dataclass(frozen=True)
class Rows:
    """A corpus laid out in rows. Holds only paths and numbers, so it is cheap to hand to the ranks."""

    corpus: Corpus
    folder: Path
    seq_len: int
    # None keeps the files' order.
    seed: int | None

    @classmethod
    def lay_out(cls, corpus: Corpus, seq_len: int, pack: bool, seed: int | None) -> "Rows":
        def build(folder: Path) -> None:
            _refuse_images_longer_than(seq_len, corpus)
            pieces = cut_documents(corpus.array("ends"), seq_len, keep_tails=pack)
            if not any((corpus.array("targets")[start : start + size] != NO_TARGET).any() for start, size in pieces):
                raise InputError(f"No document has a target in its first {seq_len} tokens. Raise data.seq_len.")
            if seed is not None:
                pieces = pieces[_permutation(len(pieces), seed, 0)]
            rows = assign_rows(pieces[:, 1], seq_len) if pack else np.arange(len(pieces))
            pieces[np.argsort(rows, kind="stable")].astype(np.int64).tofile(folder / "pieces")
            np.concatenate([[0], np.cumsum(np.bincount(rows))]).astype(np.int64).tofile(folder / "bounds")

        return cls(corpus, cached_folder(corpus.folder, "rows", [seq_len, pack, seed], build), seq_len, seed)

    def __len__(self) -> int:
        """Rows in one epoch."""
        return len(self._array("bounds")) - 1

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
        all_tokens, all_targets = self.corpus.array("tokens"), self.corpus.array("targets")
        for row, pieces in enumerate(self._pieces(indices)):
            used = 0
            for start, length in pieces:
                tokens[row, used : used + length] = all_tokens[start : start + length]
                targets[row, used : used + length] = all_targets[start : start + length]
                used += length
            lengths = [*(length for _, length in pieces), shape[1] - used]
            documents[row] = np.repeat([*range(len(pieces)), PADDING_DOCUMENT], lengths)
            positions[row] = np.concatenate([np.arange(length) for length in lengths])
        places = documents * DOCUMENT_STRIDE + positions
        form = self.corpus.image_format
        form = form if decode or not form else replace(form, frames=0)
        images = (
            lay_out_images(list(self._images(indices, form)), positions, form, multiple_of)
            if with_images and form
            else None
        )
        return Batch._make([*map(torch.from_numpy, (tokens, targets, positions, places)), images])

    def have_images(self, indices: Sequence[int | None]) -> bool:
        album = Album(self.corpus.folder)
        pieces = (piece for row in self._pieces(indices if self.corpus.images else ()) for piece in row)
        return any(album.within(start, start + length) for start, length in pieces)

    def _images(self, indices: Sequence[int | None], form: ImageFormat) -> Iterator[Placed]:
        album = Album(self.corpus.folder)
        for row, pieces in enumerate(self._pieces(indices)):
            used = 0
            for start, length in pieces:
                for first, grid, path in map(album.entry, album.within(start, start + length)):
                    try:
                        pixels = form.patches(path, grid)
                    except InputError as error:
                        raise RunError(f"The data has changed since the run began: {error}") from None
                    yield Placed(row, used + first - start, (used, used + length), grid, pixels)
                used += length

    def _pieces(self, indices: Sequence[int | None]) -> list[list[list[int]]]:
        pieces, bounds = self._array("pieces").reshape(-1, 2), self._array("bounds")
        count = len(bounds) - 1

        def of_row(index: int) -> list[list[int]]:
            epoch, row = divmod(index, count)
            if self.seed is not None:
                row = _permutation(count, self.seed, epoch + 1)[row]
            return pieces[bounds[row] : bounds[row + 1]].tolist()

        return [[] if index is None else of_row(index) for index in indices]

    def _array(self, name: str) -> np.ndarray:
        return mapped(self.folder / name, np.int64)


def _refuse_images_longer_than(seq_len: int, corpus: Corpus) -> None:
    if corpus.images and (form := corpus.image_format):
        album = Album(corpus.folder)
        _, (height, width), path = album.entry(album.largest())
        if height * width > seq_len:
            pixels = seq_len // 2 * (form.patch_size * form.merge_size) ** 2
            raise InputError(
                f"The image {path} makes {height * width:,} tokens, and a row has {seq_len:,}. Raise data.seq_len, or "
                f"shrink large images to half a row with --data.max-pixels {pixels}."
            )


@functools.lru_cache(maxsize=2)
def _permutation(count: int, seed: int, stream: int) -> np.ndarray:
    # NumPy promises RandomState's numbers for ever, and not Generator's; a resumed run needs the same order.
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32, stream]).permutation(count)
