"""From the names in a recipe to data files: paths, folders, globs, URLs, and data sets of the Hugging Face hub."""

import functools
import io
import os
import re
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from truemesh.console import warn
from truemesh.data import hub
from truemesh.data.builtin import PYTHON_DOCS, write_python_docs
from truemesh.data.folders import Walk
from truemesh.data.formats import KINDS, kind_of, without_compression
from truemesh.errors import InputError, did_you_mean
from truemesh.files import refuse_lfs_pointer, user_path
from truemesh.remote import download, is_url, listing, storage_of, without_secrets

# The datasets library marks a folder of splits with the first, and one split with the second.
_OF_SPLITS, _OF_TABLE = "dataset_dict.json", "state.json"
_NOT_DATA = (_OF_SPLITS, _OF_TABLE, "dataset_info.json", "dataset_infos.json")
_KINDS = f"Those are {', '.join(KINDS)}, and for tokens, .npy and .bin."
# Timestamps are coarse, so a file this young could change again without its timestamps showing it.
_SETTLED_SECONDS = 2
# Words in a path that say that it is for another purpose.
_FOR_TESTING = re.compile(
    r"(?i)(?<![a-z])(test|testing|val|valid|validation|dev|eval|held.?out|hold.?out)(set)?(?![a-z])"
)
_FOR_TRAINING = re.compile(r"(?i)(?<![a-z])train(ing|set)?(?![a-z])")
_ABOUT_THE_DATA = re.compile(
    r"(?i)(^|/)(readme|licen[cs]e|copying|notice|changelog|citation|authors|requirements|manifest|metadata|"
    r"checksums?|(md5|sha\d+)sums?)(?![a-z])[^/]*$"
)
_OF_A_TOKENIZER = re.compile(r"(tokenizer|vocab|merges|special_tokens|config)[^/]*\.(json|txt)$")
# The orders of samples, which Megatron keeps beside its tokens.
_OF_MEGATRON = re.compile(
    r"(_indexmap_[^/]*|Dataset[^/]*_index|\bindex-cache/[^/]*_(idx|index))\.npy$"
    r"|\b[0-9a-f]+-\w+Dataset(-\w+)?-description\.txt$"
)
# A source is listed several times before a run starts. Each command clears this.
warn_once = functools.cache(warn)


@dataclass(frozen=True)
class DataFile:
    """One file as a listing found it, here or on other storage. It holds nothing open, so it can be pickled."""

    # A path or a URL. That may hold a secret, so messages and saved files have `name`.
    url: str = field(repr=False)
    name: str
    size: int
    # Changes when the contents do. Empty if only the contents can tell: a file just written, or a server that has none.
    stamp: str
    # The file's own name for each key of a row. If there are any, no other column is read.
    columns: Mapping[str, str] = field(default_factory=dict)
    # Of Megatron's .bin, its .idx.
    index: "DataFile | None" = None
    # The same under each of a file's links.
    inode: tuple[int, int] | None = None
    of_hub: hub.HubFile | None = None

    @property
    def is_remote(self) -> bool:
        return is_url(self.url)

    @functools.cached_property
    def path(self) -> Path:
        """Of a remote file, only the last part means anything."""
        return Path(self.name if self.is_remote else self.url)

    @property
    def identity(self) -> object:
        return self.inode or self.url

    @property
    def has_tokens(self) -> bool:
        """A flat array, or Megatron's .bin with its `index`. Any other file has rows, of the kind `kind_of(path)`."""
        return self.name.endswith((".npy", ".bin"))

    def is_untouched(self) -> bool:
        """Whether the stamp of a local file shows that it is still as it was listed."""
        return bool(self.stamp) and local_file(self.url).stamp == self.stamp

    @contextmanager
    def local(self, cache: Path) -> Iterator[Path]:
        """A remote file is downloaded into `cache` for this while. `replace(file, url=str(path))` is the local one."""
        if not self.is_remote:
            yield self.path
            return
        (downloads := cache / "downloads" / socket.gethostname()).mkdir(parents=True, exist_ok=True)
        for left in downloads.glob("[0-9]*-*"):  # by a process that was killed
            if not psutil.pid_exists(int(left.name.partition("-")[0])):
                shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{os.getpid()}-", dir=downloads) as folder:
            to = Path(folder, self.path.name)
            yield self.of_hub.download(to.parent) if self.of_hub else download(self.url, self.size, self.stamp, to)

    def read(self, start: int, stop: int) -> bytes:
        """These bytes alone, in one request."""
        if not self.is_remote:
            with io.FileIO(self.url) as file:
                return os.pread(file.fileno(), stop - start, start)
        with storage_of(self.url) as (storage, path):
            content: bytes = storage.cat_file(path, start=start, end=stop) if stop > start else b""
        if len(content) > max(stop - start, 0):
            raise InputError(f"The server of {self.name} gives only whole files, and no ranges. Download the file.")
        return content


@dataclass(frozen=True)
class DataSource:
    path: str = field(repr=False)
    columns: Mapping[str, str] = field(default_factory=dict)
    config: str | None = None
    # Of a data set, the first of these that it has.
    splits: tuple[str, ...] = ("train",)
    # Of a data set.
    revision: str | None = None
    glob: str | None = None
    # Whether a file is read as often as links lead to it.
    repeats: bool = False
    # Its files, if it has been listed.
    found: Sequence[DataFile] = field(default=(), repr=False, compare=False)

    @property
    def name(self) -> str:
        return without_secrets(self.path)

    @property
    def is_data_set(self) -> bool:
        """OWNER/NAME, unless that looks like a path."""
        path = Path(self.path)
        return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.path)) and not (kind_of(path) or path.parent.exists())

    @property
    def has_splits(self) -> bool:
        if is_url(self.path):
            return any(files for files in listing(f"{self.path.rstrip('/')}/{_OF_SPLITS}"))
        return self.is_data_set or (user_path(self.path) / _OF_SPLITS).exists()

    def named_files(self) -> list[DataFile]:
        """Of a path or a URL."""
        return [] if self.path == PYTHON_DOCS or self.is_data_set else find_files(self.path, self.splits, self.repeats)

    def files(self, cache: Path) -> list[DataFile]:
        """Files of rows and files of tokens alike. None is read."""
        if self.found:
            return [*self.found]
        try:
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the cache folder {cache}: {error.strerror}. Set data.cache.") from None
        if self.is_data_set:
            commit = hub.commit_of(self.path, self.revision, cache)
            part = hub.Part(self.path, commit, self.config, self.splits, self.glob)
            found = [*map(self._of_hub, hub.files_of(part, cache))]
        else:
            found = [local_file(str(write_python_docs(cache)))] if self.path == PYTHON_DOCS else self.named_files()
        return [replace(file, columns=self.columns) for file in found] if self.columns else found

    def _of_hub(self, file: hub.HubFile | Path) -> DataFile:
        if isinstance(file, Path):
            part = "/".join(filter(None, [self.path, self.config, self.glob, self.splits[0]]))
            return replace(local_file(str(file)), name=f"{part}/{file.name}")
        url = f"hf://datasets/{self.path}@{file.commit}/{file.path}"
        return DataFile(url, f"{self.path}/{file.path}", file.size, file.stamp, of_hub=file)


def repeated(files: Iterable[DataFile]) -> tuple[list[DataFile], list[str]]:
    """Each file once, and the names under which one comes again."""
    new, again, seen = [], [], dict[object, DataFile]()
    for file in files:
        if first := seen.get(key := file.identity):
            again.append(file.name if file.name == first.name else f"{file.name} (which is {first.name})")
        else:
            new.append(seen.setdefault(key, file))
    return new, again


def find_files(pattern: str, splits: tuple[str, ...] = ("train",), repeats: bool = False) -> list[DataFile]:
    """What a file name, folder, glob or prefix stands for, by name. Warns of what is left out, and of odd names."""
    shown, walk = without_secrets(pattern), Walk(repeats)
    matches = _matches(pattern, walk)
    stem = re.sub(r"\.(bin|idx)$", "", pattern)
    # Megatron's pair, by one of the two or by its prefix. Megatron makes that a folder, for its cache.
    if stem != pattern or all(_OF_MEGATRON.search(file.name) for files in matches for file in files):
        pair = _matches(f"{stem}.bin", walk), _matches(f"{stem}.idx", walk)
        matches = [*pair[0], *pair[1]] or matches
    if not matches:
        path = user_path(pattern)
        siblings = map(str, path.parent.iterdir()) if path.parent.is_dir() else ()
        raise InputError(f"No data file matches {shown}.{did_you_mean(str(path), siblings)}")
    # `**` matches both a folder and the files in it.
    found = {file.name: file for files in matches for file in _of_split(files, splits)}
    files = _of_one_kind(found, wants_bin=pattern.partition("?")[0].endswith(".bin"))
    used = {each.name for file in files for each in (file, file.index) if each}
    others = [file.path.name for name, file in found.items() if name not in used]
    is_outright = [*found] == [shown if is_url(pattern) else str(user_path(pattern))]
    if not files and (index := next((name for name in found if name.endswith(".idx")), None)):
        raise InputError(f"{index} has no .bin beside it.")
    if not files:
        what = "is not a kind of data file that truemesh reads" if is_outright else "holds no data file"
        raise InputError(f"{shown} {what}. {_KINDS}")
    for file in files:
        if file.size < 0:
            raise InputError(f"{file.name} is a broken link, out of reach, or no regular file. Mend or remove it.")
        for each in (file, file.index) if file.has_tokens and not file.is_remote else ():
            if each and each.size < 1024:
                refuse_lfs_pointer(each.path)
    advice = " To read the tokens, name them, as with a glob." * any(name.endswith((".idx", ".npy")) for name in others)
    what = f"{len(others):,} files in {shown} are not data files, or not of the others' kind, and are left out"
    _report(others, what, "" if files[0].has_tokens else advice)
    _report([*walk.passed], f"Links in {shown} that loop, or lead to a folder a second time, are not followed")
    if len(files) > 1:
        _report_odd_names([file.name for file in files], shown, is_validation="validation" in splits)
    files, again = (files, []) if repeats else repeated(files)
    _report(again, f"Files that {shown} leads to more than once are read once")
    return files


def _of_one_kind(found: dict[str, DataFile], wants_bin: bool) -> list[DataFile]:
    """A corpus is often kept beside the tokens that were made of it, and tokens beside a licence."""
    own = [file for file in found.values() if not _OF_MEGATRON.search(file.name)]
    rows = [file for file in own if not file.name.endswith((".npy", ".bin", ".idx")) and kind_of(file.path)]
    # Dolma writes where each document came from beside its array.
    rows = [file for file in rows if not (file.name.endswith(".csv.gz") and f"{file.name[:-7]}.npy" in found)]
    if not all(_ABOUT_THE_DATA.search(file.name) or _OF_A_TOKENIZER.search(file.name) for file in rows):
        return rows
    tokens = [file for file in own if file.has_tokens]
    tokens = [replace(file, index=found.get(file.name.removesuffix(".bin") + ".idx")) for file in tokens]
    if not wants_bin:  # without an index, a .bin may be anything
        tokens = [file for file in tokens if file.index or file.path.suffix == ".npy"] or tokens * (not rows)
    return tokens or rows


def _report_odd_names(names: list[str], pattern: str, is_validation: bool) -> None:
    """They are still read: a name is only a hint, and leaving a file out would change the rows of a recipe."""
    start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
    for_another = [name for name in names if (_FOR_TRAINING if is_validation else _FOR_TESTING).search(name[start:])]
    odd = [name[start:] for name in names if _ABOUT_THE_DATA.search(name)]
    odd += [name[start:] for name in for_another if len(for_another) < len(names)]
    what = f"{pattern} has files whose names suggest that they are not {'validation' if is_validation else 'training'}"
    advice = " They are read too. To leave them out, name the others, as with a glob."
    _report(odd, f"{what} data", advice)
    first = {without_compression(name): name for name in reversed(names)}
    copies = [name[start:] for name in names if first[without_compression(name)] != name]
    _report(copies, f"{pattern} has files whose names differ from others' only in their compression", advice)


def _report(names: list[str], what: str, advice: str = "") -> None:
    if names:
        warn_once(f"{what}: {', '.join(names[:8])}{f', and {len(names) - 8:,} more' * (len(names) > 8)}.{advice}")


def _matches(pattern: str, walk: Walk) -> list[list[DataFile]]:
    """The files of each file or folder that matches."""
    if is_url(pattern):
        return [
            [DataFile(url, without_secrets(url), size, stamp) for url, size, stamp in files]
            for files in listing(pattern)
        ]
    path = str(user_path(pattern))
    return [[*map(local_file, walk.files(each))] for each in ([path] if os.path.lexists(path) else walk.matches(path))]


def local_file(path: str) -> DataFile:
    """The size is -1 for what cannot be read as a file."""
    try:
        status = os.stat(path)  # noqa: PTH116  (twice as fast)
    except OSError:
        status = None
    if not (status and stat.S_ISREG(status.st_mode)):
        return DataFile(path, path, -1, "")
    is_settled = time.time() - status.st_ctime >= _SETTLED_SECONDS
    # Without the inode, which a mount of an object store numbers anew each time.
    stamp = f"{status.st_mtime_ns}-{status.st_ctime_ns}" if is_settled else ""
    return DataFile(path, path, status.st_size, stamp, inode=(status.st_dev, status.st_ino) if status.st_ino else None)


def _of_split(files: list[DataFile], splits: tuple[str, ...]) -> list[DataFile]:
    """Of a folder that the datasets library saved, the tables of one split."""
    marks = [file for file in files if file.name.rpartition("/")[2] in _NOT_DATA]
    for mark in marks if len(files) > 1 else ():
        root = mark.name.removesuffix(mark.path.name)
        if mark.path.name == _OF_TABLE:  # the library leaves what it has since made of the table beside it
            files = [
                file for file in files if not (file.name.startswith(f"{root}cache-") and file.name.endswith(".arrow"))
            ]
        elif mark.path.name == _OF_SPLITS:
            inside = [file.name[len(root) :].split("/") for file in files if file.name.startswith(root)]
            folders = sorted({parts[0] for parts in inside if len(parts) > 1})
            if not (split := next((name for name in splits if name in folders), None)):
                names = ", ".join(folders)
                raise InputError(f"{root[:-1]} has no split {' or '.join(splits)}. Name one of its folders: {names}.")
            files = [
                file for file in files if not file.name.startswith(root) or file.name.startswith(f"{root}{split}/")
            ]
    return [file for file in files if file.name.rpartition("/")[2] not in _NOT_DATA]
