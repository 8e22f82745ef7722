"""The private parts of torch that the checker, the verifier and the planner need, to follow a step op by op."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from truemesh._torch import _aten, _c10d

DispatchMode = TorchDispatchMode
WAIT = _c10d.wait_tensor.default
ITEM = _aten._local_scalar_dense.default
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor")
COLLECTIVE_KINDS = {
    _c10d.all_reduce.default: "all-reduce",
    _c10d.all_gather_into_tensor.default: "all-gather",
    _c10d.reduce_scatter_tensor.default: "reduce-scatter",
    _c10d.all_to_all_single.default: "all-to-all",
}
# Functions whose frames show that the autograd engine, or a checkpoint's second forward, is running.
AUTOGRAD_ENGINE_FRAME = "_engine_run_backward"
RECOMPUTATION_FRAME = "recompute_fn"


def fake_tensor_mode() -> Any:
    """Tensors with shapes and no memory. They claim to be on the CPU, since fake GPU tensors abort a CPU build."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


def value_dependent_errors() -> tuple[type[Exception], ...]:
    """What fake tensors raise when the code needs a value."""
    from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode


def literal_values(tensor: Tensor) -> list[Any] | None:
    """What `torch.tensor(...)` was given, if that is small."""
    from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily

    with unset_fake_temporarily():
        return None if is_fake(tensor) or tensor.numel() > 64 else tensor.flatten().tolist()


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def newest_autograd_node() -> int:
    return torch.autograd._get_sequence_nr() - 1


def run_cpu_kernel(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Past all dispatch modes, which so see the ops that a custom op is made of."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def schema_of(op: Any) -> Any:
    """Of an overload, of an op's default overload, or of a function made by torch.library.custom_op."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        op = getattr(op, "default" if "default" in op.overloads() else op.overloads()[0])
    if not hasattr(op, "_schema"):
        raise TypeError(f"{op!r} is not a torch op: make it one with torch.library.custom_op")
    return op._schema


def returns_values(op: Any) -> bool:
    """False for the ops that only ask for a device or a size, or mark a profile."""
    return op.namespace not in ("prim", "profiler") and not op._schema.name.startswith(("aten::sym_", "aten::is_"))


def bind_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[dict[str, Any], list[Tensor]]:
    """The arguments by name with their defaults, less any `out=`, and the tensors that the op writes."""
    bound = {}
    written: list[Tensor] = []
    for index, argument in enumerate(op._schema.arguments):
        value = args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        if argument.alias_info is not None and argument.alias_info.is_write and value is not None:
            written += value if isinstance(value, list | tuple) else [value]
        if not argument.is_out:
            bound[argument.name] = value
    return bound, written


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """The op's own composite kernel, else the entry in torch's table, else a primitive's eager form."""
    from torch._decomp import decomposition_table

    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if key in op.py_kernels or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return op.decompose
    return decomposition_table.get(op) or getattr(op, "impl_aten", None)


@contextmanager
def replacing_einsum(replacement: Callable[[str, Sequence[Tensor]], Tensor | None]) -> Iterator[None]:
    """Above autograd, where einsum is still one op. Where `replacement` gives None, torch's own runs."""

    def einsum(equation: str, operands: Sequence[Tensor], *, path: Any = None) -> Tensor:
        result = replacement(equation, operands)
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return _aten.einsum.default._op_dk(composite, equation, operands, path=path) if result is None else result

    with torch.library._scoped_library("aten", "IMPL") as library:
        with suppress(RuntimeError):  # an enclosing check has it already
            library.impl("einsum", einsum, "AutogradCPU")
        yield
