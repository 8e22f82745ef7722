"""Writing files so that a kill or a power cut leaves either the old state or the new."""

import functools
import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from truemesh.errors import InputError

LFS_POINTER = b"version https://git-lfs"
IS_LFS_POINTER = "is a Git LFS pointer, and not the file that it stands for. Run `git lfs pull` in its repository."
BACKSLASHES = "In TOML, a backslash between double quotes starts an escape. Write a Windows path with / instead."


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error in using an open file, such as a full disk's, does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.strerror and not error.filename:
            error.filename = str(path)
        raise


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def staging_path(path: Path) -> Path:
    """Where `path` is built before `commit` gives it its name."""
    return path.with_name(f".{path.name}.partial")


def commit(staged: Path, path: Path, unsynced: Iterable[Path] | None = None) -> None:
    """Rename a finished file or folder into place, after its contents, or those still `unsynced`, reach the disk."""
    for entry in [*(staged.rglob("*") if unsynced is None else unsynced), staged]:
        sync(entry)
    staged.replace(path)
    sync(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the file to write, which takes the place of `path` unless that fails."""
    try:
        with naming(path):
            yield (staged := staging_path(path))
        commit(staged, path)
    except BaseException:
        staging_path(path).unlink(missing_ok=True)
        raise


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as staged:
        staged.write_text(text, encoding="utf-8")


def set_aside(path: Path, suffix: str) -> Path:
    """Rename it out of the way, onto no name that is in use."""
    aside = path
    while aside.exists():
        aside = aside.with_name(f"{aside.name}.{suffix}")
    return path.rename(aside)


def user_path(name: str | Path) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path.expanduser raises on an unknown user)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with naming(folder / name):
            (folder / name).write_bytes(content)


def read_files(folder: Path, patterns: tuple[str, ...] = ("**/*",)) -> dict[str, bytes]:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def refuse_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS has one in place of each large file."""
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(LFS_POINTER):
        raise InputError(f"{path} {IS_LFS_POINTER}")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(path)
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def read_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        return tomllib.loads(text := content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save the {what} as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        # What cannot be seen in an editor shows here, as a no-break space does.
        at = re.search(r"line (\d+), column (\d+)", str(error))
        there = f" There it has {text.split(chr(10))[int(at[1]) - 1][int(at[2]) - 1 :][:4]!r}." if at else ""
        is_escape = str(error).startswith(("Unescaped '\\'", "Invalid hex value", "Escaped character"))
        raise InputError(f"{path} is not valid TOML: {error}.{f' {BACKSLASHES}' if is_escape else there}") from None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def source_digest() -> str:
    """Of truemesh itself, for what is cached and depends on its code. Empty if it is not installed as source."""
    paths = sorted(Path(__file__).parent.rglob("[!.]*.py"))
    return json_digest([hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]) if paths else ""


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
