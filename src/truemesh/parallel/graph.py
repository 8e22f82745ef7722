"""The weight engine whose gathers are ordinary differentiable ops, which the checker and the compiler can read."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Declared, Model
from truemesh.parallel.shard import Cut
from truemesh.spmd import Axis, I, Mesh, P, R, S, compat, redistribute
from truemesh.spmd.types import Sharding

_NOBODY = Axis("none", 1, 0, ())
# Elements.
_SMALL_SHARD = 1 << 17
# How to make again each gathered weight that is in memory.
_REGATHER: weakref.WeakKeyDictionary[Any, Callable[[], Tensor]] = weakref.WeakKeyDictionary()


class GraphOptions(NamedTuple):
    # Gather the weights and reduce their gradients once a step, and not once a pass.
    holds: bool = False
    # A step has several passes.
    accumulates: bool = False
    # The blocks are recomputed, which gathers their weights again anyway.
    recomputes: bool = False

    def once_a_step(self, over_replicas: bool) -> bool:
        """Whether traffic over dp_replicate, or else over the ranks that share out a weight, is outside the passes."""
        return self.holds or (over_replicas and self.accumulates)


class Leg(NamedTuple):
    """All or part of the way from a shard to a layer. Weights travel in `dtype`, and gradients in float32."""

    replicas: Axis
    axis: Axis
    dim: int
    # The length of dimension 0 once gathered, and then without the padding of the cut.
    padded_rows: int
    rows: int
    dtype: torch.dtype

    def gather(self, values: Tensor) -> Tensor:
        copy = redistribute(values.to(self.dtype), self.replicas, I, R)
        return _resized(redistribute(copy, self.axis, S(self.dim), R), self.rows).contiguous()

    def reduce(self, grad: Tensor) -> Tensor:
        grad = redistribute(_resized(grad.to(sum_dtype(self.dtype)), self.padded_rows), self.axis, P, S(self.dim))
        return redistribute(grad, self.replicas, P, I)


class Gathered:
    """One parameter. Its way to the layers has a leg that is gone in each pass, and may have one for the whole step."""

    def __init__(
        self, entry: Declared, shard: nn.Parameter, mesh: Mesh, dtype: torch.dtype, options: GraphOptions
    ) -> None:
        cut, local = Cut.of(entry.declaration, mesh), entry.declaration.local_shape(mesh)
        self.shard, self.holders = shard, [holder[1:] for holder in entry.holders]
        padded_rows = cut.shape[0] * (cut.axis.size if cut.dim == 0 else 1)
        self.whole_way = Leg(mesh.dp_replicate, cut.axis, cut.dim, padded_rows, local[0], dtype)
        self.legs: tuple[Leg, Leg | None] | None = None
        self.sink_types: dict[Axis, Sharding] = {**entry.declaration.types(mesh), mesh.dp_replicate: R}
        if options.holds:
            self.legs = self.whole_way, None
            self.sink_types[cut.axis] = R
        elif options.once_a_step(over_replicas=True) and mesh.dp_replicate.size > 1:
            to_replicas = Leg(mesh.dp_replicate, _NOBODY, 0, len(shard), len(shard), shard.dtype)
            self.legs = to_replicas, self.whole_way._replace(replicas=_NOBODY)
            self.sink_types[cut.axis] = S(cut.dim)
        # Takes the shard's place during a step, to add up the passes' gradients in float32. It has no memory.
        # A split backward runs no hooks, so in a pipeline autograd casts each gradient and then adds it.
        by_hook = options.holds and shard.requires_grad and dtype != shard.dtype and mesh.pp.size == 1
        sink = shard.new_zeros((), dtype=dtype if by_hook else None).expand(local if options.holds else cut.shape)
        self.sink = nn.Parameter(sink, shard.requires_grad)
        self.summed: Tensor | None = None
        if by_hook:
            self.sink.register_post_accumulate_grad_hook(functools.partial(Gathered._add_gradient, weakref.proxy(self)))
        self.frees = (cut.axis.size > 1 or dtype.itemsize > shard.dtype.itemsize) and not options.holds
        self.of_step: Tensor | None = None
        self.of_pass: Tensor | None = None

    def begin_step(self, values: Tensor) -> None:
        self.of_step = values
        self._put_in_layers(self.sink)

    def end_step(self) -> Tensor | None:
        """Returns the sum of the passes' gradients."""
        self._put_in_layers(self.shard)
        grad = self.gradient()
        self.of_step = self.summed = self.sink.grad = None
        return grad

    def gradient(self) -> Tensor | None:
        """Of the passes so far."""
        return self.sink.grad if self.summed is None else self.summed

    def _add_gradient(self, sink: Any) -> None:
        """Casts and adds in one pass over memory."""
        grad, sink.grad = sink.grad, None
        self.summed = grad.to(self.shard.dtype) if self.summed is None else self.summed.add_(grad)

    def weight(self) -> Tensor:
        if self.of_pass is not None:
            return self.of_pass
        if self.legs and self.of_step is not None:
            leaf, values, leg = self.sink, self.of_step, self.legs[1]
        else:
            leaf, values, leg = self.shard, self.shard.detach(), self.whole_way
        if self.frees and torch.compiler.is_compiling():
            return checkpoint(_gather, leaf, values, leg, use_reentrant=False)
        weight = _gather(leaf, values, leg)
        if self.frees and leg:
            _REGATHER[weight.untyped_storage()] = functools.partial(leg.gather, values)
        return weight

    def _put_in_layers(self, parameter: nn.Parameter) -> None:
        """A split backward looks there for what to take gradients of."""
        for layer, attribute in self.holders:
            layer._parameters[attribute] = parameter


def begin_step(weights: Iterable[Gathered]) -> None:
    for leg, bundle in _bundles(weights):
        shards = [weight.shard.detach() for weight in bundle]
        for weight, values in zip(bundle, _together(Leg.gather, leg, shards), strict=True):
            weight.begin_step(values)


def end_step(weights: Iterable[Gathered]) -> None:
    for leg, bundle in _bundles(weights):
        grads = {weight: grad for weight in bundle if (grad := weight.end_step()) is not None}
        for weight, grad in zip(grads, _together(Leg.reduce, leg, list(grads.values())), strict=True):
            weight.shard.grad = grad.contiguous()


def _bundles(weights: Iterable[Gathered]) -> list[tuple[Leg, list[Gathered]]]:
    """Those that go a leg once a step. Small ones that are alike travel together, since their time is all waiting."""
    bundles: dict[object, tuple[Leg, list[Gathered]]] = {}
    for weight in weights:
        if weight.legs:
            leg, shard = weight.legs[0], weight.shard
            is_small = shard.numel() <= _SMALL_SHARD and leg.rows == leg.padded_rows
            key = (leg, shard.shape, *weight.sink_types.items()) if is_small else weight
            bundles.setdefault(key, (leg, []))[1].append(weight)
    return list(bundles.values())


def _together(go: Callable[[Leg, Tensor], Tensor], leg: Leg, tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) < 2:
        return [go(leg, tensor) for tensor in tensors]
    stacked = leg._replace(dim=leg.dim + 1, padded_rows=len(tensors), rows=len(tensors))
    return [tensor.clone() for tensor in go(stacked, torch.stack(tensors)).unbind()]


def apply_graph(
    model: Model, mesh: Mesh, dtype: torch.dtype, names: list[str], options: GraphOptions
) -> dict[str, Gathered]:
    """Give the named parameters their shards. Returns those that a layer cannot use as they are."""
    declared, gathered, of_layers = model.declared(), {}, defaultdict[Any, dict[str, Gathered]](dict)
    in_blocks, shared = {layer for block in model.blocks for layer in block.modules()}, []
    for name in names:
        declaration, holders = entry = declared[name]
        cut = Cut.of(declaration, mesh)
        like = model.get_parameter(name)
        shard = nn.Parameter(torch.zeros(cut.shape, dtype=like.dtype, device=mesh.device), like.requires_grad)
        for _, layer, attribute in holders:
            layer.register_parameter(attribute, shard)
        if mesh.dp_replicate.size == cut.axis.size == 1 and dtype == shard.dtype:
            continue
        gathered[name] = weight = Gathered(entry, shard, mesh, dtype, options)
        in_a_block = any(layer in in_blocks for layer, _ in weight.holders)
        if options.recomputes and in_a_block:
            weight.frees = False
        elif len(holders) > 1 and not in_a_block:
            weight.frees = False
            shared.append(weight)
        for layer, attribute in weight.holders:
            of_layers[layer][attribute] = weight
    for layer, own in of_layers.items():
        base: type = type(layer)
        layer.gathered, layer.__class__ = own, _gathering_class(base, tuple(own))
    if gathered:
        model.forward = _one_pass(model.forward, shared, any(weight.frees for weight in gathered.values()))  # type: ignore[method-assign]
    return gathered


@functools.cache
def _gathering_class(base: type, names: tuple[str, ...]) -> type:
    """One class for equal layers, or the compiler would see each block as new code."""
    return type(base.__name__, (base,), {name: _gathering_property(name) for name in names})


def _gathering_property(name: str) -> property:
    return property(lambda layer: layer.gathered[name].weight())


def _one_pass(forward: Callable[..., Tensor], shared: list[Gathered], frees: bool) -> Callable[..., Tensor]:
    """A tied weight is gathered once for all its users, so their gradients are added before they are reduced."""

    def one_pass(*args: Any) -> Tensor:
        for weight in shared:
            weight.of_pass = weight.weight()
        if frees and not torch.compiler.is_compiling():
            with saved_tensors_hooks(_forget_weights, lambda remake: remake()):
                y = forward(*args)
        else:
            y = forward(*args)
        for weight in shared:
            weight.of_pass = None
        return y

    return one_pass


def _forget_weights(saved: Tensor) -> Callable[[], Tensor]:
    """What autograd keeps in place of `saved`. Of a gathered weight, as it is or transposed, only how to make it."""
    storage, shape = saved.untyped_storage(), saved.shape
    if (regather := _REGATHER.get(storage)) and saved.numel() * saved.element_size() == storage.nbytes():
        if saved.is_contiguous():
            return lambda: regather().view(shape)
        if saved.ndim == 2 and saved.T.is_contiguous():
            return lambda: regather().view(shape[::-1]).T
    # Detached, or a result that is saved by its own op would never be freed.
    kept, version = saved.detach(), compat.version_of(saved)

    def unchanged() -> Tensor:
        # Under hooks, autograd does not look for this itself.
        if compat.version_of(kept) != version:
            raise RuntimeError(f"A tensor of shape {tuple(shape)} that the backward needs was changed in place.")
        return kept

    return unchanged


def _gather(leaf: Any, values: Tensor, leg: Leg | None) -> Tensor:
    return _Gather.apply(leaf, values, leg)


class _Gather(torch.autograd.Function):
    """Gathers `values` unless they are held whole, and gives their gradient to `leaf`."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, values: Tensor, leg: Leg | None) -> Tensor:
        ctx.leg = leg
        weight = leg.gather(values) if leg else values
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.leg.reduce(grad) if ctx.leg else grad, None, None


def _resized(weight: Tensor, rows: int) -> Tensor:
    """Add or drop the padding of a cut. It lies within a declared slice, which the dimension in front stands for."""
    if rows == len(weight):
        return weight
    padding = (0, 0) * (weight.ndim - 1) + (0, rows - len(weight))
    return F.pad(weight.reshape(1, *weight.shape), padding).flatten(0, 1)
