"""What a trace cannot see inside an op: its FLOPs, and the memory that it uses while it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from truemesh._torch import tracing as torch_tracing
from truemesh.kernels import delta_chunks, mamba_chunks

Arguments = dict[str, Any]


class Cost(NamedTuple):
    # "matmul", "attention", "kernel", a collective's kind, or "fusible" for what the compiler may join with others.
    kind: str
    flops: float = 0
    scratch: float = 0
    # It touches only a few elements of its largest operand.
    is_sparse: bool = False


def cost_of(op: Any, arguments: Arguments, args: Any, kwargs: Arguments, result: Any) -> Cost:
    name = torch_tracing.schema_of(op).name
    if own := _OWN.get(name):
        return own(arguments)
    # torch's own formulas, and those that users give their ops with register_flop_formula.
    if formula := flop_registry.get(_WITH_A_RESULT.get(name) or op.overloadpacket):
        return Cost("attention" if "attention" in name else "matmul", formula(*args, **kwargs, out_val=result))
    if kind := torch_tracing.COLLECTIVE_KINDS.get(op):
        return Cost(kind)
    return Cost("fusible" if op.namespace == "aten" and name not in _UNFUSED else "kernel")


def _wide_bytes(x: Tensor) -> int:
    return x.numel() * max(4, x.element_size())


def _attention(arguments: Arguments, matmuls: int, scratch: float) -> Cost:
    """A row is taken to be one document, which is the most work. The patches of images are taken to be one image."""
    q, keys = arguments["q"], arguments["k"].shape[1]
    window = min(arguments["window"] or keys, keys)
    seen = window * (1 - window / keys / 2) if arguments["causal"] else keys
    return Cost("attention", matmuls * 2 * q.numel() * seen, scratch)


def _delta_rule(
    arguments: Arguments, matmuls: int, like_keys: int, like_values: int, squares: int, states: int
) -> Cost:
    """The numbers are of the tensors that its chunked form has at once, in the precision of sums."""
    v, key_width = arguments["v"], arguments["k"].shape[-1]
    width, chunk = v.shape[-1], delta_chunks.chunk_size(key_width, v.shape[1])
    held = like_keys * key_width + like_values * width + squares * chunk + states * key_width * width / chunk
    return Cost("attention", matmuls * 2 * v.numel() * key_width, held * _wide_bytes(v) / width)


def _selective_scan(arguments: Arguments, across: int, within: int, like_x: int, squares: int, states: int) -> Cost:
    """`across` counts its matmuls with the states, and `within` those of a chunk. The rest count tensors held."""
    x, state_size = arguments["x"], arguments["B"].shape[-1]
    width, chunk = x.shape[-1], mamba_chunks.chunk_size(state_size, x.shape[1])
    held = like_x + squares * chunk / width + states * state_size / chunk
    return Cost("attention", 2 * x.numel() * (across * state_size + within * chunk), held * _wide_bytes(x))


def _unpack(arguments: Arguments) -> Cost:
    """A CPU takes as long over a weight as over a hundred FLOPs of a matmul. On a GPU the bytes decide."""
    return Cost("kernel", 100 * arguments["packed"].shape[:-1].numel() * arguments["length"])


_OWN: dict[str, Callable[[Arguments], Cost]] = {
    "truemesh::attention": lambda a: _attention(a, 2, a["q"].nbytes),
    "truemesh::attention_backward": lambda a: _attention(a, 5, _wide_bytes(a["q"]) + a["k"].nbytes + a["v"].nbytes),
    "truemesh::delta_rule": lambda a: _delta_rule(a, 5, like_keys=4, like_values=3, squares=4, states=1),
    "truemesh::delta_rule_backward": lambda a: _delta_rule(a, 14, like_keys=8, like_values=5, squares=7, states=2),
    "truemesh::selective_scan": lambda a: _selective_scan(a, 2, 1, like_x=4, squares=1, states=1),
    "truemesh::selective_scan_backward": lambda a: _selective_scan(a, 6, 2, like_x=6, squares=1, states=2),
    "truemesh::grouped_linear": lambda a: Cost("matmul", 2 * a["x"].numel() * a["weight"].shape[1]),
    "truemesh::grouped_outer": lambda a: Cost("matmul", 2 * a["x"].numel() * a["grad"].shape[1]),
    "truemesh::unpack": _unpack,
    "truemesh::lookup": lambda a: Cost("kernel", is_sparse=True),
    # The compiler fuses a second form of these, but keeps a convolution's result.
    "truemesh::convolve": lambda a: Cost("kernel", scratch=_wide_bytes(a["x"])),
    "truemesh::convolve_backward": lambda a: Cost("fusible", scratch=2 * _wide_bytes(a["x"])),
    "truemesh::pick": lambda a: Cost("fusible", is_sparse=True),
    "truemesh::add_at_": lambda a: Cost("fusible", is_sparse=True),
}
_WITH_A_RESULT = {"aten::addmm_": torch.ops.aten.addmm, "aten::baddbmm_": torch.ops.aten.baddbmm}
_UNFUSED = {"aten::sort", "aten::topk", "aten::repeat_interleave"}
