"""The tokens of one data file, or of a run of small ones, as a table in the cache."""

import bisect
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from truemesh.batch import NO_TARGET
from truemesh.data import left_out
from truemesh.data.cache import entry_name
from truemesh.data.documents import Document
from truemesh.data.image_index import ImageIndex
from truemesh.data.sources import DataFile
from truemesh.data.table import Figures, Table, cached_table
from truemesh.errors import InputError
from truemesh.files import json_digest

COUNTS = ("documents", "conversations", "tokens", "targets", "skipped")
# Smaller files share a shard, of about so many bytes. The rows of a large corpus depend on these.
_SMALL_FILE, _GROUP_BYTES, _LEAST_BYTES = 1 << 18, 1 << 20, 1 << 10


@dataclass(frozen=True)
class Shard:
    """Its table has `tokens`, each with the code of its target. The other arrays have a row for each document.

    Those are `ends`, in the tokens; `first_labels`, which are no targets; `checksums` of their rows' tokens; and
    `places`, the number of the file and the line.
    """

    table: Table
    # The digest of each of its files, with the name that it has now: the cache goes by contents.
    files: tuple[tuple[str, str], ...]

    @property
    def figures(self) -> Figures:
        account = self.table.figures["left_out"].items()
        named = {kind: {"count": count, "first": self.files[file][0] + rest} for kind, (count, file, rest) in account}
        return self.table.figures | {"left_out": named}

    @property
    def checksums(self) -> list[int]:
        return [array.checksum for _, array in sorted(self.table.arrays.items())]

    def piece(self, start: int, length: int) -> Document:
        tokens, codes = self.table.read("tokens", start, start + length + 1).T
        targets = np.where(codes, codes + (NO_TARGET - 1), np.append(tokens[1:], tokens[:1]))
        images = ImageIndex(self.table).within(start, start + length) if "images" in self.table.arrays else ()
        own = [image._replace(start=image.start - start) for image in images]
        return Document(tokens[:length].copy(), targets[:length], own)

    def where(self, token: int) -> str:
        documents = range(self.table.count("ends"))
        number = bisect.bisect_right(documents, token, key=lambda at: self.table.read("ends", at, at + 1)[0])
        file, line = self.table.read("places", number, number + 1)[0].tolist()
        return f"{self.files[file][0]}:{line}"


def with_codes(tokens: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """[tokens, 2]. The code is 0 where the target is the next token, so that it takes no room."""
    return np.stack([tokens, np.where(targets == np.roll(tokens, -1), 0, targets - (NO_TARGET - 1))], 1)


def summed(parts: Sequence[Figures]) -> Figures:
    return {key: sum(part[key] for part in parts) for key in COUNTS} | {
        "repeats_history": any(part["repeats_history"] for part in parts),
        "left_out": left_out.merged(part["left_out"] for part in parts),
        "turn_ends": sorted({token for part in parts for token in part["turn_ends"]}),
    }


def without_names(figures: Figures, files: Sequence[DataFile]) -> Figures:
    """As a shard's table holds them."""
    account = {}
    for kind, entry in figures["left_out"].items():
        size, file = max((len(each.name), at) for at, each in enumerate(files) if entry["first"].startswith(each.name))
        account[kind] = [entry["count"], file, entry["first"][size:]]
    return figures | {"left_out": account}


def grouped(files: Iterable[DataFile]) -> Iterator[list[DataFile]]:
    """The files of each shard. A small file itself decides whether it ends one, so a new file changes only its own."""
    group: list[DataFile] = []
    size = 0
    for file in files:
        if group and file.size >= _SMALL_FILE:
            yield group
            group, size = [], 0
        group.append(file)
        size += (weight := max(file.size, _LEAST_BYTES))
        lot = int(json_digest([file.name.rpartition("/")[2], file.size])[:8], 16)
        if file.size >= _SMALL_FILE or lot % _GROUP_BYTES < weight or size >= 4 * _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def known_digests(files: Sequence[DataFile], cache: Path) -> list[str] | None:
    """If no file must be read for them. The stamp of a remote one stands for its contents."""
    if not all(file.stamp for file in files):
        return None
    if all(file.is_remote for file in files):
        return [_digest(file, cache) for file in files]
    memo = Table.find(cache / "digests" / entry_name("files", _stamps(files)))
    return memo.figures["digests"] if memo else None


def digests_of(files: Sequence[DataFile], cache: Path) -> list[str]:
    """Remembered for as long as the files stay untouched."""
    if known := known_digests(files, cache):
        return known
    digests = [_digest(file, cache) for file in files]
    if all(file.stamp for file in files):
        cached_table(cache / "digests", "files", _stamps(files), lambda writer: {"digests": digests})
    return digests


def check_unchanged(files: Sequence[DataFile], digests: Sequence[str], cache: Path) -> None:
    """Or the cache would hold the new contents under the key of the old."""
    for file, digest in zip(files, digests, strict=True):
        if not (file.is_remote or file.is_untouched() or _digest(file, cache) == digest):
            raise InputError(f"{file.name} changed while it was being read. Run the command again.")


def _stamps(files: Sequence[DataFile]) -> list[object]:
    """With where each file really is, since a link may come to lead to another of the same size and age."""
    folder = functools.cache(os.path.realpath)  # once for many small files

    def place(file: DataFile) -> object:
        if file.is_remote or file.path.is_symlink():
            return file.name if file.is_remote else os.path.realpath(file.url)
        return folder(os.path.dirname(file.url)), file.path.name  # noqa: PTH120

    return [(place(file), file.size, file.stamp) for file in files]


def _digest(file: DataFile, cache: Path) -> str:
    if file.is_remote and file.stamp:
        return json_digest([file.name, file.size, file.stamp])
    with file.local(cache) as path, path.open("rb", buffering=0) as content:
        digest = hashlib.sha256()
        while block := content.read(min(file.size + 1, 1 << 20)):
            digest.update(block)
        return digest.hexdigest()
