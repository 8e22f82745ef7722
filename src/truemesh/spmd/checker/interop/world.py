"""The ranks of torch.distributed as a mesh, and the comparison of what real ranks do."""

import math
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from truemesh import _torch
from truemesh._torch import interop as torch_interop
from truemesh.spmd.checker.errors import Refusal
from truemesh.spmd.checker.interop.tables import index_of, places, tabulate

# For the other ranks to enter the block. They may never, as when only the first rank checks.
_PATIENCE_SECONDS = 30.0


@contextmanager
def pretended(size: int) -> Iterator[None]:
    """A process group for the block. The checked code may still start and end its own, which then does nothing."""
    with ExitStack() as stack:
        stack.enter_context(torch_interop.pretended_world(size))
        for name in ("init_process_group", "destroy_process_group"):
            stack.enter_context(patch.object(dist, name, lambda *args, **kwargs: None))
        yield


class World:
    """`sizes` has the atoms, outermost first. The default process group must exist."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = {atom: size for atom, size in sizes.items() if size > 1}
        self.size = math.prod(self.sizes.values())
        self.is_the_mesh = dist.is_initialized() and dist.get_world_size() == self.size
        self.rank = dist.get_rank() if self.is_the_mesh else 0
        self.place = self.place_of(self.rank)
        self._groups: dict[tuple[int, ...], dist.ProcessGroup] = {}

    def place_of(self, rank: int) -> dict[str, int]:
        place = {}
        for atom, size in reversed(list(self.sizes.items())):
            rank, place[atom] = divmod(rank, size)
        return place

    def sizes_of(self, atoms: Sequence[str]) -> dict[str, int]:
        return {atom: self.sizes[atom] for atom in atoms if atom in self.sizes}

    def members(self, atoms: Sequence[str]) -> list[int]:
        """This rank, and those that differ from it only on `atoms`."""
        return [index_of({**self.place, **place}, self.sizes) for place in places(self.sizes_of(atoms))]

    def atoms_of(self, group: Any) -> list[str]:
        ranks = dist.get_process_group_ranks(group)
        if len(ranks) == 1 and (self.is_the_mesh or self.size == 1):
            return []
        atoms = [atom for atom in self.sizes if len({self.place_of(rank)[atom] for rank in ranks}) > 1]
        if self.is_the_mesh and ranks == self.members(atoms):
            return atoms
        layout = " x ".join(f"{atom}={size}" for atom, size in self.sizes.items()) or "one rank"
        raise Refusal(
            f"uses the group of ranks {ranks} out of {dist.get_world_size()}, which is no axis of the mesh "
            f"({layout}, outermost first). This is a limit of the checker, not a bug found",
            "Give typecheck axes that cover all the ranks, such that each group is one axis or several.",
            missing_rule=True,
        )

    def group(self, atoms: Sequence[str]) -> dist.ProcessGroup:
        """One that sends nothing, so that no other rank has to make it too."""
        if not self.is_the_mesh:
            raise ValueError(f"the mesh has {self.size} ranks, but the process group has another number")
        ranks = tuple(self.members(atoms))
        if ranks not in self._groups:
            self._groups[ranks] = torch_interop.pretended_group(list(ranks))
        return self._groups[ranks]

    def close(self) -> None:
        while self._groups and dist.is_initialized():
            dist.destroy_process_group(self._groups.popitem()[1])


class Peers:
    """Real ranks that all run the block. They show each other every op, through the store that they met by."""

    def __init__(self, world: World, prefix: str) -> None:
        self._world, self._prefix, self._turn = world, prefix, 0
        self._one_has_left = False

    @classmethod
    def meet(cls, world: World) -> "Peers | None":
        """None if there are no other processes, or if some do not come."""
        if not world.is_the_mesh or world.size == 1 or dist.get_backend() == "fake":
            return None
        store, arrivals = _torch.default_store(), "truemesh/typecheck/arrivals"
        block, arrived = divmod(store.add(arrivals, 1) - 1, world.size)
        prefix, deadline = f"truemesh/typecheck/{block}", time.monotonic() + _PATIENCE_SECONDS
        if arrived == world.size - 1:
            store.compare_set(prefix, "", "all")
        while not store.check([prefix]):
            if time.monotonic() < deadline:
                time.sleep(0.002)
            elif store.compare_set(prefix, "", str(world.rank)) == str(world.rank).encode():
                store.add(arrivals, -store.add(arrivals, 0) % world.size)  # the next block counts afresh
        return cls(world, prefix) if store.get(prefix) == b"all" else None

    def compare(self, doing: str, details: Any = None, numbers: Sequence[Any] = ()) -> list[Any]:
        """Each of `numbers`, as a Table if it differs. All ranks must be `doing` the same, with the same `details`."""
        if self._one_has_left:
            raise _parted("one of them has left the block")
        records = self._exchange((doing, details, len(numbers), list(numbers)))
        self._one_has_left = None in records
        for rank, record in enumerate(records):
            if record is None or record[0] != doing:
                theirs = f"is at {record[0]}" if record else "has left the block"
                raise _parted(f"rank {self._world.rank} is at {doing}, and rank {rank} {theirs}")
            if record[1:3] != (details, len(numbers)):
                raise _parted(f"it has other operands or shapes on rank {rank} than on rank {self._world.rank}")
        columns = zip(*(record[3] for record in records), strict=True)
        return [
            own if len(set(map(repr, column))) == 1 else tabulate(self._world.sizes, column, own)
            for own, column in zip(numbers, columns, strict=True)
        ]

    def leave(self) -> None:
        """So that no other rank waits for this one."""
        _torch.default_store().set(f"{self._prefix}/{self._turn}/{self._world.rank}", pickle.dumps(None))

    def _exchange(self, record: Any) -> list[Any]:
        store, keys = (
            _torch.default_store(),
            [f"{self._prefix}/{self._turn}/{n}" for n in range(self._world.size)],
        )
        self._turn += 1
        store.set(keys[self._world.rank], pickle.dumps(record))
        return [pickle.loads(store.get(key)) for key in keys]


def _parted(how: str) -> Refusal:
    return Refusal(
        f"is not the same on all ranks: {how}. Types cannot follow that, so nothing is known either way",
        "Let every rank run the same ops. Take a rank's part by slicing, and choose with torch.where.",
        missing_rule=True,
    )
