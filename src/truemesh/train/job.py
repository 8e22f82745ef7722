"""Everything that is settled before a rank starts. All bad input is found here."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np

from truemesh.console import note, warn
from truemesh.data.batch import Batch, token_multiple
from truemesh.data.builtin import PYTHON_DOCS
from truemesh.data.corpus import Corpus, open_corpus
from truemesh.data.readers import find_files
from truemesh.data.rows import Rows
from truemesh.data.tokenizer import Tokenizer
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.layers.model import Model
from truemesh.models.family import text_of
from truemesh.models.registry import FAMILIES
from truemesh.models.source import ModelSource, find_model
from truemesh.parallel.process import current_device, gather_objects
from truemesh.spmd import Mesh
from truemesh.state.checkpoint import Checkpoint, newest_checkpoint
from truemesh.state.contents import State
from truemesh.state.initialise import initialise
from truemesh.state.pretrained import Pretrained, find_pretrained
from truemesh.train import identity
from truemesh.train.layout import check_machine, fill_defaults
from truemesh.train.recipe import Recipe
from truemesh.train.recipe_file import recipe_toml
from truemesh.train.run_folder import RunFolder
from truemesh.train.schedule import check_patterns, frozen_by
from truemesh.train.step import freeze, stage_units


@dataclass(frozen=True)
class Job:
    """What the ranks are handed. They need neither transformers nor the data files."""

    recipe: Recipe
    source: ModelSource
    pretrained: Pretrained | None
    checkpoint: Checkpoint | None
    rows: Rows
    # Whether the ranks will save into the run's folder.
    writes: bool = False

    @property
    def run(self) -> RunFolder:
        return _run_folder(self.recipe)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        model = identity.model_identity(self.source, self.pretrained)
        return {
            "model": model,
            "data": identity.data_identity(self.recipe, self.rows.corpus),
            "frozen": frozen_by(self.recipe.model.freeze, self.source.build(Mesh()).declared())
            if self.recipe.model.freeze
            else [],
            "warmup": self.recipe.optim.warmup,
        }

    def connect(self) -> Mesh:
        """Every rank calls this first."""
        needed = [self.rows.folder, *([self.run.recipe] if self.writes else [])]
        if self.checkpoint:
            needed.append(self.checkpoint.folder)
        elif self.pretrained:
            needed += self.pretrained.paths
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
        if self.checkpoint:
            self.checkpoint.load(state)
        elif self.pretrained:
            self.pretrained.load(state.pieces_of_weights())
        else:
            initialise(state.shards, self.recipe.train.seed)

    def micro_batches(self, step: int, mesh: Mesh, row_limit: float = math.inf) -> list[Batch]:
        """This rank's share of the rows of `step` (from 1). Rows from `row_limit` on are left empty."""
        batch, size = self.recipe.train.batch, self.recipe.train.micro_batch or 1
        count = batch // mesh.dp.size
        first = (step - 1) * batch + mesh.dp.rank * count
        indices = [index if index < row_limit else None for index in range(first, first + count)]
        with_images = self.rows.have_images([i for i in range((step - 1) * batch, step * batch) if i < row_limit])
        options = token_multiple(mesh.cp.size, mesh.tp.size), with_images, mesh.pp.rank == 0
        batches = (self.rows.batch(indices[at : at + size], *options) for at in range(0, count, size))
        return [each.share_of(mesh.cp.rank, mesh.cp.size).to(mesh.device) for each in batches]


def settle(recipe: Recipe) -> tuple[Recipe, ModelSource, Model]:
    """The recipe with its defaults filled in, and its model. Needs neither devices, weights nor data."""
    source = find_model(recipe.model.name, recipe.model.tokenizer)
    model = source.build(Mesh())
    check_patterns(recipe, model.declared())
    return fill_defaults(recipe, text_of(source.config), model), source, model


def new_job(recipe: Recipe, source: ModelSource, model: Model) -> Job:
    """A job that starts at step 1, for a settled recipe."""
    data, pretrained = recipe.data, _find_weights(recipe, source, model)
    seed = recipe.train.seed if data.shuffle else None
    return Job(
        recipe,
        source,
        pretrained,
        None,
        Rows.lay_out(_open(data.train, recipe, source), data.seq_len or 0, data.pack, seed),
    )


def prepare_training(
    recipe: Recipe, held: ExitStack, check: Callable[[Recipe, ModelSource], None] | None = None
) -> Job:
    """Locks the run's folder until `held` closes. The folder is not changed unless the job can start."""
    find_files([name for name in (*recipe.data.train, *recipe.data.validation) if name != PYTHON_DOCS])
    chose_warmup = recipe.optim.warmup is not None
    recipe, source, model = settle(recipe)
    check_machine(recipe)
    if check:
        check(recipe, source)
    job, train = new_job(recipe, source, model), recipe.train
    run = job.run
    held.enter_context(run.locked())
    job = replace(job, checkpoint=newest_checkpoint(run.checkpoints), writes=True)
    if job.checkpoint:
        identity.check_same_model(job.checkpoint, job.identity["model"])
        identity.check_same_data(job.checkpoint, job.identity["data"])
        identity.check_still_frozen(job.checkpoint, job.identity["frozen"])
        if not chose_warmup:  # the default follows train.steps, and raising that must not start a second warm-up
            recipe.optim.warmup = job.checkpoint.identity["warmup"]
        if job.checkpoint.step > train.steps:
            raise InputError(
                f"{run.path} is already at step {job.checkpoint.step}, past train.steps = {train.steps}. "
                "Raise train.steps to go on, or choose another --out."
            )
    _describe(job, model)
    done = job.checkpoint.step if job.checkpoint else 0
    run.start_from(done, recipe_toml(recipe), keep_recipe=done == train.steps)
    return job


def prepare_evaluation(recipe: Recipe, held: ExitStack) -> Job:
    if not recipe.data.validation:
        raise InputError("There is nothing to evaluate: set data.validation, or pass --data.validation FILE.")
    recipe.mesh.schedule = "gpipe"  # without a backward, one stage a rank is best
    recipe, source, model = settle(recipe)
    check_machine(recipe)
    checkpoint = newest_checkpoint(_run_folder(recipe).checkpoints)
    pretrained = None if checkpoint else _find_weights(recipe, source, model)
    if checkpoint:  # the weights that the run started from no longer matter
        identity.check_same_model(checkpoint, checkpoint.identity["model"] | {"config": source.config})
    # Always packed: documents do not see each other, so the loss is the same, and a long one is not cut short.
    rows = Rows.lay_out(_open(recipe.data.validation, recipe, source), recipe.data.seq_len or 0, pack=True, seed=None)
    note(f"Evaluating {checkpoint.folder if checkpoint else f'{source.name} (no checkpoint in {recipe.out})'}")
    return Job(recipe, source, pretrained, checkpoint, rows)


def _run_folder(recipe: Recipe) -> RunFolder:
    return RunFolder(user_path(recipe.out or ""))


def _find_weights(recipe: Recipe, source: ModelSource, model: Model) -> Pretrained | None:
    folder = source.fetch_weights() if recipe.model.pretrained else None
    return find_pretrained(folder, model, source.config) if folder else None


def _open(patterns: list[str], recipe: Recipe, source: ModelSource) -> Corpus:
    cache = user_path(recipe.data.cache or "")
    vocab_size, form = text_of(source.config)["vocab_size"], source.image_format(recipe.data.max_pixels)
    return open_corpus(patterns, Tokenizer(source.files), vocab_size, cache, form)


def _describe(job: Job, model: Model) -> None:
    recipe, rows, corpus = job.recipe, job.rows, job.rows.corpus
    parameters = sum(math.prod(entry.declaration.shape) for entry in model.declared().values())
    start = "pretrained weights" if job.pretrained else f"random weights (seed {recipe.train.seed})"
    epochs = recipe.train.steps * recipe.train.batch / len(rows)
    note(f"Model  {job.source.name}: {parameters:,} parameters, from {start}")
    held = f"{corpus.tokens:,} tokens" + (f" and {corpus.images:,} images" if corpus.images else "")
    note(f"Data   {', '.join(recipe.data.train)}: {held} in {len(rows):,} rows, {epochs:.2f} epochs")
    note(f"Mesh   {recipe.mesh}, on {recipe.train.device} in {recipe.train.dtype}")
    if recipe.mesh.pp > 1:
        freeze(model, recipe)
        stages = (
            f"{names[0]} to {names[-1]}" if len(names) > 1 else "".join(names) or "none"
            for names in stage_units(model, recipe)
        )
        note(f"Stages {recipe.mesh.schedule}: {' | '.join(stages)}")
    note(f"Run    {job.run.path}" + (f", resumed after step {job.checkpoint.step}" if job.checkpoint else ""))
    family = FAMILIES.get(job.source.config["model_type"])
    if recipe.moe.bias_rate and model.routers and family and not family.has_routing_bias:
        warn(f"moe.bias_rate is on, but {family.architecture} has no routing bias: transformers will route without it.")
    cut = (np.diff(corpus.array("ends"), prepend=0) > rows.seq_len).sum()
    if cut and not recipe.data.pack:
        warn(f"{cut:,} documents are cut at {rows.seq_len} tokens. Raise data.seq_len or set data.pack to keep it all.")
    elif cut and corpus.images:
        warn(
            f"{cut:,} documents are split between rows, which may part an image from its text. "
            "Raise data.seq_len, or lower data.max_pixels."
        )
