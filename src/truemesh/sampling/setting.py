"""How one call runs on this model and mesh: with a cache or without, and with the weights held or not."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from truemesh import devices
from truemesh.engine import RankEngine
from truemesh.errors import InputError
from truemesh.kernels.grouped import has_fused_kernel
from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.trials import report_slow_path
from truemesh.layers.head import Head
from truemesh.layers.linear import Linear
from truemesh.layers.parameter import Layer
from truemesh.layers.rope import LongRope
from truemesh.parallel.ranks import highest
from truemesh.sampling.waves import Room
from truemesh.spmd import Axis, Mesh

# Of a rank's memory. The optimizer's state stays, but a step's activations are gone.
FOR_WEIGHTS, FOR_CACHE = 1 / 4, 1 / 8
# Sequences, and tokens of each.
_WORTH_A_COPY = 24
# A stretch costs two steps at the host's pace, and reads up to so many keys in vain. `verify` raises the CPU's.
_CPU_STRETCH, _GPU_STRETCH = 1, 64


class Setting(NamedTuple):
    """The same on every rank, but for `stretch`."""

    has_cache: bool
    holds_weights: bool
    room: Room
    # LongRoPE turns all the keys anew in a text that grows past this length. 0 without it.
    short_context: int
    # The steps of decoding that one CUDA graph serves. 1 without graphs.
    stretch: int

    @classmethod
    def of(cls, engine: RankEngine) -> "Setting":
        mesh, dtype, has_cache = engine.mesh, engine.options.dtype, engine.has_only_known_layers
        if not engine.has_logits:
            raise InputError(
                "The model's last unit is no Head, so there are no logits to choose a token from. "
                "A reward model scores text, and cannot write any."
            )
        sizes = [layer.cache_sizes() for layer in engine.model.modules() if has_cache and isinstance(layer, Layer)]
        shards = [shard for stage in engine.pipeline.stages for shard in stage.weights.shards.values()]
        own = [
            -devices.allowed_memory(mesh.device.type, mesh.size, engine.options.memory_gib),
            sum(math.prod(shard.declaration.local_shape(mesh)) for shard in shards) * dtype.itemsize,
            sum(of_token for of_token, _ in sizes) * dtype.itemsize,
            sum(of_sequence for _, of_sequence in sizes) * sum_dtype(dtype).itemsize,
            max((rope.context for rope in _long_ropes(engine.model)), default=0),
            int(any(shard.declaration.packing for shard in shards)),
        ]
        less_memory, weights, of_token, of_sequence, context, is_packed = (
            highest(own, mesh.device) if mesh.size > 1 else own
        )
        holds = weights <= -less_memory * FOR_WEIGHTS or (engine.options.holds_weights and not is_packed)
        if not has_cache:
            report_slow_path(
                "Sampling runs the whole text again for each token, which is slow: "
                "only truemesh's layers have a cache, and the model has others, or uses one twice."
            )
        if not holds and (is_packed or mesh.shard.size > 1 or dtype != sum_dtype(dtype)):
            report_slow_path(
                f"Sampling {'unpacks' if is_packed else 'gathers'} the weights again for each token, which is slow: "
                f"they take {weights / 2**30:.1f} GiB on a rank, over {FOR_WEIGHTS:.0%} of its memory. "
                "More of tp, pp or ep makes them fit."
            )
        stretch = _stretch(engine, holds) if has_cache else 1
        return cls(has_cache, holds, Room(-less_memory * FOR_CACHE, of_token, of_sequence), context, stretch)


def _stretch(engine: RankEngine, holds_weights: bool) -> int:
    mesh, is_wanted = engine.mesh, engine.options.kernels == "auto"
    is_alone = mesh.tp.size * mesh.pp.size * mesh.ep.size == 1
    if not devices.is_gpu(mesh.device):
        return _CPU_STRETCH if is_wanted and holds_weights and is_alone else 1
    if not is_wanted:
        cause = 'that takes train.kernels = "auto", and no train.reproducible'
    elif not holds_weights:
        cause = f"the weights take over {FOR_WEIGHTS:.0%} of a rank's memory"
    elif not is_alone:
        cause = "with tp, pp or ep, the ranks exchange activations within a step"
    elif engine.model.routers and not has_fused_kernel(mesh.device, engine.options.dtype):
        cause = "without the grouped matmul, the host reads how many rows each expert has"
    else:
        return _GPU_STRETCH
    report_slow_path(f"Sampling launches each kernel by itself, and not from a CUDA graph: {cause}.")
    return 1


@contextmanager
def cp_as_data(model: nn.Module, mesh: Mesh) -> Iterator[Mesh]:
    """Within this, the layers have the mesh that it gives, on which cp's ranks hold different rows.

    One token cannot be split over cp, and the weights are laid out over dp and cp alike.
    """
    flat = copy.copy(mesh)
    flat.cp, flat.dp = Axis("cp", 1, 0, ()), mesh.dp_cp
    holders: list[Any] = [*(each for each in model.modules() if isinstance(each, Layer)), *_long_ropes(model)]
    try:
        for holder in holders:
            holder.mesh = flat
        yield flat
    finally:
        for holder in holders:
            holder.mesh = mesh


@contextmanager
def transposed_weights(engine: RankEngine, setting: Setting, sequences: int, max_tokens: int) -> Iterator[None]:
    """A CPU multiplies a few dozen rows by a weight about a tenth faster if that lies transposed in memory."""
    mesh, pays = (
        engine.mesh,
        setting.has_cache and setting.holds_weights and min(sequences, max_tokens) >= _WORTH_A_COPY,
    )
    # Otherwise the layers are handed their weights by a weight engine.
    are_at_hand = mesh.dp_cp.size == 1 and engine.options.dtype == sum_dtype(engine.options.dtype)
    wanted = pays and are_at_hand and not devices.is_gpu(mesh.device)
    layers = [layer for layer in engine.model.modules() if wanted and isinstance(layer, Linear | Head)]
    layers = [layer for layer in layers if not layer.declarations["weight"].packing]
    try:
        for layer in layers:  # in front of the parameter, which stays as it is
            vars(layer)["weight"] = layer.weight.detach().T.contiguous().T
        yield
    finally:
        for layer in layers:
            vars(layer).pop("weight", None)


def _long_ropes(model: nn.Module) -> list[LongRope]:
    return [rope for layer in model.modules() if isinstance(rope := getattr(layer, "rope", None), LongRope)]
