"""Activation checkpointing and compilation.

Each wraps a unit's `forward` and adds no module around it: parameter names stay as they are, and FSDP2's hooks stay
outside the compiled region.
"""

import itertools
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import truemesh.kernels.attention
import truemesh.kernels.delta_rule
import truemesh.kernels.grouped
import truemesh.kernels.mamba  # noqa: F401  (these register the ops)
from truemesh._torch import SUMMING_COLLECTIVES, inductor_pass, mark_varying, selective_checkpoint_options
from truemesh._torch.aliased_results import keep_gradients_of_aliased_results
from truemesh.batch import Batch
from truemesh.devices import is_gpu
from truemesh.layers.head import Head
from truemesh.layers.linear import Linear
from truemesh.layers.model import Model, reads_images
from truemesh.layers.parameter import Layer
from truemesh.layers.router import Router
from truemesh.parallel.column_sums import sum_columns_in_two_steps
from truemesh.parallel.metrics import Metrics, has_reports, returning_reports
from truemesh.parallel.options import RECOMPUTE_MODES, BlockModes, Options
from truemesh.spmd.mesh import TOKENS

Forward = Callable[..., Any]

# Selective recomputation keeps what is costly to make again, and redoes the norms, activations and gathers.
_KEPT = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.truemesh.attention.default,
    torch.ops.truemesh.delta_rule.default,
    torch.ops.truemesh.grouped_linear.default,
    torch.ops.truemesh.selective_scan.default,
    torch.ops.truemesh.summed_part.default,
    *SUMMING_COLLECTIVES,
]
# Any recomputation keeps the routers' choices. A GPU may round the scores otherwise the second time.
_CHOICES = torch.ops.aten.topk.default
# On a GPU, the sum over a token's experts is faster written out than as a reduction.
_GPU_CHOICES = 16


def wrap_units(model: Model, options: Options, device_type: str, metrics: Metrics) -> None:
    model.run_in(options.dtype, device_type)
    for layer in model.modules():
        if isinstance(layer, Layer):
            layer.kernels = options.kernels
        if isinstance(layer, Linear) and options.reproducible:  # as under selective recomputation
            layer.adds_in_place = False
    recomputed = recomputed_blocks(model, options)
    compiled = {*compiled_units(model, "blocks", device_type)} if options.compile == "blocks" else set()
    if options.reproducible:  # a graph for any number of patches or picks is tuned to the first that a rank meets
        compiled = {unit for unit in compiled if not (reads_images(unit) or isinstance(unit, Head))}
    for unit in dict.fromkeys(model.units.values()):
        forward = returning_reports(unit.forward) if has_reports(unit) else unit.forward
        if unit in recomputed and not (options.reproducible and unit in compiled):
            forward = _recomputed(forward, unit, recomputed[unit])
        if unit in compiled:  # equal blocks share one graph
            eager, forward = forward, _compiled(forward, unit, options.compiler)
            forward = partial(_for_any_picks, forward, None if isinstance(unit, Head) else eager)
            forward = partial(_for_any_patches, forward) if reads_images(unit) else forward
            if unit in recomputed and options.reproducible:  # around the graph, which so has the same kernels
                forward = partial(checkpoint, forward, use_reentrant=False)
        unit.forward = metrics.taking_reports(forward, unit) if has_reports(unit) else forward


def recomputed_blocks(model: Model, options: Options) -> dict[nn.Module, str]:
    modes = {model.units[name]: options.recompute_of(name) for name in block_names(model)}
    return {block: mode for block, mode in modes.items() if mode != "none"}


def block_names(model: Model) -> list[str]:
    blocks = set(model.blocks)
    return [name for name, unit in model.units.items() if unit in blocks]


def modes_in_turn(model: Model) -> BlockModes:
    """For recompute = "auto" where no budget decides, so that `check` and `verify` see the modes side by side."""
    modes = dict(zip(dict.fromkeys(model.blocks), itertools.cycle(reversed(RECOMPUTE_MODES))))
    return tuple((name, modes[model.units[name]]) for name in block_names(model))


def compiled_units(model: Model, mode: str, device_type: str) -> list[nn.Module]:
    if mode != "blocks":
        return list(model.units.values()) if mode == "full" else []
    # A GPU multiplies far faster than it reads memory, so the passes over the logits are worth fusing there.
    losses = [unit for unit in list(model.units.values())[-1:] if isinstance(unit, Head) and device_type != "cpu"]
    return [*model.blocks, *losses]


def compiled_whole(forward: Forward, model: Model, backend: str) -> Forward:
    """One graph, from the tokens to the loss, with its collectives."""
    compiled = _compiled(forward, model, backend)

    def for_any_patches(batch: Batch, x: Any) -> Any:
        _mark_patches(batch)
        _mark_picks(batch)
        return compiled(batch, x)

    return for_any_patches


def _compiled(forward: Forward, module: nn.Module, backend: str) -> Forward:
    keep_gradients_of_aliased_results()
    # Left to reorder, inductor waits for the experts' rows before it runs the shared experts that should hide that.
    overlaps = any(getattr(layer, "overlaps_dispatch", False) for layer in module.modules())
    options: Any = None
    if backend == "inductor":
        # Routers' scores are in float32 on purpose.
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores", module="torch._inductor")
        options = {"reorder_for_peak_memory": False} if overlaps else {}
        if any(isinstance(layer, Router) and is_gpu(layer.mesh.device) for layer in module.modules()):
            options["unroll_reductions_threshold"] = _GPU_CHOICES + 1
        options["post_grad_custom_post_pass"] = inductor_pass(sum_columns_in_two_steps)
    # `fullgraph` turns code that would silently stay eager into an error.
    return torch.compile(forward, backend=backend, fullgraph=True, dynamic=False, options=options)


def _for_any_patches(forward: Forward, x: Any, batch: Batch, *named: Any) -> Any:
    mark_varying(x, TOKENS)
    _mark_patches(batch)
    return forward(x, batch, *named)


def _for_any_picks(forward: Forward, eager: Forward | None, x: Any, batch: Batch, *named: Any) -> Any:
    """The last block does so little with picks that a graph of its own would not repay its compilation."""
    if eager and batch.picks is not None:
        return eager(x, batch, *named)
    _mark_picks(batch)
    return forward(x, batch, *named)


def _mark_picks(batch: Batch) -> None:
    for picks in (batch.picks, *(each.picks for each in batch.ahead)):
        if picks is not None:
            mark_varying(picks, TOKENS)


def _mark_patches(batch: Batch) -> None:
    for tensor in batch.images.patches if batch.images else ():
        mark_varying(tensor, TOKENS)


def _keeping(is_selective: bool, has_router: bool) -> Any:
    return create_selective_checkpoint_contexts([*_KEPT * is_selective, *[_CHOICES] * has_router])


def _recomputed(forward: Forward, block: nn.Module, mode: str) -> Forward:
    is_selective, has_router = mode == "selective", any(isinstance(layer, Router) for layer in block.modules())
    for layer in block.modules():
        if isinstance(layer, Linear) and is_selective:
            layer.adds_in_place = False
    # A later run finds the compiled block in torch's cache only if this has a name, and holds no op.
    contexts: Any = partial(_keeping, is_selective, has_router)
    contexts.cache_hash = repr(contexts.args)
    options = selective_checkpoint_options(contexts) if is_selective or has_router else {}

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    return recomputed
