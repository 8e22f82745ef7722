"""The command as a process of its own, for the tests that kill it."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil

COMMAND = [sys.executable, "-m", "truemesh"]


@contextlib.contextmanager
def started(*arguments, **options):
    process = psutil.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL, start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def wait_for_step(process, out, step):
    def reached():
        assert alive(process), "the run ended"
        path = out / "metrics.jsonl"
        return path.exists() and path.read_text().count("\n") >= step

    wait_until(reached, seconds=120)
