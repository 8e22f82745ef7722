"""Working in a process that is the caller's. It imports no torch."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from truemesh.errors import InputError
from truemesh.launch.local import LocalRanks, release, server_for
from truemesh.launch.ranks import Ranks
from truemesh.launch.torchrun import torchrun_ranks
from truemesh.run.recipe import Recipe

# What torch and the libraries below it add to the environment as they are imported or first used.
_ADDED_BY_LIBRARIES = ("TORCHINDUCTOR_", "TRITON_", "KMP_", "CUDA_MODULE_LOADING")


@contextmanager
def environment_kept() -> Iterator[None]:
    before = set(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before:
            if name.startswith(_ADDED_BY_LIBRARIES):
                del os.environ[name]


@contextmanager
def as_a_fresh_process() -> Iterator[None]:
    """Without the caller's torch modes, so that a rank in its process computes what any other would."""
    import torch

    with ExitStack() as stack:
        stack.enter_context(environment_kept())
        stack.enter_context(torch.inference_mode(False))
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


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


def own_ranks(recipe: Recipe, held: ExitStack, module: str) -> Callable[[], LocalRanks | None]:
    """What starts them, unless the callers are the mesh's ranks. Their work's `module` is imported meanwhile."""
    if torchrun_ranks() or recipe.mesh.ranks == 1:
        return lambda: None
    from truemesh.run.resolving import device_type

    device, longest_wait = device_type(recipe), timedelta(seconds=recipe.train.longest_wait)
    held.callback(release, server := server_for(device, module))
    return lambda: LocalRanks(recipe.mesh.ranks, device, longest_wait, server=server, timeout=recipe.train.timeout)
