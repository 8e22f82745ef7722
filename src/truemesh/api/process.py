"""Working in a process that is the caller's. It imports no torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self

from truemesh.errors import InputError
from truemesh.launch.local import LocalRanks
from truemesh.launch.ranks import Answer, Ranks
from truemesh.launch.torchrun import torchrun_ranks
from truemesh.run.recipe import Recipe


class EnvironmentKept:
    """Libraries add variables as they are imported or first used, and torch does so for its compiler's caches."""

    def __enter__(self) -> Self:
        self._callers = set(os.environ)
        return self

    def __exit__(self, *exception: object) -> None:
        for name in os.environ.keys() - self._callers:
            del os.environ[name]

    def calling_back(self, answer: Answer) -> Answer:
        """What the caller's own function adds is to stay."""

        def noting(question: object) -> object:
            before = set(os.environ)
            try:
                return answer(question)
            finally:
                self._callers |= os.environ.keys() - before

        return noting


@contextmanager
def files_as_input() -> Iterator[None]:
    """A path that cannot be read or written is the user's to mend, and needs no traceback."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.") from None


def callers(recipe: Recipe) -> Ranks:
    """The processes that make the call: torchrun's, or else this one."""
    if not torchrun_ranks():
        return Ranks()
    from truemesh.launch.joined import JoinedRanks
    from truemesh.run.resolving import device_type

    return JoinedRanks(device_type(recipe), recipe.train.timeout, timedelta(seconds=recipe.train.longest_wait))


def own_ranks(recipe: Recipe) -> LocalRanks | None:
    """Unless the callers are the mesh's ranks already."""
    if torchrun_ranks() or recipe.mesh.ranks == 1:
        return None
    from truemesh.run.resolving import device_type

    return LocalRanks(recipe.mesh.ranks, device_type(recipe), timedelta(seconds=recipe.train.longest_wait))
