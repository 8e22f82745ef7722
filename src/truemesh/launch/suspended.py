"""Noticing that one of this machine's ranks is suspended, as by SIGSTOP. The others would wait for it."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from truemesh.console import warn
from truemesh.errors import RunError, Stopped
from truemesh.launch.fork_server import Child


@contextmanager
def watching(children: Sequence[Child], timeout: float, is_stopping: Callable[[], object]) -> Iterator[None]:
    """Kills a rank that stays suspended, and names it in place of the error that follows."""
    interval, done, lost = min(timeout / 10, 1), threading.Event(), list[str]()

    def watch() -> None:
        # Looks are counted and not time, since this thread stands still too when the whole job is suspended.
        looks = [0] * len(children)
        while not lost and not done.wait(interval):
            for rank, child in enumerate(children):
                looks[rank] = looks[rank] + 1 if child.is_suspended() else 0
                if looks[rank] > 1 and is_stopping():
                    warn(f"Rank {rank} was suspended, and is continued so that the run can stop.")
                    child.signal(signal.SIGCONT)
                elif (looks[rank] + 1) * interval >= timeout:
                    lost.append(f"Rank {rank} was suspended, as by SIGSTOP, for {timeout:g} s (train.timeout).")
                    child.signal(signal.SIGKILL)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    except (RunError, Stopped):
        if lost:
            raise RunError(" ".join(lost)) from None
        raise
    finally:
        done.set()
        thread.join()
