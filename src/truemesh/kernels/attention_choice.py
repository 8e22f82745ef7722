"""Which kernel runs attention. It is never chosen by timing, so that runs repeat."""

import functools
import math
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from truemesh._torch import attention as torch_attention
from truemesh.devices import is_gpu, nvidia_generation
from truemesh.kernels import cpu_attention, cudnn, flash, plain_attention, tiled
from truemesh.kernels.places import DOCUMENT_STRIDE
from truemesh.kernels.tiles import Mask
from truemesh.kernels.trials import fault_in, report_slow_path


def kernel_for(q: Tensor, k: Tensor, mask: Mask) -> ModuleType:
    """A module with a `forward` and a `backward`. Operands are [tokens of all rows, heads, width]."""
    if not is_gpu(q.device):
        if cpu_attention.suits(q, k, mask):
            return cpu_attention
        return tiled if torch_attention.HAS_CPU_FLASH else plain_attention
    if cudnn.suits(mask) and _has_cudnn(q.device, q.dtype, (q.shape[1], *k.shape[1:])):
        return cudnn
    return flash if _has_flash(q.device, q.dtype, q.shape[-1]) else plain_attention


@functools.cache
def _has_cudnn(device: torch.device, dtype: torch.dtype, sizes: tuple[int, int, int]) -> bool:
    if dtype != torch.bfloat16 or sizes[-1] > cudnn.widest_head(nvidia_generation(device) or 0):
        return False
    places = torch.arange(256).repeat(2, 1)
    if fault := fault_in(lambda: _beside_plain_code(cudnn, [Mask.of(places, places)], device, dtype, sizes)):
        report_slow_path(f"Attention over whole rows does not run in cuDNN, which is fastest: it {fault}.")
    return not fault


@functools.cache
def _has_flash(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Builds differ in which corner a causal mask starts from, and in having windows."""
    index = torch.arange(320)[None]
    places = index // 150 * DOCUMENT_STRIDE + index % 150
    masks = [Mask.of(places[:, 40:], places, window) for window in (None, 9)]
    if fault := fault_in(lambda: _beside_plain_code(flash, masks, device, dtype, (4, 2, width))):
        report_slow_path(f"Attention runs as plain matmuls, which is much slower: torch's flash attention {fault}.")
    return not fault


def _beside_plain_code(
    kernel: ModuleType, masks: list[Mask], device: torch.device, dtype: torch.dtype, sizes: tuple[int, int, int]
) -> Iterator[tuple[Tensor, Tensor]]:
    (heads, kv_heads, width), draw = sizes, torch.Generator().manual_seed(0)
    for mask in masks:
        grad, q = torch.randn(2, math.prod(mask.queries.shape), heads, width, generator=draw).to(device, dtype)
        k, v = torch.randn(2, math.prod(mask.keys.shape), kv_heads, width, generator=draw).to(device, dtype)
        options = mask, width**-0.5
        right = plain_attention.forward(q, k, v, *options)
        yield from zip(kernel.forward(q, k, v, *options), right, strict=True)
        grads = (each.backward(grad, q, k, v, *right, *options) for each in (kernel, plain_attention))
        yield from zip(*grads, strict=True)
