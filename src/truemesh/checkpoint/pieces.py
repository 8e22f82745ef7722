"""Pieces of tensors in safetensors files, with their offsets as torch's distributed checkpoint records them.

Every rank writes and reads by itself, so no plan travels between ranks.
"""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from truemesh.parallel.shard import Piece

# A GPU's tensors are copied to the host a file at a time, so this bounds what a save adds to a rank.
_FILE_BYTES = 64 << 20
# Of a packed model's frozen weights. They never change, so a background writer reads them where they are.
SLAB_ELEMENTS = 1 << 21
_MAPPED_BYTES = 4 << 20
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
    pieces: Mapping[str, Piece], folder: Path, rank: int, slabs: Iterable[tuple[str, Piece]] = ()
) -> list[Path]:
    """Write this rank's pieces into `folder`, and return the files. Each of `slabs` is made when its turn comes."""
    sizes = {name: piece.values.numel() * saved_dtype(piece).itemsize for name, piece in pieces.items()}
    runs, files = split_by_size({name: size for name, size in sizes.items() if size}, _FILE_BYTES), []
    of_files = itertools.chain(({name: pieces[name] for name in names} for names in runs), _in_files(slabs))
    for index, own in enumerate(of_files):
        tensors = {name: piece.values.to("cpu", saved_dtype(piece)).contiguous() for name, piece in own.items()}
        offsets = json.dumps({name: {"saved_offsets": piece.offset} for name, piece in own.items()})
        files.append(folder / f"rank-{rank:05}-{index:04}.safetensors")
        _write_safetensors(files[-1], tensors, {_OFFSETS: offsets, "DCP_VERSION": "1.0", "format": "pt"})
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


def _write_safetensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    """Straight from the tensors' memory. The library would first copy it all, while no other thread can run."""
    # The widest first, after a header of whole words, so that each starts at a multiple of its element's size.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    table: dict[str, object] = {"__metadata__": metadata}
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
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(tensors[name].detach().as_strided([tensors[name].numel()], [1]).view(torch.uint8).numpy().data)


class PieceReader:
    """Fills pieces of any shape from the pieces that some other mesh wrote."""

    def __init__(self, folder: Path) -> None:
        # For each tensor, its files and the pieces in them, which have no memory.
        self.stored: dict[str, list[tuple[Path, Piece]]] = defaultdict(list)
        for path in sorted(folder.glob("*.safetensors")):
            file = safe_open(path, framework="pt")
            for name, entry in json.loads(file.metadata()[_OFFSETS]).items():
                outline = file.get_tensor(name).to("meta")  # it is mapped, and not read
                self.stored[name].append((path, Piece(outline, tuple(entry["saved_offsets"]), ())))

    def outline(self, name: str) -> torch.Tensor:
        """The whole tensor's shape and dtype."""
        parts = [part for _, part in self.stored[name]]
        ends = [[span.stop for span in part.box] for part in parts]
        return parts[0].values.new_empty([max(of_dim) for of_dim in zip(*ends, strict=True)])

    def fill(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        """Each comes with the name of its tensor."""
        # The pages of a mapped file count against the rank until it is closed, and opening it reads its whole header.
        opened, read = functools.cache(lambda path: safe_open(path, framework="pt")), 0
        for name, piece in pieces:
            filled = 0
            for path, part in self.stored.get(name, ()):
                if piece.within(part.box):
                    filled += piece.copy_from(part._replace(values=opened(path).get_tensor(name)))
                    if (read := read + part.values.nbytes) > _MAPPED_BYTES:
                        opened.cache_clear()
                        read = 0
            if filled != piece.values.numel() or (filled and self.outline(name).shape != piece.shape):
                raise ValueError(f"the checkpoint does not hold all of {name}, of shape {piece.shape}")
