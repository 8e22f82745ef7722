"""A run on data files, made ready before a rank starts. All bad input is found here."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from truemesh.batch import FEW_TARGETS, Batch, Picking
from truemesh.checkpoint.copying import OWNER, Claim
from truemesh.checkpoint.index import DamagedCheckpoint
from truemesh.checkpoint.pruning import delete_leftovers
from truemesh.console import note, warn
from truemesh.data.collate import collate
from truemesh.data.documents import Document
from truemesh.data.example_corpus import ExampleCorpus
from truemesh.data.rows import Rows
from truemesh.data.tokenizer import with_end_tokens
from truemesh.errors import InputError
from truemesh.layers.model import Model
from truemesh.layers.sharing import why_no_sharing
from truemesh.models.custom import UsersCode
from truemesh.models.source import ModelSource
from truemesh.run import identity
from truemesh.run.copy import (
    check_stand_in,
    checkpoint_to_resume,
    claim_copy,
    is_copy,
    set_aside_after,
    stands_in,
)
from truemesh.run.corrected_data import TARGET_RULES, with_corrected_data
from truemesh.run.data import training_corpora, training_rows, validation_rows, warn_of_left_out
from truemesh.run.dealing import picks_freely
from truemesh.run.folder import read_lines
from truemesh.run.layout import check_machine, check_memory
from truemesh.run.mixture import continued, tell_of_changes
from truemesh.run.pinning import with_commits
from truemesh.run.recipe import Recipe
from truemesh.run.recipe_file import recipe_toml
from truemesh.run.repacking import as_given, for_any_mesh, repacked
from truemesh.run.reports.overview import show_overview
from truemesh.run.reproducible import tell_of_bits
from truemesh.run.resolving import default_warmup, resolve
from truemesh.run.settings import Settings
from truemesh.run.setup import Setup, find_weights
from truemesh.run.tasks.finding import task_code
from truemesh.spmd import Mesh

if TYPE_CHECKING:
    from truemesh.run.tasks.task import Task

_MANY_EPOCHS = 10


@dataclass(frozen=True)
class Job(Setup):
    rows: Rows
    validation: Rows | None = None
    # To the run's copy, if it has one.
    claim: Claim | None = None
    # Whether the checkpoint's step has its validation loss.
    is_validated: bool = False
    # The task's class, and what its `prepare` gave.
    task: UsersCode = field(default_factory=lambda: task_code(Recipe()))
    prepared: Any = None
    # `verify` compares with a run that does all the work, for padding and for tokens without a target too.
    takes_shortcuts: bool = True
    # Whether its models give a document the same in any row. A user's own layers may not.
    may_repack: bool = False

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        of_rows = identity.of_rows(self.settings, self.rows)
        of_rows["data"] |= self.new_task().identity(self.prepared)
        return identity.of_setup(self) | of_rows | {"target_rules": TARGET_RULES}

    @functools.cached_property
    def shares_prompts(self) -> bool:
        return not why_no_sharing(self.source.build(Mesh()), self.settings.data.seq_len)

    @functools.cached_property
    def picking(self) -> Picking:
        if not self.takes_shortcuts:
            return "never"
        if picks_freely(self.settings):
            return "if few"
        # One choice for the whole run and all ranks.
        shares = [part.corpus.targets / part.corpus.tokens for part in self.rows.parts]
        return "always" if np.average(shares, weights=self.rows.shares) <= FEW_TARGETS else "never"

    @property
    def has_examples(self) -> bool:
        return isinstance(self.rows.parts[0].corpus, ExampleCorpus)

    def new_task(self) -> "Task":
        return self.task.find()(self.settings)

    def with_task(self, model: Model) -> "Job":
        task = (job := replace(self, task=task_code(self.settings))).new_task()
        prepared = task.prepare(self.source, [rows for rows in (self.rows, self.validation) if rows])
        models = [model, *([other.build(Mesh())] if (other := task.other_model()) else [])]
        return replace(job, prepared=prepared, may_repack=all(each.keeps_documents_apart() for each in models))

    @property
    def model_files(self) -> dict[str, bytes]:
        turn_ends = {token for part in self.rows.parts for token in part.corpus.turn_ends}
        return with_end_tokens(self.source.files, turn_ends)

    def shared_paths(self) -> list[Path]:
        parts = [part for rows in (self.rows, self.validation) if rows for part in rows.parts]
        own = [path for part in parts for path in part.shared_paths()] + [self.run.recipe] * self.writes
        copy = [self.claim.place / OWNER] if self.claim and isinstance(self.claim.place, Path) else []
        return own + copy + super().shared_paths()

    def micro_batches(self, step: int, mesh: Mesh) -> list[Batch]:
        """This rank's share of the rows of `step` (from 1)."""
        return self.share_of(self.rows, self.settings.rows_of_step(step), self.settings.train.batch, mesh)

    def share_of(self, rows: Rows, indices: range, batch: int, mesh: Mesh) -> list[Batch]:
        """Of these rows, and of as many empty ones as make `batch`."""
        lengths = [*map(rows.lengths, indices), *[list[int]()] * (batch - len(indices))]
        form, depths = rows.image_format(indices), self.source.mtp_depths
        # The balancing loss is a mean over rows, and more images in a micro-batch would take more memory.
        may_trim, keeps_rows = self.takes_shortcuts and self.may_repack, bool(self.settings.moe.aux_loss or form)
        if self.settings.train.reproducible:
            own = for_any_mesh(lengths, self.settings, mesh, may_trim, keeps_rows)
        elif may_trim:
            own = repacked(lengths, self.settings, mesh, keeps_rows)
        else:
            own = as_given(lengths, self.settings, mesh)
        read = functools.cache(lambda at: rows.pieces(indices[at]))

        def documents(row: list[tuple[int, int]]) -> list[Document]:
            return [document for at, number in row for document in read(at)[number]]

        return [collate([*map(documents, each)], length, mesh, form, depths, self.picking) for each, length in own]


def new_job(settings: Settings, source: ModelSource, model: Model, validates: bool = False) -> Job:
    """One that starts at step 1."""
    corpora = training_corpora(settings, source)
    rows = training_rows(settings, corpora)
    validation = validation_rows(settings, source, corpora) if validates else None
    return Job(settings, source, find_weights(settings, source, model), None, rows, validation).with_task(model)


def prepare_training(
    recipe: Recipe,
    held: ExitStack,
    check: Callable[[Settings, ModelSource], None] | None = None,
    fit: Callable[[Recipe, Setup, Model], Settings] | None = None,
    damaged: Sequence[DamagedCheckpoint] = (),
) -> Job:
    """Locks the run's folder until `held` closes. The folder is not changed unless the job can start."""
    settings, source, model = resolve(recipe, reads_data=True)
    check_machine(settings)
    check_memory(settings, model, "train")
    if check:
        check(settings, source)
    settings = with_commits(settings)
    job = new_job(settings, source, model, validates=True)
    run = job.run
    held.enter_context(run.locked())
    if checkpoint := checkpoint_to_resume(run, settings, damaged):
        corrected = with_corrected_data(checkpoint, job.identity, settings, source.files, run)
        rows, corrected = continued(job.rows, settings, corrected, job.identity["data"]["data.train"])
        job = replace(job, rows=rows)
        identity.check_resumable(corrected, job.identity)
        if stands_in(checkpoint, run, settings):
            check_stand_in(run, checkpoint)
        if corrected is not checkpoint and "steps" in recipe.train.model_fields_set:
            # The run's own recipe has its length in both units, and an epoch may now have other rows.
            recipe, settings = recipe.changed("train", epochs=None), settings.changed("train", epochs=None)
    steps = _steps_of(recipe, settings, len(job.rows))
    settings = settings.changed("train", steps=steps)
    if recipe.optim.warmup is None:  # the default follows train.steps, and raising that must not start a second warm-up
        warmup = checkpoint.identity["warmup"] if checkpoint else default_warmup(steps)
        settings = settings.changed("optim", warmup=warmup)
    job = replace(job, settings=settings, checkpoint=checkpoint, writes=True)
    if (done := job.steps_done) > steps:
        raise InputError(
            f"{run.path} is already at step {done}, past the {steps} that are asked for. "
            f"Raise train.{'epochs' if recipe.train.epochs else 'steps'} to go on, or choose another --out."
        )
    as_held, model = job.as_held(model)
    show_overview(settings, source, model, job.rows, job.validation, job.pretrained is not None)
    tell_of_changes(job.rows, settings, done)
    tell_of_bits(settings, checkpoint)
    if fit and done < steps:
        job = replace(job, settings=fit(recipe, as_held, model))
    warn_of_left_out(part.corpus for rows in (job.rows, job.validation) if rows for part in rows.parts)
    _warn_of_many_epochs(recipe, len(job.rows))
    if not (settings.data.pack or job.may_repack or job.has_examples):
        note("Rows   are run with all their padding, since layers of your own may not keep documents apart")
    note(f"Run    {run.path}" + (f", resumed after step {done}" if done else ""))
    delete_leftovers(run.checkpoints)  # they may be what has filled the disk
    job = replace(job, claim=claim_copy(run, settings, done, from_copy := is_copy(checkpoint, run)))
    if job.claim:
        note(f"Copy   {job.claim.place}" + f", from which step {done} is read" * from_copy)
    set_aside_after(run, done - from_copy)
    run.start_from(done, recipe_toml(settings), keep_recipe=done == steps)
    return replace(job, is_validated=any(line["step"] == done for line in read_lines(run.validation)))


def _warn_of_many_epochs(recipe: Recipe, rows: int) -> None:
    train = recipe.train
    epochs = train.steps * recipe.rows_per_step / rows
    if not (train.epochs or "steps" in train.model_fields_set) and epochs > _MANY_EPOCHS:
        warn(
            f"The default of {train.steps:,} steps makes {epochs:,.0f} epochs of this data, which the model will "
            "learn by heart. Set train.epochs, for which 1 to 3 is usual, or train.steps."
        )


def _steps_of(recipe: Recipe, settings: Settings, rows: int) -> int:
    train, steps = recipe.train, settings.steps_for(rows)
    if "steps" in train.model_fields_set and train.steps != steps:
        raise InputError(
            f"train.epochs = {train.epochs:g} makes {steps} steps, and train.steps is {train.steps}. Give one."
        )
    return steps
