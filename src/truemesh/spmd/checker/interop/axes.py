"""The mesh that `typecheck` gives its block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from truemesh._torch import interop as torch_interop
from truemesh.spmd.checker.interop.tables import index_of
from truemesh.spmd.checker.interop.world import World
from truemesh.spmd.mesh import Axis, Mesh


class _FollowedAxis(Axis):
    follows_rank = True

    def __getattribute__(self, name: str) -> Any:
        if name == "rank":
            return self.checker.watch.rank_on(self.atoms)
        return super().__getattribute__(name)


class CheckedMesh(Mesh):
    """Its process groups and device meshes send nothing."""

    follows_rank = True
    _checker: Any = None

    def lay_over(self, others: Mapping[str, int], world: World, checker: Any) -> None:
        self._world, self._checker = world, checker
        for name, size in others.items():
            setattr(self, name, Axis(name, size, 0, (name,)))
        for axis in self._axes():
            group = world.group(axis.atoms).group_name if world.is_the_mesh and axis.size > 1 else axis.name
            rank = index_of(world.place, world.sizes_of(axis.atoms))
            setattr(self, axis.name, _FollowedAxis(**vars(replace(axis, rank=rank, group=group, checker=checker))))

    @property
    def rank(self) -> int:
        return self._checker.watch.rank_on(self._world.sizes) if self._checker else 0

    @rank.setter
    def rank(self, rank: int) -> None:
        """It is the world's."""

    def process_group(self, axis: Axis) -> dist.ProcessGroup:
        return self._world.group(axis.atoms)

    def device_mesh(self, *names: str) -> DeviceMesh:
        axes: list[Axis] = [getattr(self, name) for name in names]
        groups, members = list(map(self.process_group, axes)), self._world.members([a for x in axes for a in x.atoms])
        with torch_interop.without_modes():
            ranks = torch.tensor(members, dtype=torch.int).view([axis.size for axis in axes])
            return DeviceMesh.from_group(groups, "cpu", ranks, mesh_dim_names=names)
