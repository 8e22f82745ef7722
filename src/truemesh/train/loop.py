"""The training loop, as each rank runs it."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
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
from truemesh.train.learning_rate import lr_scale
from truemesh.train.prefetch import prefetched
from truemesh.train.profiling import profiled
from truemesh.train.progress import TrainingProgress
from truemesh.train.run_folder import append_line, read_lines
from truemesh.train.step import Trainer


def train(job: Job) -> dict[str, Any]:
    recipe, run, mesh = job.recipe, job.run, job.connect()
    steps, graphs_before = recipe.train.steps, compiled_graph_count()
    if job.checkpoint is None or job.checkpoint.step < steps or (job.validation and not job.is_validated):
        run_steps(job, Trainer(job.source.build(mesh), mesh, recipe), steps)
    elif mesh.rank == 0:
        note(f"All {steps} steps are done. Raise the run's length to go on, or choose another --out to start again.")
    trained, held = (read_lines(path)[-1:] if mesh.rank == 0 else [] for path in (run.metrics, run.validation))
    return {
        "steps": steps,
        "loss": trained[0]["loss"] if trained else None,
        **({"validation_loss": held[0]["loss"]} if held and held[0]["step"] == steps else {}),
        "ranks": recipe.mesh.ranks,
        "graphs": compiled_graph_count() - graphs_before,
        "out": str(run.path),
    }


def run_steps(job: Job, trainer: Trainer, last: int, shown: bool = True) -> None:
    """Fill the trainer from the job, train up to step `last`, and save. After a signal, save and raise Stopped."""
    recipe, run, mesh, done = job.recipe, job.run, trainer.mesh, job.checkpoint.step if job.checkpoint else 0
    job.fill(trainer.state)
    saver = Saver(run.checkpoints, job.model_files, job.identity, mesh.rank, recipe.checkpoint.keep, run.metrics, done)

    def is_due(step: int, every: int | None) -> bool:
        return step in (0, last) or bool(every and step % every == 0)

    def poll(step: int) -> None:
        """All ranks learn of a signal to any, and of the end of a background save."""
        signal, is_writing = highest([stop.signal, saver.is_writing], mesh.device)
        if signal and saver.step < step:
            _save(job, trainer, saver, step, background=False)
        elif signal or not is_writing:
            saver.finish()
        if signal:
            saved = f"Stopped, and saved step {step}. The same command goes on from there."
            raise Stopped(signal, saved if step else "Stopped before the first step.")

    def validate_if_due(step: int) -> None:
        if job.validation and is_due(step, recipe.train.validate_every):
            mean = validate(replace(job, rows=job.validation), trainer, partial(poll, step))
            if mesh.rank == 0:
                append_line(run.validation, {"step": step, "loss": mean.loss, "tokens": mean.targets})
                note(f"step {step}/{last}  validation loss {mean.loss:.4f}")

    with (
        stop_requests() if job.writes else nullcontext(StopRequest()) as stop,
        saver,
        TrainingProgress(trainer, range(done + 1, last + 1), job.rows.seq_len, shown and mesh.rank == 0) as progress,
        prefetched(partial(job.micro_batches, mesh=mesh), last, mesh.device) as batches_of,
    ):
        if not job.is_validated:
            validate_if_due(done)
        for step in range(done + 1, last + 1):
            poll(step - 1)
            # For a model with dropout: each rank draws its own numbers, and a resumed run draws the same again.
            torch.manual_seed(hash((recipe.train.seed, step, mesh.rank)))
            with profiled(run.traces, step, mesh) if shown and step in recipe.train.profile else nullcontext():
                line, batches = _timed_step(trainer, step, batches_of)
            if not math.isfinite(line["loss"] + line["grad_norm"]):
                raise SharedRunError(
                    f"Step {step} has loss {line['loss']} and gradient norm {line['grad_norm']}, which is not finite. "
                    "The run stopped without applying or saving it. A lower optim.lr may help."
                )
            if mesh.rank == 0:
                append_line(run.metrics, line)
            progress.update(line, batches)
            if is_due(step, recipe.checkpoint.every):
                _save(job, trainer, saver, step, recipe.checkpoint.background and step < last)
            validate_if_due(step)


def _timed_step(
    trainer: Trainer, step: int, batches_of: Callable[[int], list[Batch]]
) -> tuple[dict[str, Any], list[Batch]]:
    recipe, started = trainer.recipe, time.perf_counter()
    tensors = trainer.step(step, batches := batches_of(step)).by_name()
    # In one tensor, so that the host waits for the device once.
    values = dict(zip(tensors, torch.stack([each.double() for each in tensors.values()]).tolist(), strict=True))
    line = {
        "step": step,
        "loss": values.pop("loss"),
        "grad_norm": values.pop("grad_norm"),
        "lr": recipe.optim.lr * lr_scale(recipe.optim, step, recipe.train.steps),
        "tokens": int(values.pop("targets")),
        **values,
        "seconds": time.perf_counter() - started,
    }
    return line, batches


def _save(job: Job, trainer: Trainer, saver: Saver, step: int, background: bool) -> None:
    # Room for the writer's buffers.
    trainer.model.zero_grad()
    release_free_memory()
    saver.begin(step, job.saved_part(trainer.state), background)
    if not background:
        saver.finish()
        release_free_memory()
