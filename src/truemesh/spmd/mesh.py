"""The grid of ranks, and one rank's place in it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from truemesh.spmd.types import I, S, Sharding

# Activations are [rows, tokens, features].
ROWS, TOKENS = 0, 1
# Ends the name of the part of an axis that ep covers, where ep does not cover all of it.
_IN_EP = "/ep"


@dataclass(frozen=True, eq=False)
class Axis:
    """A set of ranks that communicate, seen from one of them."""

    name: str
    size: int
    rank: int
    # The dimensions of the grid that it covers, outermost first.
    atoms: tuple[str, ...]
    # The process group's name and not the group: the compiler takes a string as a constant.
    group: str | None = field(default=None, repr=False)
    # Set only while code is being type-checked.
    checker: Any = field(default=None, repr=False)


def group_of(axis: Axis) -> str:
    if axis.group is None:
        raise ValueError(f"axis {axis.name} has no process group: make the mesh with Mesh.connect")
    return axis.group


def axis_of(atom: str) -> str:
    """The name of the axis that an atom is all or part of."""
    return atom.removesuffix(_IN_EP)


class Mesh:
    """One rank's view of the grid.

    `Mesh()` is a single device. With sizes it describes a layout and cannot communicate, which is enough to build a
    model and work out its slices. `Mesh.connect` makes one that can.

    `ep` adds no ranks: it covers as much of tp as it can, and then of dp_shard. What it leaves of those two are the
    axes `expert_tp` and `expert_shard`, which split each expert as tp and dp_shard split a dense layer.
    """

    dp_replicate: Axis
    dp_shard: Axis
    tp: Axis
    dp: Axis
    ep: Axis
    expert_shard: Axis
    expert_tp: Axis

    def __init__(
        self,
        *,
        dp_replicate: int = 1,
        dp_shard: int = 1,
        tp: int = 1,
        ep: int = 1,
        sequence_parallel: bool = True,
        rank: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.sizes = {"dp_replicate": dp_replicate, "dp_shard": dp_shard, "tp": tp}
        self.size = math.prod(self.sizes.values())
        if min(self.sizes.values()) < 1 or not 0 <= rank < self.size:
            raise ValueError(f"rank {rank} is not on a mesh of {self.sizes}")
        if ep < 1 or dp_shard * tp % ep:
            raise ValueError(f"ep={ep} does not divide dp_shard * tp = {dp_shard * tp}, which it is laid over")
        self.rank = rank
        self.device = torch.device(device)
        self.sequence_parallel = sequence_parallel
        self._groups: dict[tuple[bool, tuple[str, ...]], dist.ProcessGroup] = {}

        tp_in_ep, tp_rest = _divide("tp", tp, math.gcd(ep, tp))
        shard_in_ep, shard_rest = _divide("dp_shard", dp_shard, ep // math.gcd(ep, tp))
        # Outermost first: neighbouring ranks, which have the fastest links, share a tp group.
        self.atoms = {"dp_replicate": dp_replicate, **shard_rest, **shard_in_ep, **tp_in_ep, **tp_rest}
        covered = {
            "dp_replicate": ["dp_replicate"],
            "dp_shard": [*shard_rest, *shard_in_ep],
            "tp": [*tp_in_ep, *tp_rest],
            "dp": ["dp_replicate", *shard_rest, *shard_in_ep],
            "ep": [*shard_in_ep, *tp_in_ep],
            "expert_shard": [*shard_rest],
            "expert_tp": [*tp_rest],
        }
        places = _places(rank, self.atoms)
        for name, atoms in covered.items():
            size, place = 1, 0
            for atom in atoms:
                size, place = size * self.atoms[atom], place * self.atoms[atom] + places[atom]
            setattr(self, name, Axis(name, size, place, tuple(atoms)))

    @classmethod
    def connect(
        cls,
        *,
        dp_replicate: int = 1,
        dp_shard: int = 1,
        tp: int = 1,
        ep: int = 1,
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
            ep=ep,
            sequence_parallel=sequence_parallel,
            rank=rank,
            device=device,
        )
        for axis in mesh._axes():
            if axis.size > 1:
                setattr(mesh, axis.name, replace(axis, group=mesh._group_of(axis).group_name))
        return mesh

    @property
    def stream(self) -> Sharding:
        """The type on `tp` of the activations that pass between layers."""
        return S(TOKENS) if self.sequence_parallel else I

    def device_mesh(self, *names: str) -> DeviceMesh:
        """The named axes, outermost first, for the torch APIs that take a DeviceMesh. Every rank calls this."""
        if not self._groups:
            raise ValueError("this mesh has no process groups: make it with Mesh.connect, on two ranks or more")
        axes: list[Axis] = [getattr(self, name) for name in names]
        members = self._members([atom for axis in axes for atom in axis.atoms])
        own = members[(members == self.rank).any(1)].view([axis.size for axis in axes])
        return DeviceMesh.from_group(
            [self._group_of(axis) for axis in axes], self.device.type, own.int(), mesh_dim_names=names
        )

    def report_to(self, checker: Any) -> None:
        """Make the collectives go to the type checker, in place of other ranks."""
        for axis in self._axes():
            setattr(self, axis.name, replace(axis, group=axis.name, checker=checker))

    def _axes(self) -> list[Axis]:
        return [axis for axis in vars(self).values() if isinstance(axis, Axis)]

    def _members(self, atoms: Iterable[str]) -> torch.Tensor:
        """A row for each set of ranks that differ only on `atoms`."""
        inner = [list(self.atoms).index(atom) for atom in atoms]
        outer = [index for index in range(len(self.atoms)) if index not in inner]
        grid = torch.arange(self.size, device="cpu").view(*self.atoms.values())
        return grid.permute(*outer, *inner).reshape(math.prod(grid.shape[index] for index in outer), -1)

    def _group_of(self, axis: Axis) -> dist.ProcessGroup:
        wide = tuple(atom for atom in axis.atoms if self.atoms[atom] > 1)
        # ep has a group to itself, so that tokens do not queue behind weights that are gathered ahead of time.
        key = (axis.name == "ep", wide)
        if key not in self._groups:
            self._groups[key] = dist.new_subgroups_by_enumeration(self._members(wide).tolist())[0]
        return self._groups[key]


def _divide(name: str, size: int, in_ep: int) -> tuple[dict[str, int], dict[str, int]]:
    """The atom of an axis that ep covers, and the atom that it leaves. Either may be absent."""
    if in_ep == 1:
        return {}, {name: size}
    return ({name: size}, {}) if in_ep == size else ({name + _IN_EP: in_ep}, {name: size // in_ep})


def _places(rank: int, atoms: Mapping[str, int]) -> dict[str, int]:
    places = {}
    for atom, size in reversed(list(atoms.items())):
        rank, places[atom] = divmod(rank, size)
    return places
