"""What is built once and then shared between runs."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from truemesh.errors import InputError
from truemesh.files import commit, json_digest, read_json_object, staging_path

# Part of every key: raise it when the same input would give other contents.
_VERSION = 6
_STAMPS = "stamps.json"


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truemesh"


def entry_name(kind: str, key: object) -> str:
    return f"{kind}-{json_digest([_VERSION, key])[:24]}"


def stamp_of(path: Path) -> str:
    """Starts with the size. No write leaves it as it was, since no program can set the time of change."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Make room there, or set data.cache. What is finished is kept."
        ) from None


@contextmanager
def building(entry: Path) -> Iterator[None]:
    """One process at a time."""
    with writing_to(entry):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(f".{entry.name}.lock")):
            yield


def cached_folder(parent: Path, kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """The folder for `key`, which `build` fills if no process has done so yet, or if a file of it has been touched."""
    if _is_whole(folder := parent / entry_name(kind, key)):
        return folder
    with building(folder):
        if not _is_whole(folder):
            staged = staging_path(folder)
            for leftover in (folder, staged):
                shutil.rmtree(leftover, ignore_errors=True)
            staged.mkdir()
            try:
                build(staged)
                (staged / _STAMPS).write_text(json.dumps({path.name: stamp_of(path) for path in staged.iterdir()}))
                commit(staged, folder)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
    return folder


def _is_whole(folder: Path) -> bool:
    """Cleaners of caches and scratch disks remove single files."""
    try:
        return all(stamp_of(folder / name) == stamp for name, stamp in read_json_object(folder / _STAMPS).items())
    except (OSError, InputError, ValueError):
        return False
