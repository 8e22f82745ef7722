"""Filling in the defaults that depend on the model and the machine."""

import math
from pathlib import Path

from truemesh import devices
from truemesh.console import warn
from truemesh.data.cache import default_cache
from truemesh.errors import InputError
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.layers.router import Balancing
from truemesh.models.custom import is_custom
from truemesh.models.family import Config, text_of
from truemesh.parallel.torchrun import torchrun_ranks
from truemesh.spmd import Mesh
from truemesh.train.device import device_type, dtype_of
from truemesh.train.layout import check_ep, check_mesh, check_pipeline
from truemesh.train.recipe import MoeTable, Recipe, TrainTable

_DEFAULT_SEQ_LEN = 2048


def fill_defaults(recipe: Recipe, config: Config, model: Model) -> Recipe:
    """A copy with its defaults filled in, whose mesh fits the model and the batch."""
    recipe = recipe.model_copy(deep=True)
    data, train, mesh = recipe.data, recipe.train, recipe.mesh
    if (ranks := torchrun_ranks()) and not mesh.model_fields_set & mesh.sizes.keys():
        mesh.dp_shard = ranks
    is_family, config = not is_custom(config), text_of(config)
    check_mesh(recipe, config)
    check_ep(mesh, model.expert_multiple)
    own = model.routers[0].balancing if model.routers else Balancing()
    if recipe.lora.rank:
        if recipe.moe.bias_rate and model.routers:
            raise InputError("moe.bias_rate changes the base model, which LoRA leaves as it is. Set it to 0.")
        own, recipe.lora.alpha = own._replace(bias_rate=0.0), recipe.lora.settled_alpha
    recipe.moe = MoeTable(**own._asdict() | recipe.moe.model_dump(exclude_none=True))

    recipe.out = recipe.out or str(Path("runs") / Path(recipe.model.name).resolve().name.replace(":", "-"))
    data.cache = data.cache or str(default_cache())
    limit = config.get("max_position_embeddings", math.inf)
    data.seq_len = data.seq_len or min(_DEFAULT_SEQ_LEN, limit)
    if data.seq_len > limit:
        warn(f"data.seq_len is {data.seq_len}, above the model's max_position_embeddings of {limit}.")
    train.device = device_type(recipe)
    train.dtype = train.dtype or devices.fastest_dtype(train.device)
    # A user's layer need not be one that compiles.
    train.compile = train.compile or ("blocks" if is_family and _compiles_by_default(train) else "none")
    train.micro_batch = train.micro_batch or mesh.default_micro_batch(train.batch, data.seq_len)
    check_pipeline(recipe, model)
    if train.hold_weights is None:
        train.hold_weights = holds_by_default(recipe, model, devices.memory_of_a_rank(train.device, mesh.ranks))
    if recipe.optim.warmup is None:
        recipe.optim.warmup = default_warmup(train.steps)
    if train.validate_every is None:
        train.validate_every = recipe.checkpoint.every
    return recipe


def _compiles_by_default(train: TrainTable) -> bool:
    """Where a recipe for GPUs is read on a machine without one, they are taken to have what it needs."""
    if train.device == "cpu":
        return False
    if fault := train.compiler == "inductor" and devices.gpu_count() and devices.why_no_compiler():
        warn(f'The blocks are not compiled, which is slower: {fault}. train.compile = "none" silences this.')
    return not fault


def default_warmup(steps: int) -> int:
    return min(100, steps // 10)


def can_hold(recipe: Recipe) -> bool:
    """Whether `hold_weights` changes anything. One rank has nothing to gather, but would cast them in each pass."""
    mesh, dtype = recipe.mesh, dtype_of(recipe.train)
    return recipe.train.weights == "graph" or (mesh.ranks == mesh.tp and dtype != sum_dtype(dtype))


def holds_by_default(recipe: Recipe, model: Model, memory: float) -> bool:
    """If that saves work, and a rank's gathered weights and their gradients take under a quarter of its memory."""
    if not can_hold(recipe) or recipe.train.passes(recipe.mesh) == 1:
        return False
    mesh, dtype = Mesh(**recipe.mesh.layout), dtype_of(recipe.train)
    count = sum(math.prod(entry.declaration.local_shape(mesh)) for entry in model.declared().values()) / mesh.pp.size
    return count * (dtype.itemsize + sum_dtype(dtype).itemsize) < memory / 4
