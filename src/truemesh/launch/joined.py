"""The ranks that torchrun has started. Each is a caller too, and all make the same calls."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from operator import methodcaller
from typing import Any, TypeVar

import torch.distributed as dist

from truemesh import _torch, devices
from truemesh.console import note
from truemesh.errors import InputError, RunError, first_line
from truemesh.launch.heartbeat import RESTART, heartbeat
from truemesh.launch.process import join_group
from truemesh.launch.ranks import Answer, Outcome, Rank, Ranks, no_answer
from truemesh.launch.store import Mailbox
from truemesh.launch.torchrun import JOINING_LIMIT, explain, local_ranks, name_attempt

T = TypeVar("T")

# An Engine's ranks wait this long for one whose caller has other work.
_PATIENCE = timedelta(hours=24)


class JoinedRanks(Ranks):
    # Those of this process that use a default group that truemesh made, and what ends that.
    _users = 0
    _default_group = ExitStack()

    def __init__(self, device_type: str, timeout: float, longest_wait: timedelta) -> None:
        super().__init__()
        self._timeout, self._longest_wait, self._is_leading = timeout, longest_wait, False
        self._is_user = bool(JoinedRanks._users) or not dist.is_initialized()
        if not dist.is_initialized():
            _join(device_type, timeout, longest_wait, self._default_group)
        JoinedRanks._users += self._is_user
        self._mailbox = Mailbox(_torch.default_store(), dist.get_rank(), dist.get_world_size())
        self._is_open = True
        # Only an Engine gathers results. They can be whole weights, which should pass through neither store nor GPU.
        self._patient: Any = None

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        # Bad input that one rank alone meets, such as a damaged row, leaves the others waiting in a collective.
        if self._is_open and isinstance(rest[0], InputError) and not self._mailbox.meet("error", self._timeout):
            if os.environ.get("LOCAL_RANK", "0") != "0":  # the command prints only each host's first
                note(f"error: Rank {dist.get_rank()}: {rest[0]}", style="red")
            self.close(is_orderly=False)
        super().__exit__(kind, *rest)

    def call(self, work: Callable[[Rank], T], answer: Answer = no_answer) -> list[T]:
        with self._explaining():
            if self._is_leading:
                self._mailbox.from_first(methodcaller("call", work))
            self._patient = self._patient or dist.new_group(backend="gloo", timeout=_PATIENCE)
            results: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(results, super().call(work, answer)[0], self._patient)
            return results

    def first_result(self, work: Callable[[Rank], T], answer: Answer = no_answer) -> T:
        with self._explaining():
            if self._is_leading:
                self._mailbox.from_first(methodcaller("first_result", work))
            return self._mailbox.from_first(super().call(work, answer)[0])

    def once(self, work: Callable[[], T]) -> T:
        """On the first rank. Meanwhile the others join in any call that it makes."""
        message: Any = None
        if dist.get_rank() == 0:
            self._is_leading = True
            try:
                message = Outcome(work())
            except (InputError, RunError, OSError) as error:
                message = Outcome(error=error)
            except Exception as error:  # no connection need close, so the others might wait on
                with suppress(RuntimeError):
                    self._mailbox.from_first(Outcome(error=RunError(f"the first rank failed: {first_line(error)}")))
                raise
            finally:
                self._is_leading = False
        with self._explaining():
            while not isinstance(message := self._mailbox.from_first(message), Outcome):
                message(self)
        if message.error:
            raise message.error
        return message.result

    def close(self, is_orderly: bool = True) -> None:
        super().close(is_orderly)
        was_open, self._is_open = self._is_open, False
        if was_open and is_orderly:  # otherwise the process is on its way out, and torchrun ends the others
            self._mailbox.meet("end")
            if self._patient:
                dist.destroy_process_group(self._patient)
            JoinedRanks._users -= self._is_user
            if not JoinedRanks._users:
                self._default_group.close()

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
