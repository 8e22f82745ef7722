"""The training loop, as each rank runs it."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from truemesh._torch import compiled_graph_count
from truemesh.checkpoint.saving import Saver
from truemesh.console import note, warn
from truemesh.data.prefetch import prefetched
from truemesh.devices import release_free_memory
from truemesh.engine import RankEngine
from truemesh.errors import InputError, SharedRunError, Stopped
from truemesh.launch.ranks import Rank
from truemesh.launch.signals import StopRequest, stop_requests
from truemesh.parallel.ranks import gather_objects, highest
from truemesh.run import stopping
from truemesh.run.evaluation import figures_of, source_lines
from truemesh.run.folder import Line, RunFolder, append_line, read_lines
from truemesh.run.job import Job
from truemesh.run.recipe import CheckpointTable
from truemesh.run.reports.profiling import profiled
from truemesh.run.reports.progress import TrainingProgress
from truemesh.run.tasks.task import BadStep


def train(job: Job, rank: Rank, tells_caller: bool = False) -> dict[str, Any]:
    """The first rank returns the result. If it `tells_caller` each step's metrics, the answer may be to stop."""
    run, mesh, graphs_before = job.run, job.connect(), compiled_graph_count()
    steps, last = job.steps_done, job.settings.train.steps
    # Only the first rank reads the run's lines.
    has_stopped = gather_objects(mesh.rank == 0 and steps < last and stopping.is_out_of_patience(job))[0]
    if has_stopped:
        if mesh.rank == 0:
            note(f"{_stopped_early(job, steps)} To go on, raise train.patience or set it to 0.")
    elif steps < last or (job.validation and not job.is_validated):
        if mesh.rank == 0:
            stopping.warn_of_stopping(job)
        on_step = rank.ask if tells_caller and rank.speaks else None
        run_steps(job, engine := job.build_engine(mesh), last, on_step=on_step)
        steps = engine.steps_done
    elif mesh.rank == 0:
        note(f"All {steps} steps are done. Raise the run's length to go on, or choose another --out to start again.")
    if mesh.rank:
        return {}
    trained, held = read_lines(run.metrics), read_lines(run.validation)
    return {
        "steps": steps,
        "loss": next((line["loss"] for line in reversed(trained) if line["tokens"]), None),
        **({"validation_loss": held[-1]["loss"]} if held and held[-1]["step"] == steps else {}),
        **stopping.outcome(job, steps),
        "ranks": mesh.size,
        "graphs": compiled_graph_count() - graphs_before,
        "out": str(run.path),
    }


def run_steps(
    job: Job, engine: RankEngine, last: int, shown: bool = True, on_step: Callable[[Line], bool] | None = None
) -> None:
    """Train to step `last`, or until patience runs out or `on_step` is true, and save.

    After a signal, save and raise Stopped.
    """
    settings, run, mesh, done = job.settings, job.run, engine.mesh, engine.steps_done
    saver = saver_for(run, settings.checkpoint, job.model_files, job.identity, mesh.rank, done)

    task = job.new_task()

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

    def validate_if_due(step: int) -> bool:
        """Returns whether the run stops early. That step is saved, and so is the best."""
        if not (job.validation and is_due(step, settings.train.validate_every)):
            return False
        means, is_best, stops = task.validate(job.validation), False, False
        if mesh.rank == 0:
            append_line(run.validation, line := {"step": step, **means, "digest": stopping.data_digest(job)})
            is_best = settings.checkpoint.keep_best and stopping.best_line(run, [saver.step, step]) == line
            stops = step < last and stopping.is_out_of_patience(job)
            heading = f"step {step}/{last}  validation {figures_of(means)}" + "  (the best so far)" * is_best
            if shown:
                note("\n".join([heading, *source_lines(means)]))
            if is_best:  # the one before may have been spared until now
                saver.prune()
        is_best, stops = map(bool, highest([is_best, stops], mesh.device))
        if (is_best or stops) and saver.step < step:
            save(settings.checkpoint.background and not stops)
        if stops and mesh.rank == 0:
            note(_stopped_early(job, step))
        return stops

    @contextmanager
    def saved_if_bad() -> Iterator[None]:
        try:
            yield
        except BadStep as error:
            if saver.step < engine.steps_done:
                save()
            saver.finish()
            kept = f"\nStep {engine.steps_done} is saved, and the same command goes on from there." * bool(
                engine.steps_done
            )
            raise InputError(f"{error}{kept}") from None

    with (
        stop_requests() if job.writes else nullcontext(StopRequest()) as stop,
        saver,
        TrainingProgress(job, mesh, range(done + 1, last + 1), shown and mesh.rank == 0) as progress,
        prefetched(task.load, last, mesh.device) as loaded,
        saved_if_bad(),
    ):
        task.start(job, engine, poll)
        if not job.is_validated and validate_if_due(done):
            return
        wants_end = has_warned = False
        for step in range(done + 1, last + 1):
            if poll(wants_end):
                if mesh.rank == 0:
                    note(f"on_step ended the run, and step {engine.steps_done} is saved.")
                break
            with profiled(run.traces, step, mesh) if shown and step in settings.train.profile else nullcontext():
                started = time.perf_counter()
                batches, metrics = task.forward_backward(step, loaded(step))
                line = take_step(engine, metrics)
                line["seconds"] = time.perf_counter() - started
            if not math.isfinite(line["loss"] + line["grad_norm"]):
                raise SharedRunError(
                    f"Step {step} has loss {line['loss']} and gradient norm {line['grad_norm']}, which is not finite. "
                    "The run stopped without applying or saving it. A lower optim.lr may help."
                )
            if not line["tokens"]:
                line |= {"loss": None, "grad_norm": None}
                if shown and mesh.rank == 0 and not has_warned:
                    warn(f"Step {step} has no target: {task.why_no_target}")
                has_warned = True
            if mesh.rank == 0:
                append_line(run.metrics, line)
            progress.update(line, batches)
            if is_due(step, settings.checkpoint.every):
                save(settings.checkpoint.background and step < last)
            stops = validate_if_due(step)
            wants_end = bool(on_step and line["tokens"] and on_step(dict(line)))
            if stops:
                break


def saver_for(
    run: RunFolder,
    keys: CheckpointTable,
    files: Mapping[str, bytes],
    identity: Mapping[str, Any],
    rank: int,
    done: int = 0,
) -> Saver:
    def spared() -> list[int]:
        best = keys.keep_best and stopping.best_line(run)
        return [best["step"]] if best else []

    return Saver(
        run.checkpoints, files, identity, rank, keys.keep, spared, (run.metrics, run.validation, run.samples), done
    )


def _stopped_early(job: Job, step: int) -> str:
    train = job.settings.train
    by = f" by more than {train.min_improvement:g}" if train.min_improvement else ""
    lately = "validation" if train.patience == 1 else f"{train.patience} validations"
    return f"Stopped early, at step {step} of {train.steps}: the last {lately} did not lower the loss{by}."


def take_step(engine: RankEngine, also: Mapping[str, torch.Tensor] | None = None) -> Line:
    """The step's metrics, as numbers."""
    assert engine.optim
    tensors = engine.step(also)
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
