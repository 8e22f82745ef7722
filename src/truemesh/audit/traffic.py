"""The bytes that a rank sends in a step, if collectives run as rings."""

import math
from collections import Counter
from typing import NamedTuple

from truemesh.audit.trace import Trace
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.parallel.fsdp2 import gathered_apart, uses_fsdp2
from truemesh.parallel.partition import ranks_of_stages
from truemesh.parallel.shard import Cut
from truemesh.spmd import Axis, Mesh, R
from truemesh.spmd.mesh import axis_of
from truemesh.state.gradients import sum_over_tp
from truemesh.train.balance import Balancer
from truemesh.train.hardware import dtype_of
from truemesh.train.recipe import Recipe

# What these send grows with the units that the trace leaves out.
_OVER_ALL_UNITS = (sum_over_tp.__qualname__, Balancer.finish_step.__qualname__)
# The bytes that go into a collective, by its kind, axis, times a step and purpose.
Sizes = Counter[tuple[str, Axis, int, str]]


class Transfer(NamedTuple):
    kind: str
    axis: str
    # What one rank sends in all of them together.
    bytes: int
    times: int
    where: str


def transfers(trace: Trace, recipe: Recipe, model: Model, mesh: Mesh) -> list[Transfer]:
    """Of the pipeline rank that sends the most. `model` is whole, and built on `mesh`.

    The trace has one micro-batch and one unit of each kind.
    """
    passes = recipe.train.batch // mesh.dp.size // (recipe.train.micro_batch or 1)
    ranks = ranks_of_stages(recipe.mesh.schedule, mesh.pp.size) if mesh.pp.size > 1 else [0]
    of_ranks = []
    for rank in range(mesh.pp.size):
        own = [index for index, each in enumerate(ranks) if each == rank]
        part = Model({name: model.units[name] for index in own for name in trace.stages[index]}, model.vocab_size)
        sends = sum(0 <= other < len(ranks) and other not in own for index in own for other in (index - 1, index + 1))
        sizes = _of_parameters(part, mesh, recipe, passes) + _of_the_whole(model, part, mesh, recipe)
        sizes["send", mesh.pp, sends * passes, "the stream and its gradient, between stages"] = trace.crossing_bytes
        listed = (
            Transfer(kind, _mesh_key(axis, mesh), sent * count, count, where)
            for (kind, axis, count, where), size in sizes.items()
            if (sent := _sent(kind, axis, size))
        )
        of_ranks.append([*_traced(trace, recipe, part, mesh, passes), *listed])
    return max(of_ranks, key=lambda each: sum(transfer.bytes for transfer in each))


def _traced(trace: Trace, recipe: Recipe, part: Model, mesh: Mesh, passes: int) -> list[Transfer]:
    held = Counter(map(trace.kind_of, part.units))
    found: Counter[tuple[str, str, int, str]] = Counter()
    for kind, axis, shape, dtype, site in trace.checker.collectives:
        function = site.frames[0].function if site.frames else ""
        if function in _OVER_ALL_UNITS or (
            function.startswith("Leg.") and not _goes_in_each_pass(axis, recipe, passes)
        ):
            continue  # counted from the declarations
        outside = passes if function.startswith("Leg.") else 1  # a tied weight is gathered before the first unit
        module = site.module.partition(" ")[0]
        times = next((held[unit] * passes for unit in trace.repeats if f"{module}.".startswith(f"{unit}.")), outside)
        where = f"{site.stage} of {module}" if module else str(site)
        found[kind, _mesh_key(axis, mesh), _sent(kind, axis, math.prod(shape) * dtype.itemsize), where] += times
    return [Transfer(kind, axis, size * count, count, where) for (kind, axis, size, where), count in (+found).items()]


def _goes_in_each_pass(axis: Axis, recipe: Recipe, passes: int) -> bool:
    """Whether the graph engine's traffic over `axis` is part of each pass, as the trace has it."""
    train = recipe.train
    return train.weights == "graph" and not train.hold_weights and (passes == 1 or axis.name != "dp_replicate")


def _of_parameters(part: Model, mesh: Mesh, recipe: Recipe, passes: int) -> Sizes:
    dtype = dtype_of(recipe.train)
    narrow, wide = dtype.itemsize, sum_dtype(dtype).itemsize
    # A pipeline stage keeps its weights, and sums their gradients, through the whole step.
    regathered = {parameter for unit in gathered_apart(part) for parameter in unit.parameters() if mesh.pp.size == 1}
    times = passes if mesh.pp.size == 1 else 1
    sizes: Sizes = Counter()
    for name, (declaration, _) in part.declared().items():
        parameter, (axis, _, shape) = part.get_parameter(name), Cut.of(declaration, mesh)
        weights, grads = math.prod(shape) * narrow, math.prod(shape) * wide * parameter.requires_grad
        if declaration.tp is R:
            sizes["all-reduce", declaration.tp_axis(mesh), 1, "gradients of the parameters that are R"] += grads
        if uses_fsdp2(declaration, mesh, recipe.train.weights):
            whose, again = "experts' " * declaration.per_expert, weights * (parameter in regathered)
            sizes["all-gather", axis, times, f"{whose}weights, for the forward (FSDP2)"] += weights
            sizes["all-gather", axis, times, f"{whose}weights, for the backward (FSDP2)"] += again
            sizes["reduce-scatter", axis, times, f"{whose}gradients (FSDP2)"] += grads * axis.size
            sizes["all-reduce", mesh.dp_replicate, 1, "gradients (FSDP2)"] += grads
            continue
        if not _goes_in_each_pass(axis, recipe, passes):
            sizes["all-gather", axis, 1, "weights, for the whole step"] += weights
            sizes["reduce-scatter", axis, 1, "gradients of the whole step"] += grads * axis.size
        if not _goes_in_each_pass(mesh.dp_replicate, recipe, passes):
            sizes["all-reduce", mesh.dp_replicate, 1, "gradients of the whole step"] += grads
    return sizes


def _of_the_whole(model: Model, part: Model, mesh: Mesh, recipe: Recipe) -> Sizes:
    sizes: Sizes = Counter()
    for axis in (mesh.tp, mesh.dp_cp, mesh.pp):
        sizes["all-reduce", axis, 1, "the routers' counts"] = sum(8 * (router.experts + 1) for router in model.routers)
    elsewhere = {
        parameter for name, unit in model.units.items() if name not in part.units for parameter in unit.parameters()
    }
    wide = sum_dtype(dtype_of(recipe.train)).itemsize
    for name, (declaration, _) in part.declared().items():
        if part.get_parameter(name) in elsewhere:
            sizes["send", mesh.pp, 1, "tied weights, or their gradient"] += (
                math.prod(Cut.of(declaration, mesh).shape) * wide
            )
    return sizes


def _sent(kind: str, axis: Axis, size: int) -> int:
    """For an input of `size` bytes."""
    if kind == "send":
        return size
    others = axis.size - 1
    return size * others if kind == "all-gather" else size * others * (2 if kind == "all-reduce" else 1) // axis.size


def _mesh_key(axis: Axis, mesh: Mesh) -> str:
    """An axis that is no key of [mesh] is booked to dp_shard if it covers that, else to its innermost key."""
    keys = [axis_of(atom) for atom in axis.atoms if mesh.atoms[atom] > 1]
    return "ep" if axis.name == "ep" else "dp_shard" if "dp_shard" in keys else keys[-1]
