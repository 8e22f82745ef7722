"""The images of a corpus: where each one's tokens are, and which file it is. Pixels are read when a step needs them."""

import bisect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from truemesh.data.cache import stamp_of
from truemesh.data.documents import Document, Image
from truemesh.data.table import Table, TableWriter
from truemesh.errors import RunError
from truemesh.files import file_digest

# An image's first token, its rows and columns of tokens, and its file's path, stamp and digest.
Noted = tuple[int, int, int, str, str, str]


def noted(document: Document, offset: int) -> list[Noted]:
    """The images of a document that starts at token `offset`."""
    return [(offset + start, *grid, str(at), stamp_of(at), file_digest(at)) for start, grid, at in document.images]


def add_images(writer: TableWriter, images: Iterable[Noted], offset: int = 0) -> None:
    """`images` has a part of each digest too, so that its checksum stands for them, wherever their files are."""
    for start, height, width, path, stamp, digest in images:
        writer.add("images", np.array([[offset + start, height, width, int(digest[:15], 16)]]))
        writer.add_item("image files", [path, stamp, digest])


def digest_line(image: Noted, offset: int = 0) -> bytes:
    """What a corpus's fingerprint has of it."""
    start, height, width, *_, digest = image
    return f"{offset + start} ({height}, {width}) {digest}\n".encode()


@dataclass(frozen=True)
class ImageIndex:
    table: Table

    def __len__(self) -> int:
        return self.table.count("images")

    def __iter__(self) -> Iterator[Noted]:
        return map(self._noted, range(len(self)))

    def is_current(self) -> bool:
        """Whether no image has changed since it was noted."""
        try:
            return all(stamp_of(Path(path)) == stamp for *_, path, stamp, _ in self)
        except OSError:
            return False

    def largest(self) -> Image:
        """The one that has the most tokens."""
        return self._entry(int(self.table.read("images")[:, 1:3].prod(1).argmax()))

    def within(self, start: int, stop: int) -> list[Image]:
        """Those that have a token between these two."""
        numbers = range(len(self))
        first, end = (bisect.bisect_left(numbers, bound, key=lambda at: self._place(at)[0]) for bound in (start, stop))
        begins, height, width = self._place(first - 1) if first else (0, 0, 0)
        return [*map(self._entry, range(first - (begins + height * width > start), end))]

    def _entry(self, number: int) -> Image:
        start, height, width, path, stamp, digest = self._noted(number)
        with suppress(OSError):  # whoever opens it says why that fails
            if stamp_of(Path(path)) != stamp and file_digest(Path(path)) != digest:
                raise RunError(f"The image {path} has changed since the run began. Run the command again.")
        return Image(start, (height, width), Path(path))

    def _noted(self, number: int) -> Noted:
        (start, height, width), (path, stamp, digest) = self._place(number), self.table.item("image files", number)
        return start, height, width, path, stamp, digest

    def _place(self, number: int) -> list[int]:
        return self.table.read("images", number, number + 1)[0, :3].tolist()
