"""The simulated GPU's tensors. Each is a plain tensor, whose storage keeps one on the host for its bytes."""

import weakref

import torch

TYPE = "sim"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set = torch.ops.aten.set_.source_Storage_storage_offset
usage = {"now": 0, "peak": 0}


def is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == TYPE


def host_view(tensor):
    """The same bytes, as a CPU tensor."""
    storage = getattr(tensor.untyped_storage(), "host", None)
    if storage is None or not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    if not storage.nbytes():
        raise RuntimeError("an illegal memory access: the tensor's storage has been freed")
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def device_view(host, into=None):
    """A tensor on the simulated GPU that takes over the bytes of `host`."""
    own = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), torch.device(TYPE, 0), own.nbytes())
    storage.host = own
    _count(own.nbytes())
    weakref.finalize(storage, lambda: _count(-own.nbytes())).atexit = False
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    _set.redispatch(CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def pinned(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_page_locked")


def patch_tensors():
    """torch has no hooks in Python for pinning memory, or for resizing a storage as FSDP2 does."""
    size, resize = torch.UntypedStorage.size, torch.UntypedStorage.resize_

    def resize_(storage, nbytes):
        if host := hasattr(storage, "host"):
            _count(nbytes - storage.host.nbytes())
        return resize(storage.host if host else storage, nbytes)

    torch.UntypedStorage.resize_ = resize_
    torch.UntypedStorage.size = lambda storage: size(getattr(storage, "host", storage))
    torch.Tensor.pin_memory = lambda tensor: pinned(tensor.clone())
    torch.Tensor.is_pinned = is_pinned


def _count(nbytes):
    usage["now"] += nbytes
    usage["peak"] = max(usage.values())
