"""Mends a silent fault of torch 2.11's compiler, for truemesh's autograd functions and for a user's.

It makes each tensor within such a function one more result. If the true result is one of those again, as after an op
in place or a `to` that changes nothing, autograd sees one tensor twice, and the backward is given zeros.
"""

import functools
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx


@functools.cache
def keep_gradients_of_aliased_results() -> None:
    if not _loses_them():
        return
    from torch._functorch.autograd_function import AutogradFunctionApply

    operator: Any = AutogradFunctionApply
    apply = operator.__call__

    def apply_apart(self: Any, forward: fx.GraphModule, backward: fx.GraphModule, *given: Any, **options: Any) -> Any:
        return apply(self, _with_distinct_results(forward, len(given)), backward, *given, **options)

    operator.__call__ = apply_apart


def _loses_them() -> bool:
    from torch._dynamo.utils import counters

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return (x + x).contiguous()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return grad + grad

    x = torch.ones((), device="cpu", requires_grad=True)
    # A run reports how many graphs it has compiled, and this is none of them.
    with torch.enable_grad(), patch.dict(counters["stats"]):
        torch.compile(lambda x: Doubled.apply(x), backend="eager", fullgraph=True)(x).backward()
    return not x.grad


def _with_distinct_results(forward: fx.GraphModule, arguments: int) -> fx.GraphModule:
    def run(*given: Any) -> Any:
        results, saved = fx.Interpreter(forward).run(*given)
        if not isinstance(results, tuple):
            return results, saved
        is_repeat = [isinstance(x, Tensor) and any(x is y for y in results[:at]) for at, x in enumerate(results)]
        return tuple(x.view_as(x) if repeats else x for x, repeats in zip(results, is_repeat, strict=True)), saved

    graph = fx.Graph()
    graph.output(graph.call_function(run, tuple(graph.placeholder(f"x{at}") for at in range(arguments))))
    return fx.GraphModule({}, graph)
