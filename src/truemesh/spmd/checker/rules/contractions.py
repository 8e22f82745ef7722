"""Matrix products, convolutions and attention."""

from dataclasses import replace

from truemesh.spmd.checker.algebra import Call, Operand, add, contract
from truemesh.spmd.checker.errors import no_rule
from truemesh.spmd.checker.registry import rule
from truemesh.spmd.checker.tensor_type import Type

_PRODUCT = [(0,), (1,)]
_MATMULS = {
    "mm": ("mk", "kn", "mn"),
    "addmm": ("mk", "kn", "mn"),
    "bmm": ("bmk", "bkn", "bmn"),
    "baddbmm": ("bmk", "bkn", "bmn"),
    "mv": ("mk", "k", "m"),
    "addmv": ("mk", "k", "m"),
    "dot": ("k", "k", ""),
}


@rule(*_MATMULS)
def matmul(call: Call) -> Type:
    *bias, left, right = call.tensors().values()
    left_letters, right_letters, result = _MATMULS[call.name]
    product = contract(call, [(left, left_letters), (right, right_letters)], result, call.shapes[0], _PRODUCT)
    return add(call, bias[0], product) if bias and call["beta"] != 0 else product


def _convolution_letters(call: Call) -> tuple[list[str], list[str], list[str]]:
    """Of the input, the weight and the output. With groups, a rank holds whole groups of both kinds of channel."""
    x, weight = call["input"], call["weight"]
    is_pointwise = {*weight.shape[2:], *call["stride"]} == {1} and not any([*call["padding"], *call["output_padding"]])
    space = [f"{'x' if is_pointwise else 'X'}{dim}" for dim in range(2, x.ndim)]
    one_group_a_rank = any(dim == 1 and weight.split.get(atom) == 0 for atom, dim in x.split.items())
    if call["groups"] > 1 or (one_group_a_rank and not call["transposed"] and x.shape[1] == 1):
        return ["b", "g", *space], ["g", "C", *space], ["b", "g", *space]
    return ["b", "i", *space], [*("io" if call["transposed"] else "oi"), *space], ["b", "o", *space]


@rule("convolution")
def convolution(call: Call) -> Type:
    x, weight, out = _convolution_letters(call)
    product = contract(call, [(call["input"], x), (call["weight"], weight)], out, call.shapes[0], _PRODUCT, "g")
    if (bias := call["bias"]) is None:
        return product
    return add(call, product, replace(bias, dims=bias.dims + ((),) * (len(out) - 2)))


@rule("convolution_backward")
def convolution_backward(call: Call) -> list[Type]:
    x, weight, out = _convolution_letters(call)
    grad = (call["grad_output"], out)
    wanted: list[tuple[list[Operand], list[str]]] = [
        ([grad, (call["weight"], weight)], x),
        ([grad, (call["input"], x)], weight),
        ([grad], out[1:2]),
    ]
    # Some builds return all three whatever the mask.
    given = (
        wanted if len(call.shapes) == 3 else [each for each, on in zip(wanted, call["output_mask"], strict=True) if on]
    )
    return [
        contract(call, operands, result, shape, _PRODUCT[: len(operands)], "g")
        for (operands, result), shape in zip(given, call.shapes, strict=True)
    ]


def _attention_operands(call: Call) -> tuple[list[Operand], list[str], list[str]]:
    if call["dropout_p"]:
        raise no_rule(" for dropout inside it")
    # A causal mask counts queries from zero on every rank, so they may be split only under an explicit mask.
    queries, keys = ["b", "h", "T" if call["is_causal"] else "t", "D"], ["b", "h", "S", "D"]
    own = {"key": keys, "value": keys, "logsumexp": queries[:3], "attn_mask": [*queries[:3], "S"]}
    operands: list[Operand] = [(t, own.get(name, queries)[-t.ndim :]) for name, t in call.tensors().items()]
    return operands, queries, keys


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(call: Call) -> list[Type]:
    operands, queries, _ = _attention_operands(call)
    return [contract(call, operands, queries[: len(shape)], shape, (), "h") for shape in call.shapes]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(call: Call) -> list[Type]:
    operands, queries, keys = _attention_operands(call)
    results = zip((queries, keys, keys), call.shapes, strict=True)
    return [contract(call, operands, result, shape, [(0,)], "h") for result, shape in results]
