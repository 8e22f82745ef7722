"""What it takes to have work done by a job's ranks, however they were started."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from truemesh.errors import InputError, SharedRunError, Stopped

T = TypeVar("T")
# Runs in the caller's process, on what a rank asks.
Answer = Callable[[Any], Any]


def no_answer(question: object) -> None:
    pass


class Outcome(NamedTuple):
    """Of work in another process."""

    result: Any = None
    error: Exception | None = None


@dataclass
class Rank:
    """What work is handed on each rank."""

    ask: Answer = no_answer
    # Whether it should ask what all ranks would ask alike. One does for each process that made the call.
    speaks: bool = True
    # Kept from one call to the next.
    worker: Any = None


class Ranks:
    """As it is, the one rank that is the caller's own process."""

    def __init__(self) -> None:
        self._own = Rank()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self.close(is_orderly=kind is None or issubclass(kind, InputError | SharedRunError | Stopped))

    def call(self, work: Callable[[Rank], T], answer: Answer = no_answer) -> list[T]:
        """Each rank's result."""
        self._own.ask = answer
        return [work(self._own)]

    def first_result(self, work: Callable[[Rank], T], answer: Answer = no_answer) -> T:
        """Of a call whose other results are of no use."""
        return self.call(work, answer)[0]

    def once(self, work: Callable[[], T]) -> T:
        """Run in one of the processes that make this call. All get its result, or its error."""
        return work()

    def close(self, is_orderly: bool = True) -> None:
        """If not `is_orderly`, other ranks may be at other work."""
        worker, self._own = self._own.worker, Rank()
        if worker and is_orderly:
            worker.close()
