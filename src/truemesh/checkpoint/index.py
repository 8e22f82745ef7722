"""Finding the pieces of a tensor, and checking their bytes, at a cost that does not grow with the number of ranks.

Which ranks wrote a box follows from the tensor's layout by arithmetic. Each rank's own list has the rest.
"""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from truemesh.checkpoint.places import Place, read
from truemesh.errors import InputError
from truemesh.files import json_digest
from truemesh.parallel.shard import Cut, Shard
from truemesh.spmd import S

Box = tuple[slice, ...]


class DamagedCheckpoint(InputError):
    """Its arguments are the folder and the cause."""

    def __str__(self) -> str:
        return "The checkpoint {} is damaged: {}.".format(*self.args)


class Layout(NamedTuple):
    """Of a whole tensor."""

    dtype: str
    shape: list[int]
    # The rank that has its first element.
    rank: int
    # Outermost first. Each is a dimension, the length of a run along it, and how far apart the runs' ranks are.
    cuts: list[tuple[int, int, int]]

    def writers(self, box: Box) -> list[int]:
        found = [(self.rank, [(0, size) for size in self.shape])]
        for dim, length, stride in self.cuts:
            outer, found = found, []
            for rank, spans in outer:
                start, stop = spans[dim]
                first, last = max(start, box[dim].start), min(stop, box[dim].stop) - 1
                for run in range((first - start) // length, (last - start) // length + 1):
                    span = (start + run * length, min(stop, start + (run + 1) * length))
                    found.append((rank + run * stride, [*spans[:dim], span, *spans[dim + 1 :]]))
        return [rank for rank, _ in found]


def cuts_of(shard: Shard) -> list[tuple[int, int, int]]:
    """What `Shard.piece` does, for all ranks at once."""
    declaration, mesh, atoms = shard.declaration, shard.mesh, [*shard.mesh.atoms]
    declared, cut, cuts = declaration.local_shape(mesh), Cut.of(declaration, mesh), []
    splits = [(axis, on.dim, declared[on.dim]) for axis, on in declaration.types(mesh).items() if isinstance(on, S)]
    for axis, dim, length in [*splits, (cut.axis, cut.dim, cut.shape[cut.dim])]:
        inner = axis.size
        for atom in (atom for atom in axis.atoms if mesh.atoms[atom] > 1):
            inner //= mesh.atoms[atom]
            cuts.append((dim, length * inner, math.prod(mesh.atoms[each] for each in atoms[atoms.index(atom) + 1 :])))
    return cuts


class Contents(TypedDict):
    """Of one safetensors file."""

    bytes: int
    # The CRC-32 of each block of so many bytes, as eight hex digits. Format 1 has none, and is checked as it is opened.
    block: int
    crc32: str
    # Each one's first byte, its offset in the whole tensor, and its shape.
    pieces: dict[str, tuple[int, list[int], list[int]]]


def list_name(rank: int) -> str:
    return f"rank-{rank:05}.json"


def sealed(content: Mapping[str, Any], indent: int | None = None) -> bytes:
    return json.dumps({**content, "sha256": json_digest(content)}, indent=indent).encode()


def read_object(folder: Place, name: str) -> dict[str, Any]:
    try:
        return {**json.loads(read(folder / name) or b"")}
    except (ValueError, TypeError, RecursionError):
        raise DamagedCheckpoint(folder, f"{name} is missing or unreadable") from None


def files_of_rank(folder: Place, rank: int, digest: str) -> dict[str, Contents]:
    listed = read_object(folder, name := list_name(rank))
    if listed.pop("sha256", None) != json_digest(listed):
        raise DamagedCheckpoint(folder, f"{name} does not match its checksum")
    if (listed["rank"], listed["digest"]) != (rank, digest):
        raise DamagedCheckpoint(folder, f"{name} is that of another rank or checkpoint")
    return listed["files"]


@dataclass(frozen=True, eq=False)
class Index:
    folder: Place
    tensors: dict[str, Layout]
    # How many wrote it, and a digest of all that they wrote.
    ranks: int
    digest: str
    # The ranks' lists that have been read.
    known: dict[int, dict[str, Contents]] = field(default_factory=dict)

    def files_with(self, name: str, box: Box) -> Iterator[tuple[str, Contents]]:
        """Those that may have some of the box."""
        for rank in self.tensors[name].writers(box):
            if rank not in self.known:
                self.known[rank] = files_of_rank(self.folder, rank, self.digest)
            yield from ((file, contents) for file, contents in self.known[rank].items() if name in contents["pieces"])

    def read_blocks(self, file: str, contents: Contents, blocks: range) -> bytearray:
        size, start = contents["block"], blocks.start * contents["block"]
        # One byte past the end shows a file that has grown.
        content = read(self.folder / file, start, min(blocks.stop * size, contents["bytes"] + 1))
        if content is None:
            raise DamagedCheckpoint(self.folder, f"{file} is missing")
        if start + len(content) != min(blocks.stop * size, contents["bytes"]):
            raise DamagedCheckpoint(self.folder, f"{file} does not have its {contents['bytes']:,} bytes")
        view, stored = memoryview(content), contents["crc32"][8 * blocks.start : 8 * blocks.stop]
        if stored and stored != "".join(f"{zlib.crc32(view[at : at + size]):08x}" for at in range(0, len(view), size)):
            raise DamagedCheckpoint(self.folder, f"{file} does not match its checksum")
        return content
