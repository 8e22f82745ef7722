"""Setting up one rank's process: its threads, its device and its process group."""

import os
from typing import Any

import torch
import torch.distributed as dist

from truemesh import devices
from truemesh.data.workers import usable_cores
from truemesh.launch.memory import keep_free_memory


def tune_process(device_type: str, local_ranks: int) -> None:
    """For good, so only in a process that is truemesh's own."""
    # Numbers too small to matter slow a CPU down many times over. Set first, so that new threads inherit it.
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads_of_a_rank(local_ranks))
    if device_type == "cpu":
        keep_free_memory()


def threads_of_a_rank(local_ranks: int) -> int:
    given = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return max(1, int(given) if given.isdecimal() else usable_cores() // local_ranks)


def join_group(device_type: str, local_rank: int, **rendezvous: Any) -> None:
    if device_type != "cpu":
        devices.use_gpu(local_rank)
    dist.init_process_group(devices.collective_backend(device_type), **rendezvous)
