"""All that differs between a CPU and a GPU, but for the choice of kernels.

Other code asks here, and never calls `torch.cuda`. So the tests can put a simulated GPU in its place.
"""

import ctypes
import os
import resource
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from sysconfig import get_path
from typing import Any, Literal

import torch
from torch import Tensor

# torch's names for the GPUs and their collectives. Its ROCm builds use the same.
GPU_TYPE, GPU_BACKEND = "cuda", "nccl"
# Where a recipe for GPUs is read on a machine without one, they are taken to be H100s.
_ASSUMED_MEMORY = 80 * 2**30
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _gpus() -> Any:
    return torch.get_device_module(GPU_TYPE)


def is_gpu(device: torch.device) -> bool:
    return device.type == GPU_TYPE


def gpu_count() -> int:
    return _gpus().device_count() if _gpus().is_available() else 0


def default_device_type() -> Literal["cpu", "cuda"]:
    """A device type is a value of the recipe's `train.device`."""
    return "cuda" if gpu_count() else "cpu"


def current_device(device_type: str) -> torch.device:
    return torch.device("cpu") if device_type == "cpu" else torch.device(GPU_TYPE, _gpus().current_device())


def use_gpu(index: int) -> None:
    _gpus().set_device(index)


def use_device(device: torch.device) -> None:
    """A new thread must call this. It starts on the first GPU, and would wait for that one's work and not its own."""
    if is_gpu(device):
        use_gpu(device.index)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Within this, random numbers come from `seed`. After it, they go on as if none had been drawn."""
    with torch.random.fork_rng([device] if is_gpu(device) else [], device_type=GPU_TYPE):
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if is_gpu(device):
        _gpus().manual_seed(seed)


@contextmanager
def deterministic(fills_with_nan: bool = False) -> Iterator[None]:
    """Within this, a GPU's kernels add in a fixed order, and an op that cannot do so raises.

    If it `fills_with_nan`, that is what memory holds until it is written.
    """
    # cuBLAS reads it at its first call.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    filled, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, fills_with_nan
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        settings.fill_uninitialized_memory = filled


def collective_backend(device_type: str) -> str:
    return "gloo" if device_type == "cpu" else GPU_BACKEND


def gpu_name(device: torch.device) -> str:
    return _gpus().get_device_name(device)


def nvidia_generation(device: torch.device) -> int | None:
    """The major compute capability: 8 for an A100, 9 for an H100. None for another maker's GPU."""
    return None if torch.version.hip else _gpus().get_device_capability(device)[0]


def fastest_dtype(device_type: str) -> Literal["bfloat16", "float32"]:
    is_fast = device_type != "cpu" and (not gpu_count() or _gpus().is_bf16_supported(including_emulation=False))
    return "bfloat16" if is_fast else "float32"


def why_no_compiler() -> str:
    """What keeps inductor from compiling for this machine's GPUs, if anything does."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton needs a C compiler, and there is no gcc or clang"
    if not Path(get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers, and there is no Python.h"
    return ""


def memory_of_a_rank(device_type: str, ranks: int) -> int:
    """Bytes."""
    if device_type != "cpu":
        return _gpus().get_device_properties(0).total_memory if gpu_count() else _ASSUMED_MEMORY
    shared = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()])
    own = [limit for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA) if (limit := resource.getrlimit(kind)[0]) > 0]
    # A launcher that does not say how many ranks this host has may have put each on its own.
    return min([shared // int(os.environ.get("LOCAL_WORLD_SIZE", 1 if "RANK" in os.environ else ranks)), *own])


def _cgroup_limits() -> Iterator[int]:
    """A container's is at the root. Slurm's and systemd's are on the way down to the process's own group."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        for group in (Path(name), *Path(name).parents):
            with suppress(OSError, ValueError):  # "max" stands for no limit
                yield int((_CGROUPS / controllers / group.relative_to("/") / file).read_text())


def allowed_memory(device_type: str, ranks: int, budget_gib: float | None = None) -> int:
    """The same, within a budget."""
    memory = memory_of_a_rank(device_type, ranks)
    return min(memory, int(budget_gib * 2**30)) if budget_gib else memory


def peak_memory(device: torch.device) -> int:
    """Bytes: tensors on a GPU, and the whole resident process on a CPU."""
    if is_gpu(device):
        return _gpus().max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    """Within this, an op raises if it would make the host wait for a GPU."""
    before = _gpus().get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        _gpus().set_sync_debug_mode("error")
    try:
        yield
    finally:
        _gpus().set_sync_debug_mode(before)


def recorded(work: Callable[[], None]) -> Callable[[], None]:
    """The GPU's part of `work` as a CUDA graph, without running it. Each replay uses the very same memory."""
    graph = _gpus().CUDAGraph()
    # Other threads go on pinning batches and watching collectives.
    with _gpus().graph(graph, capture_error_mode="thread_local"):
        work()
    return graph.replay


@contextmanager
def tensor_cores_for(like: Tensor) -> Iterator[None]:
    """Within this, if `like` is in bfloat16 on a GPU, float32 matmuls round their operands to TF32, which is finer."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        # A "tf32" may be inherited from a wider setting, and would be pinned by putting it back.
        if is_gpu(like.device) and like.dtype == torch.bfloat16 and matmul.fp32_precision != "tf32":
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "tf32"
        yield


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device, which takes pinned memory."""
    return (tensor.pin_memory() if is_gpu(device) and tensor.is_cpu else tensor).to(device, non_blocking=True)


def copy_to_host(tensors: Iterable[Tensor], device: torch.device) -> tuple[list[Tensor], Callable[[], None]]:
    """Copies of the values as they are now, without waiting. Any thread may read them once it has made the call."""
    # For a copy that does not block, torch takes pinned memory.
    copies = [tensor.to("cpu", copy=True, non_blocking=True) for tensor in tensors]
    return copies, event_here().synchronize if is_gpu(device) else lambda: None


def event_here() -> Any:
    """For a stream to wait for."""
    return _gpus().current_stream().record_event()


def mark_time(device: torch.device) -> Any:
    """When the device gets this far, for `seconds_between` once it has. Neither makes the host wait."""
    if not is_gpu(device):
        return time.perf_counter()
    (event := _gpus().Event(enable_timing=True)).record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000


def release_free_memory() -> None:
    """Hand the holes in glibc's heap back to the system, before work that allocates in other sizes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
