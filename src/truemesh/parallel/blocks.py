"""Recomputing and compiling a model's blocks, and compiling all of it.

Each replaces a `forward` and adds no module around it: parameter names stay as they are, and FSDP2's hooks stay outside
the compiled region.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import truemesh.kernels.attention
import truemesh.kernels.delta_rule
import truemesh.kernels.grouped
import truemesh.kernels.joint  # noqa: F401  (these register the ops)
from truemesh.data.batch import Batch
from truemesh.layers.head import Head
from truemesh.layers.model import Model, reads_images
from truemesh.layers.moe import MoE
from truemesh.layers.router import Router
from truemesh.spmd.compat import SUMMING_COLLECTIVES, allow_graphs, allow_sizes_from_values, mark_varying, saving_less
from truemesh.spmd.mesh import TOKENS

Forward = Callable[[Tensor, Batch], Tensor]

# Selective recomputation keeps what is costly to make again, and redoes the norms, activations and gathers.
_KEPT = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.truemesh.attention.default,
    torch.ops.truemesh.delta_rule.default,
    torch.ops.truemesh.grouped_linear.default,
    torch.ops.truemesh.joint_linear.default,
    torch.ops.truemesh.summed_part.default,
]
# Any recomputation keeps the routers' choices. A GPU may round the scores otherwise the second time.
_CHOICES = torch.ops.aten.topk.default


def recompute_blocks(model: Model, mode: str) -> None:
    if mode != "none":
        for block in model.blocks:
            kept = [*_KEPT, *SUMMING_COLLECTIVES] * (mode == "selective")
            kept += [_CHOICES] * any(isinstance(layer, Router) for layer in block.modules())
            block.forward = _recomputed(block.forward, kept)


def compiled_units(model: Model, mode: str, device_type: str) -> list[nn.Module]:
    if mode != "blocks":
        return list(model.units.values()) if mode == "full" else []
    # A GPU multiplies far faster than it reads memory, so the passes over the logits are worth fusing there.
    losses = [unit for unit in list(model.units.values())[-1:] if isinstance(unit, Head) and device_type != "cpu"]
    return [*model.blocks, *losses]


def compile_blocks(model: Model, backend: str, device_type: str) -> None:
    """Equal blocks share one graph."""
    for block in compiled_units(model, "blocks", device_type):
        compiled = _compiled(block, backend)
        block.forward = partial(_for_any_patches, compiled) if reads_images(block) else compiled


def compile_whole(model: Model, backend: str) -> None:
    """One graph, from the tokens to the loss, with its collectives. Call it once the model has its weights."""
    compiled = _compiled(model, backend)

    def forward(batch: Batch, x: Tensor | None = None) -> Tensor:
        _mark_patches(batch)
        return compiled(batch, x)

    model.forward = forward  # type: ignore[method-assign]


def _compiled(module: nn.Module, backend: str) -> Callable[..., Tensor]:
    # All blocks run one function, in a graph for each kind of block, with and without images and gradients.
    allow_graphs(64)
    allow_sizes_from_values()
    # Left to reorder, inductor waits for the experts' rows before it runs the shared experts that should hide that.
    overlaps = any(isinstance(layer, MoE) and layer.overlaps_dispatch for layer in module.modules())
    options: Any = {"reorder_for_peak_memory": False} if overlaps and backend == "inductor" else None
    # `fullgraph` turns code that would silently stay eager into an error.
    return saving_less(torch.compile(module.forward, backend=backend, fullgraph=True, dynamic=False, options=options))


def _for_any_patches(forward: Forward, x: Tensor, batch: Batch) -> Tensor:
    mark_varying(x, TOKENS)
    _mark_patches(batch)
    return forward(x, batch)


def _mark_patches(batch: Batch) -> None:
    for tensor in batch.images.patches if batch.images else ():
        mark_varying(tensor, TOKENS)


def _recomputed(forward: Forward, kept: list[Any]) -> Forward:
    options: dict[str, Any] = {"context_fn": partial(create_selective_checkpoint_contexts, kept)} if kept else {}

    def recomputed(x: Tensor, batch: Batch) -> Tensor:
        return checkpoint(forward, x, batch, use_reentrant=False, **options)

    return recomputed
