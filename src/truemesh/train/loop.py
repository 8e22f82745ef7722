"""The training loop, as each rank runs it."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from truemesh.console import note
from truemesh.data.batch import Batch
from truemesh.errors import SharedRunError, Stopped
from truemesh.parallel.memory import release_free_memory
from truemesh.parallel.process import highest
from truemesh.parallel.stopping import StopRequest, stop_requests
from truemesh.spmd.compat import compiled_graph_count
from truemesh.state.saving import Saver
from truemesh.train.evaluation import validate
from truemesh.train.job import Job
from truemesh.train.prefetch import prefetched
from truemesh.train.profiling import profiled
from truemesh.train.progress import TrainingProgress
from truemesh.train.schedule import lr_scale
from truemesh.train.step import Trainer


def train(job: Job) -> dict[str, Any]:
    recipe, run, mesh = job.recipe, job.run, job.connect()
    steps, graphs_before = recipe.train.steps, compiled_graph_count()
    if job.checkpoint is None or job.checkpoint.step < steps:
        run_steps(job, Trainer(job.source.build(mesh), mesh, recipe), steps)
    elif mesh.rank == 0:
        note(f"All {steps} steps are done. Raise the run's length to go on, or choose another --out to start again.")
    last = (run.read_metrics() if mesh.rank == 0 else [])[-1:] or [{}]
    return {
        "steps": steps,
        "loss": last[0].get("loss"),
        **{key: value for key, value in last[0].items() if key == "validation_loss"},
        "ranks": recipe.mesh.ranks,
        "graphs": compiled_graph_count() - graphs_before,
        "out": str(run.path),
    }


def run_steps(job: Job, trainer: Trainer, last: int, shown: bool = True) -> None:
    """Fill the trainer from the job, train up to step `last`, and save. After a signal, save and raise Stopped."""
    recipe, run, mesh = job.recipe, job.run, trainer.mesh
    job.fill(trainer.state)
    steps = range(job.checkpoint.step + 1 if job.checkpoint else 1, last + 1)
    saver = Saver(run.checkpoints, job.source.files, job.identity, mesh.rank, recipe.checkpoint.keep, run.metrics)

    def is_due(step: int, every: int | None) -> bool:
        return step == last or bool(every and step % every == 0)

    def signalled() -> int:
        return highest([stop.signal], mesh.device)[0]

    with (
        stop_requests() if job.writes else nullcontext(StopRequest()) as stop,
        TrainingProgress(trainer, steps, job.rows.seq_len, shown and mesh.rank == 0) as progress,
        prefetched(partial(job.micro_batches, mesh=mesh), last, mesh.device) as batches_of,
    ):
        losses = {} if job.checkpoint else {"initial_validation_loss": validate(job, trainer, signalled)}
        if signal := signalled():
            raise Stopped(signal, "Stopped before a step was taken.")
        for step in steps:
            # For a model with dropout: each rank draws its own numbers, and a resumed run draws the same again.
            torch.manual_seed(hash((recipe.train.seed, step, mesh.rank)))
            with profiled(run.traces, step, mesh) if shown and step in recipe.train.profile else nullcontext():
                line = _timed_step(trainer, step, batches_of)
            if not math.isfinite(line["loss"] + line["grad_norm"]):
                saver.finish()
                raise SharedRunError(
                    f"Step {step} has loss {line['loss']} and gradient norm {line['grad_norm']}, which is not finite. "
                    "The run stopped without applying or saving it. A lower optim.lr may help."
                )
            if is_due(step, recipe.train.validate_every):
                saver.finish()  # validation may take long, or fail
                losses["validation_loss"] = validate(job, trainer, signalled)
            line, losses = line | {key: loss for key, loss in losses.items() if loss is not None}, {}
            if mesh.rank == 0:
                run.append_metrics(line)
            progress.update(line)

            signal, is_writing = highest([stop.signal, saver.is_writing], mesh.device)
            if not is_writing:
                saver.finish()
            if signal or is_due(step, recipe.checkpoint.every):
                _save(job, trainer, saver, step, recipe.checkpoint.background and not signal and step < last)
            if signal and step < last:
                raise Stopped(signal, f"Stopped, and saved step {step}. The same command goes on from there.")


def _timed_step(trainer: Trainer, step: int, batches_of: Callable[[int], list[Batch]]) -> dict[str, Any]:
    recipe, started = trainer.recipe, time.perf_counter()
    result = trainer.step(step, batches_of(step))
    return {
        "step": step,
        "loss": result.loss.item(),
        "grad_norm": result.grad_norm.item(),
        "lr": recipe.optim.lr * lr_scale(recipe.optim, step, recipe.train.steps),
        "tokens": int(result.targets),
        **{name: value.item() for name, value in result.balance.items()},
        "seconds": time.perf_counter() - started,
    }


def _save(job: Job, trainer: Trainer, saver: Saver, step: int, background: bool) -> None:
    # Room for the writer's buffers.
    trainer.model.zero_grad()
    release_free_memory()
    saver.begin(step, job.saved_part(trainer.state), background)
    if not background:
        saver.finish()
        release_free_memory()
