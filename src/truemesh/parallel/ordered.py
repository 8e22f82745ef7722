"""The `graph` engine of a reproducible run, which adds the micro-batches' gradients in one order on every mesh.

Data rank r of N has the micro-batches r, N + r, 2N + r and so on. In place of a reduce-scatter, each rank sends a part
of its gradient to every data rank, which adds the N that it gets to its sum one after another. So every element is
((g0 + g1) + g2) + ..., as on one device.
"""

import functools
import math
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truemesh import _torch
from truemesh.errors import RunError
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Declared, Model
from truemesh.layers.parameter import share
from truemesh.layers.stacked import StackedExperts
from truemesh.parallel.graph import Gathered, GatherPlan, GraphWeights
from truemesh.parallel.options import Options
from truemesh.parallel.shard import NOBODY, Cut
from truemesh.spmd import Mesh, R, S, redistribute
from truemesh.spmd.mesh import group_of

# Gradients travel together until they are so many elements. A CPU's then stay in its cache.
_CPU_BUCKET, _GPU_BUCKET = 1 << 20, 1 << 26


def bucket_elements(device_type: str) -> int:
    return _CPU_BUCKET if device_type == "cpu" else _GPU_BUCKET


class _OnlyGathers(GatherPlan):
    def reduce(self, grad: Tensor) -> Tensor:
        return grad


class GatheredUse(Gathered):
    """One layer's use of a parameter. Each micro-batch's gradient lands whole in a sink, which has no memory."""

    def __init__(self, entry: Declared, shard: nn.Parameter, mesh: Mesh, options: Options) -> None:
        super().__init__(entry, shard, mesh, options)
        self.cut, way = Cut.of(entry.declaration, mesh), self.whole_way._replace(replicas=NOBODY)
        self.once = way if options.holds_weights else GatherPlan(NOBODY, NOBODY, 0, len(shard), len(shard), shard.dtype)
        self.each_time = None if options.holds_weights else _OnlyGathers(*way)
        # An expert works for a micro-batch of each rank of ep.
        senders = mesh.ep.size if entry.declaration.per_expert else 1
        like = shard.new_zeros((), dtype=options.dtype).expand(entry.declaration.local_shape(mesh))
        self.sinks = [nn.Parameter(like, shard.requires_grad) for _ in range(senders)]
        self.sink = self.sinks[0]


class _Place(NamedTuple):
    """Of a weight's part in a bucket."""

    weight: GatheredUse
    span: slice


class _Bucket:
    """Weights whose gradients travel together. A data rank sums one part of each: its replica's share of its shard."""

    def __init__(self, weights: list[GatheredUse], mesh: Mesh, dtype: torch.dtype) -> None:
        self.mesh, self.dtype, self.senders = mesh, dtype, len(weights[0].sinks)
        self.places: list[_Place] = []
        self.size = 0
        for weight in weights:
            start, self.size = self.size, self.size + share(weight.shard.numel(), mesh.dp_replicate.size)
            self.places.append(_Place(weight, slice(start, self.size)))
        # ep is the innermost part of the data ranks, and only those at the same place in it have the same experts.
        are_peers = [rank % self.senders == mesh.dp.rank % self.senders for rank in range(mesh.dp.size)]
        self.counts, self.peers = [self.senders * is_peer for is_peer in are_peers], sum(are_peers)
        self.clear()

    def clear(self) -> None:
        self.total: Tensor | None = None
        # [dp_replicate, the ranks of the cut, senders, size], and the places and senders that it has so far.
        self.outgoing: Tensor | None = None
        self.landed: set[tuple[int, int]] = set()
        # The places that any micro-batch has had a gradient for.
        self.used: set[int] = set()

    @property
    def is_full(self) -> bool:
        return len(self.landed) == len(self.places) * self.senders

    def land(self, place: int, sender: int, grad: Tensor) -> None:
        if (place, sender) in self.landed:
            raise RunError(
                "train.reproducible needs one backward for each micro-batch, and a weight has had two. "
                "Give torch.utils.checkpoint use_reentrant=False."
            )
        self.landed.add((place, sender))
        self.used.add(place)
        weight, span = self.places[place]
        if self.mesh.dp.size == 1:
            self._total()[span].add_(grad.flatten())
            return
        if self.outgoing is None:
            self.outgoing = grad.new_empty(self.mesh.dp_replicate.size, weight.cut.axis.size, self.senders, self.size)
        self.outgoing[:, :, sender, span].copy_(_parts(grad, weight.cut, self.mesh.dp_replicate.size))

    def send(self) -> Tensor | None:
        """Returns the ranks' terms, for `add`. They may still be on their way."""
        outgoing, self.outgoing, landed, self.landed = self.outgoing, None, self.landed, set()
        if outgoing is None:
            return None
        for place, (_, span) in enumerate(self.places):
            for sender in (each for each in range(self.senders) if (place, each) not in landed):
                outgoing[:, :, sender, span].zero_()
        terms = outgoing.flatten(0, 2)
        if self.peers == 1:
            return terms
        return _torch.start_all_to_all(terms, self.counts, self.counts, group_of(self.mesh.dp))

    def add(self, terms: Tensor) -> None:
        total = self._total()
        for term in terms if self.peers == 1 else _torch.wait_for(terms):
            total.add_(term)

    def give_to_shards(self) -> None:
        if self.total is None:
            return
        parts = redistribute(self.total[None], self.mesh.dp_replicate, S(0), R)
        for weight, span in (self.places[place] for place in sorted(self.used)):
            shard = weight.shard
            grad = parts[:, span].flatten()[: shard.numel()].view(shard.shape)
            # A tied weight has a sum for each of its layers, as it must where a pipeline parts them.
            shard.grad = grad if shard.grad is None else shard.grad.add_(grad)

    def _total(self) -> Tensor:
        if self.total is None:
            self.total = torch.zeros(self.size, dtype=sum_dtype(self.dtype), device=self.mesh.device)
        return self.total


class OrderedWeights(GraphWeights):
    def __init__(self, model: Model, mesh: Mesh, options: Options, names: list[str]) -> None:
        super().__init__(model, mesh, options, names)
        # Or a compiled block would be another graph when it is recomputed.
        for packed in self.packed.values():
            packed.frees = self.frees = True
        weights = [each for each in self.gathered.values() if isinstance(each, GatheredUse)]
        # In the order of the backward.
        trained = [weight for weight in reversed(weights) if weight.shard.requires_grad]
        limit = bucket_elements(mesh.device.type)
        self.buckets = [_Bucket(group, mesh, options.dtype) for group in _grouped(trained, limit)]
        for bucket in self.buckets:
            for place, (weight, _) in enumerate(bucket.places):
                for sender, sink in enumerate(weight.sinks):
                    hook = functools.partial(OrderedWeights._land, weakref.proxy(self), bucket, place, sender)
                    sink.register_post_accumulate_grad_hook(hook)
        for experts in (layer for layer in model.modules() if isinstance(layer, StackedExperts)):
            own = [weight for weight in weights if weight.holders[0][0] in set(experts.modules())]
            experts.announce_sender = functools.partial(_use_sinks, own)
        self.unsent, self.in_flight = deque(self.buckets), deque[tuple[_Bucket, Tensor]]()

    def uses_of(
        self, name: str, entry: Declared, shard: nn.Parameter, mesh: Mesh, options: Options
    ) -> dict[str, Gathered]:
        return {
            holder[0]: GatheredUse(entry._replace(holders=[holder]), shard, mesh, options) for holder in entry.holders
        }

    def finish_micro_batch(self) -> None:
        while self.unsent:
            self._send_next()
        self.unsent.extend(self.buckets)

    def reduce_gradients(self) -> None:
        self._add_all_but(0)
        for bucket in reversed(self.buckets):
            bucket.give_to_shards()
            bucket.clear()

    def release(self) -> None:
        super().release()
        self.unsent, self.in_flight = deque(self.buckets), deque()
        for bucket in self.buckets:
            bucket.clear()

    def _land(self, bucket: _Bucket, place: int, sender: int, sink: Any) -> None:
        grad, sink.grad = sink.grad, None
        bucket.land(place, sender, grad)
        # All ranks send them in one order, whatever that of their backwards.
        while self.unsent and self.unsent[0].is_full:
            self._send_next()

    def _send_next(self) -> None:
        bucket = self.unsent.popleft()
        if (terms := bucket.send()) is not None:
            self.in_flight.append((bucket, terms))
            self._add_all_but(1)  # which travels while the backward goes on

    def _add_all_but(self, count: int) -> None:
        while len(self.in_flight) > count:
            _Bucket.add(*self.in_flight.popleft())


def _use_sinks(weights: list[GatheredUse], sender: int) -> None:
    for weight in weights:
        weight.sink = weight.sinks[sender]


def _grouped(weights: Iterable[GatheredUse], limit: int) -> list[list[GatheredUse]]:
    """Those that go to the same ranks, in the order of each group's last."""
    groups: list[list[GatheredUse]] = []
    filling: dict[int, list[GatheredUse]] = {}
    for weight in weights:
        group = [*filling.pop(len(weight.sinks), []), weight]
        if sum(each.sink.numel() * len(each.sinks) for each in group) < limit:
            filling[len(weight.sinks)] = group
        else:
            groups.append(group)
    return [*groups, *filling.values()]


def _parts(grad: Tensor, cut: Cut, replicas: int) -> Tensor:
    """[replicas, the ranks of the cut, elements], with zeros as padding."""
    axis, dim, shape = cut
    if missing := shape[dim] * axis.size - grad.shape[dim]:
        grad = F.pad(grad, (0, 0) * (grad.ndim - 1 - dim) + (0, missing))
    shards = grad.unflatten(dim, (axis.size, shape[dim])).movedim(dim, 0).flatten(1)
    if missing := -math.prod(shape) % replicas:
        shards = F.pad(shards, (0, missing))
    return shards.unflatten(1, (replicas, -1)).transpose(0, 1)
