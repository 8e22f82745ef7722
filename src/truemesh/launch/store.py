"""Handing values from the first rank to the others through their store, however long they have to wait."""

import math
import pickle
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
import torch.distributed as dist

from truemesh.launch.torchrun import name_attempt

# torch's server drops a client that sends more than 8 MiB at once.
_CHUNK = 2**22


class Mailbox:
    """All ranks make the same calls."""

    def __init__(self, store: dist.Store, rank: int, ranks: int) -> None:
        self._store = dist.PrefixStore(name_attempt(store, rank, ranks), store)
        self._rank, self._ranks, self._sent = rank, ranks, 0

    def from_first(self, value: Any) -> Any:
        """The first rank returns once all have its value, and leaves nothing of it in the store."""
        self._sent += 1
        store, size, readers = self._store, f"{self._sent}/size", f"{self._sent}/readers"
        if self._rank:
            _wait_until(lambda: store.check([size]))
            data = b"".join(store.get(f"{self._sent}/{at}") for at in range(0, int(store.get(size)), _CHUNK))
            store.add(readers, 1)
            return pickle.loads(zlib.decompress(data))
        data = zlib.compress(cloudpickle.dumps(value), level=1)  # most of a job is its tokenizer
        chunks: dict[str, Any] = {f"{self._sent}/{at}": data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)}
        for key, chunk in {**chunks, size: str(len(data))}.items():
            store.set(key, chunk)
        _wait_until(lambda: store.add(readers, 0) == self._ranks - 1)
        for key in (*chunks, size, readers):
            store.delete_key(key)
        return value

    def meet(self, name: str, seconds: float = math.inf) -> bool:
        """Whether all ranks have come to the place of this name in time."""
        with suppress(dist.DistError):  # the store goes with the first host to leave
            self._store.add(name, 1)
            return _wait_until(lambda: self._store.add(name, 0) == self._ranks, seconds)
        return True


def _wait_until(condition: Callable[[], bool], seconds: float = math.inf) -> bool:
    """The store's own `wait` has a time limit, hides signals, and blocks the threads that share its connection."""
    started = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - started) > seconds:
            return False
        time.sleep(min(0.001 + waited / 10, 1))
    return True
