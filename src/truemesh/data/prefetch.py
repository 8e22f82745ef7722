"""Reading a step's rows and images, and sending them to the device, while the step before it runs."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from truemesh.devices import use_device

T = TypeVar("T")


@contextmanager
def prefetched(load: Callable[[int], T], last: int, device: torch.device) -> Iterator[Callable[[int], T]]:
    """Gives a function like `load`, for steps in order. An error is raised in the step whose rows caused it."""
    ahead: dict[int, Future[T]] = {}

    def take(step: int) -> T:
        own = ahead.pop(step, None) or reader.submit(load, step)
        if step < last:
            ahead[step + 1] = reader.submit(load, step + 1)
        return own.result()

    with ThreadPoolExecutor(1, "prefetch", use_device, (device,)) as reader:
        yield take
