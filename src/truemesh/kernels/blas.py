"""Which library multiplies matrices on a CPU.

torch's x86 builds have MKL, which leaves its tuned kernels to Intel's processors. On AMD's, NumPy's OpenBLAS is faster.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truemesh import _torch

# Multiplications. A smaller product takes less time than is lost on the way through Python.
_SMALLEST = 1 << 22
# With float64, `verify` takes the same way as the run.
_DTYPES = (torch.float32, torch.float64)
# One engine's loss may call another, and an op can be replaced only once.
_IN_USE = threading.Lock()


@contextmanager
def fastest_matmul(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Within this, `torch.mm` may run in OpenBLAS. The choice is never made by timing, so that runs repeat."""
    # On several threads, the two libraries' pools would wait for each other's cores.
    suits = device.type == "cpu" and dtype in _DTYPES and torch.get_num_threads() == 1
    with ExitStack() as stack:
        if suits and (blas := better_blas()) and _IN_USE.acquire(blocking=False):
            stack.callback(_IN_USE.release)
            for context in (blas.limit(limits=1), np.errstate(all="ignore"), _torch.replacing_mm(_suits, _multiply)):
                stack.enter_context(context)
        yield


@functools.cache
def better_blas() -> Any:
    if not (torch.backends.mkl.is_available() and _is_amd()):
        return None
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(internal_api="openblas")
    return blas if blas.lib_controllers else None


def _is_amd() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as file:
            return "AuthenticAMD" in file.read(200)
    except OSError:
        return False


def _suits(left: Tensor, right: Tensor, out: Tensor | None) -> bool:
    """Whatever is unusual or wrong is left to torch."""
    # The devices come first: the compiler's fake tensors pass through here, and a look at their sizes would fix them.
    if not (left.is_cpu and right.is_cpu and left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0]):
        return False
    if left.numel() * right.shape[1] < _SMALLEST or left.dtype not in _DTYPES:
        return False
    fits = out is None or (_is_plain(out, left.dtype) and out.shape == (len(left), right.shape[1]))
    return fits and _is_plain(left, left.dtype) and _is_plain(right, left.dtype)


def _is_plain(x: Tensor, dtype: torch.dtype) -> bool:
    dense = x.is_cpu and x.dtype == dtype and x.layout == torch.strided
    return dense and min(x.stride()) == 1


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    np.matmul(_array(left), _array(right), out=_array(out))


def _array(x: Tensor) -> np.ndarray:
    """Not by `x.numpy()`, after which FSDP2 could no longer free the tensor's memory."""
    layout = {"shape": tuple(x.shape), "strides": tuple(x.itemsize * stride for stride in x.stride())}
    interface = {"data": (x.data_ptr(), False), "typestr": f"=f{x.itemsize}", "version": 3, **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
