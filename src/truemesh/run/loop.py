"""The training loop, as each rank runs it."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from truemesh._torch import compiled_graph_count
from truemesh.checkpoint.saving import Saver
from truemesh.console import note, warn
from truemesh.data.prefetch import prefetched
from truemesh.engine import RankEngine
from truemesh.errors import SharedRunError, Stopped
from truemesh.launch.memory import release_free_memory
from truemesh.launch.ranks import Rank
from truemesh.launch.signals import StopRequest, stop_requests
from truemesh.parallel.ranks import highest
from truemesh.run.evaluation import figures_of, mean_loss, source_lines
from truemesh.run.folder import append_line, read_lines
from truemesh.run.job import Job
from truemesh.run.reports.profiling import profiled
from truemesh.run.reports.progress import TrainingProgress

Line = dict[str, Any]
_NO_TARGET = (
    "Step {} has no target: its rows hold only context, or their targets were cut off. It and any like it change "
    "nothing and have no loss. Raise data.seq_len or train.batch; `truemesh data` shows what is cut."
)


def train(job: Job, rank: Rank, tells_caller: bool = False) -> dict[str, Any]:
    """If it `tells_caller` each step's metrics, the answer may be to save and stop."""
    run, mesh, graphs_before = job.run, job.connect(), compiled_graph_count()
    steps = job.settings.train.steps
    if job.steps_done < steps or (job.validation and not job.is_validated):
        on_step = rank.ask if tells_caller and rank.speaks else None
        run_steps(job, engine := job.build_engine(mesh), steps, on_step=on_step)
        steps = engine.steps_done
    elif mesh.rank == 0:
        note(f"All {steps} steps are done. Raise the run's length to go on, or choose another --out to start again.")
    trained, held = (read_lines(path) if mesh.rank == 0 else [] for path in (run.metrics, run.validation))
    return {
        "steps": steps,
        "loss": next((line["loss"] for line in reversed(trained) if line["tokens"]), None),
        **({"validation_loss": held[-1]["loss"]} if held and held[-1]["step"] == steps else {}),
        "ranks": mesh.size,
        "graphs": compiled_graph_count() - graphs_before,
        "out": str(run.path),
    }


def run_steps(
    job: Job, engine: RankEngine, last: int, shown: bool = True, on_step: Callable[[Line], bool] | None = None
) -> None:
    """Train to step `last`, or until `on_step` is true, and save. After a signal, save and raise Stopped."""
    settings, run, mesh, done = job.settings, job.run, engine.mesh, engine.steps_done
    saver = Saver(
        run.checkpoints, job.model_files, job.identity, mesh.rank, settings.checkpoint.keep, run.metrics, done
    )

    def is_due(step: int, every: int) -> bool:
        return step in (0, last) or bool(every and step % every == 0)

    def save(background: bool = False) -> None:
        release_free_memory()  # room for the writer's buffers
        saver.begin(engine.steps_done, job.saved_part(engine.state), background)
        if not background:
            saver.finish()
            release_free_memory()

    def poll(wants_end: bool = False) -> bool:
        """All ranks learn of a signal to any, of any that wants to end, and of the end of a background save."""
        signal, ends, is_writing = highest([stop.signal, wants_end, saver.is_writing], mesh.device)
        if (signal or ends) and saver.step < engine.steps_done:
            save()
        elif signal or not is_writing:
            saver.finish()
        if signal:
            saved = f"Stopped, and saved step {engine.steps_done}. The same command goes on from there."
            raise Stopped(signal, saved if engine.steps_done else "Stopped before the first step.")
        return bool(ends)

    def validate_if_due(step: int) -> None:
        if job.validation and is_due(step, settings.train.validate_every):
            mean = mean_loss(job, job.validation, engine, poll)
            if mesh.rank == 0:
                append_line(run.validation, {"step": step, **mean})
                note("\n".join([f"step {step}/{last}  validation {figures_of(mean)}", *source_lines(mean)]))

    with (
        stop_requests() if job.writes else nullcontext(StopRequest()) as stop,
        saver,
        TrainingProgress(job, mesh, range(done + 1, last + 1), shown and mesh.rank == 0) as progress,
        prefetched(partial(job.micro_batches, mesh=mesh), last, mesh.device) as batches_of,
    ):
        if not job.is_validated:
            validate_if_due(done)
        wants_end = has_warned = False
        for step in range(done + 1, last + 1):
            if poll(wants_end):
                if mesh.rank == 0:
                    note(f"on_step ended the run, and step {engine.steps_done} is saved.")
                break
            with profiled(run.traces, step, mesh) if shown and step in settings.train.profile else nullcontext():
                started = time.perf_counter()
                engine.forward_backward(batches := batches_of(step))
                line = take_step(engine)
                line["seconds"] = time.perf_counter() - started
            if not math.isfinite(line["loss"] + line["grad_norm"]):
                raise SharedRunError(
                    f"Step {step} has loss {line['loss']} and gradient norm {line['grad_norm']}, which is not finite. "
                    "The run stopped without applying or saving it. A lower optim.lr may help."
                )
            if not line["tokens"]:
                line |= {"loss": None, "grad_norm": None}
                if shown and mesh.rank == 0 and not has_warned:
                    warn(_NO_TARGET.format(step))
                has_warned = True
            if mesh.rank == 0:
                append_line(run.metrics, line)
            progress.update(line, batches)
            if is_due(step, settings.checkpoint.every):
                save(settings.checkpoint.background and step < last)
            validate_if_due(step)
            wants_end = bool(on_step and line["tokens"] and on_step(dict(line)))


def take_step(engine: RankEngine) -> Line:
    """The step's metrics, as numbers."""
    assert engine.optim
    tensors = engine.step()
    # In one tensor, so that the host waits for the device once.
    values = dict(zip(tensors, torch.stack([each.double() for each in tensors.values()]).tolist(), strict=True))
    return {
        "step": engine.steps_done,
        "loss": values.pop("loss"),
        "grad_norm": values.pop("grad_norm"),
        "lr": engine.optim.lr * engine.optim.schedule.scale(engine.steps_done),
        "tokens": int(values.pop("tokens")),
        **values,
    }
