"""Ops that read along some dimensions: reductions, scans, sorts, softmax and norms. Only a sum may be split."""

import torch

from truemesh.spmd.checker.algebra import Call, Operand, contract, letters
from truemesh.spmd.checker.registry import rule
from truemesh.spmd.checker.rules.pointwise import keeps_sums, pointwise
from truemesh.spmd.checker.tensor_type import Type


def _reduced_dims(call: Call, x: Type) -> set[int]:
    named = call.args.get("dim")
    dims = [named] if isinstance(named, int) else named or range(x.ndim)
    return {dim % max(x.ndim, 1) for dim in dims}


@rule("sum", "mean", "prod", "amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "any", "all", "logsumexp")
@rule("var", "std", "var_mean", "std_mean", "linalg_vector_norm", "median", "mode", "kthvalue")
def reduce(call: Call) -> list[Type]:
    if "other" in call.args:  # max(a, b)
        return pointwise(call)
    x = call["self"]
    dims = _reduced_dims(call, x)
    own = letters(x.ndim, () if call.name == "sum" and call["dtype"] != torch.bool else dims)
    kept = [
        "N" if dim in dims else letter for dim, letter in enumerate(own) if dim not in dims or call.args.get("keepdim")
    ]
    linear = [(0,)] if call.name in ("sum", "mean") and keeps_sums(x.dtype, call["dtype"] or x.dtype) else []
    return [contract(call, [(x, own)], kept, shape, linear) for shape in call.shapes]


@rule("_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
@rule("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "topk", "glu", "glu_backward")
def along(call: Call) -> list[Type]:
    operands = list(call.tensors().values())
    own = letters(operands[0].ndim, [call["dim"]])
    linear = [(0,)] if call.name == "cumsum" or "backward" in call.name else []
    return [contract(call, [(operand, own) for operand in operands], own, shape, linear) for shape in call.shapes]


def _norm_operands(call: Call) -> tuple[list[Operand], list[str]]:
    ndim = call["input"].ndim
    own = letters(ndim, range(ndim - len(call["normalized_shape"]), ndim))
    return [(operand, own[ndim - operand.ndim :]) for operand in call.tensors().values()], own


@rule("_fused_rms_norm", "native_layer_norm")
def norm(call: Call) -> list[Type]:
    """The statistics that come with the result do not depend on the weight."""
    operands, own = _norm_operands(call)
    statistics = [contract(call, operands[:1], own, shape) for shape in call.shapes[1:]]
    return [contract(call, operands, own, call.shapes[0]), *statistics]


@rule("_fused_rms_norm_backward", "native_layer_norm_backward")
def norm_backward(call: Call) -> list[Type]:
    """The input's gradient is split as the input is. The weight's and the bias's are sums over the tokens."""
    operands, own = _norm_operands(call)
    return [contract(call, operands, own[len(own) - len(shape) :], shape, [(0,)]) for shape in call.shapes]


@rule("native_group_norm", "native_group_norm_backward")
def group_norm(call: Call) -> list[Type]:
    """Only the batch may be split: the op is told the number of channels and groups as plain numbers."""

    def own(ndim: int) -> list[str]:
        return ["b", *"X" * (ndim - 1)] if ndim > 1 else ["C"]

    operands = [(operand, own(operand.ndim)) for operand in call.tensors().values()]
    linear = [(0,)] if call.name.endswith("backward") else []
    return [contract(call, operands, own(len(shape)), shape, linear) for shape in call.shapes]


_SPATIAL = {
    1: ("reflection_pad1d", "replication_pad1d"),
    2: ("reflection_pad2d", "replication_pad2d", "avg_pool2d", "_adaptive_avg_pool2d", "max_pool2d_with_indices"),
}


@rule(*(name + suffix for names in _SPATIAL.values() for name in names for suffix in ("", "_backward")))
def spatial(call: Call) -> list[Type]:
    """Padding and pooling read neighbours in the last dimensions, and treat each batch and channel alone."""
    is_backward = call.name.endswith("backward")  # which reads `self` only for its shape
    operands = [Type(x.dims) if is_backward and name == "self" else x for name, x in call.tensors().items()]
    own = letters(operands[0].ndim, [-1] if "1d" in call.name else [-2, -1])
    linear = [] if call.name == "max_pool2d_with_indices" else [(0,)]
    return [contract(call, [(operand, own) for operand in operands], own, shape, linear) for shape in call.shapes]
