"""Starting a mesh's ranks on this machine, and stopping them all when one fails.

torch is imported only inside functions, so that `warm_up` can run before the launcher's own import of it.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from truemesh.console import console
from truemesh.errors import InputError, RunError, Stopped
from truemesh.parallel.stopping import StopRequest, stop_requests

T = TypeVar("T")

# After an error, how long to look for a killed rank: the survivors' broken connections are only its echo.
_ECHO_SECONDS = 0.3
_USUAL_CAUSES: dict[int, str] = {
    signal.SIGKILL: " The usual cause is that the machine ran out of memory.",
    signal.SIGABRT: " On GPUs, NCCL does that to a rank that has waited train.longest_wait for another.",
}


class _Report(NamedTuple):
    result: Any = None
    error: Exception | None = None


def warm_up(*modules: str) -> None:
    """Start importing `modules` in the server that CPU ranks are forked from, and return at once.

    Forked ranks share the imported code's memory, and start in milliseconds.
    """
    # The server's socket goes in the temporary folder, and a socket's path has room for about a hundred bytes.
    if len(tempfile.gettempdir()) > 70:
        tempfile.tempdir = "/tmp"
    multiprocessing.set_forkserver_preload(["torch._dynamo", *modules])
    multiprocessing.forkserver.ensure_running()


def launch(
    work: Callable[[], T],
    ranks: int,
    device_type: str,
    patience: timedelta | None = None,
    longest_wait: timedelta | None = None,
) -> T:
    """Run `work` on `ranks` connected processes, and return the first rank's result. One rank runs right here.

    With `patience`, ranks that have not all finished by then are stopped. `longest_wait` is for one collective.
    """
    if ranks == 1:
        from truemesh.parallel.process import set_up_process

        set_up_process(device_type, 0, 1)
        return work()

    # A GPU driver does not survive a fork.
    context: Any = multiprocessing.get_context("forkserver" if device_type == "cpu" else "spawn")
    processes: dict[Connection, BaseProcess] = {}

    def pass_on_signal() -> None:
        """A rank that has something to save does so, and any other ends."""
        for process in processes.values():
            process.terminate()

    with tempfile.TemporaryDirectory(prefix="truemesh-") as folder, stop_requests(pass_on_signal) as stop:
        try:
            for rank in range(ranks):
                own_end, its_end = context.Pipe()
                arguments = (rank, ranks, device_type, Path(folder) / "store", longest_wait, its_end)
                process = context.Process(target=_run_rank, args=arguments, name=f"Rank {rank}")
                process.start()
                its_end.close()
                processes[own_end] = process
            # Not among the arguments: `start` would wait for each rank to read it, and so to import torch.
            for own_end in processes:
                with suppress(ConnectionError):  # `_supervise` says why that rank died
                    own_end.send(dict(os.environ))
                    own_end.send(work)
            if stop.signal:
                pass_on_signal()
            return _supervise(processes, patience, stop)
        finally:
            for process in processes.values():
                process.kill()
            for receiver, process in processes.items():
                process.join()
                receiver.close()
            console.show_cursor()  # a killed rank's progress bar leaves it hidden


def _supervise(processes: dict[Connection, BaseProcess], patience: timedelta | None, stop: StopRequest) -> Any:
    limit = patience.total_seconds() if patience else None
    results: dict[Connection, Any] = {}
    error: Exception | None = None
    while waiting := [receiver for receiver in processes if receiver not in results]:
        ready: list[Any] = wait(waiting, timeout=_ECHO_SECONDS if error else limit)
        if not ready:
            error = error or RunError(
                f"The ranks had not finished after {limit:g} s. They may wait in different collectives."
            )
            break
        for receiver in ready:
            try:
                report = receiver.recv()
            except (EOFError, OSError):
                raise (Stopped(stop.signal, "Stopped.") if stop.signal else _death_of(processes[receiver])) from None
            results[receiver] = report.result
            error = error or report.error
    if isinstance(error, Stopped) and stop.signal:
        raise Stopped(stop.signal, error.args[1])
    if error:
        raise error
    return results[next(iter(processes))]


def _death_of(process: BaseProcess) -> RunError:
    process.join(5)
    code = process.exitcode or 0
    if code >= 0:
        return RunError(f"{process.name} exited with status {code} before it had finished.")
    hint = _USUAL_CAUSES.get(-code, "")
    return RunError(f"{process.name} was killed by signal {-code} ({signal.strsignal(-code)}).{hint}")


def _run_rank(
    rank: int,
    ranks: int,
    device_type: str,
    store: Path,
    longest_wait: timedelta | None,
    launcher: Connection,
) -> None:
    # Ctrl-C reaches every process of the terminal. The launcher passes it on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    watchdog = threading.Thread(target=_exit_with_launcher, daemon=True)
    watchdog.start()
    # The ranks meet through a file and talk over loopback, so nothing listens on the network.
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    os.environ.update(launcher.recv(), GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    # Before anything can fail: the launcher sends to one rank after another, and would wait for this one for ever.
    pickled_work = launcher.recv_bytes()
    try:
        import torch.distributed as dist

        from truemesh.parallel.process import join_group, set_up_process

        work = pickle.loads(pickled_work)
        set_up_process(device_type, rank, ranks)
        join_group(
            device_type, store=dist.FileStore(str(store), ranks), rank=rank, world_size=ranks, timeout=longest_wait
        )
        result = work()
        report = _Report(result if rank == 0 else None)
    except (InputError, RunError, Stopped) as error:
        report = _Report(error=error)
    except BaseException:
        report = _Report(error=RunError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"))
    sys.stdout.flush()
    launcher.send(report)
    # Leaving now would break the connections of ranks that are still at work, and bury the first error under theirs.
    watchdog.join()


def _exit_with_launcher() -> None:
    """Waits on a pipe that the kernel closes when the launcher ends, however it ends."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
