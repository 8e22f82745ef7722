"""Sharing the preparation of data between the cores of this host, and between the hosts of a job."""

import gc
import multiprocessing
import os
import signal
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# One process reads for about so many.
MOST_WORKERS = 16
# Done in the caller's process, so that little data starts no other, and workers begin with an open tokenizer.
_FIRST_ITEMS = 3
_THREADS = "TOKENIZERS_PARALLELISM"
_work: Callable[[Any], Any]


class Share(NamedTuple):
    """One of several hosts, or tasks of a job array, that prepare the same data."""

    number: int = 0
    among: int = 1


# In a job of several hosts, this has each of them do the work that it is given, and waits for them.
on_every_host: ContextVar[Callable[[Callable[[Share], object]], object] | None] = ContextVar("hosts", default=None)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_order(
    work: Callable[[T], R], items: Iterator[T], workers: int, needs_worker: Callable[[T], bool]
) -> Iterator[R]:
    """`map(work, items)`, with the same results and the same first error. Only items and results are pickled."""
    may_fork = not multiprocessing.current_process().daemon
    for number, item in enumerate(items):
        if may_fork and (needs_worker(item) or (workers > 1 and number >= _FIRST_ITEMS)):
            break
        yield work(item)
    else:
        return
    # A fork imports nothing again, and does not run the caller's script.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,))
    try:
        with _forking():
            pending = deque([pool.submit(_call, item)])
        while True:
            try:
                pending.append(pool.submit(_call, next(items)))
            except Exception as error:
                yield from (each.result() for each in pending)
                if isinstance(error, StopIteration):
                    return
                raise
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def alongside(work: Callable[[], object], count: int) -> Iterator[None]:
    """So many processes do `work` meanwhile, and are waited for. An error or Ctrl-C here ends them at once."""

    def start() -> None:
        _start_worker(bool)
        work()

    may_fork = not multiprocessing.current_process().daemon
    others = [multiprocessing.get_context("fork").Process(target=start) for _ in range(count * may_fork)]
    try:
        with _forking():
            for process in others:
                process.start()
        yield
        for process in others:
            process.join()
    finally:
        for process in others:
            if process.is_alive():
                process.kill()
                process.join()


@contextmanager
def _forking() -> Iterator[None]:
    """A fork has none of this process's threads, so its tokenizer must not look for them."""
    before, os.environ[_THREADS] = os.environ.get(_THREADS), "false"
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            yield
    finally:
        del os.environ[_THREADS]
        os.environ.update({} if before is None else {_THREADS: before})


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # or collecting would copy the parent's memory
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def _call(item: object) -> Any:
    return _work(item)
