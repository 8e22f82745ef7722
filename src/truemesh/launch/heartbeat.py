"""Noticing that a host is lost, without taking a long compile or save for that."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from truemesh.console import note

RESTART = "The run has stopped. The same command goes on from the last checkpoint."


@contextmanager
def heartbeat(attempt: str, timeout: float) -> Iterator[None]:
    """Each rank counts up in the job's store and watches the next rank's count. If that stands still, all exit."""
    rank, ranks, parent = dist.get_rank(), dist.get_world_size(), os.getppid()
    prefix, watched = f"{attempt}/heartbeat", (rank + 1) % ranks
    interval, done = min(timeout / 10, 5), threading.Event()
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # Silence is counted in intervals and not by the clock, which runs on while the whole job is suspended.
    most, unanswered = timeout / interval, 0

    def stop(cause: str) -> None:
        if not done.is_set():
            note(f"error: Rank {rank}: {cause}. {RESTART}", style="red")
            os._exit(1)

    def silence(of: str) -> str:
        return f"{of} has given no sign of life for {timeout:g} s (train.timeout), so its host is taken to be lost"

    def beat() -> None:
        nonlocal unanswered
        with suppress(RuntimeError):  # the other thread sees that the store has gone silent
            store = dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=timedelta(days=1)))
            store.set(f"host/{rank}", socket.gethostname())
            last_count = silent = 0
            while not done.wait(interval):
                store.add(str(rank), 1)
                count = store.add(str(watched), 0)
                last_count, silent = count, silent + 1 if count == last_count else 0
                if silent >= most:
                    host = f"on {store.get(f'host/{watched}').decode()}, " if count else ""
                    store.set("lost", f"{host}rank {watched}")
                if store.check(["lost"]):
                    stop(silence(store.get("lost").decode()))
                unanswered = 0

    def watch() -> None:
        nonlocal unanswered
        while not done.wait(interval):
            if (unanswered := unanswered + 1) > most:
                stop(silence(f"on {address}, the store beside rank 0"))
            # torchrun puts its ranks in sessions of their own, so they would outlive it and hold on to the GPUs.
            if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != parent:
                stop("the torchrun that started it has ended")

    for work in (beat, watch):
        threading.Thread(target=work, daemon=True).start()
    try:
        yield
    finally:
        done.set()
