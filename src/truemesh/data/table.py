"""The cache's kind of file: named arrays, in small blocks that are compressed, and checked whenever one is read.

Reading a slice costs the same in a file of any size. The blocks come first, then each array's index of its blocks, then
a footer of JSON. Beside the file lies its seal: the size and timestamps that it had when it was last known to be sound.
"""

import functools
import json
import os
import resource
import struct
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from truemesh.console import warn
from truemesh.data.cache import building, entry_name, stamp_of, writing_to
from truemesh.data.formats import zstd
from truemesh.errors import RunError
from truemesh.files import commit, staging_path

Figures = dict[str, Any]
# Where a block or the footer starts, and its size.
_SPAN = struct.Struct("<QI")


class DamagedCache(RunError):
    pass


class Array(NamedTuple):
    dtype: str
    # Of one row.
    shape: list[int]
    rows_of_block: int
    rows: int = 0
    # Of all its values, however they were added.
    checksum: int = 0
    index_start: int = 0


@dataclass(frozen=True)
class Table:
    """Holds no array, so it is cheap to hand to the ranks."""

    path: Path
    stamp: str
    arrays: dict[str, Array] = field(default_factory=dict, compare=False)
    figures: Figures = field(default_factory=dict, compare=False)

    @classmethod
    def find(cls, path: Path) -> "Table | None":
        """None unless it is there and sound. All of it is checked only if something has touched it since its seal."""
        try:
            table = cls(path, stamp_of(path))
            end = _Opened.of(table).read(max(0, int(table.stamp.split()[0]) - _SPAN.size), _SPAN.size)
            arrays, figures = json.loads(table._checked(end, "footer"))
            table = cls(path, table.stamp, {name: Array(*array) for name, array in arrays.items()}, figures)
            with suppress(OSError):
                if _seal(path).read_bytes() == table.stamp.encode():
                    return table
            for name, array in table.arrays.items():
                for number in range(-(-array.rows // array.rows_of_block)):
                    table._stored(name, number)
        except FileNotFoundError:
            return None
        except DamagedCache:
            warn(f"{path} in the cache is damaged, and is made again.")
            with suppress(FileNotFoundError):
                if stamp_of(path) == table.stamp:  # or another process has made it again meanwhile
                    path.unlink()
            return None
        with suppress(OSError):  # a cache that is only read
            _seal(path).write_text(table.stamp)
        return table

    def count(self, name: str) -> int:
        return self.arrays[name].rows if name in self.arrays else 0

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        array = self.arrays[name]
        size, stop = array.rows_of_block, array.rows if stop is None else min(stop, array.rows)
        blocks = [_block(self, name, number) for number in range(start // size, -(-stop // size))]
        rows = np.concatenate(blocks) if blocks else np.empty((0, *array.shape), array.dtype)
        return rows[start % size :][: stop - start]

    def item(self, name: str, number: int) -> Any:
        """One that `add_item` was given."""
        return json.loads(self.read(name, *self.read(f"{name} spans", number, number + 1)[0].tolist()).tobytes())

    def _stored(self, name: str, number: int) -> bytes:
        span = _Opened.of(self).read(self.arrays[name].index_start + number * _SPAN.size, _SPAN.size)
        return self._checked(span, f"{name} {number}")

    def _checked(self, span: bytes, label: str) -> bytes:
        start, size = _SPAN.unpack(span.ljust(_SPAN.size, b"\xff"))
        stored = _Opened.of(self).read(start, size) if start + size <= int(self.stamp.split()[0]) else b""
        if stored != _with_checksum(stored[:-4], self.path, label):
            with suppress(OSError):
                _seal(self.path).unlink()
            raise DamagedCache(f"{self.path} in the cache is damaged. Run the command again, which makes it anew.")
        return stored[:-4]


class _Opened:
    def __init__(self, table: Table) -> None:
        self.descriptor = os.open(table.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    @staticmethod
    @functools.lru_cache(maxsize=min(abs(resource.getrlimit(resource.RLIMIT_NOFILE)[0]) // 4 or 1 << 14, 1 << 14))
    def of(table: Table) -> "_Opened":
        """Kept open, so that a run outlives the clearing of the cache."""
        return _Opened(table)

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, start)


@functools.lru_cache(maxsize=1024)
def _block(table: Table, name: str, number: int) -> np.ndarray:
    try:
        array, planes = table.arrays[name], np.frombuffer(zstd.decompress(table._stored(name, number)), np.uint8)
    except OSError as error:
        raise RunError(f"Cannot read {table.path} in the cache: {error.strerror}. Run the command again.") from None
    rows = min(array.rows_of_block, array.rows - number * array.rows_of_block)
    return planes.reshape(-1, rows).T.copy().view(array.dtype).reshape(rows, *array.shape)


class TableWriter:
    """Writes into `draft`, which becomes `path`. It goes on from an earlier writer's last `mark` and figures."""

    def __init__(self, path: Path, draft: Path) -> None:
        self.path, self.draft, self._mark = path, draft, draft.with_suffix(".mark")
        self.figures: Figures = {}
        self.arrays: dict[str, Array] = {}
        # Of each array: the spans of its blocks, and the rows that do not fill one yet.
        self._indices: dict[str, bytearray] = {}
        self._tails: dict[str, bytearray] = {}
        self._size = 0
        with suppress(OSError):
            if (stored := self._mark.read_bytes()) == _with_checksum(stored[:-4], path, "mark") and draft.exists():
                self._size, self.figures, arrays, *held = json.loads(stored[:-4])
                self.arrays = {name: Array(*array) for name, array in arrays.items()}
                self._indices, self._tails = ({name: bytearray.fromhex(each[name]) for name in each} for each in held)
        self._is_resumed = bool(self.figures)
        with writing_to(draft):
            if not self._is_resumed:
                self.unmark()
            self._file = draft.open("r+b" if self._is_resumed else "wb")
            self._file.truncate(self._file.seek(self._size))

    def add(self, name: str, rows: np.ndarray, rows_of_block: int = 256) -> None:
        array = self.arrays.get(name) or Array(rows.dtype.str, [*rows.shape[1:]], rows_of_block)
        values, tail = rows.astype(array.dtype, copy=False).tobytes(), self._tails.setdefault(name, bytearray())
        self.arrays[name] = array._replace(rows=array.rows + len(rows), checksum=crc32(values, array.checksum))
        tail += values
        while len(tail) >= (size := array.rows_of_block * _width(array)):
            self._add_block(name, tail[:size])
            del tail[:size]

    def add_item(self, name: str, value: Any) -> None:
        """Anything that JSON holds."""
        text, start = json.dumps(value, default=str).encode(), self.arrays[name].rows if name in self.arrays else 0
        self.add(name, np.frombuffer(text, np.uint8), 1 << 14)
        self.add(f"{name} spans", np.array([[start, start + len(text)]]))

    def mark(self) -> None:
        held = ({name: each[name].hex() for name in each} for each in (self._indices, self._tails))
        state = json.dumps([self._size, self.figures, self.arrays, *held]).encode()
        with writing_to(self.draft):
            self._file.flush()
            (staged := self.draft.with_suffix(".next")).write_bytes(_with_checksum(state, self.path, "mark"))
            staged.replace(self._mark)

    def unmark(self) -> None:
        self._mark.unlink(missing_ok=True)

    def finish(self) -> None:
        for name, tail in self._tails.items():
            if tail:
                self._add_block(name, tail)
        for name, index in self._indices.items():
            self.arrays[name] = self.arrays[name]._replace(index_start=_SPAN.unpack(self._write(index))[0])
        self._write(self._write(_with_checksum(json.dumps([self.arrays, self.figures]).encode(), self.path, "footer")))
        with writing_to(self.draft):
            self._file.close()
            commit(self.draft, self.path)
            self.unmark()
            if not self._is_resumed:  # or else `find` checks what the earlier writer left
                _seal(self.path).write_text(stamp_of(self.path))

    def close(self) -> None:
        """An unfinished draft stays only if it has a mark."""
        with suppress(OSError):
            self._file.close()
        if not self._mark.exists():
            self.draft.unlink(missing_ok=True)

    def _add_block(self, name: str, values: bytearray) -> None:
        # All first bytes, then all second ones: the high bytes of small numbers then take no room.
        planes = np.frombuffer(values, np.uint8).reshape(-1, _width(self.arrays[name])).T.tobytes()
        index = self._indices.setdefault(name, bytearray())
        index += self._write(_with_checksum(zstd.compress(planes, 1), self.path, f"{name} {len(index) // _SPAN.size}"))

    def _write(self, content: bytes | bytearray) -> bytes:
        """Returns its span."""
        with writing_to(self.draft):
            self._size += self._file.write(content)
        return _SPAN.pack(self._size - len(content), len(content))


def cached_table(
    parent: Path,
    kind: str,
    key: object,
    build: Callable[[TableWriter], Figures],
    is_current: Callable[[Table], bool] = lambda table: True,
) -> Table:
    """The table for `key`, which `build` fills if no process has done so yet, or if what it refers to has changed."""
    path = parent / entry_name(kind, key)
    if (table := Table.find(path)) and is_current(table):
        return table
    with building(path):
        if not ((table := Table.find(path)) and is_current(table)):
            writer = TableWriter(path, staging_path(path))
            try:
                writer.figures = build(writer)
                writer.finish()
            finally:
                writer.close()
        if not (table := Table.find(path)):
            raise RunError(f"{path} was damaged or removed as soon as it was written.")
    return table


def _with_checksum(content: bytes, path: Path, label: str) -> bytes:
    """That is of its place too, so that sound bytes from elsewhere do not pass."""
    return content + crc32(content, crc32(f"{path.name} {label}".encode())).to_bytes(4, "little")


def _width(array: Array) -> int:
    return np.dtype(array.dtype).itemsize * (array.shape[0] if array.shape else 1)


def _seal(path: Path) -> Path:
    return path.with_name(f".{path.name}.seal")
