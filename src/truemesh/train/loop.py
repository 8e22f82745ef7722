"""The training loop and the evaluation loop, as each rank runs them."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from truemesh.console import note
from truemesh.data.batch import Batch
from truemesh.errors import RunError, SharedRunError
from truemesh.files import sync
from truemesh.parallel.memory import release_free_memory
from truemesh.spmd import I, P, redistribute
from truemesh.spmd.compat import compiled_graph_count
from truemesh.state.checkpoint import save_checkpoint
from truemesh.state.contents import State
from truemesh.train.job import Job
from truemesh.train.prefetch import prefetched
from truemesh.train.profiling import profiled
from truemesh.train.progress import TrainingProgress, counting
from truemesh.train.schedule import lr_scale
from truemesh.train.step import Trainer, count_targets, make_pipeline, parallelise, stage_units


def train(job: Job) -> dict[str, Any]:
    recipe, run, mesh = job.recipe, job.run, job.connect()
    steps, graphs_before = recipe.train.steps, compiled_graph_count()
    if job.checkpoint is None or job.checkpoint.step < steps:
        run_steps(job, Trainer(job.source.build(mesh), mesh, recipe), steps)
    elif mesh.rank == 0:
        note(f"All {steps} steps are done. Raise train.steps to go on, or choose another --out to start again.")
    metrics = run.read_metrics()
    return {
        "steps": steps,
        "loss": metrics[-1]["loss"] if metrics else None,
        "ranks": recipe.mesh.ranks,
        "graphs": compiled_graph_count() - graphs_before,
        "out": str(run.path),
    }


def run_steps(job: Job, trainer: Trainer, last: int, shown: bool = True) -> None:
    """Fill the trainer from the job, train up to step `last`, and save."""
    recipe, run, mesh = job.recipe, job.run, trainer.mesh
    job.fill(trainer.state)
    steps = range(job.checkpoint.step + 1 if job.checkpoint else 1, last + 1)
    with (
        TrainingProgress(trainer, steps, job.rows.seq_len, shown and mesh.rank == 0) as progress,
        prefetched(partial(job.micro_batches, mesh=mesh), last, mesh.device) as batches_of,
    ):
        for step in steps:
            # For a model with dropout: each rank draws its own numbers, and a resumed run draws the same again.
            torch.manual_seed(hash((recipe.train.seed, step, mesh.rank)))
            with profiled(run.traces, step, mesh) if shown and step in recipe.train.profile else nullcontext():
                line = _timed_step(trainer, step, batches_of)
            if not math.isfinite(line["loss"] + line["grad_norm"]):
                raise SharedRunError(
                    f"Step {step} has loss {line['loss']} and gradient norm {line['grad_norm']}, which is not finite. "
                    "The run stopped without saving it. A lower optim.lr may help."
                )
            if mesh.rank == 0:
                run.append_metrics(line)
            progress.update(line)
            if step == last or (recipe.checkpoint.every and step % recipe.checkpoint.every == 0):
                _save(job, trainer, step)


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


def _save(job: Job, trainer: Trainer, step: int) -> None:
    run, rank = job.run, trainer.mesh.rank
    # Room for the writer's buffers.
    trainer.model.zero_grad()
    release_free_memory()
    try:
        if rank == 0:
            sync(run.metrics)  # or a power cut could leave a gap before the checkpoint
        save_checkpoint(run.checkpoints, step, trainer.state, job.source.files, job.identity, rank)
    except OSError as error:
        raise RunError(
            f"Cannot save step {step} in {run.checkpoints}: {error}. Earlier checkpoints are intact."
        ) from None
    release_free_memory()


@torch.no_grad()
def evaluate(job: Job) -> dict[str, Any]:
    mesh = job.connect()
    model = job.source.build(mesh).eval()
    pipeline = make_pipeline(model, mesh, job.recipe, stage_units(model, job.recipe)) if mesh.pp.size > 1 else None
    job.fill(State(model, mesh, (pipeline or parallelise(model, mesh, job.recipe.train)).shards))
    if pipeline:
        pipeline.send_tied_weights()
    total, targets, rows = torch.zeros((), dtype=torch.float64, device=mesh.device), 0, len(job.rows)
    for step in counting(range(1, math.ceil(rows / job.recipe.train.batch) + 1), "Evaluating", shown=mesh.rank == 0):
        batches = job.micro_batches(step, mesh, row_limit=rows)
        targets += int(count_targets(batches, mesh))
        total += pipeline.evaluate(batches) if pipeline else sum(model(batch).double() for batch in batches)
    loss = redistribute(redistribute(total, mesh.pp, P, I), mesh.dp_cp, P, I).item() / targets
    if not math.isfinite(loss):
        raise SharedRunError(f"The loss is {loss}: the model's weights or activations are not finite.")
    return {"loss": loss, "tokens": targets, "step": job.checkpoint.step if job.checkpoint else 0}
