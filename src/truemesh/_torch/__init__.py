"""The private torch functions that truemesh calls. Each is probed by capability, never by version."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed._functional_collectives  # registers the ops' shape functions
from torch import Tensor
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

_aten = torch.ops.aten
_c10d = torch.ops._c10d_functional

# The functional collectives are the only ones that the compiler can trace and reorder. Their own derivatives are not
# the ones that the sharding types call for, so they are used only inside our autograd functions.
SUMMING_COLLECTIVES = (_c10d.all_reduce.default, _c10d.reduce_scatter_tensor.default)

# What the first `torch.compile` of a process imports, in about two seconds.
COMPILER_MODULES = (
    "torch._dynamo.backends.common",
    "torch._inductor.pattern_matcher",
    "torch._inductor.debug",
    "torch.distributed.tensor.experimental",
)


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


def selective_checkpoint_options(contexts: Callable[[], Any]) -> dict[str, Any]:
    """For `checkpoint`. What it keeps goes past any hooks on saved tensors, which newer torch must be told."""
    taken = inspect.signature(checkpoint).parameters
    return {"context_fn": contexts, **{name: False for name in ["respect_saved_tensors_hooks"] if name in taken}}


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
