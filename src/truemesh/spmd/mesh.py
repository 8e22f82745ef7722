"""The grid of ranks, and one rank's place in it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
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

    `ep` adds no ranks: it covers as much of tp as it can, then of cp, and then of dp_shard.
    """

    pp: Axis
    dp_replicate: Axis
    dp_shard: Axis
    cp: Axis
    tp: Axis
    ep: Axis
    # The ranks that have different rows; those and cp, which have different tokens; and those that share out a weight.
    dp: Axis
    dp_cp: Axis
    shard: Axis
    # What ep leaves of shard and of tp. They split each expert as those split a dense layer.
    expert_shard: Axis
    expert_tp: Axis

    def __init__(
        self,
        *,
        pp: int = 1,
        dp_replicate: int = 1,
        dp_shard: int = 1,
        cp: int = 1,
        tp: int = 1,
        ep: int = 1,
        sequence_parallel: bool = True,
        rank: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.sizes = {"pp": pp, "dp_replicate": dp_replicate, "dp_shard": dp_shard, "cp": cp, "tp": tp}
        self.size = math.prod(self.sizes.values())
        if min(self.sizes.values()) < 1 or not 0 <= rank < self.size:
            raise ValueError(f"rank {rank} is not on a mesh of {self.sizes}")
        if ep < 1 or dp_shard * cp * tp % ep:
            raise ValueError(
                f"ep={ep} does not divide dp_shard * cp * tp = {dp_shard * cp * tp}, which it is laid over"
            )
        self.rank = rank
        self.device = torch.device(device)
        self.sequence_parallel = sequence_parallel
        self._groups: dict[tuple[bool, tuple[str, ...]], dist.ProcessGroup] = {}
        self._timeout: timedelta | None = None

        (shard_in_ep, shard_rest), (cp_in_ep, cp_rest), (tp_in_ep, tp_rest) = map(
            _divide, ("dp_shard", "cp", "tp"), (dp_shard, cp, tp), covered_by_ep(cp, tp, ep)
        )
        rows, tokens = shard_rest | shard_in_ep, cp_rest | cp_in_ep
        # Outermost first: neighbouring ranks, which have the fastest links, share a tp group.
        self.atoms = {"pp": pp, "dp_replicate": dp_replicate, **rows, **tokens, **tp_in_ep, **tp_rest}
        covered = {
            "pp": ["pp"],
            "dp_replicate": ["dp_replicate"],
            "dp_shard": [*rows],
            "cp": [*tokens],
            "tp": [*tp_in_ep, *tp_rest],
            "ep": [*shard_in_ep, *cp_in_ep, *tp_in_ep],
            "dp": ["dp_replicate", *rows],
            "dp_cp": ["dp_replicate", *rows, *tokens],
            "shard": [*rows, *tokens],
            "expert_shard": [*shard_rest, *cp_rest],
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
        pp: int = 1,
        dp_replicate: int = 1,
        dp_shard: int = 1,
        cp: int = 1,
        tp: int = 1,
        ep: int = 1,
        sequence_parallel: bool = True,
        device: torch.device | str = "cpu",
        timeout: timedelta | None = None,
    ) -> "Mesh":
        """Lay a mesh over the default process group. Every rank calls this. One rank alone needs no group."""
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if world != (ranks := pp * dp_replicate * dp_shard * cp * tp):
            raise ValueError(f"the mesh has {ranks} ranks, but the process group has {world}")
        sizes = {"pp": pp, "dp_replicate": dp_replicate, "dp_shard": dp_shard, "cp": cp, "tp": tp, "ep": ep}
        mesh = cls(**sizes, sequence_parallel=sequence_parallel, rank=rank, device=device)
        mesh._timeout = timeout
        for axis in mesh._axes():
            if axis.size > 1:
                setattr(mesh, axis.name, replace(axis, group=mesh.process_group(axis).group_name))
        # FSDP2 needs these even with one rank. A pipeline stage with nothing to give it would not make them.
        for axis in [mesh.expert_shard] * (ep > 1) + [mesh.shard] * (dp_replicate > 1):
            mesh.process_group(axis)
        return mesh

    def disconnect(self) -> None:
        """Free its process groups. Every rank calls this."""
        while self._groups:
            dist.destroy_process_group(self._groups.popitem()[1])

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
            [self.process_group(axis) for axis in axes], self.device.type, own.int(), mesh_dim_names=names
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

    def process_group(self, axis: Axis) -> dist.ProcessGroup:
        """Made at the first call, which every rank must then make."""
        wide = tuple(atom for atom in axis.atoms if self.atoms[atom] > 1)
        # ep has a group to itself, so that tokens do not queue behind weights that are gathered ahead of time.
        key = (axis.name == "ep", wide)
        if key not in self._groups:
            self._groups[key] = dist.new_subgroups_by_enumeration(self._members(wide).tolist(), self._timeout)[0]
        return self._groups[key]


def covered_by_ep(cp: int, tp: int, ep: int) -> tuple[int, int, int]:
    """How many ranks of dp_shard, of cp and of tp make up ep."""
    of_tp = math.gcd(ep, tp)
    of_cp = math.gcd(ep // of_tp, cp)
    return ep // of_tp // of_cp, of_cp, of_tp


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
