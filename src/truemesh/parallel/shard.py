"""One rank's part of one parameter."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from truemesh.layers.parameter import Declaration, share
from truemesh.spmd import Axis, Mesh, S


class Piece(NamedTuple):
    """A box cut from a whole tensor of `shape`, starting at `offset`. It holds no padding, and may be empty."""

    values: Tensor
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, tensor: Tensor) -> "Piece":
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape))

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.values.shape, strict=True))


@dataclass(frozen=True)
class Shard:
    """The declared tp slice, with its first dimension split again over dp_shard. Both weight engines cut alike."""

    declaration: Declaration
    parameter: nn.Parameter
    mesh: Mesh

    @property
    def tensor(self) -> Tensor:
        """The master weights, as a plain tensor. Looked up each time, since FSDP2 moves them at the first forward."""
        return _local(self.parameter)

    @property
    def grad(self) -> Tensor | None:
        return None if self.parameter.grad is None else _local(self.parameter.grad)

    @property
    def split_over(self) -> tuple[Axis, ...]:
        """The axes whose ranks hold different parts. On the others they hold copies."""
        return (self.mesh.dp_shard, self.mesh.tp) if isinstance(self.declaration.tp, S) else (self.mesh.dp_shard,)

    @property
    def is_first_copy(self) -> bool:
        return all(axis.rank == 0 or axis in self.split_over for axis in (self.mesh.dp_replicate, self.mesh.tp))

    def piece(self, tensor: Tensor) -> Piece:
        """A view of `tensor` (the weights, their gradient or a moment) without its padding, and where it belongs."""
        whole, dp_shard = self.declaration.shape, self.mesh.dp_shard
        local = self.declaration.local_shape(self.mesh)
        start = list(self.declaration.local_offset(self.mesh))
        stop = [min(first + size, limit) for first, size, limit in zip(start, local, whole, strict=True)]
        rows = share(local[0], dp_shard.size)
        start[0] += rows * dp_shard.rank
        stop[0] = min(stop[0], start[0] + rows)
        view = tensor[tuple(slice(max(0, last - first)) for first, last in zip(start, stop, strict=True))]
        return Piece(view, tuple(start), whole)


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
