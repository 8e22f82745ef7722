"""The weight engines, which hold each rank's shards and hand the layers whole weights in the compute dtype."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard as Placement

from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.layers.parameter import Declaration, Layer
from truemesh.parallel.shard import Cut, Shard
from truemesh.spmd import Axis, I, Mesh, P, R, S, redistribute


def shard_weights(model: Model, mesh: Mesh, dtype: torch.dtype, engine: str) -> dict[str, Shard]:
    """Give this rank its shards, all zero. After a backward their gradients are summed over the data ranks."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    declared = model.declared()
    plain = [name for name, entry in declared.items() if not uses_fsdp2(entry.declaration, mesh, engine)]
    _apply_graph(model, mesh, dtype, plain)
    if len(plain) < len(declared):
        model.to(sum_dtype(dtype))
        _apply_fsdp2(model, mesh, dtype, {parameter for parameter in model.parameters() if not parameter.is_meta})
        model.to_empty(device=mesh.device, recurse=True)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        kept = sum_dtype(dtype) if buffer.is_floating_point() else buffer.dtype
        setattr(model.get_submodule(owner), attribute, buffer.to(mesh.device, kept))
    parameters, declared = dict(model.named_parameters()), model.declared()
    return {name: Shard(entry.declaration, parameters[name], mesh) for name, entry in declared.items()}


def sum_replicas_in_next_backward(model: Model, wanted: bool) -> None:
    """Lets FSDP2 keep its sum over dp_replicate for a step's last micro-batch."""
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(wanted)


def gathered_apart(model: Model) -> list[nn.Module]:
    """The units that FSDP2 gathers one by one. Those that share a weight are held through the whole pass instead."""
    users = Counter(id(parameter) for unit in model.units.values() for parameter in unit.parameters())
    return [unit for unit in model.units.values() if all(users[id(p)] == 1 for p in unit.parameters())]


def uses_fsdp2(declaration: Declaration, mesh: Mesh, engine: str) -> bool:
    """Where no two data ranks share a parameter there is nothing to gather, and FSDP2 would only add copies."""
    return engine == "fsdp2" and mesh.dp_replicate.size * Cut.of(declaration, mesh).axis.size > 1


def _apply_fsdp2(model: Model, mesh: Mesh, dtype: torch.dtype, ignored: set[nn.Parameter]) -> None:
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=sum_dtype(dtype), cast_forward_inputs=False)
    replicas = ["dp_replicate"] * (mesh.dp_replicate.size > 1)
    declared = model.declared()
    cuts = {parameter: Cut.of(declared[name].declaration, mesh) for name, parameter in model.named_parameters()}
    device_mesh = functools.cache(lambda axis: mesh.device_mesh(*replicas, axis))

    def shard(module: nn.Module, axis: str, but: set[nn.Parameter]) -> Any:
        sharded: Any = fully_shard(
            module,
            mesh=device_mesh(axis),
            mp_policy=policy,
            shard_placement_fn=lambda parameter: Placement(cuts[parameter].dim),
            ignored_params=but,
            # A pipeline stage keeps its weights through all of a step's micro-batches.
            reshard_after_forward=False if mesh.pp.size > 1 else None,
        )
        # The loss is already divided by the step's targets, so gradients are summed and not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        return sharded

    gathers = []
    for unit in gathered_apart(model):
        apart = [
            layer for layer in unit.modules() if _has_own_ranks(layer, mesh) and ignored.isdisjoint(layer.parameters())
        ]
        inner = [shard(_ExpertsOf.wrap(unit, apart), "expert_shard", ignored)] if apart else []
        gathers.append([shard(unit, "shard", ignored.union(*(each.parameters() for each in inner))), *inner])
    shard(model, "shard", ignored)
    if mesh.ep.size > 1:
        # Dispatch makes the host wait for the device, so it never runs ahead far enough to start the next gather.
        for earlier, later in itertools.pairwise(gathers):
            earlier[0].set_modules_to_forward_prefetch(later)
            later[0].set_modules_to_backward_prefetch(earlier)


def _has_own_ranks(layer: nn.Module, mesh: Mesh) -> bool:
    per_expert = isinstance(layer, Layer) and any(entry.per_expert for entry in layer.declarations.values())
    return per_expert and mesh.expert_shard.size != mesh.shard.size


class _ExpertsOf(nn.Module):
    """Holds a unit's experts for FSDP2 around all of its forward: hooks on them would break a compiled block."""

    def __init__(self, layers: list[nn.Module], inner: Callable[..., Tensor]) -> None:
        super().__init__()
        self.layers, self.inner = nn.ModuleList(layers), inner

    @classmethod
    def wrap(cls, unit: nn.Module, layers: list[nn.Module]) -> "_ExpertsOf":
        # Added last, so that the parameters keep their first names.
        unit.experts_for_fsdp2 = holder = cls(layers, unit.forward)
        unit.forward = holder.__call__
        return holder

    def forward(self, *args: Any) -> Tensor:
        return self.inner(*args)


def _apply_graph(model: Model, mesh: Mesh, dtype: torch.dtype, names: list[str]) -> None:
    declared, getters = model.declared(), defaultdict(list)
    for name in names:
        declaration, holders = declared[name]
        shard = torch.zeros(Cut.of(declaration, mesh).shape, dtype=sum_dtype(dtype), device=mesh.device)
        parameter = nn.Parameter(shard, requires_grad=model.get_parameter(name).requires_grad)
        for _, holder, attribute in holders:
            holder.register_parameter(attribute, parameter)
            getters[holder].append((attribute, Cut.of(declaration, mesh), declaration.local_shape(mesh)[0]))
    if mesh.dp_cp.size > 1 or dtype != sum_dtype(dtype):
        for layer, own in getters.items():
            base: type = type(layer)
            layer.__class__ = _gathering_class(base, tuple(own), dtype)


@functools.cache
def _gathering_class(base: type, parameters: tuple[tuple[str, Cut, int], ...], dtype: torch.dtype) -> type:
    """One class for equal layers, or the compiler would see each block as new code."""
    properties = {name: _gathering_property(name, cut, rows, dtype) for name, cut, rows in parameters}
    return type(base.__name__, (base,), properties)


def _gathering_property(name: str, cut: Cut, rows: int, dtype: torch.dtype) -> property:
    axis, dim = cut.axis, cut.dim
    return property(lambda layer: _Gather.apply(layer._parameters[name], layer.mesh, axis, dim, rows, dtype))


class _Gather(torch.autograd.Function):
    """One function and not a chain of casts and gathers: weights travel in the compute dtype, gradients in float32."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, mesh: Mesh, axis: Axis, dim: int, rows: int, dtype: torch.dtype) -> Tensor:
        ctx.mesh, ctx.axis, ctx.dim, ctx.dtype = mesh, axis, dim, shard.dtype
        copy = redistribute(shard.to(dtype), mesh.dp_replicate, I, R)
        gathered = redistribute(copy, axis, S(dim), R)
        ctx.padded_rows = len(gathered)
        return _resized(gathered, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mesh = ctx.mesh
        grad = redistribute(_resized(grad.to(ctx.dtype), ctx.padded_rows), ctx.axis, P, S(ctx.dim))
        return redistribute(grad, mesh.dp_replicate, P, I), None, None, None, None, None


def _resized(weight: Tensor, rows: int) -> Tensor:
    """Add or drop the padding of a cut. It lies within a declared slice, which the dimension in front stands for."""
    if rows == len(weight):
        return weight
    padding = (0, 0) * (weight.ndim - 1) + (0, rows - len(weight))
    return F.pad(weight.reshape(1, *weight.shape), padding).flatten(0, 1)
