"""Writing and reading pieces of tensors through torch's distributed checkpoint, on safetensors.

Its own planners know the offsets only of DTensors, whose even chunks cannot describe padded slices. These take the
offsets from each Piece. Every rank writes and reads by itself, so no plan travels between ranks.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from truemesh.parallel.shard import Piece

# The writer holds a file twice over in memory, so this bounds what a save adds to a rank.
_FILE_BYTES = 64 << 20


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


def write_pieces(pieces: Mapping[str, Piece], folder: Path, rank: int) -> list[Path]:
    """Write this rank's pieces into `folder`, and return the files."""
    pieces = {name: piece for name, piece in pieces.items() if piece.values.numel()}
    if not pieces:
        return []
    sizes = {name: piece.values.numel() * _saved_dtype(piece).itemsize for name, piece in pieces.items()}
    runs = split_by_size(sizes, _FILE_BYTES)
    # A writer on its own takes itself for rank 0, so it gets a folder of its own and its files are then renamed.
    own = folder / f"rank-{rank:05}"
    file_of = {name: index for index, run in enumerate(runs, start=1) for name in run}
    writer = dcp.HuggingFaceStorageWriter(str(own), fqn_to_index_mapping=file_of, save_distributed=True)
    # Copying ahead would make the writer wait for the GPU's stream, on which the training goes on.
    writer.per_thread_copy_ahead = 0
    _alone(dcp.save, storage_writer=writer, planner=_SavePlanner(pieces))
    written = sorted(own.iterdir())
    files = [path.rename(folder / f"{own.name}-{index:04}.safetensors") for index, path in enumerate(written)]
    own.rmdir()
    return files


class PieceReader(dcp.HuggingFaceStorageReader):
    """Fills pieces of any shape from the pieces that some other mesh wrote."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._headers

    @functools.cached_property
    def _headers(self) -> Metadata:
        return super().read_metadata()

    def fill(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        """Each comes with the name of its tensor, of which there may be several pieces."""
        _alone(dcp.load, storage_reader=self, planner=_LoadPlanner(pieces))


def _alone(action: Callable[..., Any], **arguments: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            action({}, no_dist=True, **arguments)
        except dcp.CheckpointException as error:  # not an Exception, and it hides the cause, such as a full disk
            raise next(iter(error.failures.values()))[0] from None


def _saved_dtype(piece: Piece) -> torch.dtype:
    """A checkpoint does not depend on how frozen weights are held."""
    return torch.float32 if piece.values.dtype == torch.bfloat16 else piece.values.dtype


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(piece.offset), piece.values.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__()
        self.pieces = pieces

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan([self._item(name, piece) for name, piece in self.pieces.items()])

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], Metadata]:
        # The default would refuse one rank's pieces for not covering the whole.
        return all_plans, Metadata({})

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        piece = self.pieces[write_item.index.fqn]
        return piece.values.to(_saved_dtype(piece)).contiguous()

    @staticmethod
    def _item(name: str, piece: Piece) -> dcp.WriteItem:
        data = TensorWriteData(_chunk(piece), TensorProperties(_saved_dtype(piece)), torch.Size(piece.shape))
        return dcp.WriteItem(MetadataIndex(name, piece.offset), WriteItemType.SHARD, tensor_data=data)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        super().__init__()
        self.pieces = {(name, piece.offset): piece for name, piece in pieces if piece.values.numel()}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for (name, _), piece in self.pieces.items():
            stored: Any = self.metadata.state_dict_metadata.get(name)
            reads = create_read_items_for_chunk_list(name, stored, [_chunk(piece)]) if stored else []
            # The reader would leave a gap as it found it, and say nothing.
            if sum(read.lengths.numel() for read in reads) != piece.values.numel() or stored.size != piece.shape:
                raise ValueError(f"the checkpoint does not hold all of {name}, of shape {piece.shape}")
            items += reads
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.pieces[index.fqn, tuple(index.offset or ())].values
