"""Ops that make a tensor from nothing, or from random numbers.

`arange`, `eye` and the like need no rule: they give the same whole tensor on every rank, which fits no slice. That is
how a missing offset is found.
"""

from dataclasses import replace

from truemesh.spmd.checker.algebra import Call, elementwise
from truemesh.spmd.checker.registry import rule
from truemesh.spmd.checker.tensor_type import Type


# An empty tensor is about to be written, so like zeros it fits anything.
@rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def zeros(call: Call) -> Type:
    return Type.constant(call.shapes[0], zero=True)


@rule("ones", "ones_like", "new_ones", "full", "full_like", "new_full", "scalar_tensor", "fill")
def filled(call: Call) -> Type:
    value = next((call[name] for name in ("fill_value", "value", "s") if name in call.args), 1)
    if isinstance(value, Type):
        return elementwise(call, [value], call.shapes[0], [(0,)])
    return Type.constant(call.shapes[0], zero=value == 0)


@rule("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm")
@rule("uniform", "random", "exponential", "cauchy", "log_normal", "geometric")
def noise(call: Call) -> Type:
    """Ranks are taken to draw different numbers, unless the code brings a generator and so answers for its seed."""
    varies = call.atoms if call.args.get("generator") is None else frozenset()
    drawn = replace(Type.constant(call.shapes[0]), varies=varies)
    like = call.args.get("self")
    if like is None or not like.split or call.name == "bernoulli":
        return drawn
    return replace(drawn, dims=like.dims, varies=varies.difference(like.split))


@rule("bernoulli", "normal")
def noise_with_parameters(call: Call) -> Type:
    # `self` holds the probabilities in bernoulli(p), and is only the buffer to fill in bernoulli_(p) and normal_().
    is_buffer = "p" in call.args or call.name == "normal"
    parameters = [tensor for name, tensor in call.tensors().items() if not (is_buffer and name == "self")]
    return elementwise(call, [noise(call), *parameters], call.shapes[0])


@rule("native_dropout")
def dropout(call: Call) -> list[Type]:
    x = call["input"]
    if call["train"] is False or call["p"] == 0:
        return [x, Type.constant(x.shape)]
    return [elementwise(call, [x, noise(call)], x.shape)] * 2
