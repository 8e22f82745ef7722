"""The ranks that torchrun has started. Each is a caller too, and all make the same calls."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist

from truemesh import devices
from truemesh.errors import InputError, RunError
from truemesh.launch.heartbeat import RESTART, heartbeat
from truemesh.launch.process import join_group
from truemesh.launch.ranks import Answer, Outcome, Rank, Ranks, no_answer
from truemesh.launch.torchrun import JOINING_LIMIT, explain, local_ranks, name_attempt

T = TypeVar("T")

# The other ranks wait this long while the first one downloads, tokenises or exports.
_PATIENCE = timedelta(hours=24)


class JoinedRanks(Ranks):
    # Those of this process that use a default group that truemesh made, and what ends that.
    _users = 0
    _default_group = ExitStack()

    def __init__(self, device_type: str, timeout: float, longest_wait: timedelta) -> None:
        super().__init__()
        self._longest_wait, self._is_leading = longest_wait, False
        self._is_user = bool(JoinedRanks._users) or not dist.is_initialized()
        if not dist.is_initialized():
            _join(device_type, timeout, longest_wait, self._default_group)
        JoinedRanks._users += self._is_user
        self._patient: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def call(self, work: Callable[[Rank], T], answer: Answer = no_answer) -> list[T]:
        with self._explaining():
            if self._is_leading:
                self._from_first(work)
            results: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(results, super().call(work, answer)[0], self._patient)
            return results

    def once(self, work: Callable[[], T]) -> T:
        """On the first rank. Meanwhile the others join in any call that it makes."""
        message: Any = None
        if dist.get_rank() == 0:
            self._is_leading = True
            try:
                message = Outcome(work())
            except (InputError, RunError, OSError) as error:
                message = Outcome(error=error)
            finally:
                self._is_leading = False
        with self._explaining():
            while not isinstance(message := self._from_first(message), Outcome):
                self.call(message)
        if message.error:
            raise message.error
        return message.result

    def close(self, is_orderly: bool = True) -> None:
        super().close(is_orderly)
        patient, self._patient = self._patient, None
        if patient and is_orderly:  # otherwise the process is on its way out, and torchrun ends the others
            dist.barrier(patient)
            dist.destroy_process_group(patient)
            JoinedRanks._users -= self._is_user
            if not JoinedRanks._users:
                self._default_group.close()

    def _from_first(self, value: Any) -> Any:
        is_first = dist.get_rank() == 0
        box = [cloudpickle.dumps(value) if is_first else b""]
        dist.broadcast_object_list(box, src=0, group=self._patient)
        return value if is_first else pickle.loads(box[0])

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if explained := explain(error, self._longest_wait):
                raise RunError(f"{explained}. {RESTART}") from None
            raise


def _join(device_type: str, timeout: float, longest_wait: timedelta, stack: ExitStack) -> None:
    if device_type != "cpu" and local_ranks() > devices.gpu_count():
        raise InputError(
            f"torchrun started {local_ranks()} ranks on a machine with {devices.gpu_count()} GPUs. "
            "Lower --nproc-per-node, or pass --train.device cpu."
        )
    store, rank, ranks = next(dist.rendezvous("env://", timeout=JOINING_LIMIT))
    attempt = name_attempt(store, rank, ranks)
    own_store, local_rank = dist.PrefixStore(attempt, store), int(os.environ.get("LOCAL_RANK", 0))
    join_group(device_type, local_rank, store=own_store, rank=rank, world_size=ranks, timeout=longest_wait)
    stack.callback(dist.destroy_process_group)
    stack.enter_context(heartbeat(attempt, timeout))
