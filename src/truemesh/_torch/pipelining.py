"""The private parts of torch's pipeline schedules, and how its versions differ in them."""

import functools
import importlib.util
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch


def schedule_class(name: str) -> type:
    """Older torch sends a message between two stages of one rank, which gloo refuses. Its runtime does not."""
    schedules = importlib.import_module("torch.distributed.pipelining.schedules")
    base, runtime = getattr(schedules, name), schedules._PipelineScheduleRuntime
    if issubclass(base, runtime | schedules.PipelineScheduleSingle):
        return base

    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)
        self._prepare_schedule_with_comms(self.pipeline_order)

    return type(name, (base, runtime), {"__init__": start})


def schedule_actions(class_name: str, ranks: int, micro_batches: int) -> list[str]:
    """Each rank's work in a schedule of torch's with two stages a rank, as text such as "0F1 3I0"."""
    base = schedule_class(class_name)
    without_messages = type(class_name, (base,), {"_prepare_schedule_with_comms": lambda *args, **kwargs: None})
    stages = [SimpleNamespace(num_stages=2 * ranks, group_size=ranks, group_rank=0, submod=None) for _ in range(2)]
    order = without_messages(stages, micro_batches).pipeline_order
    return [" ".join(map(str, order[rank])) for rank in range(ranks)]


@functools.cache
def pipeline_keeps_messages() -> bool:
    """Whether a stage has a lasting buffer for each micro-batch that it receives. Later ones free each after use."""
    return importlib.util.find_spec("torch.distributed.pipelining._recv_buffers") is None


@functools.cache
def can_split_backward() -> bool:
    """Older torch frees a custom function between a split backward's halves, and adds up its outputs' gradients."""
    halves = importlib.import_module("torch.distributed.pipelining._backward")

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: (x + weight, x + 2 * weight))
        backward = staticmethod(lambda ctx, first, second: (first + second, first + 2 * second))

    with torch.enable_grad(), suppress(RuntimeError):
        x, weight = (torch.ones((), device="cpu", requires_grad=True) for _ in range(2))
        _, groups = halves.stage_backward_input([torch.add(*Twice.apply(x, weight))], None, [x], iter([weight]))
        halves.stage_backward_weight(iter([weight]), groups)
        return weight.grad is not None and weight.grad.item() == 3
    return False


def make_room_for_gradients(param_groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
    """Before a split backward's second half, which can add to a gradient wider than its weight and cannot start one.

    Newer FSDP2 gives a bfloat16 weight a gradient in `dtype`, and at times leaves its `grad_dtype` open until then.
    """
    for weight in (node.variable for group in param_groups for node in group["params"]):
        if weight.grad is None and getattr(weight, "grad_dtype", weight.dtype) != weight.dtype:
            weight.grad = torch.zeros_like(weight, dtype=dtype)
