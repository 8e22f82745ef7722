"""A run's saves, and the stops that call for one. Every rank makes the same calls."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from truemesh.checkpoint.copying import Claim, Copier
from truemesh.checkpoint.reading import saved_steps
from truemesh.checkpoint.saving import Saver
from truemesh.devices import release_free_memory
from truemesh.engine import RankEngine
from truemesh.errors import InputError, Stopped
from truemesh.launch.signals import StopRequest, stop_requests
from truemesh.parallel.ranks import highest
from truemesh.run.folder import RunFolder
from truemesh.run.job import Job
from truemesh.run.recipe import CheckpointTable
from truemesh.run.skipping import Skipping
from truemesh.run.stopping import best_line
from truemesh.run.tasks.task import BadStep
from truemesh.spmd import Mesh


@dataclass(frozen=True)
class Saves:
    job: Job
    engine: RankEngine
    saver: Saver
    stop: StopRequest

    def save(self, background: bool = False) -> None:
        """The engine's step, unless that is saved already."""
        if self.saver.step < self.engine.steps_done:
            release_free_memory()  # room for the writer's buffers
            self.saver.begin(self.engine.steps_done, self.job.saved_part(self.engine.state), background)
        if not background:
            self.saver.finish()
            release_free_memory()

    def poll(self, wants_end: bool = False) -> bool:
        """All ranks learn of a signal to any, of any that wants to end, and of the end of a background save."""
        signal, ends, writes = highest([self.stop.signal, wants_end, self.saver.is_writing], self.engine.mesh.device)
        if signal or ends:
            self.save()
        elif not writes:
            self.saver.finish()
        if signal:
            saved = f"Stopped, and saved step {self.saver.step}. The same command goes on from there."
            raise Stopped(signal, saved if self.saver.step else "Stopped before the first step.")
        return bool(ends)


@contextmanager
def saving(job: Job, engine: RankEngine, skips: Skipping) -> Iterator[Saves]:
    keys, mesh, done = job.settings.checkpoint, engine.mesh, engine.steps_done
    with (
        stop_requests() if job.writes else nullcontext(StopRequest()) as stop,
        saver_for(job.run, keys, job.model_files, job.identity, mesh, job.claim, done, skips) as saver,
    ):
        try:
            yield (saves := Saves(job, engine, saver, stop))
        except BadStep as error:
            saves.save()
            kept = f"\nStep {saver.step} is saved, and the same command goes on from there." * bool(saver.step)
            raise InputError(f"{error}{kept}") from None


def saver_for(
    run: RunFolder,
    keys: CheckpointTable,
    files: Mapping[str, bytes],
    identity: Mapping[str, Any],
    mesh: Mesh,
    claim: Claim | None,
    done: int = 0,
    skips: Skipping | None = None,
) -> Saver:
    def spared(copied: Collection[int]) -> list[int]:
        # The weights may be to blame, and then an older checkpoint is the one to go on from.
        if skips and skips.was_last_skipped:
            return [*saved_steps(run.checkpoints), *copied]
        best = keys.keep_best and best_line(run, copied)
        return [best["step"]] if best else []

    copier = Copier(claim, run.checkpoints, mesh, keys.keep, spared, (run.recipe, *run.logs)) if claim else None
    return Saver(run.checkpoints, files, identity, mesh, keys.keep, spared, run.logs, done, copier)
