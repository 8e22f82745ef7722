"""The weight engines, which hold each rank's shards and hand the layers whole weights in the compute dtype."""

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.layers.parameter import Layer, share
from truemesh.parallel.shard import Shard
from truemesh.spmd import I, Mesh, P, R, S, redistribute


def shard_weights(model: Model, mesh: Mesh, dtype: torch.dtype, engine: str) -> dict[str, Shard]:
    """Give this rank its shards, all zero. After a backward their gradients are summed over the data ranks."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    # With one data rank there is nothing to gather, and FSDP2 would only add copies.
    if engine == "fsdp2" and mesh.dp.size > 1:
        _apply_fsdp2(model, mesh, dtype)
    else:
        _apply_graph(model, mesh, dtype)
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


def _apply_fsdp2(model: Model, mesh: Mesh, dtype: torch.dtype) -> None:
    model.to(sum_dtype(dtype))
    atoms = ("dp_replicate", "dp_shard") if mesh.dp_replicate.size > 1 else ("dp_shard",)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=sum_dtype(dtype), cast_forward_inputs=False)
    for module in [*gathered_apart(model), model]:
        sharded: Any = fully_shard(module, mesh=mesh.device_mesh(*atoms), mp_policy=policy)
        # The loss is already divided by the step's targets, so gradients are summed and not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    model.to_empty(device=mesh.device, recurse=True)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()


def _apply_graph(model: Model, mesh: Mesh, dtype: torch.dtype) -> None:
    for declaration, holders in model.declared().values():
        rows, *rest = declaration.local_shape(mesh)
        shard = torch.zeros(share(rows, mesh.dp_shard.size), *rest, dtype=sum_dtype(dtype), device=mesh.device)
        parameter = nn.Parameter(shard, requires_grad=model.get_parameter(holders[0][0]).requires_grad)
        for _, holder, attribute in holders:
            holder.register_parameter(attribute, parameter)
    if mesh.dp.size > 1 or dtype != sum_dtype(dtype):
        classes: dict[Any, type] = {}
        for layer in model.modules():
            if isinstance(layer, Layer) and layer.declarations:
                shapes = tuple((name, entry.local_shape(mesh)[0]) for name, entry in layer.declarations.items())
                # One class for equal layers, or the compiler would see each block as new code.
                key = (type(layer), shapes)
                if key not in classes:
                    getters = {name: _gathering_property(name, count, dtype) for name, count in shapes}
                    classes[key] = type(type(layer).__name__, (type(layer),), getters)
                layer.__class__ = classes[key]


def _gathering_property(name: str, rows: int, dtype: torch.dtype) -> property:
    return property(lambda layer: _Gather.apply(layer._parameters[name], layer.mesh, rows, dtype))


class _Gather(torch.autograd.Function):
    """One function and not a chain of casts and gathers: weights travel in the compute dtype, gradients in float32."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, mesh: Mesh, rows: int, dtype: torch.dtype) -> Tensor:
        ctx.mesh, ctx.dtype = mesh, shard.dtype
        copy = redistribute(shard.to(dtype), mesh.dp_replicate, I, R)
        return _resized(redistribute(copy, mesh.dp_shard, S(0), R), rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        mesh, ranks = ctx.mesh, ctx.mesh.dp_shard.size
        grad = redistribute(_resized(grad.to(ctx.dtype), share(len(grad), ranks) * ranks), mesh.dp_shard, P, S(0))
        return redistribute(grad, mesh.dp_replicate, P, I), None, None, None


def _resized(weight: Tensor, rows: int) -> Tensor:
    """Add or drop the padding of dp_shard. It lies within a tp slice, which the dimension in front stands for."""
    if rows == len(weight):
        return weight
    padding = (0, 0) * (weight.ndim - 1) + (0, rows - len(weight))
    return F.pad(weight.reshape(1, *weight.shape), padding).flatten(0, 1)
