"""The precision of sums."""

import torch


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed and master weights are kept: float32 at the least."""
    return torch.float64 if dtype == torch.float64 else torch.float32
