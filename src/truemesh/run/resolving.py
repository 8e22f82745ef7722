"""From a recipe to its settings and its model: the defaults that depend on the model and the machine."""

import math
from dataclasses import replace
from pathlib import Path

from truemesh import devices
from truemesh.console import warn
from truemesh.data.cache import default_cache
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.kernels.precision import sum_dtype
from truemesh.launch.torchrun import torchrun_ranks
from truemesh.layers.model import Model
from truemesh.layers.router import Balancing
from truemesh.models.custom import is_of_family
from truemesh.models.fallback.model import FallbackModel
from truemesh.models.fallback.positions import positions_of
from truemesh.models.family import Config, text_of
from truemesh.models.source import ModelSource
from truemesh.parallel.blocks import modes_in_turn
from truemesh.run.data import check_sources
from truemesh.run.fallback import fit_recipe
from truemesh.run.finding import find_source
from truemesh.run.folder import RunFolder
from truemesh.run.layout import batch_for, check_ep, check_mesh, check_pipeline
from truemesh.run.lora import resolve_lora
from truemesh.run.micro_batch import default_micro_batch
from truemesh.run.pinning import with_sources_of
from truemesh.run.recipe import MoeTable, Recipe, TrainTable
from truemesh.run.reproducible import check_covered, must_hold, select_keys
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import check_tables, task_class
from truemesh.spmd import Mesh

_DEFAULT_SEQ_LEN = 2048


def resolve(
    recipe: Recipe, resumes: bool = True, reads_data: bool = False, any_rows: bool = False
) -> tuple[Settings, ModelSource, Model]:
    """Also the model as one device would have it. Needs neither devices nor weights.

    With `any_rows`, a program gives each step its rows, however few.
    """
    task = task_class(recipe)
    check_tables(recipe)
    run = RunFolder(user_path(_out(recipe)))
    recipe = with_sources_of(run, recipe) if resumes else recipe
    if reads_data:  # before the model, which may take long to fetch
        check_sources(recipe)
    source = replace(find_source(recipe.model), freeze=recipe.model.freeze).with_mtp(recipe.model.mtp_weight)
    source = source.with_scores() if task.scores else source
    table, lora = resolve_lora(recipe, source, run.checkpoints if resumes else None)
    recipe, source = recipe.model_copy(update={"lora": table}), replace(source, lora=lora)
    model = source.build(Mesh())
    _check_patterns(recipe, model)
    settings = _with_defaults(recipe, source.config, model)
    memory = devices.allowed_memory(settings.train.device, settings.mesh.ranks, settings.train.memory_gib)
    if recipe.train.micro_batch is None or recipe.train.reproducible:
        settings = settings.changed("train", micro_batch=default_micro_batch(settings, model, memory, any_rows))
    check_pipeline(settings, model)
    if recipe.train.hold_weights is None:
        settings = settings.changed("train", hold_weights=holds_by_default(settings, model, memory))
    if settings.train.reproducible:
        check_covered(settings, model)
    if settings.train.recompute == "auto":  # until the planner has chosen
        settings = settings.changed("train", block_modes=modes_in_turn(model))
    return settings, source, model


def resolve_any_batch(
    recipe: Recipe, reads_data: bool = False, any_rows: bool = False
) -> tuple[Settings, ModelSource, Model]:
    """For what does not run the training loop, and so needs no batch to have been chosen."""
    recipe = with_torchruns_ranks(recipe)
    if "batch" not in recipe.train.model_fields_set:
        recipe = recipe.changed("train", batch=batch_for(recipe, recipe.mesh.data_ranks))
    return resolve(recipe, resumes=bool(recipe.out), reads_data=reads_data, any_rows=any_rows)


def with_torchruns_ranks(recipe: Recipe) -> Recipe:
    ranks, mesh = torchrun_ranks(), recipe.mesh
    return recipe.changed("mesh", dp_shard=ranks) if ranks and not mesh.model_fields_set & mesh.sizes.keys() else recipe


def device_type(recipe: Recipe) -> str:
    return recipe.train.device or devices.default_device_type()


def default_warmup(steps: int) -> int:
    return min(100, steps // 10)


def can_hold(settings: Settings) -> bool:
    """Whether `hold_weights` changes anything. One rank has nothing to gather, but would cast for each micro-batch."""
    mesh, dtype = settings.mesh, settings.options.dtype
    return settings.train.weights == "graph" or (mesh.ranks == mesh.tp and dtype != sum_dtype(dtype))


def holds_by_default(settings: Settings, model: Model, memory: float) -> bool:
    """If that saves work, and a rank's gathered weights and their gradients take under a quarter of its memory."""
    if must_hold(settings, model):
        return True
    if not can_hold(settings) or settings.micro_batches == 1:
        return False
    mesh, dtype = Mesh(**settings.mesh.layout), settings.options.dtype
    count = sum(math.prod(entry.declaration.local_shape(mesh)) for entry in model.declared().values()) / mesh.pp.size
    return count * (dtype.itemsize + sum_dtype(dtype).itemsize) < memory / 4


def _out(recipe: Recipe) -> str:
    return recipe.out or str(Path("runs") / Path(recipe.model.name).resolve().name.replace(":", "-"))


def _with_defaults(recipe: Recipe, config: Config, model: Model) -> Settings:
    recipe = with_torchruns_ranks(recipe).model_copy(deep=True)
    data, train, mesh, text = recipe.data, recipe.train, recipe.mesh, text_of(config)
    limit = text.get("max_position_embeddings", math.inf)
    if isinstance(model, FallbackModel):
        fit_recipe(recipe, model, config)
        limit = positions_of(model.inner).most
    check_mesh(recipe, text)
    check_ep(mesh, model.expert_multiple)
    own = model.routers[0].balancing if model.routers else Balancing()
    if recipe.lora.rank:
        if recipe.moe.bias_rate and model.routers:
            raise InputError("moe.bias_rate changes the base model, which LoRA leaves as it is. Set it to 0.")
        own = own._replace(bias_rate=0.0)
    recipe.moe = MoeTable(**own._asdict() | recipe.moe.model_dump(exclude_none=True))

    recipe.out = _out(recipe)
    data.cache = data.cache or str(default_cache())
    data.seq_len = data.seq_len or min(_DEFAULT_SEQ_LEN, limit)
    if data.seq_len > limit:
        warn(f"data.seq_len is {data.seq_len}, above the model's max_position_embeddings of {limit}.")
    train.device = train.device or devices.default_device_type()
    train.dtype = train.dtype or devices.fastest_dtype(train.device)
    if train.reproducible:
        select_keys(recipe)
    # Other code need not compile.
    train.compile = train.compile or ("blocks" if is_of_family(config) and _compiles_by_default(train) else "none")
    # `resolve` chooses these two, from all the rest.
    train.micro_batch, train.hold_weights = train.micro_batch or 1, bool(train.hold_weights)
    if recipe.optim.warmup is None:
        recipe.optim.warmup = default_warmup(train.steps)
    if train.validate_every is None:
        train.validate_every = recipe.checkpoint.every
    return Settings.model_validate(recipe.model_dump())


def _compiles_by_default(train: TrainTable) -> bool:
    """Where a recipe for GPUs is read on a machine without one, they are taken to have what it needs."""
    if train.device == "cpu":
        return False
    if fault := train.compiler == "inductor" and devices.gpu_count() and devices.why_no_compiler():
        warn(f'The blocks are not compiled, which is slower: {fault}. train.compile = "none" silences this.')
    return not fault


def _check_patterns(recipe: Recipe, model: Model) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("model.freeze matches every parameter, which leaves nothing to train.")
    keys = {"optim.groups": [group.match for group in recipe.optim.groups], "model.freeze": recipe.model.freeze}
    for key, pattern in ((key, pattern) for key, patterns in keys.items() for pattern in patterns):
        if not model.matching([pattern]):
            raise InputError(
                f'{key}: "{pattern}" matches no parameter. A pattern must match a whole name, such as '
                f"{' or '.join(list(model.declared())[:3])}; use * for the rest."
            )
