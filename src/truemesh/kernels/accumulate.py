"""Adding a bfloat16 gradient to its float32 sum. On a GPU, torch's own add of two dtypes is not vectorised."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from truemesh import _torch

# The compiler vectorises only what it knows to divide. Below so many elements, the call costs more than it saves.
_GPU_ROW, _GPU_FEWEST = 1024, 1 << 22


def add_compiled_(total: Tensor, term: Tensor) -> Tensor:
    """One graph serves all shapes."""
    is_contiguous = total.is_contiguous() and term.is_contiguous()
    if total.numel() < _GPU_FEWEST or total.numel() % _GPU_ROW or not is_contiguous:
        return total.add_(term)
    rows = [each.view(-1, _GPU_ROW).detach() for each in (total, term)]
    for each in rows:
        _torch.mark_varying(each, 0)
    _compiled()(*rows)
    return total


@functools.cache
def _compiled() -> Callable[[Tensor, Tensor], None]:
    def add(total: Tensor, term: Tensor) -> None:
        total.add_(term)

    return torch.compile(add, fullgraph=True, dynamic=False)
