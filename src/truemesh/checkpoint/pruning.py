"""Deleting checkpoints, so that neither a kill nor a reader meets half of one."""

import fcntl
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from truemesh.checkpoint.places import Place, Url
from truemesh.checkpoint.reading import MANIFEST
from truemesh.console import note, warn
from truemesh.errors import InputError
from truemesh.files import staging_path
from truemesh.remote import storage_of

# The steps that stay however old they are, among those of the run's folder and these others.
Spared = Callable[[Collection[int]], Iterable[int]]


def prune(steps: Mapping[int, Place], keep: int, spared: Iterable[int]) -> None:
    """All but the newest `keep`, unless that is 0."""
    for step in sorted({*sorted(steps)[:-keep]} - {*spared}):
        delete(steps[step])


def delete(folder: Place) -> None:
    try:
        _delete(folder)
    except BlockingIOError:
        note(f"{folder} is being read, so it stays until the run next saves or starts.")
    except (OSError, InputError) as error:
        warn(f"Cannot delete {folder}: {str(error).rstrip('.')}.")


def _delete(folder: Place) -> None:
    """It first ceases to count as a checkpoint."""
    if isinstance(folder, Url):
        if (folder / MANIFEST).exists():
            (folder / MANIFEST).unlink()
        with storage_of(folder.text, "delete") as (storage, path), suppress(FileNotFoundError):
            storage.rm(path, recursive=True)
    elif folder.is_symlink():
        folder.unlink()
    else:
        with ExitStack() as held:
            try:  # `open_checkpoint` has the other half. On NFS, this lock needs a file that is open for writing.
                held.callback(os.close, descriptor := os.open(folder / MANIFEST, os.O_RDWR))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if isinstance(error, BlockingIOError):
                    raise
            hidden = folder.rename(staging_path(folder))
        shutil.rmtree(hidden)


def delete_leftovers(parent: Path) -> None:
    """Of saves and deletions that were cut short."""
    for leftover in parent.glob(staging_path(parent / "step-*").name):
        shutil.rmtree(leftover)
