"""Taking SIGTERM and Ctrl-C as requests, so that the work can stop where nothing is lost."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

# Wrappers such as `timeout` pass on a Ctrl-C that the terminal has already delivered.
_ECHO_SECONDS = 1.0


@dataclass
class StopRequest:
    # The first signal's number, or 0.
    signal: int = 0
    time: float = 0.0


@contextmanager
def stop_requests(
    on_first: Callable[[], object] = lambda: None, numbers: Sequence[int] = (signal.SIGINT, signal.SIGTERM)
) -> Iterator[StopRequest]:
    """A second Ctrl-C interrupts at once."""
    request = StopRequest()

    def handle(number: int, frame: object) -> None:
        if not request.signal:
            request.signal, request.time = number, time.monotonic()
            on_first()
        elif number == signal.SIGINT and time.monotonic() - request.time > _ECHO_SECONDS:
            raise KeyboardInterrupt

    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
