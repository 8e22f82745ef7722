"""Importing large libraries quickly."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(for_good: bool = False) -> Iterator[None]:
    """Without the garbage collector, which would search their million objects again and again, and free none.

    `for_good` is for a process that is truemesh's own. It spares those searches later too, as at the exit.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if for_good:
            gc.freeze()
            atexit.register(_free_triton)
        elif not gc.get_freeze_count():  # this makes them old objects, which are seldom searched
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def _free_triton() -> None:
    """Its bindings would list each object that is still frozen at the exit as a leak."""
    if "triton" in sys.modules:
        gc.unfreeze()
