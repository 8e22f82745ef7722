"""Running torch's ops on the simulated GPU: by the CPU's kernels, under a GPU's rules on devices and waiting."""

import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_map

from tests.gpu.simulated import runtime
from tests.gpu.simulated.memory import CPU_KERNEL, TYPE, device_view, host_view, is_pinned, is_simulated, pinned

aten = torch.ops.aten
_KEY = "PrivateUse1"
_libraries = []
# The host needs a value, or the size of a result.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# These have no kernel for a CPU, but one for all devices that needs more of a backend than this one has.
_ALSO = ["arange", "arange.start", "arange.start_step", "convolution", "convolution_backward", "eye", "eye.m"]
_MATMULS = {"mm", "bmm", "addmm"}


def register(own_kernels):
    """`own_kernels` stand in for a GPU's. They are given CPU tensors."""
    special = {"_to_copy": _to_copy, "copy_": _copy, "resize_": _resize, "record_stream": lambda *_: None}
    special["_has_compatible_shallow_copy_type"] = lambda *_: True  # for `tensor.data = ...`
    special |= {name: partial(_empty, _op("aten", name)) for name in ("empty.memory_format", "empty_strided")}
    for space in ("aten", "c10d"):
        library = torch.library.Library(space, "IMPL")
        _libraries.append(library)
        names = [
            name.removeprefix(f"{space}::") for name in torch._C._dispatch_get_all_op_names() if _runs(name, space)
        ]
        for name in dict.fromkeys([*names, *_ALSO, *special, *own_kernels] if space == "aten" else names):
            op = _op(space, name)
            if name in special:
                kernel = special[name]
            elif op.is_view or op.overloadpacket in (aten.set_, aten.is_set_to):
                kernel = partial(op.redispatch, CPU_KERNEL)  # these touch no bytes
            else:
                kernel = partial(_run, op, own_kernels.get(name, op))
            with warnings.catch_warnings(action="ignore"):  # of overriding the collectives
                library.impl(name, kernel, _KEY)
    _libraries.append(torch.library.Library("_", "IMPL"))
    _libraries[-1].fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")  # it casts nothing


def _runs(name, space):
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return name.startswith(f"{space}::") and has_kernel("CPU") and not has_kernel("CompositeImplicitAutograd")


def _op(space, name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), overload or "default")


def _run(op, kernel, *args, **kwargs):
    name, given = op.overloadpacket.__name__, {}

    def to_host(value):
        if is_simulated(value):
            host = host_view(value)
            given[id(host)] = value, host
            return host
        if isinstance(value, list):
            return [to_host(each) for each in value]
        if isinstance(value, torch.Tensor) and value.ndim:
            if name not in _INDEXING or not is_simulated(args[0]) or value.is_floating_point():
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got sim:0 and cpu")
            runtime.wait("an index on the host")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value):
        if isinstance(value, list | tuple):
            return type(value)(map(to_device, value)) if type(value) in (list, tuple) else tree_map(to_device, value)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in given:
            return device_view(value)
        tensor = given[id(value)][0]
        return tensor if tensor.shape == value.shape else device_view(value, into=tensor)  # an `out` was resized

    if _waits(name, args, kwargs):
        runtime.wait(name)
    host_args, host_kwargs = to_host(list(args)), {key: to_host(value) for key, value in kwargs.items()}
    if kernel is op and any(isinstance(each, int | float) for each in args[:2]):
        kernel = op.overloadpacket  # a number that stood for a tensor arrives as a number
    if name in _MATMULS and not kwargs and {each.dtype for each in host_args} == {torch.bfloat16}:
        result = to_device(kernel(*(each.float() for each in host_args)).bfloat16())  # the same, and far quicker
    elif name == "native_layer_norm_backward" and host_args[0].dtype == torch.bfloat16:
        # A GPU sums over the tokens in float32, and a CPU in bfloat16.
        grads = kernel(*(each.float() if isinstance(each, torch.Tensor) else each for each in host_args))
        result = to_device(tuple(None if each is None else each.to(host_args[0].dtype) for each in grads))
    else:
        result = to_device(kernel(*host_args, **host_kwargs))
    to_host = to_device = None  # each refers to itself, and that cycle would keep the operands' memory
    return result


def _waits(name, args, kwargs):
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _empty(op, *args, **options):
    host = op(*args, **options | {"device": "cpu", "pin_memory": False})
    if host.is_floating_point():  # so that reading what nothing wrote shows
        host.untyped_storage().fill_(255)
    return device_view(host)


def _resize(tensor, size, memory_format=None):
    host = host_view(tensor)
    return tensor if host.shape == tuple(size) else device_view(host.clone().resize_(size), into=tensor)


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    like = host_view(source) if is_simulated(source) else source
    target = torch.empty_like(like, dtype=dtype, memory_format=memory_format or torch.preserve_format)
    if device is not None and device.type == "meta":
        return target.to("meta")
    if (device or source.device).type == TYPE:
        return _copy(device_view(target), source, non_blocking)
    return _copy(pinned(target) if non_blocking else target, source, non_blocking)


def _copy(target, source, non_blocking=False):
    into, values = (host_view(each) if is_simulated(each) else each for each in (target, source))
    if is_simulated(target) != is_simulated(source):
        runtime.refuse_to_record("a copy from or to the host")
        if not (non_blocking and is_pinned(source if is_simulated(target) else target)):
            runtime.wait("a copy that blocks, or whose memory on the host is not pinned")
        elif is_simulated(source):
            runtime.under_way.append((into, values.clone()))
            into.untyped_storage().fill_(255)
            return target
    into.copy_(values)
    return target
