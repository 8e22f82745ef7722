"""The images of a corpus: where each one's tokens are, and which file it is. Pixels are read when a step needs them."""

import bisect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from truemesh.data.cache import mapped
from truemesh.data.documents import Document, Image
from truemesh.files import file_digest

# For each image: its first token in the corpus, its rows and columns of tokens, and where its line in _FILES starts.
_TABLE = "images"
# A JSON line for each: its path, size and time of change.
_FILES = "image_files"
_DIGESTS = "image_digests"
# A path of 4,096 bytes, every one of them escaped.
_LONGEST_LINE = 1 << 15


@contextmanager
def noting_images(folder: Path) -> Iterator[Callable[[Document, int], None]]:
    """Gives a function that notes the images of a document, which starts at token `offset`."""
    with (
        (folder / _TABLE).open("wb") as table,
        (folder / _FILES).open("wb") as files,
        (folder / _DIGESTS).open("wb") as digests,
    ):

        def note_images(document: Document, offset: int) -> None:
            for start, grid, path in document.images:
                table.write(np.array([offset + start, *grid, files.tell()], np.int64).tobytes())
                files.write(json.dumps(_signature(str(path))).encode() + b"\n")
                digests.write(f"{offset + start} {grid} {file_digest(path)}\n".encode())

        yield note_images


@dataclass(frozen=True)
class ImageIndex:
    folder: Path

    def __len__(self) -> int:
        return (self.folder / _TABLE).stat().st_size // 32

    @property
    def fingerprint(self) -> str:
        return file_digest(self.folder / _DIGESTS)

    def is_current(self) -> bool:
        """Whether no image has changed since it was noted."""
        with (self.folder / _FILES).open("rb") as lines:
            try:
                return all(_signature(noted[0]) == noted for noted in map(json.loads, lines))
            except OSError:
                return False

    def largest(self) -> int:
        """The image that has the most tokens."""
        return int(self._table[:, 1:3].prod(1).argmax())

    def within(self, start: int, stop: int) -> range:
        """The images that have a token between these two of the corpus."""
        table = self._table
        first, end = (bisect.bisect_left(table, bound, key=lambda entry: entry[0]) for bound in (start, stop))
        reaches_in = first > 0 and table[first - 1, 0] + table[first - 1, 1] * table[first - 1, 2] > start
        return range(first - int(reaches_in), end)

    def entry(self, index: int) -> Image:
        start, height, width, line = self._table[index].tolist()
        rest = mapped(self.folder / _FILES, np.uint8)[line : line + _LONGEST_LINE].tobytes()
        return Image(start, (height, width), Path(json.loads(rest.partition(b"\n")[0])[0]))

    @property
    def _table(self) -> np.ndarray:
        """Only of a corpus that has images: an empty file cannot be mapped."""
        return mapped(self.folder / _TABLE, np.int64).reshape(-1, 4)


def _signature(path: str) -> list[str | int]:
    status = Path(path).stat()
    return [path, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
