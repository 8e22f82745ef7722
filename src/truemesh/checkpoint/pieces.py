"""Pieces of tensors in safetensors files, with their offsets as torch's distributed checkpoint records them.

Every rank writes and reads by itself, so no plan travels between ranks.
"""

import itertools
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from truemesh.checkpoint.index import Contents, Index, Layout, files_of_rank
from truemesh.checkpoint.places import Place, read
from truemesh.files import naming
from truemesh.parallel.shard import Piece

# A GPU's tensors are copied to the host a file at a time, so this bounds what a save adds to a rank.
_FILE_BYTES = 64 << 20
# Of a packed model's frozen weights. They never change, so a background writer reads them where they are.
SLAB_ELEMENTS = 1 << 21
# What one checksum covers, and about the most that is read at a time.
_BLOCK_BYTES = 256 << 10
_READ_BYTES = 8 << 20
_OFFSETS = "DCP_SHARDING_INFO"
_DTYPES = {
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
_BY_NAME = {name: dtype for dtype, name in _DTYPES.items()}


def split_by_size(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """Runs of names, each within `limit` unless one alone exceeds it."""
    runs: list[list[str]] = []
    used = 0
    for name, size in sizes.items():
        if not runs or used + size > limit:
            runs.append([])
            used = 0
        runs[-1].append(name)
        used += size
    return runs


def saved_dtype(piece: Piece) -> torch.dtype:
    """A checkpoint does not depend on how frozen weights are held."""
    return torch.float32 if piece.values.dtype == torch.bfloat16 else piece.values.dtype


def write_pieces(
    pieces: Mapping[str, Piece],
    folder: Path,
    rank: int,
    slabs: Iterable[tuple[str, Piece]] = (),
    layouts: dict[str, Layout] | None = None,
) -> dict[Path, Contents]:
    """Write this rank's pieces into `folder`. Each of `slabs` is made when its turn comes.

    `layouts` gets the tensors that begin here, without their cuts.
    """
    sizes = {name: piece.values.numel() * saved_dtype(piece).itemsize for name, piece in pieces.items()}
    runs, files = split_by_size({name: size for name, size in sizes.items() if size}, _FILE_BYTES), {}
    of_files = itertools.chain(({name: pieces[name] for name in names} for names in runs), _in_files(slabs))
    for index, own in enumerate(of_files):
        for name, piece in own.items():
            if layouts is not None and not any(piece.offset):
                layouts[name] = Layout(_DTYPES[saved_dtype(piece)], [*piece.shape], rank, [])
        path = folder / f"rank-{rank:05}-{index:04}.safetensors"
        files[path] = _write_safetensors(path, own)
    return files


def _in_files(slabs: Iterable[tuple[str, Piece]]) -> Iterator[dict[str, Piece]]:
    """A file has at most one piece of a tensor."""
    own: dict[str, Piece] = {}
    for name, slab in slabs:
        if own and (name in own or sum(each.values.numel() for each in (slab, *own.values())) > SLAB_ELEMENTS):
            yield own
            own = {}
        own[name] = slab
    if own:
        yield own


def _write_safetensors(path: Path, pieces: Mapping[str, Piece]) -> Contents:
    """Straight from the tensors' memory. The library would first copy it all, while no other thread can run."""
    tensors = {name: piece.values.to("cpu", saved_dtype(piece)).contiguous() for name, piece in pieces.items()}
    # The widest first, after a header of whole words, so that each starts at a multiple of its element's size.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    offsets = json.dumps({name: {"saved_offsets": piece.offset} for name, piece in pieces.items()})
    table: dict[str, object] = {"__metadata__": {_OFFSETS: offsets, "DCP_VERSION": "1.0", "format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        table[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [end, end + tensor.nbytes],
        }
        end += tensor.nbytes
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    flat = (tensors[name].detach().as_strided([tensors[name].numel()], [1]).view(torch.uint8) for name in names)
    size, sums = 0, []
    with naming(path), path.open("wb") as file:
        for rest in (memoryview(len(header).to_bytes(8, "little") + header), *(each.numpy().data for each in flat)):
            file.write(rest)
            while rest:
                if not (used := size % _BLOCK_BYTES):
                    sums.append(0)
                part, rest = rest[: _BLOCK_BYTES - used], rest[_BLOCK_BYTES - used :]
                sums[-1], size = zlib.crc32(part, sums[-1]), size + len(part)
    return _contents(header, size, "".join(f"{each:08x}" for each in sums))


def _contents(header: bytes | bytearray, size: int, crc32: str) -> Contents:
    table = json.loads(header)
    pieces = {
        name: (8 + len(header) + table[name]["data_offsets"][0], entry["saved_offsets"], table[name]["shape"])
        for name, entry in json.loads(table["__metadata__"][_OFFSETS]).items()
    }
    return Contents(bytes=size, block=_BLOCK_BYTES, crc32=crc32, pieces=pieces)


def index_of_format_1(folder: Place, sizes: Mapping[str, int]) -> Index:
    """From the headers of these files, as if one rank had written them all."""
    files, tensors = {}, dict[str, Layout]()
    for file, size in sizes.items():
        header = read(folder / file, 8, 8 + int.from_bytes(read(folder / file, 0, 8) or b"", "little")) or b""
        files[file], table = _contents(header, size, ""), json.loads(header)
        for name, (_, offset, shape) in files[file]["pieces"].items():
            whole = tensors.setdefault(name, Layout(table[name]["dtype"], [0] * len(shape), 0, [])).shape
            whole[:] = (max(end, at + length) for end, at, length in zip(whole, offset, shape, strict=True))
    return Index(folder, tensors, 0, "", {0: files})


class _Wanted(NamedTuple):
    """A view to fill, and where its values are in a file."""

    values: torch.Tensor
    dtype: torch.dtype
    start: int
    strides: list[int]

    @property
    def stop(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.values.shape, self.strides, strict=True))
        return self.start + (last + 1) * self.dtype.itemsize

    def in_runs(self) -> Iterator["_Wanted"]:
        """Each is short enough to read at once."""
        if self.stop - self.start <= _READ_BYTES:
            yield self
            return
        dim = next(dim for dim, size in enumerate(self.values.shape) if size > 1)
        first, second = self.values.tensor_split(2, dim)
        yield from self._replace(values=first).in_runs()
        skipped = first.shape[dim] * self.strides[dim] * self.dtype.itemsize
        yield from self._replace(values=second, start=self.start + skipped).in_runs()

    def blocks(self, size: int) -> range:
        return range(self.start // size, -(-self.stop // size))


@dataclass(frozen=True)
class PieceReader:
    """Fills pieces of any shape from the pieces that some other mesh wrote. It checks every byte that it reads."""

    index: Index

    def outlines(self) -> dict[str, torch.Tensor]:
        """The whole tensors' shapes and dtypes."""
        layouts = self.index.tensors.items()
        return {name: torch.empty(each.shape, dtype=_BY_NAME[each.dtype], device="meta") for name, each in layouts}

    def fill(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        """Each comes with the name of its tensor."""
        wanted, files = defaultdict[str, list[_Wanted]](list), {}
        for name, piece in ((name, piece) for name, piece in pieces if piece.values.numel()):
            filled, layout = 0, self.index.tensors.get(name)
            if layout and tuple(layout.shape) == piece.shape:
                for file, contents in self.index.files_with(name, piece.box):
                    (start, offset, shape), dtype = contents["pieces"][name], _BY_NAME[layout.dtype]
                    box = tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))
                    if own := piece.within(box):
                        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
                        skipped = sum((a - b) * c for a, b, c in zip(own.offset, offset, strides, strict=True))
                        wanted[file] += _Wanted(own.values, dtype, start + skipped * dtype.itemsize, strides).in_runs()
                        files[file], filled = contents, filled + own.values.numel()
            if filled != piece.values.numel():
                raise ValueError(f"the checkpoint does not hold all of {name}, of shape {piece.shape}")
        for file, contents in files.items():
            self._fill_from(file, contents, sorted(wanted[file], key=lambda each: each.start))

    def check(self, rank: int = 0, ranks: int = 1) -> None:
        """Read every byte, or one rank's share of them."""

        def of_file(file: str, contents: Contents) -> None:
            blocks, at_once = range(len(contents["crc32"]) // 8), max(1, _READ_BYTES // contents["block"])
            for first in blocks[::at_once]:
                self.index.read_blocks(file, contents, blocks[first : first + at_once])

        with ThreadPoolExecutor(4) as pool:
            for writer in range(rank, self.index.ranks, ranks):
                files = files_of_rank(self.index.folder, writer, self.index.digest)
                list(pool.map(of_file, files, files.values()))

    def _fill_from(self, file: str, contents: Contents, wanted: list[_Wanted]) -> None:
        """Neighbours are read together, since a request to an object store is slow to start."""
        size, held, content = contents["block"], range(0), bytearray()
        needed = {block for each in wanted for block in each.blocks(size)}
        for each in wanted:
            if (own := each.blocks(size)).stop > held.stop:
                stop = own.stop
                while stop in needed and (stop - own.start) * size < _READ_BYTES:
                    stop += 1
                content = self.index.read_blocks(file, contents, held := range(own.start, stop))
            count, offset = (each.stop - each.start) // each.dtype.itemsize, each.start - held.start * size
            flat = torch.frombuffer(content, dtype=each.dtype, count=count, offset=offset)
            each.values.copy_(flat.as_strided(each.values.shape, each.strides))
