"""Everything that is settled before a rank starts. All bad input is found here."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from truemesh.console import note
from truemesh.data.batch import Batch, token_multiple
from truemesh.data.cache import content_digest
from truemesh.data.rows import Rows
from truemesh.data.tokenizer import with_end_tokens
from truemesh.devices import current_device
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.layers.lora import Lora
from truemesh.layers.model import Model
from truemesh.models.source import ModelSource, find_model
from truemesh.parallel.process import gather_objects
from truemesh.spmd import Mesh
from truemesh.state.checkpoint import Checkpoint, newest_checkpoint, set_aside_after
from truemesh.state.contents import State
from truemesh.state.initialise import initialise
from truemesh.state.pretrained import Pretrained, find_pretrained
from truemesh.train import identity
from truemesh.train.data import check_sources, training_corpora, training_rows, validation_rows
from truemesh.train.defaults import default_warmup, fill_defaults
from truemesh.train.layout import batch_for, check_machine
from truemesh.train.overview import show_overview
from truemesh.train.patterns import check_patterns, frozen_by
from truemesh.train.recipe import Recipe
from truemesh.train.recipe_file import recipe_toml
from truemesh.train.run_folder import RunFolder, read_lines


@dataclass(frozen=True)
class Job:
    """What the ranks are handed. They need neither transformers nor the data files."""

    recipe: Recipe
    source: ModelSource
    pretrained: Pretrained | None
    checkpoint: Checkpoint | None
    rows: Rows
    validation: Rows | None = None
    # Whether the ranks will save into the run's folder.
    writes: bool = False
    # Whether the checkpoint's step has its validation loss.
    is_validated: bool = False

    @property
    def run(self) -> RunFolder:
        return _run_folder(self.recipe)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        model = identity.model_identity(self.source, self.pretrained)
        return {
            "model": model,
            "data": identity.data_identity(self.recipe, self.rows),
            "files": identity.file_digests(self.rows),
            "chats": any(part.corpus.conversations for part in self.rows.parts),
            "frozen": frozen_by(self.recipe.model.freeze, self.source.build(Mesh()).declared())
            if self.recipe.model.freeze
            else [],
            "warmup": self.recipe.optim.warmup,
        }

    @property
    def model_files(self) -> dict[str, bytes]:
        return with_end_tokens(
            self.source.files, {token for part in self.rows.parts for token in part.corpus.turn_ends}
        )

    @property
    def _needed_pretrained(self) -> Pretrained | None:
        """A checkpoint takes the place of the model's own weights, unless it holds only adapters."""
        return self.pretrained if not self.checkpoint or self.checkpoint.base else None

    def connect(self) -> Mesh:
        """Every rank calls this first."""
        needed = [*(part.folder for part in self.rows.parts), *([self.run.recipe] if self.writes else [])]
        if self.checkpoint:
            needed.append(self.checkpoint.folder)
        if pretrained := self._needed_pretrained:
            needed += pretrained.paths
        for rank, missing in enumerate(gather_objects([str(path) for path in needed if not path.exists()])):
            if missing:
                raise InputError(
                    f"Rank {rank} cannot see {missing[0]}. Put out, data.cache and the model (HF_HOME, for the hub's) "
                    "on a file system that all hosts share."
                )
        train = self.recipe.train
        device, timeout = current_device(train.device or "cpu"), timedelta(seconds=train.longest_wait)
        return Mesh.connect(**self.recipe.mesh.layout, device=device, timeout=timeout)

    def fill(self, state: State) -> None:
        """From the checkpoint, else the model's own weights, else the seed."""
        if pretrained := self._needed_pretrained:
            pretrained.load_weights(state.pieces_of_weights())
        if self.checkpoint:
            self.checkpoint.load(self.saved_part(state))
        else:
            initialise((state.of_adapters() if self.pretrained else state).shards, self.recipe.train.seed)
        if not self.source.lora and (origin := self.checkpoint or self.pretrained):
            state.keep_unrounded(origin.load_weights)

    def saved_part(self, state: State) -> State:
        """A LoRA run's checkpoints leave out a base model that can be read again."""
        return state.of_adapters() if self.source.lora and self.pretrained else state

    def micro_batches(self, step: int, mesh: Mesh, row_limit: float = math.inf) -> list[Batch]:
        """This rank's share of the rows of `step` (from 1). Rows from `row_limit` on are left empty."""
        batch, size = self.recipe.train.batch, self.recipe.train.micro_batch or 1
        count = batch // mesh.dp.size
        first = (step - 1) * batch + mesh.dp.rank * count
        indices = [index if index < row_limit else None for index in range(first, first + count)]
        with_images = self.rows.have_images([i for i in range((step - 1) * batch, step * batch) if i < row_limit])
        options = token_multiple(mesh.cp.size, mesh.tp.size), with_images, mesh.pp.rank == 0
        batches = (self.rows.batch(indices[at : at + size], *options) for at in range(0, count, size))
        return [each.to(mesh.device, mesh.cp.rank, mesh.cp.size) for each in batches]


def settle(recipe: Recipe) -> tuple[Recipe, ModelSource, Model]:
    """The recipe with its defaults filled in, and its model. Needs neither devices, weights nor data."""
    source, lora = find_model(recipe.model.name, recipe.model.tokenizer), recipe.lora
    if lora.rank:
        source = replace(source, lora=Lora(lora.rank, lora.settled_alpha, tuple(lora.targets)))
    elif (lora.alpha or lora.targets or lora.base) and "rank" not in lora.model_fields_set:
        raise InputError("[lora] is set up, but lora.rank is not, so the whole model would be trained. Set lora.rank.")
    model = source.build(Mesh())
    check_patterns(recipe, model)
    return fill_defaults(recipe, source.config, model), source, model


def settle_for_audit(recipe: Recipe) -> tuple[Recipe, ModelSource]:
    """A layout or its data can be looked at before the batch is chosen."""
    if "batch" not in recipe.train.model_fields_set:
        recipe = recipe.changed("train", batch=batch_for(recipe, recipe.mesh.data_ranks))
    return settle(recipe)[:2]


def new_job(recipe: Recipe, source: ModelSource, model: Model, validates: bool = False) -> Job:
    """A job that starts at step 1, for a settled recipe."""
    corpora = training_corpora(recipe, source)
    rows, validation = training_rows(recipe, corpora), validation_rows(recipe, source, corpora) if validates else None
    return Job(recipe, source, _find_weights(recipe, source, model), None, rows, validation)


def prepare_training(
    recipe: Recipe, held: ExitStack, check: Callable[[Recipe, ModelSource], None] | None = None
) -> Job:
    """Locks the run's folder until `held` closes. The folder is not changed unless the job can start."""
    check_sources(recipe.data)
    chose_warmup, chose_steps = recipe.optim.warmup is not None, "steps" in recipe.train.model_fields_set
    recipe, source, model = settle(recipe)
    check_machine(recipe)
    if check:
        check(recipe, source)
    job, train = new_job(recipe, source, model, validates=True), recipe.train
    run = job.run
    held.enter_context(run.locked())
    checkpoint = newest_checkpoint(run.checkpoints)
    if checkpoint:
        identity.check_resumable(checkpoint, job.identity)
    if train.epochs:
        train.steps = _steps_of_epochs(recipe, len(job.rows), chose_steps)
    if not chose_warmup:  # the default follows train.steps, and raising that must not start a second warm-up
        recipe.optim.warmup = checkpoint.identity["warmup"] if checkpoint else default_warmup(train.steps)
    if (done := checkpoint.step if checkpoint else 0) > train.steps:
        raise InputError(
            f"{run.path} is already at step {done}, past the {train.steps} that are asked for. "
            f"Raise train.{'epochs' if train.epochs else 'steps'} to go on, or choose another --out."
        )
    job = replace(job, checkpoint=checkpoint, writes=True)
    show_overview(recipe, source, model, job.rows, job.validation, job.pretrained is not None)
    note(f"Run    {run.path}" + (f", resumed after step {done}" if done else ""))
    set_aside_after(run.checkpoints, done)
    run.start_from(done, recipe_toml(recipe), keep_recipe=done == train.steps)
    return replace(job, is_validated=any(line["step"] == done for line in read_lines(run.validation)))


def prepare_evaluation(recipe: Recipe, held: ExitStack) -> Job:
    if not (recipe.data.validation or recipe.data.hold_out):
        raise InputError("There is nothing to evaluate: set data.validation or data.hold_out.")
    check_sources(recipe.data, validation_only=bool(recipe.data.validation))
    recipe.mesh.schedule = "gpipe"  # without a backward, one stage a rank is best
    recipe, source, model = settle(recipe)
    check_machine(recipe)
    checkpoint = newest_checkpoint(_run_folder(recipe).checkpoints)
    pretrained = None if checkpoint and not checkpoint.base else _find_weights(recipe, source, model)
    if checkpoint:  # the weights that the run started from matter only if the checkpoint leaves them out
        started_from = {} if checkpoint.base else {"weights": checkpoint.identity["model"]["weights"]}
        identity.check_same_model(checkpoint, identity.model_identity(source, pretrained) | started_from)
    if (
        checkpoint
        and not recipe.data.validation
        and recipe.data.hold_out > (then := checkpoint.identity["data"]["data.hold_out"])
    ):
        raise InputError(f"The run held out only {then:g} of its data, and trained on the rest. Lower data.hold_out.")
    rows = validation_rows(recipe, source)
    assert rows is not None
    note(f"Evaluating {checkpoint.folder if checkpoint else f'{source.name} (no checkpoint in {recipe.out})'}")
    return Job(recipe, source, pretrained, checkpoint, rows)


def _steps_of_epochs(recipe: Recipe, rows: int, chose_steps: bool) -> int:
    train = recipe.train
    steps = max(1, math.ceil(round((train.epochs or 0) * rows / train.batch, 9)))
    if chose_steps and train.steps != steps:
        raise InputError(
            f"train.epochs = {train.epochs:g} makes {steps} steps, and train.steps is {train.steps}. Give one."
        )
    return steps


def _run_folder(recipe: Recipe) -> RunFolder:
    return RunFolder(user_path(recipe.out or ""))


def _find_weights(recipe: Recipe, source: ModelSource, model: Model) -> Pretrained | None:
    folder = source.fetch_weights() if recipe.model.pretrained else None
    pretrained = find_pretrained(folder, model, source.config) if folder else None
    if pretrained and source.lora:
        return pretrained.by_every_byte(lambda path: content_digest(path, user_path(recipe.data.cache or "")))
    return pretrained
