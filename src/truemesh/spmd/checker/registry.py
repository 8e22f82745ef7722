"""Which rule types an op, and how users and kernels add their own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from truemesh._torch import tracing as torch_tracing
from truemesh.spmd.checker.algebra import Call, Letters, Operand, contract
from truemesh.spmd.checker.ragged import by_expert
from truemesh.spmd.checker.tensor_type import Type


@dataclass(frozen=True)
class OneOf:
    """Several true readings of one result. Later ops keep those that they can use."""

    readings: list[Type]


Rule = Callable[[Call], Type | OneOf | Sequence[Type]]
# By qualified name, such as "aten::add": one rule serves an op's overloads, and its in-place form.
RULES: dict[str, Rule] = {}


F = TypeVar("F", bound=Rule)


def rule(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update({f"aten::{name}": function for name in names})
        return function

    return register


def find_rule(op: Any) -> Rule | None:
    name = torch_tracing.schema_of(op).name
    if found := RULES.get(name) or RULES.get(name.removesuffix("_")):
        return found
    return RULES["pointwise"] if torch.Tag.pointwise in op.tags else None


def readings_of_results(rule: Rule, call: Call) -> list[list[Type]]:
    found = rule(call)
    if isinstance(found, OneOf):
        return [found.readings]
    return [[found]] if isinstance(found, Type) else [[each] for each in found]


def register_signature(op: Any, signature: str, *, linear: Sequence[int] = (), backward: Any = None) -> None:
    """Declare how a kernel may be split, as in `"b t h D, b S h D -> b t h"`. The checker trusts it.

    There is a term for each tensor argument, and for each result and then each mutated argument.
    A capital dimension must be whole. A small one may be split, and a result without it is a sum over it. `...` stands
    for any number of small ones. `linear` lists the tensor arguments, by position, that may each be a pending sum.
    The term `n:e` is a route's `sizes`, which give each expert `e` its rows `n`.

    `backward` is the op that computes the gradients, if it is a kernel too. It takes the first result's gradient, and
    then any of the forward's arguments under their own names and the forward's results in order. It returns the
    gradients of the leading tensor arguments.
    """
    operands, results = _parse(signature)
    names = _tensor_arguments(op)
    if len(operands) != len(names):
        raise ValueError(f"the signature {signature!r} has {len(operands)} operands, but the op takes {names}")
    RULES[torch_tracing.schema_of(op).name] = lambda call: _apply(call, names, operands, results, linear)
    if backward is not None:
        known, others = dict(zip(names, operands, strict=True)), iter([results[0], *results])
        backward_names = _tensor_arguments(backward)
        terms = [known[name] if name in known else next(others) for name in backward_names]
        RULES[torch_tracing.schema_of(backward).name] = lambda call: _apply(call, backward_names, terms, operands, [0])


def register_rule(op: Any, signature_of: Callable[..., str], *, linear: Sequence[int] = ()) -> None:
    """For an op whose signature depends on its arguments. A rule comes before the op's decomposition.

    `signature_of` gets the op's arguments in order, with each tensor replaced by its local `torch.Size`.
    """
    names = _tensor_arguments(op)

    def typed(call: Call) -> list[Type]:
        arguments = (torch.Size(value.shape) if isinstance(value, Type) else value for value in call.args.values())
        return _apply(call, names, *_parse(signature_of(*arguments)), linear)

    RULES[torch_tracing.schema_of(op).name] = typed


def _tensor_arguments(op: Any) -> list[str]:
    kinds = {each.name: str(each.type) for each in torch_tracing.schema_of(op).arguments if "Tensor" in str(each.type)}
    if lists := [name for name, kind in kinds.items() if "List" in kind]:
        raise ValueError(f"a signature cannot describe {lists[0]}, which is a list of tensors")
    return list(kinds)


def _parse(signature: str) -> tuple[list[Letters], list[Letters]]:
    sides = [[term.split() for term in side.split(",")] for side in signature.split("->")]
    words = [word for side in sides for term in side for word in term]
    if len(sides) != 2 or not all(word == "..." or word.replace(":", "", 1).isidentifier() for word in words):
        raise ValueError(f"{signature!r} is not a signature such as 'm k, k n -> m n'")
    return [*sides[0]], [*sides[1]]


def _apply(
    call: Call, names: list[str], terms: Sequence[Letters], results: Sequence[Letters], linear: Sequence[int]
) -> list[Type]:
    if len(terms) != len(names) or len(results) < len(call.shapes):
        raise ValueError(f"the signature of {call.name} needs a term for each of {names} and each of its results")
    given = [index for index, name in enumerate(names) if call[name] is not None]
    operands = [(call[names[i]], list(_expand(terms[i], call[names[i]].ndim, call))) for i in given]
    groups = [(given.index(index),) for index in linear if index in given]
    every = {letter for _, own in operands for letter in own}

    def typed(parts: Sequence[Operand], result: Letters, shape: Sequence[int]) -> Type:
        return contract(call, parts, result, shape, groups, grouped=every)

    rule = partial(by_expert, typed=typed) if any(":" in letter for letter in every) else typed
    return [
        rule(operands, list(_expand(term, len(shape), call)), shape)
        for term, shape in zip(results, call.shapes, strict=False)
    ]


def _expand(term: Letters, ndim: int, call: Call) -> Iterator[str]:
    spare = ndim - len(term) + term.count("...")
    if spare < 0 or (spare and "..." not in term):
        raise ValueError(f"the signature of {call.name} has '{' '.join(term)}' for a tensor of {ndim} dimensions")
    for letter in term:
        yield from (f".{spare - index}" for index in range(spare)) if letter == "..." else [letter]
