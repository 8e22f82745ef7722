"""What makes a micro-batch's forward and backward give the same bits on any rank of any mesh."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from truemesh import devices
from truemesh.kernels.trials import report_slow_path
from truemesh.layers.model import Model

# Elements that torch gives a thread at the least.
_GRAIN = 1 << 15


def fixed_threads() -> int:
    """A CPU's sums follow the number of its threads, so that must not follow the number of ranks on a machine."""
    given = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return max(1, int(given)) if given.isdecimal() else 1


@contextmanager
def repeatable_kernels(device: torch.device) -> Iterator[None]:
    if devices.is_gpu(device):
        with devices.deterministic():
            yield
        return
    with ExitStack() as stack:
        # A rank that truemesh starts flushes them, and a caller's process may not.
        stack.callback(torch.set_flush_denormal, not _keeps_denormals(1))
        torch.set_flush_denormal(True)
        if (before := torch.get_num_threads()) != (threads := fixed_threads()):
            stack.callback(torch.set_num_threads, before)
            torch.set_num_threads(threads)
        if threads > 1 and _keeps_denormals(threads * _GRAIN):
            report_slow_path(
                "This process's threads keep denormal numbers, and those of other ranks do not, so the bits may "
                "differ. Call torch.set_flush_denormal(True) before any other work."
            )
        yield


def _keeps_denormals(elements: int) -> bool:
    return bool((torch.full([elements], 1e-30, dtype=torch.float32) * 1e-10).view(torch.int32).any())


class UnitSeeds:
    """Seeds each unit's forward by its micro-batch and its place in the whole model, which no mesh changes."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.device = device
        self.seed: int | None = None
        self.places = {unit: place for place, unit in enumerate(model.units.values())}
        # One module may be several units.
        self.calls = Counter[nn.Module]()
        for unit in self.places:
            unit.register_forward_pre_hook(self._seed_unit)

    @contextmanager
    def of_micro_batch(self, seed: int) -> Iterator[None]:
        self.seed = seed
        self.calls.clear()
        try:
            with devices.seeded(seed, self.device):
                yield
        finally:
            self.seed = None

    def _seed_unit(self, unit: nn.Module, args: Any) -> None:
        if self.seed is None:  # as in sampling
            return
        self.calls[unit] += 1
        devices.reseed(hash((self.seed, self.places[unit], self.calls[unit])), self.device)
