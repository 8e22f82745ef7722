"""What torchrun tells a rank, and how its ranks find each other. It imports no torch."""

import os
import re
import time
import uuid
from datetime import timedelta
from typing import Any

from truemesh.errors import InputError, RunError, SharedRunError

JOINING_LIMIT = timedelta(minutes=30)
# In gloo's words and in NCCL's, which both raise RuntimeErrors.
_TIMEOUT = re.compile(r"Timed out waiting|collective operation timeout|timed out in blocking wait")
_BROKEN_LINK = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Socket closed|remote process exited|ncclRemoteError"
)


def torchrun_ranks() -> int | None:
    """How many ranks torchrun started, or None outside it."""
    joined = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    return int(os.environ["WORLD_SIZE"]) if joined else None


def is_first_process() -> bool:
    """Whether this process is the one that speaks to the user."""
    return torchrun_ranks() is None or os.environ["RANK"] == "0"


def message_for(error: InputError | RunError) -> str | None:
    """What this process should print: a rank's own error always, and one that all ranks share once on each host."""
    if torchrun_ranks() is None:
        return str(error)
    if isinstance(error, InputError | SharedRunError):
        return str(error) if os.environ.get("LOCAL_RANK", "0") == "0" else None
    return f"Rank {os.environ['RANK']}: {error}"


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_timeout(error: BaseException) -> bool:
    return bool(_TIMEOUT.search(str(error)))


def explain(error: RuntimeError, longest_wait: timedelta) -> str | None:
    """What became of another rank, if that is what the error is about."""
    import torch.distributed as dist

    causes = " ".join(str(each) for each in (error, error.__cause__, error.__context__))
    if _TIMEOUT.search(causes):
        return (
            f"it has waited {longest_wait.total_seconds():g} s (train.longest_wait) for another rank, which is alive "
            "and may be stuck"
        )
    if isinstance(error, dist.DistNetworkError) or _BROKEN_LINK.search(causes):
        return "the connection to another rank broke, so that has failed or its host is lost"
    return None


def name_attempt(store: Any, rank: int, ranks: int) -> str:
    """A name that the ranks now starting share, and no earlier ones had.

    torchrun's store outlives a restart, with the dead ranks' addresses in it, and each host counts its own restarts.
    """
    name, deadline = f"truemesh/{uuid.uuid4()}", time.monotonic() + JOINING_LIMIT.total_seconds()
    if rank == 0:
        store.set("truemesh/attempt", name)
    while time.monotonic() < deadline:
        if rank == 0:
            if store.add(f"{name}/joined", 0) == ranks - 1:
                store.set(f"{name}/full", "")
                return name
        elif (newest := store.get("truemesh/attempt").decode()) == name:
            if store.check([f"{name}/full"]):
                return name
        elif not store.check([f"{newest}/full"]):  # one that is full without this rank is an earlier one
            name = newest
            store.add(f"{name}/joined", 1)
        time.sleep(0.05)
    raise RunError(f"the other ranks had not all started after {JOINING_LIMIT.total_seconds():g} s.")
