"""The training loop, as each rank runs it."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, cast

import torch

from truemesh._torch import compiled_graph_count
from truemesh.checkpoint.reading import read_together
from truemesh.console import note, warn
from truemesh.data.prefetch import prefetched
from truemesh.engine import RankEngine
from truemesh.errors import RunError, SharedRunError
from truemesh.launch.ranks import Rank
from truemesh.parallel.ranks import from_any_rank, highest
from truemesh.run import skipping, stopping
from truemesh.run.evaluation import NotFinite, Unreadable, figures_of, source_lines
from truemesh.run.folder import Line, append_line, read_lines
from truemesh.run.job import Job
from truemesh.run.reports.profiling import profiled
from truemesh.run.reports.progress import TrainingProgress
from truemesh.run.saves import Saves, saver_for, saving
from truemesh.run.stragglers import Stragglers
from truemesh.run.tasks.task import Task
from truemesh.spmd import Mesh


def train(job: Job, rank: Rank, tells_caller: bool = False) -> dict[str, Any]:
    """The first rank returns the result. If it `tells_caller` each step's metrics, the answer may be to stop."""
    run, mesh, graphs_before = job.run, job.connect(), compiled_graph_count()
    steps, last = job.steps_done, job.settings.train.steps
    # Only the first rank reads the run's lines.
    (has_stopped,) = highest([mesh.rank == 0 and steps < last and stopping.is_out_of_patience(job)], mesh.device)
    if not has_stopped and (steps < last or (job.validation and not job.is_validated)):
        if mesh.rank == 0:
            stopping.warn_of_stopping(job)
        on_step = rank.ask if tells_caller and rank.speaks else None
        run_steps(job, engine := job.build_engine(mesh), last, on_step=on_step)
        steps = engine.steps_done
    else:
        _check_and_tidy(job, mesh)
        if mesh.rank == 0:
            note(
                f"{_stopped_early(job, steps)} To go on, raise train.patience or set it to 0."
                if has_stopped
                else f"All {steps} steps are done. Raise the run's length to go on, or choose another --out to start "
                "again."
            )
    if mesh.rank:
        return {}
    trained, held = read_lines(run.metrics), read_lines(run.validation)
    return {
        "steps": steps,
        "loss": next((line["loss"] for line in reversed(trained) if skipping.is_applied(line)), None),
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
    settings, mesh, steps = job.settings, engine.mesh, range(engine.steps_done + 1, last + 1)
    task, skips, speaks = job.new_task(), _skips_so_far(job, mesh), shown and mesh.rank == 0
    with (
        saving(job, engine, skips) as saves,
        TrainingProgress(job, mesh, steps, speaks) as progress,
        prefetched(task.load, last, mesh.device) as loaded,
    ):
        task.start(job, engine, saves.poll)
        if not job.is_validated and _validate_if_due(task, saves, last, speaks):
            return
        wants_end = has_warned = False
        stragglers = Stragglers(engine, shown)
        for step in steps:
            rows, fault, waited = _tried(loaded, step)
            if saves.poll(wants_end or bool(fault)):
                if fault := from_any_rank(fault, mesh):
                    raise SharedRunError(fault + f"\nStep {step - 1} is saved." * (step > 1))
                if mesh.rank == 0:
                    note(f"on_step ended the run, and step {step - 1} is saved.")
                break

            with profiled(job.run.traces, step, mesh) if shown and step in settings.train.profile else nullcontext():
                started = time.perf_counter() - waited
                # A layer of the user's own may keep running statistics, which a bad row would spoil.
                undo = None if engine.has_only_known_layers else engine.snapshot()
                batches, metrics = task.forward_backward(step, rows)
                line = take_step(engine, metrics, skips.highest_loss) | {"seconds": time.perf_counter() - started}
            if cause := skips.why_skipped(line):
                line = skipping.as_skipped(line)
                if undo:
                    undo()
                if speaks:
                    warn(skipping.warning(job, step, cause))
            if not line["tokens"]:
                line |= {"loss": None, "grad_norm": None}
                if speaks and not has_warned:
                    warn(f"Step {step} has no target: {task.why_no_target}")
                has_warned = True
            if mesh.rank == 0:
                append_line(job.run.metrics, line)
            stragglers.after_step(batches, saves.saver.is_writing)
            progress.update(line, batches)

            are_too_many = skips.count(line)
            if step == last and skips.was_last_skipped and not skips.has_applied_any:
                raise SharedRunError("No step could be applied, so the run has learnt nothing.")
            if are_too_many:
                saves.save()
                raise SharedRunError(skipping.why_stopped(job, step))
            if _is_due(step, settings.checkpoint.every, last):
                saves.save(settings.checkpoint.background and step < last)
            stops = _validate_if_due(task, saves, last, speaks)
            wants_end = bool(on_step and skipping.is_applied(line) and on_step(dict(line)))
            if stops:
                break


def _validate_if_due(task: Task, saves: Saves, last: int, speaks: bool) -> bool:
    """Returns whether the run stops early. That step is saved, and so is the best."""
    job, mesh, step = saves.job, saves.engine.mesh, saves.engine.steps_done
    if not (job.validation and _is_due(step, job.settings.train.validate_every, last)):
        return False
    try:
        means, is_best, stops = task.validate(job.validation), False, False
    except Unreadable as error:
        saves.save()
        raise SharedRunError(f"{error}" + f"\nStep {step} is saved." * (step > 0)) from None
    except NotFinite as error:
        if step in (0, last):  # to stop there loses nothing
            raise
        if speaks:
            warn(f"{error} The validation after step {step} is left out.")
        return False
    if mesh.rank == 0:
        append_line(job.run.validation, line := {"step": step, **means, "digest": stopping.data_digest(job)})
        is_best = job.settings.checkpoint.keep_best and stopping.best_line(job.run, [saves.saver.step, step]) == line
        stops = step < last and stopping.is_out_of_patience(job)
        heading = f"step {step}/{last}  validation {figures_of(means)}" + "  (the best so far)" * is_best
        if speaks:
            note("\n".join([heading, *source_lines(means)]))
        if is_best:  # the one before may have been spared until now
            saves.saver.prune()
    is_best, stops = map(bool, highest([is_best, stops], mesh.device))
    if is_best or stops:
        saves.save(job.settings.checkpoint.background and not stops)
    if stops and mesh.rank == 0:
        note(_stopped_early(job, step))
    return stops


def _is_due(step: int, every: int, last: int) -> bool:
    return step in (0, last) or bool(every and step % every == 0)


def _tried(loaded: Callable[[int], Any], step: int) -> tuple[Any, str | None, float]:
    """A step's rows or else why this rank cannot read them, and the seconds that it waited."""
    started = time.perf_counter()
    try:
        return loaded(step), None, time.perf_counter() - started
    except (RunError, OSError) as error:
        return None, str(error), 0.0


def _skips_so_far(job: Job, mesh: Mesh) -> skipping.Skipping:
    own = skipping.Skipping(job.settings.train, read_lines(job.run.metrics)) if mesh.rank == 0 else None
    return cast(skipping.Skipping, from_any_rank(own, mesh))


def _check_and_tidy(job: Job, mesh: Mesh) -> None:
    """Of a run with no step to take. Its last save may have been damaged since, or not yet pruned or copied."""
    with read_together(mesh):
        if job.checkpoint:
            job.checkpoint.reader.check(mesh.rank, mesh.size)
    with saver_for(job.run, job.settings.checkpoint, {}, {}, mesh, job.claim, job.steps_done, _skips_so_far(job, mesh)):
        pass


def _stopped_early(job: Job, step: int) -> str:
    train = job.settings.train
    by = f" by more than {train.min_improvement:g}" if train.min_improvement else ""
    lately = "validation" if train.patience == 1 else f"{train.patience} validations"
    return f"Stopped early, at step {step} of {train.steps}: the last {lately} did not lower the loss{by}."


def take_step(
    engine: RankEngine, also: Mapping[str, torch.Tensor] | None = None, highest_loss: float = math.inf
) -> Line:
    """The step's metrics, as numbers."""
    assert engine.optim
    tensors = engine.step(also, highest_loss)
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
