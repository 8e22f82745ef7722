"""A process that ranks are forked from. They share the memory of what it has imported, and start in milliseconds.

multiprocessing's own server would run the caller's script again in every rank, and stay until the caller ends.
"""

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import psutil

from truemesh.imports import importing
from truemesh.launch.memory import allocator_settings


class Child:
    """`connection` leads to the child. It is killed if this object's process ends."""

    def __init__(self, connection: Connection, to_server: Connection, wake_server: Callable[[], None]) -> None:
        self.connection, self._to_server, self._wake_server = connection, to_server, wake_server
        self._pid, self._reading = 0, threading.Lock()

    def is_suspended(self) -> bool:
        self._wake_server()
        with self._reading, suppress(EOFError, OSError, psutil.Error):
            return self._has_pid(0) and psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        return False

    def signal(self, number: int) -> None:
        self._wake_server()
        with suppress(OSError):  # it has ended
            self._to_server.send(number)

    def exit_code(self, seconds: float) -> int | None:
        """Negative for a signal. None if it still runs, or the server is gone."""
        with self._reading, suppress(EOFError, OSError):
            return self._to_server.recv() if self._has_pid(seconds) and self._to_server.poll(seconds) else None
        return None

    def _has_pid(self, seconds: float) -> bool:
        """That is the server's first message, and the exit code its second."""
        if not self._pid and self._to_server.poll(seconds):
            self._pid = self._to_server.recv()
        return bool(self._pid)

    def close(self) -> None:
        self.connection.close()
        self._to_server.close()


class ForkServer:
    """Starts to import `modules`, and returns at once.

    One that `is_copy` of this process need not import again what that has. For that, the process must have done
    nothing but import: threads do not survive a fork, and ranks must not have a caller's state.
    """

    def __init__(self, modules: Sequence[str] = (), is_copy: bool = False) -> None:
        self._socket, theirs = socket.socketpair()
        self._process: subprocess.Popen[bytes] | _Copy
        if is_copy:
            with theirs:
                self._process = _Copy(partial(serve, theirs.fileno(), os.getpid(), [*modules]), self._socket)
            return
        code = f"import sys; sys.path[:] = {[*map(str, sys.path)]}; from {__name__} import serve; "
        code += f"serve({theirs.fileno()}, {os.getpid()}, {list(modules)})"
        environment = {**os.environ, **allocator_settings()}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code], pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, env=environment
            )

    def fork(self, main: Callable[[Connection], None]) -> Child:
        """The child has the caller's folder, import path, environment and output, as they are now."""
        (own_end, its_end), (to_server, servers_end) = Pipe(), Pipe()
        with its_end, servers_end, suppress(ConnectionError):  # a dead server shows as a child that ended
            socket.send_fds(self._socket, [b"."], [its_end.fileno(), servers_end.fileno(), 1, 2])
        child = Child(own_end, to_server, self._wake)
        with suppress(ConnectionError):
            own_end.send((str(Path.cwd()), sys.path, dict(os.environ), pickle.dumps(main)))
        return child

    def _wake(self) -> None:
        """It may have been suspended in a rank's place. Its id is its own until `close` has waited for it."""
        if self._socket.fileno() >= 0:
            with suppress(OSError):
                os.kill(self._process.pid, signal.SIGCONT)

    def close(self) -> None:
        self._socket.close()
        with suppress(ProcessLookupError, ChildProcessError):  # other code has waited for it
            self._process.kill()
            self._process.wait()


class _Copy:
    """A fork of this process that runs `main`."""

    def __init__(self, main: Callable[[], None], callers_end: socket.socket) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        if pid := os.fork():
            self.pid = pid
            self.kill, self.wait = partial(os.kill, pid, signal.SIGKILL), partial(os.waitpid, pid, 0)
            return
        try:
            callers_end.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            main()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)


def serve(descriptor: int, caller: int, modules: list[str]) -> None:
    # These reach every process of a terminal or a job. The caller decides what the ranks do about them.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    gc.enable()  # a copy is made while its original imports
    with importing(for_good=True):
        for name in modules:
            importlib.import_module(name)
    requests, children = socket.socket(fileno=descriptor), dict[Connection, Any]()
    # The caller's own forks keep its sockets open, so their closing does not always tell of its end.
    while os.getppid() == caller:
        ready = wait([requests, *children, *(child.sentinel for child in children.values())], timeout=1)
        for to_caller, child in list(children.items()):
            if to_caller in ready:
                try:
                    os.kill(child.pid, to_caller.recv())
                    continue
                except (EOFError, OSError):
                    child.kill()
            elif child.sentinel not in ready:
                continue
            child.join()
            with to_caller, suppress(OSError):
                to_caller.send(children.pop(to_caller).exitcode)
        if requests in ready:
            if not (descriptors := socket.recv_fds(requests, 1, 4)[1]):
                break
            to_caller = Connection(descriptors.pop(1))
            children[to_caller] = child = _FORKING.Process(target=_start, args=descriptors)
            child.start()
            with suppress(OSError):
                to_caller.send(child.pid)
            for each in descriptors:
                os.close(each)
    for child in children.values():
        child.kill()
    os._exit(0)


_FORKING = multiprocessing.get_context("fork")


def _start(descriptor: int, stdout: int, stderr: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_server, daemon=True).start()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    connection = Connection(descriptor)
    folder, path, environment, main = connection.recv()
    os.chdir(folder)
    sys.path[:] = [*path, folder]
    os.environ.update(environment)
    pickle.loads(main)(connection)


def _exit_with_server() -> None:
    """Waits on a pipe that the kernel closes when the server ends, however it ends."""
    server = multiprocessing.parent_process()
    assert server is not None
    server.join()
    os._exit(1)
