"""Refusing a layout that cannot run, and saying what would."""

import itertools
import math
import os
import resource
import shutil
from typing import Literal

from truemesh import devices
from truemesh.console import warn
from truemesh.errors import InputError
from truemesh.launch.torchrun import torchrun_ranks
from truemesh.layers.model import Model
from truemesh.models.family import Config
from truemesh.parallel.room import features_of_a_token, require_room, weight_bytes
from truemesh.run.recipe import MeshTable, Recipe
from truemesh.run.settings import Settings

# What a rank has of its own, at least: bytes, and files that are open in the process that it is forked from.
_RANK_BYTES, _RANK_FILES = 40 * 2**20, 3
_LONGEST_ROW = 2**20
# Of a batch's four int64 tensors.
_TOKEN_BYTES = 32


def check_machine(recipe: Recipe) -> None:
    """Whether this machine can run the recipe's ranks."""
    mesh, given = recipe.mesh, torchrun_ranks()
    if recipe.train.device == "cuda" and not devices.gpu_count():
        raise InputError("train.device is cuda, but torch sees no GPU. Leave the key out to use the CPU.")
    if given is not None and given != mesh.ranks:
        raise InputError(
            f"The mesh ({mesh}) has {mesh.ranks} ranks, but torchrun started {given}. "
            f"This would work: {_flags_for(recipe, given, mesh.tp)}."
        )
    if given is None and (tasks := os.environ.get("SLURM_STEP_NUM_TASKS", "1")) != "1":
        warn(
            f"srun started {tasks} tasks without RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, so each is a separate "
            "run. examples/train.slurm sets them, and makes the tasks the ranks of one."
        )
    if given is None and recipe.train.device == "cuda" and mesh.ranks > (gpus := devices.gpu_count()):
        raise InputError(
            f"The mesh ({mesh}) needs {mesh.ranks} GPUs on this machine, which has {gpus}. "
            f"This would work: {_flags_for(recipe, gpus, mesh.tp)}, or --train.device cpu."
        )
    if given is None and mesh.ranks > 1:
        advice = "Start so many with torchrun or Slurm, on several hosts. `check` and `plan` take any mesh here."
        require_room({"its own process": _RANK_BYTES}, "cpu", mesh.ranks, advice)
        if (files := _RANK_FILES * mesh.ranks) > (allowed := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            raise InputError(f"{mesh.ranks:,} ranks need {files:,} open files, and ulimit -n is {allowed:,}. {advice}")
    train = recipe.train
    if train.compile == "none" or train.compiler != "inductor":
        return
    if train.device == "cuda" and (fault := devices.why_no_compiler()):
        raise InputError(f'train.compile cannot run here: {fault}. Install it, or set train.compile = "none".')
    if train.device == "cpu" and not any(shutil.which(name) for name in (os.environ.get("CXX", "g++"), "clang++")):
        raise InputError('train.compile needs a C++ compiler on a CPU. Install g++, or set train.compile = "none".')


def check_memory(settings: Settings, model: Model, use: Literal["train", "eval", "engine"]) -> None:
    """Before any weights or data are read. `model` is on one device."""
    mesh, train, options, seq_len = settings.mesh, settings.train, settings.options, settings.data.seq_len
    trains, moments = use == "train", 1 if settings.optim.kind == "muon" else 2
    copies = 1 + moments * (use != "eval") + trains  # an Engine may never make a gradient
    weights = weight_bytes(model, options.frozen_dtype or options.dtype, options.dtype, copies)
    # For other rows seq_len is only a limit. One that no model could reach is taken at its word.
    is_taken = (trains and settings.task == "lm" and settings.data.pack) or seq_len > _LONGEST_ROW
    tokens = train.micro_batch * seq_len * is_taken / mesh.cp / mesh.tp
    of_weights = weights * mesh.dp_replicate / mesh.ranks
    of_rows = tokens * features_of_a_token(model, copies > 1, mesh.pp) * options.dtype.itemsize
    needs = {
        "weights" + ", gradients" * trains + " and optimizer state" * (copies > 1): of_weights,
        f"the activations of {train.micro_batch:,} x {seq_len:,} tokens": of_rows,
    }
    advice = "Use a smaller model, more devices, or LoRA on a packed base (--lora.rank 16 --lora.base nf4)."
    advice = advice if copies > 1 and settings.lora.base != "nf4" else "Use a smaller model, or more devices."
    advice = advice if of_weights > of_rows else "Lower data.seq_len or train.micro_batch, or use more devices."
    require_room(needs, train.device, mesh.ranks, f"{advice} `truemesh plan` shows what fits where.")
    if trains and is_taken:  # a step's rows are made ready together
        rows = {f"a step's {train.batch:,} rows": train.batch * seq_len / mesh.data_ranks / mesh.cp * _TOKEN_BYTES}
        require_room(rows, train.device, mesh.ranks, "train.batch counts rows of data.seq_len tokens, and not tokens.")


def check_mesh(recipe: Recipe, config: Config) -> None:
    mesh, batch, micro_batch = recipe.mesh, recipe.train.batch, recipe.train.micro_batch
    if mesh.tp > (heads := config.get("num_attention_heads", math.inf)):
        tp = max(size for size in divisors(mesh.ranks, at_most=heads) if heads % size == 0)
        raise InputError(
            f"mesh.tp is {mesh.tp}, but the model has only {heads} attention heads to split. "
            f"This would work: {_flags_for(recipe, mesh.ranks, tp)}."
        )
    if recipe.train.reproducible:  # empty rows fill the last micro-batch
        return
    if batch % mesh.data_ranks:
        smaller = divisors(batch, at_most=mesh.data_ranks)[-1] * mesh.ranks // mesh.data_ranks
        raise InputError(
            f"train.batch is {batch}, which does not divide between the {mesh.data_ranks} data ranks of the mesh "
            f"({mesh}). This would work: --train.batch {batch_for(recipe, mesh.data_ranks)}, "
            f"or {_flags_for(recipe, smaller, mesh.tp)}."
        )
    rows = batch // mesh.data_ranks
    if micro_batch and rows % micro_batch:
        raise InputError(
            f"train.micro_batch is {micro_batch}, which does not divide the {rows} rows that a data rank gets of "
            f"train.batch = {batch} on the mesh ({mesh}). "
            f"This would work: --train.micro-batch {divisors(rows, at_most=micro_batch)[-1]}."
        )


def why_no_pipeline(model: Model) -> str:
    if len(model.units) < 2:
        return "mesh.pp needs a model of two units or more."
    if len({*model.units.values()}) < len(model.units):
        return "mesh.pp needs each unit to be a module of its own. Let them share weights with Layer.tie."
    return ""


def check_pipeline(recipe: Settings, model: Model) -> None:
    mesh, train = recipe.mesh, recipe.train
    if mesh.pp > 1 and (reason := why_no_pipeline(model)):
        raise InputError(reason)
    if not mesh.takes(count := recipe.micro_batches):
        size = mesh.micro_batch_for(train.batch, train.micro_batch)
        advice = f"--train.micro-batch {size}" if size else f"--train.batch {batch_for(recipe, mesh.data_ranks)}"
        raise InputError(
            f"The {mesh.schedule} schedule cannot run {count} micro-batches a step on {mesh.pp} pipeline ranks. "
            f"This would work: {advice}, or --mesh.schedule gpipe."
        )


def check_ep(mesh: MeshTable, experts: int) -> None:
    ranks = mesh.dp_shard * mesh.cp * mesh.tp
    if mesh.ep > 1 and not experts:
        raise InputError(f"mesh.ep is {mesh.ep}, but the model has no experts. This would work: --mesh.ep 1.")
    if ranks % mesh.ep or experts % mesh.ep:
        fitting = ", ".join(map(str, divisors(math.gcd(ranks, experts), at_most=ranks)))
        raise InputError(
            f"mesh.ep is {mesh.ep}, but it must divide both the model's {experts} experts and the {ranks} ranks of "
            f"dp_shard * cp * tp that it is laid over. These values of --mesh.ep would work: {fitting}."
        )


def _flags_for(recipe: Recipe, ranks: int, tp: int) -> str:
    """The flags that turn the recipe's layout into a sound one of `ranks` ranks, with a tp of at most `tp`."""
    tp = divisors(ranks, at_most=tp)[-1]
    cp = math.gcd(ranks // tp, recipe.mesh.cp)
    pp = math.gcd(ranks // tp // cp, recipe.mesh.pp)
    sizes = MeshTable(pp=pp, dp_shard=ranks // tp // cp // pp, cp=cp, tp=tp).sizes
    flags = [f"--mesh.{axis.replace('_', '-')} {n}" for axis, n in sizes.items() if n != recipe.mesh.sizes[axis]]
    if ranks // pp % recipe.mesh.ep:
        flags.append(f"--mesh.ep {math.gcd(ranks // pp, recipe.mesh.ep)}")
    if (batch := batch_for(recipe, sizes["dp_shard"])) != recipe.train.batch:
        flags.append(f"--train.batch {batch}")
    return " ".join(flags)


def batch_for(recipe: Recipe, data_ranks: int) -> int:
    """The recipe's batch, rounded up to one that divides between the data ranks and suits the pipeline."""
    if recipe.train.reproducible:
        return recipe.train.batch
    unit = data_ranks * (recipe.train.micro_batch or 1)
    counts = itertools.count(-(-recipe.train.batch // unit))
    return next(count for count in counts if recipe.mesh.takes(count)) * unit


def divisors(number: int, at_most: int) -> list[int]:
    """Ascending, and never without 1."""
    return [size for size in range(1, max(1, min(number, at_most)) + 1) if number % size == 0]
