"""The grouped matmul: each run of rows times its own expert's matrix.

These are custom ops so that the compiler sees one op whatever the runs' lengths are.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh import _torch, devices
from truemesh.kernels.trials import fault_in, report_slow_path
from truemesh.spmd import register_signature

_ALIGNMENT_BYTES = 16
_TRIAL_GROUPS = 512


@_torch.custom_op("truemesh::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    """`x` is [rows, inputs] and `weight` is [experts, outputs, inputs]. `sizes` counts each expert's rows, in order."""
    if _is_fused(x):
        out = _torch.grouped_mm(_aligned(x), _aligned(weight).mT, _ends(sizes))
        return out[:, : weight.shape[1]].contiguous()
    out, counts = x.new_empty(len(x), weight.shape[1]), sizes.tolist()
    for rows, matrix, result in zip(x.split(counts), weight.mT.unbind(), out.split(counts), strict=True):
        _multiply(rows, matrix, result)
    return out


@_torch.custom_op("truemesh::grouped_outer", mutates_args=())
def grouped_outer(grad: Tensor, x: Tensor, sizes: Tensor) -> Tensor:
    """The gradient of the weight. An expert with no row gets zeros."""
    if _is_fused(x):
        out = _torch.grouped_mm(_aligned(grad).T, _aligned(x), _ends(sizes))[:, : grad.shape[1], : x.shape[1]]
        if not _zeroes_empty_groups(x.device, x.dtype):
            out.masked_fill_((sizes == 0)[:, None, None], 0)
        return out.contiguous()
    out, counts = x.new_empty(len(sizes), grad.shape[1], x.shape[1]), sizes.tolist()
    for left, right, result in zip(grad.T.split(counts, 1), x.split(counts), out.unbind(), strict=True):
        _multiply(left, right, result)
    return out


@grouped_linear.register_fake
def _(x: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


@grouped_outer.register_fake
def _(grad: Tensor, x: Tensor, sizes: Tensor) -> Tensor:
    return x.new_empty(sizes.shape[0], grad.shape[1], x.shape[1])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Each operand is needed only for the other's gradient, so a frozen weight keeps no rows."""
    x, weight, sizes = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None, sizes)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, sizes = ctx.saved_tensors
    wants_dx, wants_dweight = _torch.wants_gradient(ctx, 0), _torch.wants_gradient(ctx, 1)
    dx = grouped_linear(grad, weight.mT, sizes) if wants_dx else None
    return dx, grouped_outer(grad, x, sizes) if wants_dweight else None, None


grouped_linear.register_autograd(_backward, setup_context=_save)
register_signature(grouped_linear, "n i, e o i, n:e -> n o", linear=[0, 1])
register_signature(grouped_outer, "n o, n i, n:e -> e o i", linear=[0, 1])


def grouped_bias(scales: Tensor, bias: Tensor, sizes: Tensor) -> Tensor:
    """Each row's scale times its expert's bias. `scales` is [rows, 1], and `bias` is [experts, outputs]."""
    if torch.compiler.is_compiling():
        return _BiasInPlainOps.apply(scales, bias, sizes)
    return grouped_linear(scales, bias.unsqueeze(-1), sizes)


class _BiasInPlainOps(torch.autograd.Function):
    """For the compiler, which then never writes the rows' biases. Autograd's backward would scatter atomically."""

    @staticmethod
    def forward(ctx: Any, scales: Tensor, bias: Tensor, sizes: Tensor) -> Tensor:
        experts = torch.arange(len(sizes), device=sizes.device).repeat_interleave(sizes, output_size=scales.shape[0])
        ctx.save_for_backward(scales, bias, sizes, experts)
        return scales * bias.index_select(0, experts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        scales, bias, sizes, experts = ctx.saved_tensors
        dscales = (grad * bias.index_select(0, experts)).sum(-1, keepdim=True)
        return dscales, grouped_outer(grad, scales, sizes).squeeze(-1), None


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    """MKL rounds by where its operands start, and that follows the other experts of a rank, and so the mesh."""
    if _starts_aligned(left) and _starts_aligned(right) and _starts_aligned(out):
        torch.mm(left, right, out=out)
    else:
        out.copy_(torch.mm(*(each if _starts_aligned(each) else each.clone() for each in (left, right))))


def _starts_aligned(t: Tensor) -> bool:
    return t.storage_offset() * t.itemsize % _ALIGNMENT_BYTES == 0


def _is_fused(x: Tensor) -> bool:
    """One kernel for all experts. On a CPU torch's is the same matmul for each run, with stricter needs."""
    return devices.is_gpu(x.device) and len(x) > 0 and has_fused_kernel(x.device, x.dtype)


@functools.cache
def has_fused_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Where it has none, as on an A100, torch's op reads the sizes back and loops over the experts."""
    x, weight = torch.randn(2, 32, 16, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    weight, ends = weight.view(2, 16, 16), torch.tensor([8, 32], dtype=torch.int32, device=device)

    def trial() -> list[tuple[Tensor, Tensor]]:
        with devices.refusing_to_wait():
            return [(_torch.grouped_mm(x, weight.mT, ends), torch.cat([x[:8] @ weight[0].T, x[8:] @ weight[1].T]))]

    if fault := fault_in(trial):
        report_slow_path(
            "The experts run one at a time, and the host waits for the GPU in each layer: torch's grouped matmul "
            f"needs bfloat16 and an H100 or newer, and here it {fault}."
        )
    return not fault


@functools.cache
def _zeroes_empty_groups(device: torch.device, dtype: torch.dtype) -> bool:
    """Some builds leave them unwritten. Masking takes as long as the matmul, so it is done only there."""
    # More than a GPU works on at once, so that empty groups also follow full ones in the same registers.
    sizes = torch.arange(_TRIAL_GROUPS) % 5 % 2 * 8
    rows = torch.ones(int(sizes.sum()), 128, dtype=dtype, device=device)
    with devices.deterministic(fills_with_nan=True):
        out = _torch.grouped_mm(rows.T, rows, _ends(sizes).to(device))
    return torch.equal(out, sizes.to(device, dtype)[:, None, None].expand_as(out))


def _ends(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0, dtype=torch.int32)


def _aligned(t: Tensor) -> Tensor:
    """With its features padded by zeros, where the fused kernel needs that."""
    features = t.shape[1:]
    extra = [-size % (_ALIGNMENT_BYTES // t.element_size()) for size in features]
    if any(extra):
        return F.pad(t, [amount for each in reversed(extra) for amount in (0, each)]).contiguous()
    return t if t.ndim == 3 and t.mT.is_contiguous() else t.contiguous()
