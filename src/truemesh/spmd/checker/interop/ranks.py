"""The rank as one process sees it: a number that knows its value on every rank, and keeps that through arithmetic.

It is no subclass of int, because Python and torch read the value of one without asking it, as in `0.5 * rank`. As a
SymInt it reaches the checker inside an op's arguments, and any other reader has to call one of its methods.
"""

import json
import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from truemesh._torch import interop as torch_interop
from truemesh.spmd.checker.interop.source import is_library
from truemesh.spmd.checker.interop.tables import Table, combine, index_of, own_value, tabulate
from truemesh.spmd.checker.interop.world import World

# Of the blocks that are running: what each does when Python takes the plain value of a Table.
_LISTENERS: list[Callable[[Table], None]] = []
# torch's functions that hand a rank on to their caller.
_GETTERS = ("get_rank", "get_local_rank", "get_group_rank", "get_coordinate")


def _settle(number: Any) -> Any:
    if isinstance(number, Table) and _LISTENERS:
        _LISTENERS[-1](number)
    return own_value(number)


class RankNumber:
    node: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.node.kind

    def __repr__(self) -> str:
        return repr(self.node.value.own)

    def __format__(self, spec: str) -> str:
        return format(self.node.value.own, spec)

    def __reduce_ex__(self, protocol: Any) -> tuple[type, tuple[Any]]:
        return self.node.kind, (self.node.value.own,)

    def __copy__(self, memo: Any = None) -> "RankNumber":
        return self

    __deepcopy__ = __copy__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "node" or not hasattr(self.node.kind, name):
            raise AttributeError(name)
        return getattr(_settle(self.node.value), name)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(each, int | float) for each in operands):
            return NotImplemented
        return as_number(combine(function, *map(as_table, operands[::-1] if reflected else operands)))

    return method


def _conversion(function: Callable[[Any], Any]) -> Callable[[RankNumber], Any]:
    return lambda self: function(_settle(combine(function, self.node.value)))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(RankNumber, f"__{_name}__", _arithmetic(getattr(operator, f"__{_name}__")))
    setattr(RankNumber, f"__r{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(RankNumber, f"__{_name}__", _arithmetic(getattr(operator, _name)))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(RankNumber, f"__{_function.__name__}__", _arithmetic(_function))
for _function in (bool, int, float, hash, operator.index):  # type: ignore[assignment]
    setattr(RankNumber, f"__{_function.__name__}__", _conversion(_function))

_SYMBOLIC = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}
_CLASSES = {kind: type(f"RankNumber[{kind.__name__}]", (RankNumber, base), {}) for kind, base in _SYMBOLIC.items()}


def as_number(value: Any) -> Any:
    """What the checked code holds for a Table."""
    if not isinstance(value, Table):
        return value
    if type(value.own) not in _CLASSES:
        return _settle(value)
    return _CLASSES[type(value.own)](torch_interop.SymbolicNode(value, type(value.own), combine, _settle))


def as_table(value: Any) -> Any:
    """Undoes `as_number`, also for what C++ has worked out from one."""
    is_ours = isinstance(value, tuple(_SYMBOLIC.values())) and isinstance(value.node, torch_interop.SymbolicNode)  # type: ignore[attr-defined]
    return value.node.value if is_ours else value


def rank_on(world: World, atoms: list[str]) -> Any:
    """Plain for torch's and truemesh's own code, which the checker trusts."""
    sizes = world.sizes_of(atoms)
    own = index_of(world.place, sizes)
    return as_number(tabulate(sizes, range(math.prod(sizes.values())), own)) if _is_asked_by_user() else own


def _is_asked_by_user() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__package__") == __package__
        or (frame.f_code.co_name in _GETTERS and is_library(frame.f_code.co_filename))
    ):
        frame = frame.f_back
    return not is_library(frame.f_code.co_filename)


@contextmanager
def followed(world: World, atoms_of: Callable[[Any], list[str]], listener: Callable[[Table], None]) -> Iterator[None]:
    """Within this, torch.distributed answers with RankNumbers, and `listener` hears of each one that is made plain."""
    rank, group_rank, coordinate = dist.ProcessGroup.rank, dist.get_group_rank, DeviceMesh.get_coordinate
    encode = json.JSONEncoder.default

    def own_rank(group: Any) -> Any:
        return rank_on(world, atoms_of(group)) if _is_asked_by_user() else rank(group)

    def get_group_rank(group: Any, global_rank: Any) -> Any:
        if as_table(global_rank) == as_table(own_rank(dist.group.WORLD)):
            return own_rank(group) if isinstance(global_rank, RankNumber) else group_rank(group, global_rank)
        return group_rank(group, operator.index(global_rank))

    def get_coordinate(mesh: DeviceMesh) -> Any:
        if (found := coordinate(mesh)) is None or not _is_asked_by_user():
            return found
        return type(found)(list(map(own_rank, mesh.get_all_groups())))

    def default(encoder: json.JSONEncoder, value: Any) -> Any:
        return value.node.value.own if isinstance(value, RankNumber) else encode(encoder, value)

    with ExitStack() as stack:
        for owner, name, value in (
            (dist.ProcessGroup, "rank", own_rank),
            (dist, "get_group_rank", get_group_rank),
            (distributed_c10d, "get_group_rank", get_group_rank),
            (DeviceMesh, "get_coordinate", get_coordinate),
            (json.JSONEncoder, "default", default),
        ):
            stack.enter_context(patch.object(owner, name, value))
        _LISTENERS.append(listener)
        stack.callback(_LISTENERS.pop)
        yield
