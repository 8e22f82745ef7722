"""Copying checkpoints to a second place while training goes on."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from truemesh.checkpoint.places import Place, copy_file, read
from truemesh.checkpoint.pruning import Spared, delete, delete_leftovers, prune
from truemesh.checkpoint.reading import MANIFEST, copied_steps, folder_of_step, saved_steps, share_of_files
from truemesh.console import note, warn
from truemesh.errors import InputError, first_line
from truemesh.parallel.ranks import from_any_rank, highest
from truemesh.spmd import Mesh

# In a run's folder and in its copy: which run it is, and which start of that run may write to the copy.
OWNER = "copy.json"


@dataclass(frozen=True)
class Claim:
    """One start's right to write to a copy."""

    place: Place
    owner: bytes
    # The checkpoints that it had then.
    steps: frozenset[int]

    def check(self) -> None:
        if read(self.place / OWNER) != self.owner:
            raise InputError(f"Another run has taken over {self.place}, or not all hosts see it.")


@dataclass
class Copier:
    """Every rank makes the same calls. Its threads use no collective: the ranks agree in `advance`, between steps."""

    claim: Claim
    parent: Path
    mesh: Mesh
    keep: int
    spared: Spared
    # The run's recipe and its logs.
    beside: tuple[Path, ...]
    # The one that is being copied, which must not be deleted, or 0.
    step: int = 0
    _waiting: set[int] = field(default_factory=set)
    _stages: Iterator[None] | None = None
    _has_copied: bool = False

    def add(self, *steps: int) -> None:
        # One that the copy has pruned is not sent again.
        oldest = max(self.claim.steps, default=0) if self.keep else 0
        self._waiting |= {step for step in steps if step > oldest} - self.claim.steps
        self._stages = self._stages or self._copy_all()

    def advance(self) -> bool:
        """Never waits for the storage. Returns whether a checkpoint is no longer needed."""
        before = self.step
        if self._stages and next(self._stages, True):
            self._stages = None
        return before not in (0, self.step)

    def wait(self, only: int | None = None) -> None:
        """For all, or for what has begun and `only` that step. The next start copies the others."""
        self._waiting &= {only} if only else self._waiting
        if self._stages and self.mesh.rank == 0:
            note(f"Copy   waiting for {self.claim.place}")
        # No rank sits in a collective meanwhile, which would time out.
        for _ in self._finish():
            time.sleep(0.02)

    def _finish(self) -> Iterator[None]:
        yield from self._stages or ()
        self._stages = None
        # A validation may have followed the last copy, with a new line and a new best.
        if self._has_copied and (fault := (yield from self._on_all_ranks(self._publish))) and self.mesh.rank == 0:
            warn(f"The last metrics were not copied to {self.claim.place}: {fault}")

    def _copy_all(self) -> Iterator[None]:
        """One at a time, the newest first. Storage that is too slow misses those that `keep` deletes meanwhile."""
        while True:
            left = self._waiting & saved_steps(self.parent).keys() if self.mesh.rank == 0 else ()
            (self.step,) = highest([max(left, default=0)], self.mesh.device)
            if not self.step:
                return
            self._waiting.discard(self.step)
            fault = (yield from self._on_all_ranks(self._send)) or (yield from self._on_all_ranks(self._publish))
            self._has_copied = not fault
            if fault and self.mesh.rank == 0:
                warn(f"Step {self.step} was not copied to {self.claim.place}, and is only in {self.parent}: {fault}")

    def _on_all_ranks(self, work: Callable[[], None]) -> Generator[None, None, str | None]:
        """Yields until all have done it, each in a thread. Returns what went wrong on any."""
        faults = []

        def run() -> None:
            try:
                work()
            except Exception as error:  # nothing about the copy ends the run
                faults.append(first_line(error))

        (thread := threading.Thread(target=run, name="copy", daemon=True)).start()
        yield
        while highest([thread.is_alive()], self.mesh.device)[0]:
            yield
        return from_any_rank(next(iter(faults), None), self.mesh)

    def _send(self) -> None:
        folder, target = folder_of_step(self.parent, self.step), folder_of_step(self._target, self.step)
        self.claim.check()
        for name in share_of_files(folder, self.mesh):
            copy_file(folder / name, target / name)

    def _publish(self) -> None:
        """The logs go first, so that they reach at least as far as any checkpoint there."""
        if self.mesh.rank:
            return
        self.claim.check()
        for path in filter(Path.exists, self.beside):
            copy_file(path, self.claim.place / path.name)
        if step := self.step:
            copy_file(folder_of_step(self.parent, step) / MANIFEST, folder_of_step(self._target, step) / MANIFEST)
        if isinstance(self._target, Path):
            delete_leftovers(self._target)
        whole = copied_steps(self._target)
        prune(whole, self.keep, self.spared(whole))
        for step, unfinished in saved_steps(self._target).items():
            if step not in whole and step < max(whole):
                delete(unfinished)

    @property
    def _target(self) -> Place:
        return self.claim.place / self.parent.name
