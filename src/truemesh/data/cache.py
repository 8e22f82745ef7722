"""Folders that are built once and then shared between runs."""

import functools
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock

from truemesh.errors import InputError
from truemesh.files import commit, file_digest, json_digest, read_json_object, staging_path

# Part of every key: raise it when the same input would give other contents.
_VERSION = 5
_SIZES = "sizes.json"
# Timestamps are coarse, so a file this young could change again without its timestamps showing it.
_SETTLED_SECONDS = 2


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truemesh"


def cached_folder(
    parent: Path,
    kind: str,
    key: object,
    build: Callable[[Path], object],
    is_current: Callable[[Path], bool] = lambda folder: True,
) -> Path:
    """The folder for `key`, which `build` fills if no process has done so yet, or if what it refers to has changed."""
    folder = parent / f"{kind}-{json_digest([_VERSION, key])[:24]}"
    if _is_whole(folder) and is_current(folder):
        return folder
    parent.mkdir(parents=True, exist_ok=True)
    with FileLock(parent / f".{folder.name}.lock"):
        if not (_is_whole(folder) and is_current(folder)):
            staged = staging_path(folder)
            for leftover in (folder, staged):
                shutil.rmtree(leftover, ignore_errors=True)
            mapped.cache_clear()
            staged.mkdir()
            try:
                build(staged)
                (staged / _SIZES).write_text(json.dumps({path.name: path.stat().st_size for path in staged.iterdir()}))
                commit(staged, folder)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
    return folder


@functools.lru_cache(maxsize=512)
def mapped(path: Path, dtype: type) -> np.ndarray:
    """Kept open, so that a run outlives the clearing of the cache."""
    return np.memmap(path, dtype=dtype, mode="r")


def _is_whole(folder: Path) -> bool:
    """Cleaners of caches and scratch disks remove single files."""
    try:
        return all((folder / name).stat().st_size == size for name, size in read_json_object(folder / _SIZES).items())
    except (OSError, InputError):
        return False


def content_digest(path: Path, cache: Path) -> str:
    """The file's SHA-256, remembered for as long as the file stays untouched."""
    status = path.stat()
    if time.time() - status.st_ctime < _SETTLED_SECONDS:
        return file_digest(path)
    key = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cached_folder(cache / "digests", "file", key, lambda to: (to / "sha256").write_text(file_digest(path)))
    return (memo / "sha256").read_text()
