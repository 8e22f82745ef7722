"""Finding the units of a model that are the same but for their weights, so that each kind is checked once."""

import functools
import types
from collections.abc import Hashable, Mapping
from enum import Enum
from typing import Any

from torch import Tensor

from truemesh.layers.model import Model
from truemesh.spmd import Axis, Mesh


def repeats(model: Model) -> dict[str, list[str]]:
    """For the first unit of each kind, the later ones that it can stand for."""
    first_of: dict[object, str] = {}
    found: dict[str, list[str]] = {}
    for name, unit in model.units.items():
        first = first_of.setdefault(_structure(unit, frozenset()), name)
        found.setdefault(first, []).extend([name] if name != first else [])
    return found


def _structure(value: Any, inside: frozenset[int]) -> object:
    """Equal for two objects only if code that reads them runs the same ops. What it cannot see into differs."""
    if isinstance(value, int | float | str | bytes | None):
        return type(value), value
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype, value.requires_grad
    if id(value) in inside or isinstance(value, Enum | Mesh | Axis | type | types.ModuleType):
        return id(value)
    inner = functools.partial(_structure, inside=inside | {id(value)})
    if isinstance(value, Mapping):
        return tuple((inner(key), inner(item)) for key, item in value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return type(value), tuple(map(inner, value))
    if isinstance(value, types.FunctionType):
        return (
            value.__code__,
            inner(value.__defaults__),
            inner([cell.cell_contents for cell in value.__closure__ or ()]),
        )
    if isinstance(value, functools.partial):
        return inner((value.func, value.args, value.keywords))
    if isinstance(value, types.MethodType) or not hasattr(value, "__dict__"):
        return value if isinstance(value, Hashable) else id(value)
    return type(value), inner(vars(value))
