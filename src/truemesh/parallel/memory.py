"""Keeping a CPU rank's resident memory near the size of its tensors."""

import ctypes
import os
from pathlib import Path


def prefer_huge_pages() -> None:
    """Call before torch is imported. Large tensors then cost fewer page faults, and fragment the heap less."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def release_free_memory() -> None:
    """Hand the holes in glibc's heap back to the system, before work that allocates in other sizes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
