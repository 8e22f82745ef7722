"""einsum, for operands that have one element a rank along a split dimension.

torch's own takes any size of 1 for a broadcast, and folds it into whichever dimension is at hand, which no type
survives. The same sum, written as products of broadcast operands, keeps every dimension apart; and fake tensors do not
mind the size of the products.
"""

import functools
import re
from collections.abc import Sequence

import torch
from torch import Tensor


def einsum_by_broadcasting(equation: str, operands: Sequence[Tensor]) -> Tensor | None:
    """None for an equation that takes a diagonal."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    inputs = [_labels(term, operand.ndim) for term, operand in zip(given.split(","), operands, strict=True)]
    if any(len(set(labels)) < len(labels) for labels in inputs):
        return None
    every = [label for labels in inputs for label in labels]
    spread = sorted({label for label in every if label[0] == "."}, key=lambda label: -int(label[1:]))
    once = sorted(label for label in every if label[0] != "." and every.count(label) == 1)
    result = _labels(wanted, len(wanted.replace("...", "")) + len(spread)) if arrow else [*spread, *once]
    order = list(dict.fromkeys([*result, *every]))

    def aligned(operand: Tensor, labels: list[str]) -> Tensor:
        operand = operand.permute([labels.index(label) for label in order if label in labels])
        for index, label in enumerate(order):
            operand = operand if label in labels else operand.unsqueeze(index)
        return operand

    product = functools.reduce(torch.mul, map(aligned, operands, inputs))
    return product.sum(list(range(len(result), len(order)))) if len(order) > len(result) else product


def _labels(term: str, ndim: int) -> list[str]:
    """The dimensions under `...` are counted from the right."""
    parts = re.findall(r"\.\.\.|\w", term)
    spread = [f".{index}" for index in range(ndim - len(parts) + 1, 0, -1)]
    return [label for part in parts for label in (spread if part == "..." else [part])]
