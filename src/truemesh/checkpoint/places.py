"""Where a checkpoint's files may be: in a folder, or behind a URL."""

import errno
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from truemesh.files import naming, replacing, user_path
from truemesh.remote import is_url, storage_of, without_secrets


@dataclass(frozen=True)
class Url:
    text: str

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    def __str__(self) -> str:
        return without_secrets(self.text)

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0])

    def exists(self) -> bool:
        """Of a file."""
        with storage_of(self.text) as (storage, path), suppress(FileNotFoundError):
            storage.invalidate_cache()
            return bool(storage.info(path))  # fsspec's `exists` takes any failure for a no
        return False

    def unlink(self) -> None:
        with storage_of(self.text, "delete") as (storage, path):
            storage.rm_file(path)


Place = Path | Url


def place_of(name: str) -> Place:
    return Url(name.rstrip("/")) if is_url(name := name.removeprefix("file://")) else user_path(name)


def names_in(folder: Place) -> list[str]:
    """Empty if there is no such folder. One that cannot be listed must not pass for a run without checkpoints."""
    if isinstance(folder, Path):
        with suppress(FileNotFoundError, NotADirectoryError):
            return [path.name for path in folder.iterdir()]
    else:
        with storage_of(folder.text) as (storage, path), suppress(FileNotFoundError):
            storage.invalidate_cache()
            return [name.rstrip("/").rpartition("/")[2] for name in storage.ls(path, detail=False)]
    return []


def read(file: Place, start: int = 0, stop: int | None = None) -> bytearray | None:
    """What it has of these bytes. None if there is no such file."""
    if isinstance(file, Path):
        with suppress(FileNotFoundError, IsADirectoryError), naming(file), file.open("rb") as opened:
            content = bytearray((os.fstat(opened.fileno()).st_size if stop is None else stop) - start)
            opened.seek(start)
            del content[opened.readinto(content) :]
            return content
        return None
    with storage_of(file.text) as (storage, path), suppress(FileNotFoundError):
        try:
            return bytearray(storage.cat_file(path) if stop is None else storage.cat_file(path, start=start, end=stop))
        except OSError as error:
            if error.errno != errno.EINVAL:  # which S3 answers if the file ends before `start`
                raise
            return bytearray()
    return None


def copy_file(source: Place, target: Place) -> None:
    """At most one of them is a URL. The target is never half written."""
    if isinstance(target, Url):
        with storage_of(target.text, "write") as (storage, path):
            storage.put_file(str(source), path)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as staged:
        if isinstance(source, Path):
            shutil.copyfile(source, staged)
        else:
            with storage_of(source.text) as (storage, path):
                storage.get_file(path, str(staged))
