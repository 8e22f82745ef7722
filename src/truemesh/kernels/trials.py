"""Trying a GPU's fast kernel at its first use, and saying so when the work runs the slow way."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from truemesh import _torch
from truemesh.console import warn

# Of a result's norm. bfloat16's rounding makes under a fifth of this, and a wrong mask or state far more.
_TOLERANCE = 0.05


def fault_in(trial: Callable[[], Iterable[tuple[Tensor, Tensor]]]) -> str:
    """What is wrong with a kernel, if anything. `trial` pairs its results with those of plain code."""
    try:
        is_right = all((got.float() - right).norm() < _TOLERANCE * right.norm() for got, right in trial())
    except torch.OutOfMemoryError:  # no fault of the kernel's, and plain code needs more
        raise
    except Exception as error:  # Triton's errors have no common class
        return f"fails ({str(error).strip().partition(chr(10))[0] or type(error).__name__})"
    return "" if is_right else "gives wrong results"


@functools.cache
def report_slow_path(message: str) -> None:
    """Once in the job, by whichever rank meets it first."""
    if _torch.is_first_to_claim(message):
        warn(message)
