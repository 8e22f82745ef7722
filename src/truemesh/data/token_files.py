"""Files of token ids, read in place and a range at a time: flat arrays, and Megatron's .bin with its .idx."""

import hashlib
import io
import itertools
import math
import struct
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from truemesh.console import warn
from truemesh.data.sources import DataFile
from truemesh.errors import InputError, first_line
from truemesh.files import IS_LFS_POINTER, LFS_POINTER

# Of an .idx: its mark, its version, the code of the tokens' type, and the counts of sequences and of document bounds.
_HEADER, _MARK = struct.Struct("<9sQBQQ"), b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
# So many entries of an index are read at once.
_BLOCK = 1 << 12
# A file with more bytes is known by its size and three samples, of so many tokens.
HASHED_BYTES, _SAMPLE = 1 << 18, 512
# The seconds before each new try at a remote read.
_WAITS = (0.1, 1, 4, 15, 40)
_THREADS = 16

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class TokenFile:
    """A flat array. Its documents end with `end_token`, and with the rows of a 2-D one."""

    file: DataFile
    dtype: np.dtype
    tokens: int
    offset: int = 0
    width: int = 0
    end_token: int = -1
    # How many can be found by their number: the rows of a 2-D array, and an index's documents.
    documents: int = 0
    digest: str = ""

    def read(self, start: int, stop: int) -> np.ndarray:
        return _array(self.file, self.offset, self.dtype, start, stop)

    def split(self, start: int, stop: int) -> list[np.ndarray]:
        """These tokens, parted where a document starts."""
        tokens = self.read(start, stop)
        return np.split(tokens, self._starts(start, tokens))

    def start_of(self, document: int) -> int:
        return document * self.width

    def _starts(self, start: int, tokens: np.ndarray) -> np.ndarray:
        """Among `tokens`, after the first."""
        is_last = tokens[:-1] == self.end_token
        if self.width:
            is_last[(-start - 1) % self.width :: self.width] = True
        return np.flatnonzero(is_last) + 1

    def fault_in(self, start: int, tokens: np.ndarray, vocab_size: int) -> str | None:
        if not len(tokens) or (tokens.max() < vocab_size and (self.dtype.kind == "u" or tokens.min() >= 0)):
            return None
        at = int(((tokens < 0) | (tokens >= vocab_size)).argmax())
        return f"{self.file.name}, token {start + at:,}: {tokens[at]} is outside the vocabulary of {vocab_size:,}."


class _Table(NamedTuple):
    """Rising numbers in an .idx, of which the last is about `top`."""

    file: DataFile
    offset: int
    size: int
    top: int

    def read(self, start: int, stop: int) -> np.ndarray:
        values = _array(self.file, self.offset, np.dtype("<i8"), start, min(stop, self.size))
        if (np.diff(values, prepend=0, append=self.top) < 0).any():
            raise InputError(f"{self.file.name} is damaged: its entries after byte {self.offset:,} are out of order.")
        return values

    def at(self, index: int) -> int:
        if index >= self.size:
            return self.top
        value = int.from_bytes(_read(self.file, self.offset + 8 * index, self.offset + 8 * index + 8), "little")
        return value if value <= self.top else int(self.read(index, index + 1)[0])  # which tells of the damage

    def within(self, low: int, high: int) -> tuple[int, np.ndarray]:
        """The entries in [low, high), and the number of the first. Each read's slope tells where to read next."""
        left, right, guess = 0, self.size, self.size * low // max(1, self.top)
        for turn in itertools.count():
            if not left - _BLOCK <= guess <= right + _BLOCK or (turn > 4 and turn % 2):  # which bounds the reads
                guess = (left + right) // 2
            first = max(left, min(guess - _BLOCK // 2, right - _BLOCK))
            values = self.read(first, first + _BLOCK)
            if values[0] >= low and first > left:
                right = first
            elif values[-1] < low and first + len(values) < right:
                left = first + len(values)
            else:
                break
            guess = first + (low - int(values[0])) * len(values) // max(1, int(values[-1] - values[0]))
        while values[-1] < high and (end := first + len(values)) < self.size:
            values = np.concatenate([values, self.read(end, end + len(values))])
        start, stop = np.searchsorted(values, [low, high]).tolist()
        return first + start, values[start:stop]


@dataclass(frozen=True, kw_only=True)
class IndexedFile(TokenFile):
    """Megatron's. A document is a run of sequences: one, or one for each sentence."""

    # The byte at which each sequence starts, and the sequence with which each document does.
    pointers: _Table
    bounds: _Table

    def start_of(self, document: int) -> int:
        return self.pointers.at(self.bounds.at(document)) // self.dtype.itemsize

    def _starts(self, start: int, tokens: np.ndarray) -> np.ndarray:
        size = self.dtype.itemsize
        first, pointers = self.pointers.within((start + 1) * size, (start + len(tokens)) * size)
        sequences = self.bounds.within(first, first + len(pointers))[1] - first if len(pointers) else pointers
        return np.unique(pointers[sequences]) // size - start


def open_token_file(file: DataFile, dtype: str | None, end_token: int, vocab_size: int) -> TokenFile:
    """Reads a few blocks, whatever the file's size. `dtype` and `end_token` are for a flat array."""
    opened = _indexed(file, file.index) if file.index else replace(_flat(file, dtype), end_token=end_token)
    if opened.dtype.kind not in "iu":
        raise InputError(f"{file.name} holds {opened.dtype.name} values, and token ids are integers.")
    count, is_small = opened.tokens, file.size <= HASHED_BYTES
    digest = hashlib.sha256(repr([count, opened.dtype.str, opened.width, opened.documents, opened.end_token]).encode())
    for start in [0] if is_small else [0, count // 2, count - _SAMPLE]:
        tokens = opened.read(start, count if is_small else start + _SAMPLE)
        if fault := opened.fault_in(start, tokens, vocab_size):
            raise InputError(f"{fault} Use the model that the tokenizer belongs to, and check any dtype.")
        digest.update(tokens.data)
    if file.index and is_small:
        digest.update(_read(file.index, 0, min(file.index.size, 16 * HASHED_BYTES)))
    return replace(opened, digest=digest.hexdigest())


def in_threads(work: Callable[[T], U], files: Sequence[T]) -> list[U]:
    """Once the storage proves to be one that is waited for. On a disk, threads would only be in each other's way."""
    done, idle = list[U](), time.monotonic() - time.thread_time()
    while len(done) < len(files) and time.monotonic() - time.thread_time() - idle < 0.05:
        done.append(work(files[len(done)]))
    with ThreadPoolExecutor(_THREADS) as threads:
        return [*done, *threads.map(work, files[len(done) :])]


def _flat(file: DataFile, given: str | None) -> TokenFile:
    head = io.BytesIO(_head(file))
    if head.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
        try:
            is_first_version = np.lib.format.read_magic(head) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, is_by_column, dtype = read(head)
        except Exception as error:  # numpy passes on those of Python's parser
            raise InputError(f"{file.name} has a damaged header: {first_line(error)}") from None
        if len(shape) not in (1, 2) or (is_by_column and len(shape) == 2 and min(shape) > 1):
            raise InputError(f"{file.name} has the shape {shape}. Save one dimension, or rows in C order.")
    elif given:
        shape, dtype = (file.size // np.dtype(given).itemsize,), np.dtype(given).newbyteorder("<")
        # Ids that are read in halves are all inside the vocabulary, so nothing else would tell.
        first = np.frombuffer(head.getvalue(), dtype, len(head.getvalue()) // dtype.itemsize)
        if len(first) > 64 and first[1::2].max() < 4 and len(np.unique(first[::2])) > 16:
            raise InputError(f"{file.name} has about 0 for every second id. Its dtype must be wider than {given}.")
    else:
        raise InputError(
            f"{file.name} has no NumPy header, and no .idx beside it. "
            "If it is a raw array, as Dolma and OLMo write them, give its type: "
            '{ path = "...", dtype = "uint16" }, or "uint32" for a vocabulary of more than 65,536.'
        )
    if dtype.kind in "iu" and (wanted := head.tell() + math.prod(shape) * dtype.itemsize) != file.size:
        raise InputError(f"{file.name} has {file.size:,} bytes, and {math.prod(shape):,} of {dtype} take {wanted:,}.")
    rows, width = shape if len(shape) == 2 and min(shape) > 1 else (0, 0)
    return TokenFile(file, dtype, math.prod(shape), head.tell(), width, documents=rows)


def _indexed(file: DataFile, index: DataFile) -> TokenFile:
    mark, version, code, sequences, count = _HEADER.unpack_from(_head(index).ljust(_HEADER.size, b"\0"))
    if (mark, version) != (_MARK, 1) or code not in _DTYPES:
        raise InputError(f"{index.name} does not begin as Megatron's index does: MMIDIDX, version 1 and a known type.")
    dtype, end = np.dtype(_DTYPES[code]), _HEADER.size + 12 * sequences + 8 * count
    # A multimodal index ends with a byte for each sequence, which is 0 for text.
    if index.size not in (end, end + sequences):
        raise InputError(f"{index.name} has {index.size:,} bytes, and its header asks for {end:,}. Is it whole?")
    if index.size > end and any(_read(index, end, min(index.size, end + _BLOCK))):
        raise InputError(f"{index.name} is multimodal, and has sequences that are not text.")
    pointers = _Table(index, _HEADER.size + 4 * sequences, sequences, 1 << 62)
    last = _array(index, _HEADER.size, np.dtype("<i4"), max(0, sequences - 1), sequences)
    if (size := pointers.at(sequences - 1) + int(last[0]) * dtype.itemsize if sequences else 0) != file.size:
        _head(file)
        raise InputError(
            f"{file.name} has {file.size:,} bytes, and {index.name} describes {size:,}. "
            "One is cut short, or they do not belong together."
        )
    bounds = _Table(index, pointers.offset + 8 * sequences, count, sequences)
    if bounds.at(0):
        raise InputError(f"{index.name} is damaged: its first document does not start with its first sequence.")
    documents = count - (bounds.at(max(0, count - 1)) == sequences) if sequences else 0
    return IndexedFile(
        file, dtype, size // dtype.itemsize, documents=documents, pointers=pointers._replace(top=size), bounds=bounds
    )


def _head(file: DataFile) -> bytes:
    if (head := _read(file, 0, min(file.size, _BLOCK))).startswith(LFS_POINTER):
        raise InputError(f"{file.name} {IS_LFS_POINTER}")
    return head


def _array(file: DataFile, offset: int, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    return np.frombuffer(_read(file, offset + start * dtype.itemsize, offset + stop * dtype.itemsize), dtype)


def _read(file: DataFile, start: int, stop: int, waits: tuple[float, ...] | None = None) -> bytes:
    try:
        found = file.read(start, stop)
    except (InputError, OSError) as error:
        if not (waits := _WAITS * file.is_remote if waits is None else waits):
            raise InputError(str(error)) from None
        warn(f"{error} Trying again in {waits[0]:g} s.")
        time.sleep(waits[0])
        return _read(file, start, stop, waits[1:])
    if len(found) != stop - start:
        raise InputError(f"{file.name} had {file.size:,} bytes, and now ends before byte {stop:,}. It has changed.")
    return found
