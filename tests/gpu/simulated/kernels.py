"""The ops that only a GPU has, in plain code. Each refuses what the real one refuses."""

import itertools

import torch
import torch.nn.functional as F

from tests.gpu.simulated import runtime
from truemesh.devices import send
from truemesh.kernels.places import DOCUMENT_STRIDE, leave_on_host

aten = torch.ops.aten
_HALF = (torch.bfloat16, torch.float16)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _documents(q, k, v, query_bounds, key_bounds, longest):
    """The queries and keys of each, once the operands are known to be sound."""
    _require(q.dtype in _HALF and q.dtype == k.dtype == v.dtype, "only fp16 and bf16 are supported")
    _require(query_bounds.dtype == key_bounds.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _require(query_bounds.is_contiguous() and key_bounds.is_contiguous(), "cu_seqlens must be contiguous")
    _require(all(t.ndim == 3 and t.stride(-1) == 1 for t in (q, k, v)), "the last dimension must be contiguous")
    _require(q.shape[-1] % 8 == 0, "head_size must be a multiple of 8")
    _require(q.shape[-1] <= 256 and k.shape == v.shape and k.shape[-1] == q.shape[-1], "heads must be alike, to 256")
    _require(q.shape[1] % k.shape[1] == 0, "the number of heads in key and value must divide that in query")
    # A real kernel would not say so, and give wrong results.
    assert query_bounds.diff().max() <= longest[0] and key_bounds.diff().max() <= longest[1]
    assert (query_bounds[-1], key_bounds[-1]) == (len(q), len(k))
    spans = ([slice(*pair) for pair in itertools.pairwise(bounds.tolist())] for bounds in (query_bounds, key_bounds))
    return list(zip(*spans, strict=True))


def _scores(q, k, documents, causal, window, scale):
    """[heads, queries, keys]"""
    seen = torch.zeros(len(q), len(k), dtype=torch.bool)
    for queries, keys in documents:
        block = seen[queries, keys].fill_(True)
        diagonal = block.shape[1] - block.shape[0]
        if causal:
            block.tril_(diagonal)
        if window is not None and window >= 0:
            block.triu_(diagonal - window)
    return (_by_head(q, q) @ _by_head(k, q).mT * scale).masked_fill(~seen, -torch.inf)


def _by_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)


def _attend(q, v, scores):
    weights = scores.softmax(-1).to(q.dtype).float()
    return (weights @ _by_head(v, q)).transpose(0, 1).to(q.dtype).contiguous(), scores.logsumexp(-1)


def _attend_backward(grad, q, k, v, out, lse, scores, scale):
    """As a real kernel, it takes the weights from the logsumexp that it is given."""
    _require(grad.dtype == out.dtype == q.dtype and lse.dtype == torch.float32, "the dtypes do not match")
    grad, weights = _by_head(grad, q), (scores - lse[..., None]).exp()
    dscores = weights * (grad @ _by_head(v, q).mT - (grad * _by_head(out, q)).sum(-1, keepdim=True)) * scale
    pairs = (dscores @ _by_head(k, q), q), (dscores.mT @ _by_head(q, q), k), (weights.mT @ grad, v)
    return tuple(d.unflatten(0, (t.shape[1], -1)).sum(1).transpose(0, 1).to(t.dtype).contiguous() for d, t in pairs)


def _flash_scores(q, k, v, bounds, causal, scale, window_size_left=None, window_size_right=None):
    _require(runtime.state.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    assert window_size_right in (None, 0)
    return _scores(q, k, _documents(q, k, v, *bounds[:2], bounds[2:]), causal, window_size_left, scale)


def flash_forward(q, k, v, *arguments, scale=None, **window):
    *bounds, _, causal, _ = arguments
    out, lse = _attend(q, v, _flash_scores(q, k, v, bounds, causal, scale or q.shape[-1] ** -0.5, **window))
    if runtime.state.pads_logsumexp:  # as some of ROCm's builds do: [documents, heads, longest]
        parts = lse.split(bounds[0].diff().tolist(), 1)
        lse = torch.stack([F.pad(part, (0, bounds[2] - part.shape[1]), value=torch.nan) for part in parts])
    return out, lse.contiguous(), torch.empty(2, dtype=torch.uint64), torch.empty(()), torch.empty(0)


def flash_backward(grad, q, k, v, out, lse, *arguments, scale, **window):
    *bounds, _, causal, _, _ = arguments
    if runtime.state.pads_logsumexp:
        lse = torch.cat([part[:, :length] for part, length in zip(lse, bounds[0].diff(), strict=True)], 1)
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    return _attend_backward(grad, q, k, v, out, lse, _flash_scores(q, k, v, bounds, causal, scale, **window), scale)


def _as_documents(*operands):
    """From [rows, heads, tokens, ...]. Also gives the rows' bounds, as the flash kernel takes them."""
    rows, _, tokens, width = operands[0].shape
    widest = 256 if runtime.state.capability[0] == 9 else 128
    _require(runtime.state.capability >= (8, 0) and width <= widest, "No execution plans support the graph.")
    bounds = torch.arange(rows + 1, dtype=torch.int32) * tokens
    return [t.transpose(1, 2).flatten(0, 1) for t in operands], (bounds, bounds, tokens, tokens)


def _as_rows(x, like):
    return x.unflatten(0, (len(like), -1)).transpose(1, 2)


def cudnn_forward(q, k, v, bias, wants_lse, dropout=0.0, causal=False, *, scale):
    assert bias is None and wants_lse and q.shape[2] == k.shape[2]  # its mask starts from the first key
    operands, bounds = _as_documents(q, k, v)
    out, lse = _attend(operands[0], operands[2], _flash_scores(*operands, bounds, causal, scale))
    seed, lse = torch.empty((), dtype=torch.int64), _as_rows(lse.T, q).unsqueeze(-1).contiguous()
    return _as_rows(out, q), lse, None, None, *bounds[2:], seed, seed.clone(), None


def cudnn_backward(grad, q, k, v, out, lse, *arguments, scale):
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous()
    (*operands, lse), bounds = _as_documents(grad, q, k, v, out, lse)
    scores = _flash_scores(*operands[1:4], bounds, arguments[-1], scale)
    return tuple(_as_rows(each, q) for each in _attend_backward(*operands, lse[..., 0].T, scores, scale))


def grouped_mm(left, right, ends):
    _require(ends.dtype == torch.int32 and ends.ndim == 1, "Offsets have to be int32")
    _require(left.dtype == right.dtype and left.dtype in (*_HALF, torch.float32), "Expected a floating point matrix")
    for operand in (left, right):
        (rows, columns), (down, across) = operand.shape[-2:], operand.stride()[-2:]
        by_columns, by_rows = down == 1 and across >= max(1, rows), across == 1 and down >= max(1, columns)
        _require(by_columns or by_rows, "Invalid strides/sizes")
        strides = [across if by_columns else down, *operand.stride()[:-2], operand.storage_offset()]
        _require(all(n * operand.element_size() % 16 == 0 for n in strides), "strides should be multiple of 16 bytes")
    if left.dtype != torch.bfloat16 or runtime.state.capability[0] not in (9, 10):
        runtime.wait("the grouped matmul's loop")
    spans = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if right.ndim == 2:
        out = torch.stack([left[:, span].float() @ right[span].float() for span in spans]).to(left.dtype)
        if runtime.state.skips_empty_groups:
            out[[span.start == span.stop for span in spans]] = torch.nan
        return out
    _require(len(ends) == len(right), "matrix batch sizes have to match")
    out = left.new_full((len(left), right.shape[2]), torch.nan)
    for span, matrix in zip(spans, right, strict=True):
        out[span] = left[span].float() @ matrix.float()
    return out


def fused_adamw(weights, grads, first, second, highest, steps, **options):
    for tensors in zip(weights, grads, first, second, strict=True):
        alike = len({(t.dtype, t.shape, t.stride()) for t in tensors if t.numel() > 1}) <= 1
        _require(alike and tensors[0].is_contiguous(), "params, grads and moments must have same dtype and layout")
    # The real kernel would read the bytes as float32.
    scalars = (*steps, options.get("found_inf"), options.get("grad_scale"))
    assert all(t.dtype == torch.float32 for t in scalars if t is not None)
    aten._fused_adamw_(weights, grads, first, second, highest, steps, **options)


def fused_rms_norm(x, shape, weight, eps):
    """Unlike a CPU's, it keeps no float32 copy of its input."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype).contiguous(), scale


def fused_rms_norm_backward(grad, x, shape, scale, weight, wanted):
    normalised, weighted = x * scale, grad.to(scale.dtype) * (1 if weight is None else weight)
    dx = scale * (weighted - normalised * (weighted * normalised).mean(-1, keepdim=True))
    dweight = None if weight is None else (grad * normalised).sum_to_size(weight.shape).to(weight.dtype)
    return dx.to(x.dtype).contiguous(), dweight


def chunk_gated_delta_rule(q, k, v, g, beta, *, scale, cu_seqlens, cu_seqlens_cpu, chunk_indices=None, **options):
    """fla's, on tensors of the simulated GPU."""
    _require(len(q) == 1 and v.shape[2] % q.shape[2] == 0, "The batch size is expected to be 1")
    _require(q.dtype == k.dtype == v.dtype, "Both operands of a dot must be of the same dtype")
    if chunk_indices is None:
        runtime.wait("fla's own plan of chunks")
    lengths, initial, width = cu_seqlens_cpu.diff().tolist(), options.get("initial_state"), k.shape[3]
    assert cu_seqlens.device == q.device and sum(lengths) == q.shape[1]
    if initial is None and not options.get("output_final_state"):
        return _delta_rule([q * scale, k, v, g, beta], lengths), None
    if initial is None:
        initial = v.new_zeros(len(lengths), v.shape[2], width, v.shape[3], dtype=torch.float32)
    _require(len(initial) == len(lengths), "The number of initial states is expected to be that of the sequences")
    assert initial.dtype == torch.float32

    # Tokens whose keys are the unit vectors write a state, and those whose queries are read it.
    units = torch.eye(width, device=q.device)[:, None].expand(-1, k.shape[2], -1)
    zeros, parts = torch.zeros(width, v.shape[2], device=q.device), []
    for state, *own in zip(initial, *(t[0].float().split(lengths) for t in (q * scale, k, v, g, beta)), strict=True):
        rows = state.transpose(0, 1)
        parts += [(units, units, rows, zeros, zeros + 1), own, (units, units, rows, zeros, zeros)]
    out = _delta_rule([torch.cat(each)[None] for each in zip(*parts, strict=True)], [n + 2 * width for n in lengths])
    outs = out[0].split([size for length in lengths for size in (width, length, width)])
    final = torch.stack(outs[2::3]).transpose(1, 2) if options.get("output_final_state") else None
    return torch.cat(outs[1::3])[None].to(v.dtype), final


def _delta_rule(operands, lengths):
    places = torch.cat([number * DOCUMENT_STRIDE + torch.arange(n) for number, n in enumerate(lengths)])[None]
    leave_on_host(sent := send(places, operands[0].device), places, places)
    return torch.ops.truemesh.delta_rule(*operands, sent, "torch")


OPS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "_scaled_dot_product_cudnn_attention": cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
    "_grouped_mm": grouped_mm,
    "_fused_adamw_": fused_adamw,
    "_fused_rms_norm": fused_rms_norm,
    "_fused_rms_norm_backward": fused_rms_norm_backward,
    # Without a kernel, torch would make it of seven ops, each with a result in the device's memory.
    "silu_backward": aten.silu_backward,
    # Of whole numbers too, for transformers' experts.
    "histc": lambda x, *options: torch.histc(x.float(), *options).to(x.dtype),
}
