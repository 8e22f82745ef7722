"""Noticing that a host is lost, without taking a long compile or save for that."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from truemesh.console import note

RESTART = "The run has stopped. The same command goes on from the last checkpoint."


@contextmanager
def heartbeat(attempt: str, timeout: float) -> Iterator[None]:
    """Each rank counts up in torchrun's store and watches the next rank's count. If that stands still, all exit."""
    rank, ranks, parent = dist.get_rank(), dist.get_world_size(), os.getppid()
    prefix, watched = f"{attempt}/heartbeat", (rank + 1) % ranks
    interval, done = min(timeout / 10, 5), threading.Event()
    heard = {f"rank {watched}": time.monotonic(), "torchrun's store": time.monotonic()}

    def stop(cause: str) -> None:
        if not done.is_set():
            note(f"error: Rank {rank}: {cause}. {RESTART}", style="red")
            os._exit(1)

    def silence(of: str) -> str:
        return f"{of} has given no sign of life for {timeout:g} s (train.timeout), so its host is taken to be lost"

    def beat() -> None:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with suppress(RuntimeError):  # the other thread sees that the store has gone silent
            store = dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=timedelta(seconds=timeout)))
            last_count = 0
            while not done.wait(interval):
                store.add(str(rank), 1)
                if (count := store.add(str(watched), 0)) != last_count:
                    last_count, heard[f"rank {watched}"] = count, time.monotonic()
                elif time.monotonic() - heard[f"rank {watched}"] > timeout:
                    store.set("lost", f"rank {watched}")
                if store.check(["lost"]):
                    stop(silence(store.get("lost").decode()))
                heard["torchrun's store"] = time.monotonic()

    def watch() -> None:
        while not done.wait(interval):
            if time.monotonic() - heard["torchrun's store"] > timeout:
                stop(silence("torchrun's store"))
            # torchrun puts its ranks in sessions of their own, so they would outlive it and hold on to the GPUs.
            if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != parent:
                stop("the torchrun that started it has ended")

    for work in (beat, watch):
        threading.Thread(target=work, daemon=True).start()
    try:
        yield
    finally:
        done.set()
