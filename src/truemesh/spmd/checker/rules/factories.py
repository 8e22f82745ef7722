"""Ops that make a tensor from nothing, or from random numbers.

`arange`, `eye` and the like need no rule: they give the same whole tensor on every rank, which fits no slice. That is
how a missing offset is found.
"""

from dataclasses import replace

from truemesh.spmd.checker.algebra import Call, elementwise
from truemesh.spmd.checker.dims import atoms_of
from truemesh.spmd.checker.registry import rule
from truemesh.spmd.checker.rules.pointwise import overwritten
from truemesh.spmd.checker.tensor_type import Type


def _like_self(call: Call, made: Type) -> Type:
    """A tensor that is filled in place, or made like another, is split as that one is."""
    like = call.args.get("self")
    if like is None or call.name.startswith("new_"):
        return made
    dims = tuple(own if atoms_of(own) else free for own, free in zip(like.dims, made.dims, strict=True))
    return replace(made, dims=dims, varies=made.varies.difference(like.split))


# An empty tensor is about to be written, so like zeros it fits anything.
@rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def zeros(call: Call) -> Type:
    made = Type.constant(call.shapes[0], zero=True)
    return _like_self(call, made) if call.name == "zero" else made


@rule("ones", "ones_like", "new_ones", "full", "full_like", "new_full", "scalar_tensor", "fill")
def filled(call: Call) -> Type:
    value = next((call[name] for name in ("fill_value", "value", "s") if name in call.args), 1)
    if isinstance(value, Type):
        return overwritten(call, value)
    return _like_self(call, Type.constant(call.shapes[0], zero=value == 0))


@rule("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm")
@rule("uniform", "random", "exponential", "cauchy", "log_normal", "geometric")
def noise(call: Call) -> Type:
    """Ranks are taken to draw different numbers, unless the code brings a generator and so answers for its seed."""
    varies = call.atoms if call.args.get("generator") is None else frozenset()
    if call.name == "randperm":  # permutations of the slices are no permutation of the whole
        return replace(Type.replicated(call.shapes[0]), varies=varies, fresh=True)
    return _like_self(call, replace(Type.constant(call.shapes[0]), varies=varies))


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
