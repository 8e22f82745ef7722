"""What the one device, and each rank of the layout, does in a trial."""

import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import torch

from truemesh.checkpoint.reading import Checkpoint, folder_of_step, newest_checkpoint, open_checkpoint, saved_steps
from truemesh.checkpoint.saving import Saver
from truemesh.errors import SharedRunError
from truemesh.kernels import cpp
from truemesh.models.custom import is_custom, is_of_family
from truemesh.parallel.ranks import gather_objects
from truemesh.run.folder import RunFolder, read_lines
from truemesh.run.job import Job
from truemesh.run.loop import run_steps
from truemesh.run.mixture import continued
from truemesh.run.tasks.samples import SamplesTask
from truemesh.spmd import Mesh
from truemesh.verifier import dropout, exports, invariants, thresholds, watchers
from truemesh.verifier.comparison import TOLERANCES, Comparison, Finding, numbers_in
from truemesh.verifier.formulas import working_plainly
from truemesh.verifier.narrowing import Narrowing
from truemesh.verifier.plain_tasks import plain_tasks
from truemesh.verifier.probe import Recording
from truemesh.verifier.random_weights import drawing_rough
from truemesh.verifier.reference import losses_as_trained, plain_job, reads_rows
from truemesh.verifier.trials import Leg, Trial
from truemesh.verifier.varied_rows import ending_samples
from truemesh.verifier.watched import Watch, WatchedEngine

_READ_ELSEWHERE = "checkpoint, read on another mesh"
# For a writer that nothing waits for.
_LONGEST_HOLD_SECONDS = 60
# So many give a rare source its turn.
_ROWS_AHEAD = 100


class Outcome(NamedTuple):
    max_error: float
    wrong: list[Finding]
    faults: list[str]
    recordings: list[Recording]


def run_reference(trial: Trial, probed: int | None = None) -> Recording:
    """It validates only at the end, so that what a validation leaves behind shows."""
    # A probe compares activations row by row, and a real row may hold hundreds of documents.
    keeps_rows = bool(probed) or not trial.job.source.small
    job = in_folder(plain_job(trial.job, keeps_rows, trial.compares_load), trial, f"reference{probed or ''}")
    watch = Watch(trial, Comparison(trial.folder, True, 0, TOLERANCES[trial.dtype]), probed)
    whole = thresholds.NONE if job.source.small else {}
    with (
        as_both_runs_are(trial),
        watch.dropout.replaced(),
        thresholds.using(whole),
        working_plainly(job.settings, job.source.lora),
        plain_tasks(job),
    ):
        engine, last = _engine(job, job.connect(), watch), probed or trial.compared_steps
        run_steps(replace(job, validation=None), engine, last, shown=False)
        if probed or not trial.plan.goes_to_the_end:
            return watch.recording
        if job.validation:  # row by row, so that no batch is padded
            run_steps(replace(job, settings=job.settings.changed("train", micro_batch=1)), engine, last, shown=False)
        with dropout.turned_off():
            by_training = losses_as_trained(job, engine)
    _see_lines(job, watch, by_training)
    watch.see(last, "final state", job.saved_part(engine.state).pieces() | _packed(job, engine))
    watch.see(last, "export", exports.merged_weights(engine, job.source.lora))
    return watch.recording


def differs_on_one_device(trial: Trial, first: Finding) -> bool:
    """Whether the layout's first difference stays when only the mesh is taken away."""
    settings = trial.job.settings.on_one_device()
    try:
        outcome = run_layout(replace(trial, job=replace(trial.job, settings=settings)), None, "alone")
    except Exception:  # which tells nothing of the difference, and must not hide it
        return False
    return bool(outcome and first[:3] in {finding[:3] for finding in outcome.wrong})


def run_layout(trial: Trial, probed: int | None, folder: str) -> Outcome | None:
    """On each rank, up to the first step that differs. The first rank has the outcome."""
    # A probe compares activations token by token.
    job = in_folder(replace(trial.job, takes_shortcuts=trial.plan.takes_shortcuts and not probed), trial, folder)
    mesh = job.connect()
    comparison = Comparison(trial.folder, False, mesh.rank, TOLERANCES[trial.dtype])
    watch = Watch(trial, comparison, probed)
    # Watching slows every op down, so only each stage's last rank does, which has the largest offsets.
    watches_dtypes = trial.plan.watches_dtypes and all(axis.rank == axis.size - 1 for axis in (mesh.dp_cp, mesh.tp))
    draws_once = len(trial.plan.legs) == 1 and not job.validation
    with as_both_runs_are(trial), watch.dropout.replaced():
        try:
            with (
                Narrowing(watch.faults) if watches_dtypes else nullcontext(),
                watchers.watching_the_teacher(watch.faults, trial.teachers_weights),
                watchers.watching_evaluations(watch.dropout),
                watchers.watching_the_seeds(watch.faults),
                watchers.watching_the_rewards(watch.faults) if job.source.small else nullcontext(),
                watchers.watching_samples_end(watch.faults) if job.source.small else nullcontext(),
                (watchers.watching_the_sampler if draws_once else watchers.watching_validations)(watch.faults),
            ):
                _run_legs(job, mesh, watch)
        except SharedRunError:
            if not comparison.wrong:
                raise
    comparison.has_parted()
    of_ranks = gather_objects((watch.faults, watch.dropout.draws))
    faults = [*filter(None, [dropout.fault_in([draws for _, draws in of_ranks])])]
    faults += [f"{fault}, on rank {number}." for number, (own, _) in enumerate(of_ranks) for fault in own]
    outcome = Outcome(comparison.max_error, comparison.wrong, faults, gather_objects(watch.recording))
    mesh.disconnect()  # an idle gloo group wakes a hundred times a second, and the ranks stay for more trials
    return outcome if mesh.rank == 0 else None


@contextmanager
def as_both_runs_are(trial: Trial) -> Iterator[None]:
    with (
        thresholds.using(trial.shared_thresholds),
        drawing_rough(trial.has_outliers, trial.dtype != "float64"),
        ending_samples() if trial.job.source.small else nullcontext(),
    ):
        yield


def _run_legs(job: Job, mesh: Mesh, watch: Watch) -> None:
    legs, probed = watch.trial.plan.legs, watch.probed
    of_packing = {} if probed or reads_rows(job) else thresholds.OF_PACKING
    for watch.leg, leg in enumerate(legs):
        # Hooks do not run inside a compiled block. Nor is a resumed run compiled otherwise than a new one.
        if probed or leg.start:
            job = replace(job, settings=job.settings.changed("train", compile="none"))
        if leg.start:
            job = resumed(job, leg.start, mesh, is_new_length=leg is legs[-1])
        # They have no thresholds, and would take the place of the kernels whose thresholds are scaled.
        is_for_cpp = watch.trial.builds_kernels and (not leg.thresholds or watch.trial.dtype == "float32")
        with (
            thresholds.using(leg.thresholds, of_packing if leg.thresholds else {}, _of_whole_rows(job, leg)),
            cpp.allowed() if is_for_cpp else nullcontext(),
            _holding_back_the_writer(),
            watchers.watching_the_head(watch.faults) if leg.start else nullcontext(),
        ):
            run_steps(job, engine := _engine(job, mesh, watch), min(leg.stop, probed or leg.stop), shown=False)
        if probed and probed <= leg.stop:
            return
    _read_back(job, engine, watch)


def _of_whole_rows(job: Job, leg: Leg) -> thresholds.Thresholds:
    """For the leg in which the head is given all tokens of its rows."""
    if leg.thresholds != (thresholds.MOST if job.has_examples else thresholds.SOME):
        return {}
    of_chunks = thresholds.OF_SEVERAL_ROWS if job.settings.train.micro_batch > 1 else {}
    return {**of_chunks, **(thresholds.WITHOUT_PICKS if job.has_examples else {})}


def in_folder(job: Job, trial: Trial, name: str) -> Job:
    (trial.folder / name).mkdir(exist_ok=True)
    return replace(job, settings=job.settings.model_copy(update={"out": str(trial.folder / name)}))


def _engine(job: Job, mesh: Mesh, watch: Watch) -> WatchedEngine:
    engine = cast(WatchedEngine, job.build_engine(mesh, kind=partial(WatchedEngine, watch)))
    if engine.steps_done:
        watch.see(engine.steps_done + 1, "state after resuming", engine.state.pieces())
    else:
        engine.begin()
    return engine


def resumed(job: Job, step: int, mesh: Mesh, is_new_length: bool = False) -> Job:
    """As if the run had been killed before its next save, or had ended there and is made longer."""
    if mesh.rank == 0:
        for later in (folder for number, folder in saved_steps(job.run.checkpoints).items() if number > step):
            shutil.rmtree(later)
        job.run.start_from(step, "", keep_recipe=False)
        if is_new_length:  # the cache would not reach as far
            job.run.reference.unlink(missing_ok=True)
    checkpoint = _newest(job.run, step, mesh, resumes=True)
    rows, _ = continued(job.rows, job.settings, checkpoint, job.identity["data"]["data.train"])
    # To the end of the run, which may lie past this leg's.
    indices = range(job.settings.rows_before(job.settings.train.steps))
    if any(rows.source_of(index) != job.rows.source_of(index) for index in indices):
        raise SharedRunError(f"After a resume at step {step}, the mixture gives other rows than without one.")
    return replace(job, rows=rows, checkpoint=checkpoint, is_validated=not is_new_length)


def _newest(run: RunFolder, step: int, mesh: Mesh, resumes: bool = False) -> Checkpoint:
    damaged = () if resumes else None  # a run that resumes takes no lock, and its ranks check what they read
    checkpoint = gather_objects(newest_checkpoint(run.checkpoints, damaged=damaged) if mesh.rank == 0 else None)[0]
    if not checkpoint or checkpoint.step != step:
        raise SharedRunError(f"It leaves no sound checkpoint of step {step}.")
    return checkpoint


@contextmanager
def _holding_back_the_writer() -> Iterator[None]:
    """A background save is written only once the run waits for it, after later updates, as that of a large model is.

    Nothing else runs meanwhile, or what a faulty save holds would be a matter of chance.
    """
    write, begin, finish, may_write = Saver._write, Saver.begin, Saver.finish, threading.Event()

    def begun(saver: Saver, step: int, state: Any, background: bool) -> None:
        saver.finish()
        may_write.clear() if background else may_write.set()
        begin(saver, step, state, background)

    def held_back(*arguments: Any) -> Any:
        may_write.wait(_LONGEST_HOLD_SECONDS)
        return write(*arguments)

    def finished(saver: Saver) -> None:
        if saver.is_writing:
            may_write.set()
        finish(saver)

    with patch.multiple(Saver, begin=begun, _write=held_back, finish=finished):
        try:
            yield
        finally:
            may_write.set()


def _read_back(job: Job, engine: WatchedEngine, watch: Watch) -> None:
    """What the run has left: its lines, each side's last checkpoint as the other reads it, and the export."""
    trial, mesh = watch.trial, engine.mesh
    own, state = _newest(job.run, trial.steps, mesh), job.saved_part(engine.state)
    if job.validation and mesh.rank == 0:
        for line in read_lines(job.run.validation):
            watch.faults += invariants.faults_in_validation(
                line, job.validation, job.settings.task, trial.dtype != "float64"
            )
    if trial.plan.goes_to_the_end and job.source.small and mesh.rank == 0:
        count = job.settings.rows_before(trial.steps) + _ROWS_AHEAD
        watch.faults += invariants.faults_in_order(job.rows, count, job.settings.data.shuffle)
        watch.faults += (invariants.faults_in_prompts if job.has_examples else invariants.faults_in_images)(job.rows)
    watch.faults += invariants.faults_in_seeding(engine) if watch.dropout.draws else []
    if job.has_examples and watch.dropout.draws:
        watch.faults.append("Dropout is on, in a task that compares log-probabilities")
    if trial.dtype != "float64":
        for step, held in (watch.to_be_saved | {trial.steps: invariants.copy_of(engine.state)}).items():
            checkpoint = open_checkpoint(folder_of_step(job.run.checkpoints, step))
            again = replace(job, checkpoint=checkpoint).build_engine(mesh)
            lost = invariants.first_changed(held, again.state)
            watch.faults += [f"A resume after step {step} does not give back all bits of {key}" for key in lost]
        if engine.has_only_known_layers and not job.has_examples:
            watch.faults += invariants.faults_after_update(engine, again, job.micro_batches(1, mesh))
        if engine.has_only_known_layers and isinstance(job.new_task(), SamplesTask):
            watch.faults += invariants.faults_in_samples_after_update(engine, again, job.rows)
        if mesh.rank == 0:
            frozen = (name for name, each in job.source.build(Mesh()).named_parameters() if not each.requires_grad)
            loaded = {name: trial.weights[name] for name in frozen if name in trial.weights}
            for folder in saved_steps(job.run.checkpoints).values() if loaded else ():
                watch.faults += invariants.faults_in_frozen(exports.whole_state(open_checkpoint(folder)), loaded)
    if not trial.plan.goes_to_the_end:
        return
    watch.see(trial.steps, "final state", state.pieces() | _packed(job, engine))
    for piece in state.pieces().values():
        piece.values.zero_()
    with thresholds.using(thresholds.MOST if job.source.small else {}):
        (other := _newest(RunFolder(trial.folder / "reference"), trial.steps, mesh)).load(state)
    watch.see(trial.steps, _READ_ELSEWHERE, state.pieces(), like="final state")
    watch.faults += invariants.faults_in_narrower_reading(other, state)
    if mesh.rank == 0:
        _see_lines(job, watch)
        with thresholds.using(thresholds.SOME if job.source.small else {}):
            _read_exports(job, own, watch)


def _read_exports(job: Job, own: Checkpoint, watch: Watch) -> None:
    trial, folder = watch.trial, job.run.path
    watch.see(trial.steps, _READ_ELSEWHERE, exports.whole_state(own), like="final state")
    exact = exports.exported_weights(own, job.source, folder / "export")
    watch.see(trial.steps, "export", exact)
    if job.source.mtp_depths:
        watch.faults += exports.faults_in_copies(folder / "export", exact)
    if trial.plan.exports_rounded:
        rounded = exports.exported_weights(own, job.source, folder / "rounded", torch.bfloat16)
        watch.faults += exports.faults_in_rounding(exact, rounded)
    if not is_custom(job.source.config):  # which cannot be named as a model
        watch.see(trial.steps, "start of a later run", exports.inherited_weights(own, job.source), like="export")
    if job.settings.model.new_tokens and is_of_family(job.source.config):
        watch.faults += exports.faults_in_growing(own, job.source, exact)
    if own.base and not job.source.mtp_depths and job.settings.lora.base != "nf4":  # which peft has no form for
        adapted = exports.adapted_weights(own, job.source, folder / "adapter")
        watch.see(trial.steps, "exported adapter", adapted, like="export")


def _packed(job: Job, engine: WatchedEngine) -> dict[str, Any]:
    """Those that a checkpoint has."""
    packed = job.saved_part(engine.state).packed
    return {f"weights/{name}": shard.piece(shard.tensor) for name, shard in packed.items()}


def _see_lines(job: Job, watch: Watch, validation_losses: Sequence[float] = ()) -> None:
    """The `validation_losses` take the place of the sources' own."""
    lines = {"metrics": read_lines(job.run.metrics), "validation": read_lines(job.run.validation)[-1:]}
    for number, loss in enumerate(validation_losses):
        lines["validation"][0]["sources"][number]["loss"] = loss
    watch.see(watch.trial.steps, "logged lines", {name.strip(): each for name, each in numbers_in(lines, "").items()})
