"""Starting a mesh's ranks on this machine, and stopping them all when one fails.

torch is imported only inside functions, so that a fork server can import it while the caller does.
"""

import atexit
import faulthandler
import importlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from truemesh.console import console
from truemesh.errors import InputError, RunError, SharedRunError, Stopped
from truemesh.imports import importing
from truemesh.launch.fork_server import ForkServer
from truemesh.launch.ranks import Answer, Outcome, Rank, Ranks, no_answer
from truemesh.launch.signals import StopRequest, stop_requests
from truemesh.launch.suspended import watching
from truemesh.launch.torchrun import is_timeout

T = TypeVar("T")

# After an error, how long to look for a killed rank: the survivors' broken connections are only its echo.
_ECHO_SECONDS = 0.3
# And after one that all ranks raise alike, how long to wait for the others'.
_SHARED_SECONDS = 60
# And after one rank has given up waiting, for the others to do so.
_GIVING_UP_SECONDS = 3
_USUAL_CAUSES: dict[int, str] = {
    signal.SIGKILL: " The usual cause is that the machine ran out of memory.",
    signal.SIGABRT: " On GPUs, NCCL does that to a rank that has waited train.longest_wait for another.",
}
_STDERR = 2
# What one rank alone imports late, or never.
_FOR_CPU_RANKS = ("torch._dynamo", "truemesh.engine", "truemesh.parallel.fsdp2", "truemesh.parallel.schedules")
_warm_servers: list[ForkServer] = []


class _Question(NamedTuple):
    about: Any


def warm_up(*modules: str, is_fresh: bool = False) -> None:
    """Start the server that this process's CPU ranks are forked from, for as long as the process lasts.

    A process that `is_fresh` has only imported so far. It imports the rest too, once for itself and the server.
    """
    if not _warm_servers:
        names = [*_FOR_CPU_RANKS, *modules]
        for name in names if is_fresh else ():
            importlib.import_module(name)
        _warm_servers.append(ForkServer(names, is_copy=is_fresh))
        atexit.register(_warm_servers[0].close)


def launch(
    work: Callable[[], T],
    count: int,
    device_type: str,
    patience: timedelta | None = None,
    longest_wait: timedelta | None = None,
) -> T:
    """Run `work` on `count` connected ranks, and return the first's result. For one, this process becomes the rank."""
    if count == 1:
        from truemesh.launch.process import tune_process

        tune_process(device_type, 1)
        return work()
    with LocalRanks(count, device_type, longest_wait, patience) as ranks, ranks.passing_on_signals():
        return ranks.call(partial(_of_first_rank, work))[0]


def _of_first_rank(work: Callable[[], T], rank: Rank) -> Any:
    result = work()
    return result if rank.speaks else None


class LocalRanks(Ranks):
    """They start while the caller goes on. With `patience`, those that have not finished a call by then are stopped."""

    def __init__(
        self,
        count: int,
        device_type: str,
        longest_wait: timedelta | None = None,
        patience: timedelta | None = None,
        server: ForkServer | None = None,
        timeout: float = 120,
    ) -> None:
        self._patience, self._timeout, self._stop, self._has_started = patience, timeout, StopRequest(), False
        self._resources = ExitStack()
        store = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="truemesh-"))) / "store"
        server = server or server_for(device_type)
        self._resources.callback(release, server)
        self._children = [
            server.fork(partial(_run_rank, rank, count, device_type, store, longest_wait)) for rank in range(count)
        ]

    def call(self, work: Callable[[Rank], T], answer: Answer = no_answer) -> list[T]:
        if not self._children:
            raise RunError("The ranks have been stopped, after an error or an interrupt. Start them again.")
        message = cloudpickle.dumps(work)
        try:
            with watching(self._children, self._timeout, lambda: self._stop.signal):
                if not self._has_started:  # or a large message could block on a rank that waits for one that has died
                    self._outcomes(no_answer)
                    self._has_started = True
                for child in self._children:
                    with suppress(ConnectionError):  # `_outcomes` says why that rank died
                        child.connection.send_bytes(message)
                outcomes = self._outcomes(answer)
        except BaseException:
            self.close()
            raise
        if shared := next((outcome.error for outcome in outcomes if outcome.error), None):
            raise shared
        return [outcome.result for outcome in outcomes]

    @contextmanager
    def passing_on_signals(self) -> Iterator[None]:
        """On SIGTERM or Ctrl-C, a rank that has something to save does so, and any other ends."""
        with stop_requests(partial(self._signal, signal.SIGTERM)) as self._stop:
            yield

    def close(self, is_orderly: bool = True) -> None:
        self._signal(signal.SIGKILL)
        children, self._children = self._children, []
        for child in children:
            child.exit_code(seconds=10 if self._has_started else 0)
            child.close()
        self._resources.close()
        console.show_cursor()  # a killed rank's progress bar leaves it hidden

    def _signal(self, number: int) -> None:
        for child in self._children:
            child.signal(number)

    def _outcomes(self, answer: Answer) -> list[Outcome]:
        """Raises unless every rank has succeeded, or has raised the error that all share."""
        outcomes: dict[Connection, Outcome] = {}
        connections = [child.connection for child in self._children]
        limit, error = self._patience.total_seconds() if self._patience else None, None
        while waiting := [connection for connection in connections if connection not in outcomes]:
            ready: list[Any] = wait(waiting, limit)
            if not ready:
                late = f"The ranks had not finished after {limit:g} s. They may wait in different collectives."
                error = error or RunError(late)
                break
            for connection in ready:
                message = self._receive(connections.index(connection))
                if isinstance(message, _Question):
                    reply = pickle.dumps(answer(message.about))
                    with suppress(ConnectionError):
                        connection.send_bytes(reply)
                    continue
                outcomes[connection] = message
                if error := error or message.error:
                    limit = _SHARED_SECONDS if isinstance(error, SharedRunError) else _ECHO_SECONDS
                    limit = _GIVING_UP_SECONDS if is_timeout(error) else limit
        if error and waiting and is_timeout(error):  # the rank that tells of it is a healthy one
            silent = ", ".join(str(connections.index(connection)) for connection in waiting)
            error = RunError(f"Rank {silent} is stuck or suspended: others gave up after train.longest_wait. {error}")
        if isinstance(error, Stopped) and self._stop.signal:
            raise Stopped(self._stop.signal, error.args[1])
        if error and (waiting or not all(isinstance(each.error, SharedRunError) for each in outcomes.values())):
            raise error
        return [outcomes[connection] for connection in connections]

    def _receive(self, rank: int) -> Any:
        try:
            return self._children[rank].connection.recv()
        except (EOFError, OSError):
            code = self._children[rank].exit_code(seconds=5)
        if self._stop.signal:
            raise Stopped(self._stop.signal, "Stopped.")
        if code is None or code >= 0:
            raise RunError(f"Rank {rank} exited{f' with status {code}' * (code is not None)} before it had finished.")
        cause = _USUAL_CAUSES.get(-code, "")
        cause += "".join(f" Rank {at} is suspended." for at, child in enumerate(self._children) if child.is_suspended())
        raise RunError(f"Rank {rank} was killed by signal {-code} ({signal.strsignal(-code)}).{cause}")


def server_for(device_type: str, *modules: str) -> ForkServer:
    """To be released. It imports while the caller goes on."""
    if device_type == "cpu" and _warm_servers:
        return _warm_servers[0]
    # A GPU's driver does not survive a fork, and an import might start it.
    return ForkServer([*_FOR_CPU_RANKS, *modules] if device_type == "cpu" else [])


def release(server: ForkServer) -> None:
    if server not in _warm_servers:
        server.close()


def _run_rank(
    rank: int, count: int, device_type: str, store: Path, longest_wait: timedelta | None, caller: Connection
) -> None:
    # The ranks meet through a file and talk over loopback, so nothing listens on the network.
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if device_type == "cpu":
        # A fork cannot use a GPU's driver that an import has started, and the compiler does if it sees a GPU.
        # Without the second, torch would answer with the count from before the fork.
        os.environ.update(CUDA_VISIBLE_DEVICES="", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    # A crash in native code would otherwise leave no trace of where the rank was.
    faulthandler.enable(_STDERR)

    def join() -> None:
        with importing(for_good=True):
            import torch.distributed as dist

            from truemesh.launch.process import join_group, tune_process

        tune_process(device_type, count)
        file = dist.FileStore(str(store), count)
        join_group(device_type, rank, store=file, rank=rank, world_size=count, timeout=longest_wait)

    def ask(about: Any) -> Any:
        # Plain pickling: a connection's own would share tensors' memory through files that must stay open.
        caller.send_bytes(pickle.dumps(_Question(about)))
        return caller.recv()

    def do(message: bytes) -> Any:
        return pickle.loads(message)(own)

    own, work = Rank(ask, speaks=rank == 0), join
    # It stays after an error too. Leaving would break the others' connections, and bury the error under theirs.
    with suppress(EOFError, ConnectionError):
        while True:
            try:
                outcome = Outcome(work())
            except (InputError, RunError, Stopped) as error:
                outcome = Outcome(error=error)
            except BaseException:
                outcome = Outcome(error=RunError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"))
            sys.stdout.flush()
            caller.send_bytes(pickle.dumps(outcome))
            work = partial(do, caller.recv_bytes())
