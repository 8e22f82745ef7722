"""How a rank gets its memory from the system."""

import ctypes
import os
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def allocator_settings() -> dict[str, str]:
    """What to add to a rank's environment before it imports torch."""
    settings = {}
    # Large tensors then cost fewer page faults, and fragment the heap less.
    if Path("/sys/kernel/mm/transparent_hugepage").exists() and "THP_MEM_ALLOC_ENABLE" not in os.environ:
        settings["THP_MEM_ALLOC_ENABLE"] = "1"
    # A GPU's free memory then stays in one piece while sizes change, as experts' do.
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"}:
        # torch 2.9 warns of the old name if the new one is missing.
        settings |= dict.fromkeys(("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), "expandable_segments:True")
    return settings


def keep_free_memory() -> None:
    """Or glibc hands the top of its heap back whenever activations are freed, and each step faults it in again."""
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Setting either stops glibc from raising this one by itself, to the same limit.
        tune(_M_MMAP_THRESHOLD, 2**25)
