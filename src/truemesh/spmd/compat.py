"""Every private torch API that truemesh uses. Each is probed by capability, never by version."""

import torch
import torch.distributed._functional_collectives  # registers the ops' shape functions
from torch import Tensor

_aten = torch.ops.aten
_c10d = torch.ops._c10d_functional

# The functional collectives are the only ones that the compiler can trace and reorder. Their own derivatives are not
# the ones that the sharding types call for, so they are used only inside our autograd functions.
SUMMING_COLLECTIVES = (_c10d.all_reduce.default, _c10d.reduce_scatter_tensor.default)


def all_reduce(x: Tensor, op: str, group: str) -> Tensor:
    return _c10d.wait_tensor(_c10d.all_reduce(x.contiguous(), op, group))


def all_gather(x: Tensor, size: int, group: str) -> Tensor:
    return _c10d.wait_tensor(_c10d.all_gather_into_tensor(x.contiguous(), size, group))


def reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    return _c10d.wait_tensor(_c10d.reduce_scatter_tensor(x.contiguous(), "sum", size, group))


def all_to_all(x: Tensor, size: int, group: str) -> Tensor:
    splits = [x.shape[0] // size] * size
    return _c10d.wait_tensor(_c10d.all_to_all_single(x.contiguous(), splits, splits, group))


def compiled_graph_count() -> int:
    """How many graphs torch.compile has captured in this process."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


# The raw flash kernels return the logsumexp, which lets a custom op call their backward without a second forward.
HAS_CPU_FLASH = hasattr(_aten, "_scaled_dot_product_flash_attention_for_cpu_backward")


def cpu_flash(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Causal when there is no mask. Operands are [documents, heads, tokens, width]."""
    return _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, mask is None, attn_mask=mask, scale=scale)


def cpu_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    return _aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, lse, 0.0, mask is None, attn_mask=mask, scale=scale
    )


def has_gpu_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the flash kernel takes these [rows, tokens, heads, width] operands on this GPU."""
    if not (q.is_cuda and hasattr(_aten, "_flash_attention_backward") and q.shape[-1] % 8 == 0):
        return False
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return torch.backends.cuda.can_use_flash_attention(torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, True, True))


def gpu_flash(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, scale: float) -> tuple[Tensor, Tensor]:
    """Causal attention within each stretch between `bounds`. Operands are [tokens, heads, width]."""
    out, lse, *_ = _aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=scale
    )
    return out, lse


def gpu_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bounds: Tensor, longest: int, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    random_state, unused = q.new_zeros(2, dtype=torch.uint64), q.new_empty(0)
    return _aten._flash_attention_backward(
        grad, q, k, v, out, lse, bounds, bounds, longest, longest, 0.0, True, random_state, unused, scale=scale
    )
