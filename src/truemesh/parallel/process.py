"""Setting up one rank's process: its device, its threads and its process group."""

import os
from typing import Any

import torch
import torch.distributed as dist

from truemesh import devices
from truemesh.parallel.memory import keep_free_memory


def set_up_process(device_type: str, local_rank: int, local_ranks: int) -> None:
    threads = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    # Numbers too small to matter slow a CPU down many times over. Set first, so that new threads inherit it.
    torch.set_flush_denormal(True)
    torch.set_num_threads(max(1, int(threads) if threads.isdecimal() else usable_cores() // local_ranks))
    if device_type == "cpu":
        keep_free_memory()
    else:
        devices.use_gpu(local_rank)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def join_group(device_type: str, **rendezvous: Any) -> None:
    dist.init_process_group(devices.collective_backend(device_type), **rendezvous)


def gather_objects(value: Any) -> list[Any]:
    """Every rank's value, on every rank. No rank returns before all have called it."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def highest(numbers: list[int], device: torch.device) -> list[int]:
    """The highest that any rank has of each, on every rank."""
    if not dist.is_initialized():
        return numbers
    tensor = devices.send(torch.tensor(numbers, dtype=torch.int64), device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()
