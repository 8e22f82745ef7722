"""The bytes that a rank sends in a step, if collectives run as rings."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from truemesh.audit.trace import Trace
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.parallel.shard import Cut
from truemesh.parallel.weights import gathered_apart, uses_fsdp2
from truemesh.spmd import Axis, Mesh, R
from truemesh.spmd.mesh import axis_of
from truemesh.state.gradients import sum_over_tp
from truemesh.train.balance import Balancer
from truemesh.train.recipe import Recipe

# What these send grows with the units that the trace leaves out.
_OVER_ALL_UNITS = (sum_over_tp.__qualname__, Balancer.finish_step.__qualname__)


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
        if function in _OVER_ALL_UNITS or (fsdp2 and function.startswith("_Gather.")):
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
    return [*listed, *_of_parameters(model, mesh, recipe, passes)]


def _of_parameters(model: Model, mesh: Mesh, recipe: Recipe, passes: int) -> Iterator[Transfer]:
    dtype = getattr(torch, recipe.train.dtype or "float32")
    narrow, wide = dtype.itemsize, sum_dtype(dtype).itemsize
    regathered = {parameter for unit in gathered_apart(model) for parameter in unit.parameters()}
    sizes: Counter[tuple[str, Axis, int, str]] = Counter()
    for name, (declaration, _) in model.declared().items():
        parameter, (axis, _, shape) = model.get_parameter(name), Cut.of(declaration, mesh)
        weights, grads = math.prod(shape) * narrow, math.prod(shape) * wide * parameter.requires_grad
        if declaration.tp is R:
            sizes["all-reduce", declaration.tp_axis(mesh), 1, "gradients of the parameters that are R"] += grads
        if uses_fsdp2(declaration, mesh, recipe.train.weights):
            whose = "experts' " * declaration.per_expert
            sizes["all-gather", axis, passes, f"{whose}weights, for the forward (FSDP2)"] += weights
            sizes["all-gather", axis, passes, f"{whose}weights, for the backward (FSDP2)"] += weights * (
                parameter in regathered
            )
            sizes["reduce-scatter", axis, passes, f"{whose}gradients (FSDP2)"] += grads * axis.size
            sizes["all-reduce", mesh.dp_replicate, 1, "gradients (FSDP2)"] += grads
    for axis in (mesh.tp, mesh.dp):
        sizes["all-reduce", axis, 1, "the routers' counts"] = sum(8 * (router.experts + 1) for router in model.routers)
    for (kind, axis, count, where), size in sizes.items():
        if sent := _sent(kind, axis, size):
            yield Transfer(kind, _mesh_key(axis, mesh), sent * count, count, where)


def _sent(kind: str, axis: Axis, size: int) -> int:
    """For an input of `size` bytes."""
    others = axis.size - 1
    return size * others if kind == "all-gather" else size * others * (2 if kind == "all-reduce" else 1) // axis.size


def _mesh_key(axis: Axis, mesh: Mesh) -> str:
    """An axis that is no key of [mesh] is booked to the innermost key that it covers."""
    return "ep" if axis.name == "ep" else axis_of([atom for atom in axis.atoms if mesh.atoms[atom] > 1][-1])
