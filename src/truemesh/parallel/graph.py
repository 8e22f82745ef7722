"""The weight engine whose gathers are ordinary differentiable ops, which the checker and the compiler can read."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from truemesh import _torch
from truemesh.batch import Batch
from truemesh.devices import is_gpu
from truemesh.kernels.accumulate import add_compiled_
from truemesh.kernels.four_bit import unpack
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.head import Head
from truemesh.layers.model import Declared, Model
from truemesh.parallel.blocks import compiled_units, recomputed_blocks
from truemesh.parallel.options import Options
from truemesh.parallel.packed import lines_of, packed_shape, stored_order
from truemesh.parallel.shard import NOBODY, Cut
from truemesh.spmd import Axis, I, Mesh, P, R, S, redistribute
from truemesh.spmd.types import Sharding

# Elements.
_SMALL_SHARD = 1 << 17
# How to make again each gathered weight that is in memory.
_REGATHER: weakref.WeakKeyDictionary[Any, Callable[[], Tensor]] = weakref.WeakKeyDictionary()
# Of those, the ones that were unpacked.
_UNPACKED: weakref.WeakSet[Any] = weakref.WeakSet()


class GatherPlan(NamedTuple):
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
    """One parameter. Its way to the layers has a part that is gone for each micro-batch, and may have one for all."""

    def __init__(self, entry: Declared, shard: nn.Parameter, mesh: Mesh, options: Options) -> None:
        cut, local = Cut.of(entry.declaration, mesh), entry.declaration.local_shape(mesh)
        self.shard, self.holders = shard, [holder[1:] for holder in entry.holders]
        dtype, holds = options.dtype, options.holds_weights
        padded_rows = cut.shape[0] * (cut.axis.size if cut.dim == 0 else 1)
        self.whole_way = GatherPlan(mesh.dp_replicate, cut.axis, cut.dim, padded_rows, local[0], dtype)
        self.once: GatherPlan | None = None
        self.each_time: GatherPlan | None = None
        self.sink_types: dict[Axis, Sharding] = {**entry.declaration.types(mesh), mesh.dp_replicate: R}
        if holds:
            self.once = self.whole_way
            self.sink_types[cut.axis] = R
        elif options.once_a_step(over_replicas=True) and mesh.dp_replicate.size > 1:
            self.once = GatherPlan(mesh.dp_replicate, NOBODY, 0, len(shard), len(shard), shard.dtype)
            self.each_time = self.whole_way._replace(replicas=NOBODY)
            self.sink_types[cut.axis] = S(cut.dim)
        # Takes the shard's place while weights are held, to add up the gradients in float32. It has no memory.
        # A split backward runs no hooks, so in a pipeline autograd casts each gradient and then adds it.
        by_hook = holds and shard.requires_grad and dtype != shard.dtype and mesh.pp.size == 1
        sink = shard.new_zeros((), dtype=dtype if by_hook else None).expand(local if holds else cut.shape)
        self.sink = nn.Parameter(sink, shard.requires_grad)
        self.summed: Tensor | None = None
        self.add_ = add_compiled_ if options.has_inductor and is_gpu(mesh.device) else Tensor.add_
        if by_hook:
            self.sink.register_post_accumulate_grad_hook(functools.partial(Gathered._add_gradient, weakref.proxy(self)))
        self.frees = (cut.axis.size > 1 or dtype.itemsize > shard.dtype.itemsize) and not holds
        # What has gone the way `once`, and a tied weight that is gathered for one forward.
        self.held: Tensor | None = None
        self.of_forward: Tensor | None = None
        # For many forwards without a backward.
        self.whole: Tensor | None = None

    def hold(self, values: Tensor) -> None:
        self.held = values
        self._put_in_layers(self.sink)

    def release(self) -> Tensor | None:
        """Returns the sum of the micro-batches' gradients."""
        if self.held is not None:
            self._put_in_layers(self.shard)
        grad = self.gradient()
        self.held = self.of_forward = self.whole = self.summed = self.sink.grad = None
        return grad

    def gradient(self) -> Tensor | None:
        """Of the micro-batches so far."""
        return self.sink.grad if self.summed is None else self.summed

    def _add_gradient(self, sink: Any) -> None:
        """Casts and adds in one pass over memory."""
        grad, sink.grad = sink.grad, None
        self.summed = grad.to(self.shard.dtype) if self.summed is None else self.add_(self.summed, grad)

    def weight(self) -> Tensor:
        if self.whole is not None:
            return self.whole
        if self.of_forward is not None:
            return self.of_forward
        if self.held is not None:
            leaf, values, plan = self.sink, self.held, self.each_time
        else:
            leaf, values, plan = self.shard, self.shard.detach(), self.whole_way
        if self.frees and torch.compiler.is_compiling():
            return checkpoint(_gather, leaf, values, plan, use_reentrant=False)
        weight = _gather(leaf, values, plan)
        if self.frees and plan:
            _REGATHER[weight.untyped_storage()] = functools.partial(plan.gather, values)
        return weight

    def _put_in_layers(self, parameter: nn.Parameter) -> None:
        """A split backward looks there for what to take gradients of."""
        for layer, attribute in self.holders:
            layer._parameters[attribute] = parameter


class Packed:
    """One frozen parameter in four bits. Its bytes are gathered, and are unpacked for each use."""

    def __init__(self, entry: Declared, mesh: Mesh, options: Options) -> None:
        declaration = entry.declaration
        cut, shape = Cut.of(declaration, mesh), packed_shape(declaration, mesh)
        assert declaration.packing
        self.shard = nn.Parameter(torch.zeros(shape, dtype=torch.uint8, device=mesh.device), requires_grad=False)
        self.holders = [holder[1:] for holder in entry.holders]
        self.lines, self.transposed = lines_of(declaration, mesh), declaration.packing.transposed
        self.dtype, self.holds, self.frees = options.dtype, options.holds_packed, True
        dim, rows = stored_order(declaration)[cut.dim], declaration.local_shape(mesh)[0]
        self.plan = GatherPlan(NOBODY, cut.axis, dim, rows, rows, torch.uint8)
        # The gathered bytes, and the weight itself while it must not be made again.
        self.held: Tensor | None = None
        self.whole: Tensor | None = None
        if not declaration.packing.is_sharded and len(shape) > 2:  # transformers may read a stack once for each expert
            self.holders[0][0].register_forward_pre_hook(lambda *_: self._keep())
            self.holders[0][0].register_forward_hook(lambda *_: self._drop(), always_call=True)

    def gather(self) -> None:
        self.held = self.plan.gather(self.shard.detach()) if self.holds else None

    def release(self) -> None:
        self.held = self.whole = None

    def weight(self) -> Tensor:
        if self.whole is not None:
            return self.whole
        own, plan = (self.shard.detach(), self.plan) if self.held is None else (self.held, None)
        given = own, plan, self.lines, self.transposed, self.dtype
        if torch.compiler.is_compiling():
            return checkpoint(_unpacked, *given, use_reentrant=False) if self.frees else _unpacked(*given)
        weight = _unpacked(*given)
        _REGATHER[weight.untyped_storage()] = functools.partial(_unpacked, *given)
        _UNPACKED.add(weight.untyped_storage())
        return weight

    def _keep(self) -> None:
        self._before, self.whole = self.whole, self.weight()

    def _drop(self) -> None:
        self.whole = self._before


def _unpacked(own: Tensor, plan: GatherPlan | None, *form: Any) -> Tensor:
    return unpack(plan.gather(own) if plan else own, *form)


class GraphWeights:
    """Gives the named parameters their shards. `gathered` has those that a layer cannot use as they are."""

    def __init__(self, model: Model, mesh: Mesh, options: Options, names: list[str]) -> None:
        self.gathered: dict[str, Gathered] = {}
        self.packed: dict[str, Packed] = {}
        # A tied weight is gathered once for all its users, so their gradients are added before they are reduced.
        self.tied: list[Gathered] = []
        declared, of_layers = model.declared(), defaultdict[Any, dict[str, Gathered | Packed]](dict)
        in_blocks = {layer for block in model.blocks for layer in block.modules()}
        recomputed = {layer for block in recomputed_blocks(model, options) for layer in block.modules()}
        for name in names:
            entry, like = declared[name], model.get_parameter(name)
            if entry.declaration.packing:
                self.packed[name] = packed = Packed(entry, mesh, options)
                entry.hold(packed.shard)
                ((layer, attribute),) = packed.holders
                of_layers[layer][attribute] = packed
                packed.frees = layer not in recomputed
                continue
            cut = Cut.of(entry.declaration, mesh)
            shard = nn.Parameter(torch.zeros(cut.shape, dtype=like.dtype, device=mesh.device), like.requires_grad)
            entry.hold(shard)
            self.gathered |= self.uses_of(name, entry, shard, mesh, options)
        compiled_heads = {
            unit for unit in compiled_units(model, options.compile, mesh.device.type) if isinstance(unit, Head)
        }
        for weight in self.gathered.values():
            in_a_block = any(layer in in_blocks for layer, _ in weight.holders)
            if any(layer in recomputed for layer, _ in weight.holders):  # which gathers it again anyway
                weight.frees = False
            elif len(weight.holders) > 1 and not in_a_block:
                weight.frees = False
                self.tied.append(weight)
            elif any(layer in compiled_heads for layer, _ in weight.holders):
                # The compiler puts off a head's gradients to the backward if this rank first had few picks. It alone
                # would then gather the weight again, and wait for ever.
                weight.frees = False
            for layer, attribute in weight.holders:
                of_layers[layer][attribute] = weight
        # As torch's parametrizations do it: a layer reads `self.weight`, and a property gathers it.
        for layer, own in of_layers.items():
            base: type = type(layer)
            layer.gathered, layer.__class__ = own, _gathering_class(base, tuple(own))
        self.frees = any(weight.frees for weight in self._every())
        self.bundles = _bundles(self.gathered.values())

    def uses_of(
        self, name: str, entry: Declared, shard: nn.Parameter, mesh: Mesh, options: Options
    ) -> Mapping[str, Gathered]:
        """One for all the layers that hold the parameter, or none if they can use the shard as it is."""
        if mesh.dp_replicate.size == Cut.of(entry.declaration, mesh).axis.size == 1 and options.dtype == shard.dtype:
            return {}
        return {name: Gathered(entry, shard, mesh, options)}

    def forward(self, model: Model, batch: Batch, x: Any) -> Any:
        for weight in self.tied:
            weight.of_forward = weight.weight()
        if self.frees and not torch.compiler.is_compiling():
            with saved_tensors_hooks(_forget_weights, lambda remake: remake()):
                y = model(batch, x)
        else:
            y = model(batch, x)
        for weight in self.tied:
            weight.of_forward = None
        return y

    def gather(self) -> None:
        """What is held through all micro-batches."""
        for plan, bundle in self.bundles:
            shards = [weight.shard.detach() for weight in bundle]
            for weight, values in zip(bundle, _together(GatherPlan.gather, plan, shards), strict=True):
                weight.hold(values)
        for packed in self.packed.values():
            packed.gather()

    def keep_whole(self) -> None:
        """After `gather`, and until `release`."""
        for weight in self._every():
            weight.whole = weight.weight().detach()

    def finish_micro_batch(self) -> None:
        """After its backward. Autograd has added up the gradients already."""

    def reduce_gradients(self) -> None:
        for plan, bundle in self.bundles:
            grads = {weight: grad for weight in bundle if (grad := weight.release()) is not None}
            for weight, grad in zip(grads, _together(GatherPlan.reduce, plan, list(grads.values())), strict=True):
                weight.shard.grad = grad.contiguous()

    def release(self) -> None:
        for weight in self._every():
            weight.release()

    def _every(self) -> list[Gathered | Packed]:
        return [*self.gathered.values(), *self.packed.values()]


def _bundles(weights: Iterable[Gathered]) -> list[tuple[GatherPlan, list[Gathered]]]:
    """Those that are held. Small ones that are alike travel together, since their time is all waiting."""
    bundles: dict[object, tuple[GatherPlan, list[Gathered]]] = {}
    for weight in weights:
        if plan := weight.once:
            is_small = weight.shard.numel() <= _SMALL_SHARD and plan.rows == plan.padded_rows
            key = (plan, weight.shard.shape, *weight.sink_types.items()) if is_small else weight
            bundles.setdefault(key, (plan, []))[1].append(weight)
    return list(bundles.values())


def _together(go: Callable[[GatherPlan, Tensor], Tensor], plan: GatherPlan, tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) < 2:
        return [go(plan, tensor) for tensor in tensors]
    stacked = plan._replace(dim=plan.dim + 1, padded_rows=len(tensors), rows=len(tensors))
    return [tensor.clone() for tensor in go(stacked, torch.stack(tensors)).unbind()]


@functools.cache
def _gathering_class(base: type, names: tuple[str, ...]) -> type:
    """One class for equal layers, or the compiler would see each block as new code."""
    return type(base.__name__, (base,), {name: _gathering_property(name) for name in names})


def _gathering_property(name: str) -> property:
    return property(lambda layer: layer.gathered[name].weight())


def _forget_weights(saved: Tensor) -> Callable[[], Tensor]:
    """What autograd keeps in place of `saved`. Of a gathered weight, as it is or transposed, only how to make it."""
    storage, shape = saved.untyped_storage(), saved.shape
    if (regather := _REGATHER.get(storage)) and saved.numel() * saved.element_size() == storage.nbytes():
        if saved.is_contiguous():
            return lambda: regather().view(shape)
        if saved.ndim == 2 and saved.T.is_contiguous():
            return lambda: regather().view(shape[::-1]).T
    if regather and storage in _UNPACKED:  # any view of one, such as an expert's matrix
        view = shape, saved.stride(), saved.storage_offset()
        return lambda: regather().as_strided(*view)
    # Detached, or a result that is saved by its own op would never be freed.
    kept, version = saved.detach(), _torch.version_of(saved)

    def unchanged() -> Tensor:
        # Under hooks, autograd does not look for this itself.
        if _torch.version_of(kept) != version:
            raise RuntimeError(f"A tensor of shape {tuple(shape)} that the backward needs was changed in place.")
        return kept

    return unchanged


def _gather(leaf: Any, values: Tensor, plan: GatherPlan | None) -> Tensor:
    return _Gather.apply(leaf, values, plan)


class _Gather(torch.autograd.Function):
    """Gathers `values` unless they are held whole, and gives their gradient to `leaf`."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, values: Tensor, plan: GatherPlan | None) -> Tensor:
        ctx.plan = plan
        weight = plan.gather(values) if plan else values
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.plan.reduce(grad) if ctx.plan else grad, None, None


def _resized(weight: Tensor, rows: int) -> Tensor:
    """Add or drop the padding of a cut. It lies within a declared slice, which the dimension in front stands for."""
    if rows == len(weight):
        return weight
    padding = (0, 0) * (weight.ndim - 1) + (0, rows - len(weight))
    return F.pad(weight.reshape(1, *weight.shape), padding).flatten(0, 1)
