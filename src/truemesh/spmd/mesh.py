"""The grid of ranks, and one rank's place in it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from truemesh.spmd.types import I, S, Sharding

# The grid's dimensions, outermost first: neighbouring ranks, which have the fastest links, share a tp group.
ATOMS = ("dp_replicate", "dp_shard", "tp")
# An axis covers one atom or several adjacent ones.
AXES = {**{atom: (atom,) for atom in ATOMS}, "dp": ("dp_replicate", "dp_shard")}

# Activations are [rows, tokens, features].
ROWS, TOKENS = 0, 1


@dataclass(frozen=True, eq=False)
class Axis:
    """A set of ranks that communicate, seen from one of them."""

    name: str
    size: int
    rank: int
    atoms: tuple[str, ...]
    # The process group's name and not the group: the compiler takes a string as a constant.
    group: str | None = field(default=None, repr=False)
    # Set only while code is being type-checked.
    checker: Any = field(default=None, repr=False)


class Mesh:
    """One rank's view of the grid.

    `Mesh()` is a single device. With sizes it describes a layout and cannot communicate, which is enough to build a
    model and work out its slices. `Mesh.connect` makes one that can.
    """

    dp_replicate: Axis
    dp_shard: Axis
    tp: Axis
    dp: Axis

    def __init__(
        self,
        *,
        dp_replicate: int = 1,
        dp_shard: int = 1,
        tp: int = 1,
        sequence_parallel: bool = True,
        rank: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.sizes = {"dp_replicate": dp_replicate, "dp_shard": dp_shard, "tp": tp}
        self.size = math.prod(self.sizes.values())
        if min(self.sizes.values()) < 1 or not 0 <= rank < self.size:
            raise ValueError(f"rank {rank} is not on a mesh of {self.sizes}")
        self.rank = rank
        self.device = torch.device(device)
        self.sequence_parallel = sequence_parallel
        self._grid: DeviceMesh | None = None
        for name in AXES:
            _, size, inner = self._sizes_around(name)
            setattr(self, name, Axis(name, size, rank // inner % size, AXES[name]))

    @classmethod
    def connect(
        cls,
        *,
        dp_replicate: int = 1,
        dp_shard: int = 1,
        tp: int = 1,
        sequence_parallel: bool = True,
        device: torch.device | str = "cpu",
    ) -> "Mesh":
        """Lay a mesh over the default process group. Every rank calls this. One rank alone needs no group."""
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if world != dp_replicate * dp_shard * tp:
            raise ValueError(f"the mesh has {dp_replicate * dp_shard * tp} ranks, but the process group has {world}")
        mesh = cls(
            dp_replicate=dp_replicate,
            dp_shard=dp_shard,
            tp=tp,
            sequence_parallel=sequence_parallel,
            rank=rank,
            device=device,
        )
        if world > 1:
            mesh._make_groups()
        return mesh

    @property
    def stream(self) -> Sharding:
        """The type on `tp` of the activations that pass between layers."""
        return S(TOKENS) if self.sequence_parallel else I

    def device_mesh(self, *atoms: str) -> DeviceMesh:
        """Part of the grid, for the torch APIs that take a DeviceMesh."""
        if self._grid is None:
            raise ValueError("this mesh has no process groups: make it with Mesh.connect, on two ranks or more")
        return self._grid[atoms]

    def report_to(self, checker: Any) -> None:
        """Make the collectives go to the type checker, in place of other ranks."""
        for name, axis in list(vars(self).items()):
            if isinstance(axis, Axis):
                setattr(self, name, replace(axis, group=name, checker=checker))

    def _sizes_around(self, axis: str) -> tuple[int, int, int]:
        """The grid as three dimensions: what lies outside the axis, the axis, and what lies inside it."""
        sizes = list(self.sizes.values())
        first, last = ATOMS.index(AXES[axis][0]), ATOMS.index(AXES[axis][-1]) + 1
        return math.prod(sizes[:first]), math.prod(sizes[first:last]), math.prod(sizes[last:])

    def _make_groups(self) -> None:
        self._grid = init_device_mesh(self.device.type, tuple(self.sizes.values()), mesh_dim_names=ATOMS)
        for name, atoms in AXES.items():
            wide = [atom for atom in atoms if self.sizes[atom] > 1]
            if not wide:
                continue
            if len(wide) == 1:
                group = self._grid.get_group(wide[0])
            else:
                # A second view of the same ranks, because flattening a DeviceMesh is private and not in every torch.
                group = init_device_mesh(self.device.type, self._sizes_around(name)).get_group(1)
            setattr(self, name, replace(getattr(self, name), group=group.group_name))
