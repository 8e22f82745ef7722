"""The private torch functions that truemesh calls. Each is probed by capability, never by version."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed._functional_collectives  # registers the ops' shape functions
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_c10d = torch.ops._c10d_functional

# The functional collectives are the only ones that the compiler can trace and reorder. Their own derivatives are not
# the ones that the sharding types call for, so they are used only inside our autograd functions.
SUMMING_COLLECTIVES = (_c10d.all_reduce.default, _c10d.reduce_scatter_tensor.default)


def all_reduce(x: Tensor, op: str, group: str) -> Tensor:
    return wait_for(_c10d.all_reduce(x.contiguous(), op, group))


def all_gather(x: Tensor, size: int, group: str) -> Tensor:
    return wait_for(_c10d.all_gather_into_tensor(x.contiguous(), size, group))


def reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    return wait_for(_c10d.reduce_scatter_tensor(x.contiguous(), "sum", size, group))


def all_to_all(x: Tensor, sent: Sequence[int], received: Sequence[int], group: str) -> Tensor:
    """`sent` and `received` count the rows that go to and come from each rank."""
    return wait_for(start_all_to_all(x, sent, received, group))


def start_all_to_all(x: Tensor, sent: Sequence[int], received: Sequence[int], group: str) -> Tensor:
    """Nothing may read the result before `wait_for`."""
    return _c10d.all_to_all_single(x.contiguous(), list(received), list(sent), group)


def wait_for(in_flight: Tensor) -> Tensor:
    mark_wait()
    arrived = _c10d.wait_tensor(in_flight)
    mark_wait()
    return arrived


_wait_markers: list[Callable[[], None]] = []


def mark_wait() -> None:
    """Before and after each wait for another rank."""
    if not torch.compiler.is_compiling() and _wait_markers:
        _wait_markers[-1]()


@contextmanager
def marking_waits(mark: Callable[[], None]) -> Iterator[None]:
    """Calls `mark` at the start and the end of each stretch between waits."""
    _wait_markers.append(mark)
    mark()
    try:
        yield
    finally:
        _wait_markers.pop()()


def custom_op(name: str, function: Any = None, /, *, mutates_args: Sequence[str]) -> Any:
    """`torch.library.custom_op`, whose first call would take a second to import the compiler, only to hide from it."""
    if function is None:
        return functools.partial(custom_op, name, mutates_args=mutates_args)
    op = torch.library.custom_op(name, function, mutates_args=mutates_args)
    if hidden := getattr(op, "_backend_fns", {}).get(None):
        op._backend_fns[None] = lambda *args, **kwargs: (hidden if _has_compiler() else function)(*args, **kwargs)
    return op


def _has_compiler() -> bool:
    return "torch._dynamo" in sys.modules


def fsdp_collectives() -> tuple[type, type]:
    """The classes of FSDP2's own all-gather and reduce-scatter."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

    return DefaultAllGather, DefaultReduceScatter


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


def group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_first_to_claim(key: str) -> bool:
    """Among all ranks. It is no collective: the others need not call it."""
    return not torch.distributed.is_initialized() or default_store().add(f"truemesh/claimed/{key}", 1) == 1


def assume(condition: Any) -> None:
    """Tell the compiler a fact about sizes that come from a tensor's values. Checked when the code runs."""
    torch._check(condition)


def compiled_graph_count() -> int:
    """How many graphs torch.compile has captured in this process."""
    if not _has_compiler():
        return 0
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


@contextmanager
def compiler_settings(cache_tag: str = "") -> Iterator[None]:
    """Around calls of compiled code, and of its backward. Graphs that were cached with another tag are not used."""
    from torch._dynamo import config

    partitioner: Any = importlib.import_module("torch._functorch.config")
    caching: Any = torch.compiler.config
    # Lets the compiler redo a cheap op, such as an activation, whose result only a matmul of the backward reads.
    saving_less = {name: False for name in ["ban_recompute_materialized_backward"] if hasattr(partitioner, name)}
    with (
        # All blocks run one function, in a graph for each kind of block and shape. Past the limit, `fullgraph` raises.
        config.patch(recompile_limit=max(config.recompile_limit, 256)),
        # For the experts' dispatch. `fullgraph` implies it, but in older torch not for the backend.
        config.patch(capture_scalar_outputs=True),
        partitioner.patch(saving_less),
        # The cache knows a custom op by its name alone, and would outlive a change to its backward.
        caching.patch(cache_key_tag=caching.cache_key_tag + cache_tag),
    ):
        yield


def built_by_inductor(source: str) -> Any:
    """A C++ library, as ctypes loads it. inductor picks the compiler and the CPU's instructions, and caches it."""
    from torch._inductor.codecache import CppCodeCache

    return CppCodeCache.load(source)


@functools.cache
def inductor_pass(rewrite: Callable[[Any], None]) -> Any:
    """For the option `post_grad_custom_post_pass`. Cached graphs last until the file of `rewrite` changes."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Pass(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            rewrite(graph)

        def uuid(self) -> bytes:
            return get_hash_for_files((rewrite.__code__.co_filename,))

    return Pass()


def flatten_tree(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves of nested tuples, lists and dicts, and what puts others in their places."""
    leaves, structure = _pytree.tree_flatten(value)
    return leaves, lambda others: _pytree.tree_unflatten(others, structure)


@contextmanager
def replacing_functions(replacements: Mapping[str, Callable[..., Tensor]]) -> Iterator[None]:
    """Those of torch.nn.functional. A function mode would be off in a recomputation, which runs inside `backward`."""
    functions = vars(torch.nn.functional)
    originals = {name: functions[name] for name in replacements}
    functions.update(replacements)
    try:
        yield
    finally:
        functions.update(originals)


def layer_norm_backward(grad: Tensor, x: Tensor, scale: Tensor, weight: Tensor, of_weight: bool) -> Sequence[Tensor]:
    """The gradients of the input and the weight, where the mean was 0."""
    statistics = torch.zeros_like(scale, memory_format=torch.contiguous_format), scale.contiguous()
    wanted = [True, of_weight, False]
    return _aten.native_layer_norm_backward(grad, x, x.shape[-1:], *statistics, weight, None, wanted)[:2]


# The raw flash kernels return the logsumexp, which lets a custom op call their backward without a second forward.
HAS_CPU_FLASH = hasattr(_aten, "_scaled_dot_product_flash_attention_for_cpu_backward")


def cpu_flash(*operands: Tensor, scale: float, mask: Tensor | None, causal: bool = False) -> tuple[Tensor, Tensor]:
    """The queries, keys and values are [documents, heads, tokens, width]."""
    return _aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, causal, attn_mask=mask, scale=scale)


def cpu_flash_backward(
    *operands: Tensor, scale: float, mask: Tensor | None, causal: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the result's gradient, the forward's operands, and its two results."""
    return _aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *operands, 0.0, causal, attn_mask=mask, scale=scale
    )


class VarlenPlan(NamedTuple):
    """Runs of queries, each with its own run of keys, whose last is the last query's own if attention is causal."""

    # Those of the runs of queries and of keys, and a length that no run of each exceeds.
    bounds: tuple[Tensor, Tensor, int, int]
    # Which keys make up those runs. None if that is all of them in order.
    keys: Tensor | None
    window: int | None
    causal: bool


def gpu_flash(q: Tensor, k: Tensor, v: Tensor, plan: VarlenPlan, scale: float) -> tuple[Tensor, Tensor]:
    """Tokens come before heads. `k` and `v` have only the plan's keys."""
    bounds, _, window, causal = plan
    out, lse, *_ = _aten._flash_attention_forward(q, k, v, *bounds, 0.0, causal, False, scale=scale, **_window(window))
    return out, lse.mT[_sequence_and_position(bounds[0], len(q))] if lse.ndim == 3 else lse.T.contiguous()


def gpu_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, plan: VarlenPlan, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    bounds, _, window, causal = plan
    if _pads_logsumexp(q.device, q.dtype):
        padded = lse.new_zeros(len(bounds[0]) - 1, lse.shape[1], bounds[2])
        padded.mT[_sequence_and_position(bounds[0], len(q))] = lse
    else:
        padded = lse.T.contiguous()
    random_state, unused = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
    return _aten._flash_attention_backward(
        grad, q, k, v, out, padded, *bounds, 0.0, causal, random_state, unused, scale=scale, **_window(window)
    )


def _window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


@functools.cache
def _pads_logsumexp(device: torch.device, dtype: torch.dtype) -> bool:
    """CUDA's kernel gives [heads, tokens]. Some of ROCm's give [sequences, heads, longest]."""
    x, bounds = torch.zeros(2, 1, 64, dtype=dtype, device=device), torch.arange(3, dtype=torch.int32, device=device)
    return _aten._flash_attention_forward(x, x, x, bounds, bounds, 1, 1, 0.0, True, False)[1].ndim == 3


def _sequence_and_position(bounds: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    token = torch.arange(tokens, device=bounds.device)
    sequence = torch.searchsorted(bounds.long(), token, right=True) - 1
    return sequence, token - bounds[sequence]


def cudnn_attention(*operands: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Causal. The queries, keys and values are [rows, heads, tokens, width]."""
    out, lse, *_ = _aten._scaled_dot_product_cudnn_attention(*operands, None, True, 0.0, True, scale=scale)
    return out, lse.flatten(2)


def cudnn_attention_backward(*operands: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Of the result's gradient, the forward's operands, and its two results."""
    *others, lse = operands
    seed, tokens = lse.new_empty((), dtype=torch.int64), lse.shape[2]
    return _aten._scaled_dot_product_cudnn_attention_backward(
        *others, lse.contiguous().unsqueeze(-1), seed, seed, None, None, None, tokens, tokens, 0.0, True, scale=scale
    )


def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Every stride but the innermost must be a multiple of 16 bytes."""
    return _aten._grouped_mm(left, right, ends)


@contextmanager
def autograd_inside_an_op() -> Iterator[None]:
    """A custom op runs below autograd. This turns it on again, for a backward op that differentiates its forward."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield


@contextmanager
def replacing_mm(
    suits: Callable[[Tensor, Tensor, Tensor | None], bool], multiply: Callable[[Tensor, Tensor, Tensor], None]
) -> Iterator[None]:
    """Just above the device's kernel, so that autograd, dispatch modes and the compiler still see torch's own op."""
    key = torch._C.DispatchKey.BackendSelect

    def mm(keys: Any, left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor:
        if suits(left, right, out):
            out = left.new_empty(len(left), right.shape[1]) if out is None else out
            multiply(left, right, out)
            return out
        below = keys & torch._C._dispatch_keyset_full_after(key)
        if out is None:
            return _aten.mm.default.redispatch(below, left, right)
        return _aten.mm.out.redispatch(below, left, right, out=out)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("mm", "mm.out"):
            library.impl(name, mm, key.name, with_keyset=True)
        yield


def wants_gradient(ctx: Any, index: int) -> bool:
    """Whether this pass will use a tensor argument's gradient. A split backward makes two, each for some arguments."""
    if not ctx.needs_input_grad[index]:
        return False
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[index][0])
    except (AttributeError, RuntimeError):  # it does not answer for a leaf that is asked for
        return True


def version_of(tensor: Tensor) -> int:
    """Counts the changes in place to a tensor's memory."""
    return tensor._version


def mark_varying(tensor: Tensor, dim: int) -> None:
    """Have the compiler make one graph for every size of `dim`."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dim)


# What the checker and the planner need.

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
