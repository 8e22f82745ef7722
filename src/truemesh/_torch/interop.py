"""The private parts of torch that `typecheck` needs, for code that is written with torch.distributed."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from torch import Tensor

from truemesh._torch import group_named


@contextmanager
def pretended_world(size: int) -> Iterator[None]:
    """A default process group in which this process is the first rank, and nothing is sent."""
    dist, excepthook = torch.distributed, sys.excepthook
    dist.init_process_group(_fake_backend(), rank=0, world_size=size, store=dist.HashStore())
    sys.excepthook = excepthook  # torch's own puts the rank before each line
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def pretended_group(ranks: list[int]) -> Any:
    """The other ranks need not make it, and the names of later groups stay as they would be."""
    dist = torch.distributed
    world = dist.distributed_c10d._world
    count, group = world.group_count, dist.new_group(ranks, backend=_fake_backend(), use_local_synchronization=True)
    world.group_count = count
    return group


def _fake_backend() -> str:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # which registers it
    return "fake"


def group_given_to_op(group: Any) -> Any:
    if isinstance(group, str):
        return group_named(group)
    return torch.distributed.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def reduction_given_to_op(reduction: Any) -> str:
    """Such as "sum" or "max"."""
    if isinstance(reduction, str):
        return reduction.lower()
    kind = _noted_reductions[-1] if _noted_reductions else reduction.op()
    return torch.distributed.ReduceOp.RedOpType(kind).name.lower()


_noted_reductions: list[Any] = []


@contextmanager
def noting_reductions() -> Iterator[None]:
    """In older torch an op cannot read the reduction that it is given, so that is noted on the way to the op."""
    dist: Any = torch.distributed

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            given = [getattr(each, "reduceOp", each) for each in (*args, *kwargs.values())]
            given = [each.op if isinstance(each, dist.ReduceOp) else each for each in given]
            kinds = [each for each in given if isinstance(each, dist.ReduceOp.RedOpType)]
            _noted_reductions.append(kinds[0] if kinds else dist.ReduceOp.SUM)
            try:
                return method(*args, **kwargs)
            finally:
                _noted_reductions.pop()

        return noted

    reducing = [name for name in vars(dist.ProcessGroup) if "reduce" in name and not name.endswith("__")]
    with ExitStack() as stack:
        for name in () if _can_read_reductions() else reducing:
            stack.enter_context(patch.object(dist.ProcessGroup, name, noting(getattr(dist.ProcessGroup, name))))
        yield


@functools.cache
def _can_read_reductions() -> bool:
    methods = torch._C._jit_get_custom_class_schemas()  # type: ignore[attr-defined]
    return any(method.name == "op" and "ReduceOp" in str(method) for method in methods)


def as_result_of_op(work: Any) -> Any:
    return work.boxed()


def with_real_tensors() -> Any:
    """A context in which the fake mode is off."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


def without_modes() -> Any:
    """A context in which ops run as they would outside the checker."""
    return torch.utils._python_dispatch._disable_current_modes()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order."""
    common = vars(torch._prims_common)
    test = common.get("is_non_overlapping_and_dense_or_false") or common["is_non_overlapping_and_dense"]
    return not tensor.numel() or test(tensor)


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(dtensor: Any) -> Tensor:
    return dtensor._local_tensor


@contextmanager
def watching_dtensors(around: Callable[..., Any], on_read: Callable[[Any, Tensor], None]) -> Iterator[None]:
    """DTensor changes its form outside of ops. `around(name, stage, run, ctx, *args)` runs each such change.

    `on_read(dtensor, local)` hears when a local tensor is taken out.
    """
    from torch.distributed.tensor import DTensor, _api, _redistribute

    functions = {
        "from_local": _api._FromTorchTensor,
        "to_local": _api._ToTorchTensor,
        "redistribute": _redistribute.Redistribute,
    }
    slot = vars(DTensor)["_local_tensor"]

    def read(dtensor: Any) -> Tensor:
        on_read(dtensor, local := slot.__get__(dtensor))
        return local

    with ExitStack() as stack:
        for name, function in functions.items():
            for stage in ("forward", "backward"):
                watched = functools.partial(around, name, stage, getattr(function, stage))
                stack.enter_context(patch.object(function, stage, staticmethod(watched)))
        stack.enter_context(patch.object(DTensor, "_local_tensor", property(read, slot.__set__)))
        # The caches would hand a later, equal device mesh the process groups of this one, which send nothing.
        stack.callback(DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear)
        stack.callback(getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None))
        yield


def gathering_with_a_plain_backward() -> Any:
    """Without NCCL, `torch.distributed.nn`'s all_gather spells out its backward's reduce-scatter in other ops."""
    from torch.distributed.nn.functional import _AllGather

    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        own = grads[0].new_empty(grads[0].shape)
        torch.distributed.reduce_scatter(own, list(grads), group=ctx.group)
        return None, own

    return patch.object(_AllGather, "backward", staticmethod(backward))


def placements_of_gradient(from_local_ctx: Any) -> tuple[Any, Sequence[Any]]:
    """The device mesh and the placements that the backward of `DTensor.from_local` brings a gradient to."""
    from torch.distributed.tensor import Replicate

    ctx = from_local_ctx
    saved = vars(ctx)
    placements = saved.get("forward_input_placements") or saved["previous_placement"]
    mesh = saved.get("forward_input_device_mesh") or saved["previous_device_mesh"]
    return mesh, saved.get("grad_placements") or [Replicate() if each.is_partial() else each for each in placements]


class SymbolicNode:
    """What torch's C++ expects inside a SymInt, a SymFloat or a SymBool. It brings `value` to a dispatch mode.

    `combine(function, *values)` does arithmetic, and `settle(value)` gives a plain number where C++ needs one.
    """

    _FUNCTIONS: ClassVar[dict[str, Callable[..., Any]]] = {
        **{name: getattr(operator, name) for name in "add sub mul mod pow neg eq ne lt le gt ge".split()},  # noqa: SIM905
        **dict.fromkeys(("floordiv", "int_floordiv"), operator.floordiv),
        **dict.fromkeys(("truediv", "float_truediv", "int_truediv"), operator.truediv),
        **{"sym_min": min, "sym_max": max, "sym_float": float, "float_pow": operator.pow},  # noqa: PIE800
        **{"sym_and": operator.and_, "sym_or": operator.or_, "sym_not": operator.not_},  # noqa: PIE800
    }

    def __init__(self, value: Any, kind: type, combine: Callable[..., Any], settle: Callable[[Any], Any]) -> None:
        self.value, self.kind, self._combine, self._settle = value, kind, combine, settle

    def __getattr__(self, name: str) -> Callable[..., Any]:
        is_known = isinstance(self.value, int | float)
        if function := self._FUNCTIONS.get(name):
            return lambda *others: self._like(self._combine(function, self.value, *(each.value for each in others)))
        if name.startswith("wrap_"):
            return self._like
        if name.startswith("guard_") or name in ("expect_true", "int_", "bool_"):
            return lambda *place: self._settle(self.value)
        answers = {
            **{f"is_{kind.__name__}": self.kind is kind for kind in (int, float, bool)},
            "is_nested_int": False,
            "is_constant": False,
            "is_symbolic": True,
            "has_hint": True,
            "statically_known_true": is_known and bool(self.value),
            "maybe_as_int": self.value if is_known else None,
            "clone": self,
            "str": str(self.value),
        }
        if name not in answers:
            raise AttributeError(name)
        return lambda *place: answers[name]

    def _like(self, value: Any) -> "SymbolicNode":
        return SymbolicNode(value, type(getattr(value, "own", value)), self._combine, self._settle)
