"""The fallback for an op with no rule: the same computation in other ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from truemesh._torch import tracing as torch_tracing

_FOREACH = "aten::_foreach_"
# The op for one tensor, where its name is not the foreach op's.
_SINGLE = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def find_decomposition(op: Any) -> Callable[..., Any] | None:
    name = torch_tracing.schema_of(op).name
    if name.startswith(_FOREACH):
        return partial(_one_by_one, name.removeprefix(_FOREACH))
    return torch_tracing.decomposition_of(op)


def _one_by_one(name: str, *args: Any, **kwargs: Any) -> list[Any]:
    base = name.removesuffix("_")
    single = getattr(torch.ops.aten, _SINGLE.get(base, base) + name[len(base) :])
    count = len(next(arg for arg in args if isinstance(arg, list | tuple)))
    if base in ("addcmul", "addcdiv"):  # the factor changes no type, and the single op takes it by keyword
        args = args[:3]
    return [single(*(arg[i] if isinstance(arg, list | tuple) else arg for arg in args), **kwargs) for i in range(count)]
