"""The bytes that a rank sends in a step, if collectives run as rings."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from truemesh.audit.trace import Trace
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.layers.parameter import share
from truemesh.parallel.weights import gathered_apart
from truemesh.spmd import Axis, Mesh, R
from truemesh.state.gradients import sum_over_tp
from truemesh.train.recipe import Recipe


class Transfer(NamedTuple):
    kind: str
    axis: str
    # What one rank sends in all of them together.
    bytes: int
    times: int
    where: str


def transfers(trace: Trace, recipe: Recipe, model: Model, mesh: Mesh) -> list[Transfer]:
    """`model` is whole, and built on `mesh`. The trace has one micro-batch and one unit of each kind."""
    passes = recipe.train.batch // mesh.dp.size // (recipe.train.micro_batch or 1)
    fsdp2 = recipe.train.weights == "fsdp2" and mesh.dp.size > 1
    found: Counter[tuple[str, str, int, str]] = Counter()
    for kind, axis, shape, dtype, site in trace.checker.collectives:
        function = site.frames[0].function if site.frames else ""
        if function == sum_over_tp.__qualname__ or (fsdp2 and function.startswith("_Gather.")):
            continue  # counted from the declarations, below
        module = site.module.partition(" ")[0]
        units = next(
            (1 + len(later) for unit, later in trace.repeats.items() if f"{module}.".startswith(f"{unit}.")), 0
        )
        where = f"{site.stage} of {module}" if module else str(site)
        found[kind, _mesh_key(axis, mesh), _sent(kind, axis, math.prod(shape) * dtype.itemsize), where] += (
            units * passes or 1
        )
    listed = [Transfer(kind, axis, size * count, count, where) for (kind, axis, size, where), count in found.items()]
    return [*listed, *(each for each in _of_parameters(model, mesh, recipe, passes, fsdp2) if each.bytes)]


def _of_parameters(model: Model, mesh: Mesh, recipe: Recipe, passes: int, fsdp2: bool) -> Iterator[Transfer]:
    dtype = getattr(torch, recipe.train.dtype or "float32")
    wide = sum_dtype(dtype).itemsize

    def elements(parameters: list[torch.nn.Parameter]) -> int:
        return sum(share(len(p), mesh.dp_shard.size) * math.prod(p.shape[1:]) for p in parameters)

    def transfer(kind: str, axis: Axis, size: int, count: int, where: str) -> Transfer:
        return Transfer(kind, axis.name, _sent(kind, axis, size) * count, count, where)

    parameters = dict(model.named_parameters())
    trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    terms = [trained[name] for name, entry in model.declared().items() if entry.declaration.tp is R and name in trained]
    yield transfer("all-reduce", mesh.tp, elements(terms) * wide, 1, "gradients of the parameters that are R")
    if fsdp2:
        again = [parameter for unit in gathered_apart(model) for parameter in unit.parameters()]
        weights, grads = elements([*parameters.values()]) * dtype.itemsize, elements([*trained.values()]) * wide
        yield transfer("all-gather", mesh.dp_shard, weights, passes, "weights, for the forward (FSDP2)")
        yield transfer(
            "all-gather", mesh.dp_shard, elements(again) * dtype.itemsize, passes, "weights, for the backward (FSDP2)"
        )
        yield transfer("reduce-scatter", mesh.dp_shard, grads * mesh.dp_shard.size, passes, "gradients (FSDP2)")
        yield transfer("all-reduce", mesh.dp_replicate, grads, 1, "gradients (FSDP2)")


def _sent(kind: str, axis: Axis, size: int) -> int:
    """For an input of `size` bytes."""
    others = axis.size - 1
    return size * others if kind == "all-gather" else size * others * (2 if kind == "all-reduce" else 1) // axis.size


def _mesh_key(axis: Axis, mesh: Mesh) -> str:
    """An axis over several keys of [mesh] is booked to the innermost."""
    return [atom for atom in axis.atoms if mesh.sizes[atom] > 1][-1]
