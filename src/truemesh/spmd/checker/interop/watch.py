"""Finding what depends on the rank: by comparing real ranks, or in one process by following the number."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from truemesh._torch import interop as torch_interop
from truemesh.spmd.checker.algebra import Call
from truemesh.spmd.checker.errors import Refusal, ShardingError, report
from truemesh.spmd.checker.interop import ranks, shims, source
from truemesh.spmd.checker.interop.notes import Differs, listed, unchecked
from truemesh.spmd.checker.interop.tables import Table, index_of
from truemesh.spmd.checker.interop.world import Peers, World
from truemesh.spmd.checker.sites import Frame, Locator, Site
from truemesh.spmd.checker.store import Store
from truemesh.spmd.checker.tensor_type import Atoms, Type

# A larger seed is one that torch drew for a process that nobody seeded, whose tensors are mere stand-ins.
_LARGEST_CHOSEN_SEED = 1 << 40


class RankWatch:
    """`was_joined` says that a process group is older than the block, so that its rank may have been read already."""

    def __init__(self, world: World, store: Store, locator: Locator, was_joined: bool) -> None:
        self._world, self._store, self._locator = world, store, locator
        self.peers = Peers.meet(world)
        self._was_joined, self._is_running, self._has_told_a_rank = was_joined, False, False
        # Raised at the next op, or at the end.
        self.lost_rank: ShardingError | None = None
        self._suspected: ShardingError | None = None
        self._scanned: set[Any] = set()
        # Of torch's own generator, if the block has set it. And by a storage's id, the atoms whose ranks drew it from
        # different seeds.
        self._seed: Any = None
        self._seeded: dict[int, Atoms] = {}
        self._serials: dict[int, tuple[Tensor, int]] = {}

    @contextmanager
    def watching(self, block: FrameType, across_ranks: Callable[[Any], Any]) -> Iterator[None]:
        with ExitStack() as stack:
            if self.peers:
                stack.callback(self.peers.leave)
            else:
                stack.enter_context(ranks.followed(self._world, self._atoms_of_group, self._on_plain_value))
            stack.enter_context(shims.installed(across_ranks, self._on_seed, self._on_literal))
            self._is_running, self._block = True, block
            stack.callback(setattr, self, "_is_running", False)
            # Hooks on tensors keep the checker for long, and the frame would keep all the caller's variables.
            stack.callback(setattr, self, "_block", None)
            yield

    def rank_on(self, atoms: Iterable[str]) -> Any:
        if not self._is_running or self.peers:
            return index_of(self._world.place, self._world.sizes_of(list(atoms)))
        self._has_told_a_rank = True
        return ranks.rank_on(self._world, list(atoms))

    def look_at(self, doing: str, operands: list[Any], numbers: Sequence[Any] = ()) -> list[Any]:
        """Before each step of the checked code. Returns `numbers`, as Tables where real ranks have others."""
        if not self.peers:
            self._scan_for_plain_ranks()
            if error := self.lost_rank:
                self.lost_rank = None
                raise error
        if not self.peers or source.only_reports(frame := source.user_frame()):
            return list(numbers)
        new = [t for t in operands if type(t) in (Tensor, torch.nn.Parameter) and id(t) not in self._serials]
        details = [self._serial(each) if isinstance(each, Tensor) else str(each) for each in operands]
        place = f"{frame.f_code.co_name}:{frame.f_lineno}" if frame else ""
        found = self.peers.compare(f"{doing} in {place}", details, [*numbers, *map(_digest, new)])
        for tensor, digest in zip(new, found[len(numbers) :], strict=True):
            if isinstance(digest, Table) and self._store.with_notes(tensor) == [Type.replicated(tensor.shape)]:
                self._mark_as_input(tensor, digest.atoms, "it was made with other values on each")
        return found[: len(numbers)]

    def finish(self, has_run_an_op: bool) -> None:
        # Where the block has read the rank itself, a name that suggests one is more likely a coincidence.
        if has_run_an_op and (error := self.lost_rank or (None if self._has_told_a_rank else self._suspected)):
            raise error
        if self.peers:
            self.peers.compare("the block's end")
        elif self._was_joined:
            warnings.warn(
                "typecheck ran as one rank of a process group that is older than the block. What was made from the "
                "rank before the block could not be followed: numbers were looked for by name, and tensors not at all.",
                stacklevel=6,
            )

    def seed_of(self, generator: torch.Generator | None) -> Any:
        """On real ranks, a digest of the generator's state. None where nothing is known."""
        if not self.peers:
            return None if generator else self._seed
        if generator is None and torch.initial_seed() >= _LARGEST_CHOSEN_SEED:
            return None
        with torch_interop.without_modes():
            return _digest((generator or torch.default_generator).get_state())

    def follow_seed(self, call: Call, operands: list[Tensor], outputs: list[Tensor], seed: Any) -> None:
        """After an op, with its seed if it is random. Without one, the rules take the ranks to draw apart."""
        own = seed.atoms if isinstance(seed, Table) else frozenset()
        atoms = own.union(*(self._seeded.get(id(tensor.untyped_storage()), ()) for tensor in operands))
        for output in outputs if atoms or seed is not None else ():
            readings = self._store.with_notes(output)
            if seed is not None:
                # Whatever the seed, dropout's masks are held to differ, as they would on a GPU's shards.
                kept = readings[0].varies if call.name in ("bernoulli", "native_dropout") else frozenset()
                readings = [replace(x, varies=kept | own.difference(x.split)) for x in readings]
                self._store.write(output, readings, call)
            if atoms and readings[0].fresh and readings[0].varies:
                self._seeded[id(output.untyped_storage())] = atoms

    def mark_if_seeded(self, tensor: Tensor) -> None:
        """Random numbers may be declared to be anything, unless the code has itself seeded the ranks apart."""
        atoms = self._seeded.get(id(tensor.untyped_storage()))
        if atoms and (x := self._store.with_notes(tensor)[0]).fresh and (atoms := atoms & x.varies):
            self._mark_as_input(tensor, atoms, "it was drawn from a seed that is made from the rank")

    def _serial(self, tensor: Tensor) -> tuple[Any, ...]:
        serial = self._serials.setdefault(id(tensor), (tensor, len(self._serials)))[1]
        return serial, tuple(tensor.shape), str(tensor.dtype), str(getattr(tensor, "placements", ""))

    def _scan_for_plain_ranks(self) -> None:
        if not self._is_running or self._world.size == 1 or (self._has_told_a_rank and not self._was_joined):
            return
        for frame in [*takewhile(lambda frame: frame is not self._block, source.callers()), self._block]:
            code = frame.f_code
            if code in self._scanned or source.is_library(code.co_filename):
                continue
            self._scanned.add(code)
            known = torch.distributed.get_world_size() if self._was_joined else 0
            if found := source.plain_rank_in(frame, known, block=frame is self._block):
                refusal = unchecked(
                    f"uses {found[0]}, which seems made from a rank that was read before the block",
                    "Read the rank, and build what keeps it, inside the block. Or run the block on all real ranks.",
                )
                site = Site((Frame(code.co_filename, found[1], code.co_qualname),), "", "step")
                self._suspected = report("The code", refusal, site, {}, {})
                self.lost_rank = self.lost_rank or (self._suspected if self._was_joined else None)

    def _lose_rank(self, refusal: Refusal) -> None:
        self.lost_rank = self.lost_rank or report("The code", refusal, self._locator.here(), {}, {})

    def _on_plain_value(self, table: Table) -> None:
        if not (shims.is_naming_a_peer() or source.is_harmless(source.user_frame())):
            how = "branches on" if type(table.own) is bool else "takes the plain value of"
            self._lose_rank(unchecked(f"{how} a number that differs between the ranks of {listed(table.atoms)}"))

    def _atoms_of_group(self, group: Any) -> list[str]:
        self._has_told_a_rank = True
        try:
            return self._world.atoms_of(group)
        except Refusal as refusal:
            self._lose_rank(refusal)
            return []

    def _on_seed(self, seed: Any) -> None:
        self._seed = ranks.as_table(seed)

    def _on_literal(self, tensor: Tensor, atoms: Atoms) -> None:
        self._mark_as_input(tensor, atoms, f"it was made from the rank at {self._locator.last}")

    def _mark_as_input(self, tensor: Tensor, atoms: Atoms, why: str) -> None:
        self._store.set(tensor, [replace(Type.replicated(tensor.shape), fresh=True, note=Differs(atoms, why))])


def _digest(tensor: Tensor) -> str:
    if tensor.is_meta:
        return ""
    with torch_interop.without_modes():
        content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return hashlib.sha256(content.numpy().data).hexdigest()
