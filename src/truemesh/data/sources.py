"""From the names in a recipe to data files: paths, folders, globs, and data sets of the Hugging Face hub."""

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from truemesh.console import console, warn
from truemesh.data.builtin import PYTHON_DOCS, write_python_docs
from truemesh.data.cache import cached_folder, content_digest
from truemesh.data.formats import KINDS, kind_of
from truemesh.errors import InputError, did_you_mean, first_line
from truemesh.files import user_path

# The datasets library marks a folder of splits with the first, and one split with the second.
_OF_SPLITS, _OF_TABLE = "dataset_dict.json", "state.json"
_NOT_DATA = (_OF_SPLITS, _OF_TABLE, "dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True)
class DataFile:
    path: Path
    # For messages.
    name: str
    # The file's own name for each key of a row. If there are any, no other column is read.
    columns: Mapping[str, str]


@dataclass(frozen=True)
class DataSource:
    name: str
    columns: Mapping[str, str] = field(default_factory=dict)
    config: str | None = None
    # Of a data set, the first of these that it has.
    splits: tuple[str, ...] = ("train",)

    @property
    def is_data_set(self) -> bool:
        """OWNER/NAME, unless that looks like a path."""
        path = Path(self.name)
        return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name)) and not (kind_of(path) or path.parent.exists())

    @property
    def has_splits(self) -> bool:
        return self.is_data_set or (user_path(self.name) / _OF_SPLITS).exists()

    def local_files(self) -> list[Path]:
        """Found without reading or downloading any."""
        return [] if self.name == PYTHON_DOCS or self.is_data_set else find_files(self.name, self.splits)

    def files(self, cache: Path) -> list[DataFile]:
        if self.is_data_set:
            return [DataFile(path, f"{self.name}/{path.name}", self.columns) for path in _fetch(self, cache)]
        paths = [write_python_docs(cache)] if self.name == PYTHON_DOCS else find_files(self.name, self.splits, True)
        return [DataFile(path, str(path), self.columns) for path in paths]


def find_files(pattern: str, splits: tuple[str, ...] = ("train",), report: bool = False) -> list[Path]:
    """What a file name, folder or glob stands for, by name. With `report`, warns of the files that are left out."""
    path, kinds = user_path(pattern), ", ".join(KINDS)
    if path.is_file():
        if not kind_of(path):
            raise InputError(f"{path} is not a kind of data file that truemesh reads. Those are {kinds}.")
        return [path]
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        siblings = map(str, path.parent.iterdir()) if path.parent.is_dir() else ()
        raise InputError(f"No data file matches {pattern}.{did_you_mean(str(path), siblings)}")
    under = [file for match in matches for file in _files_under(match, splits) if file.name not in _NOT_DATA]
    # `**` matches both a folder and the files in it.
    found = dict.fromkeys(under)
    files = [file for file in found if kind_of(file)]
    if not files:
        raise InputError(f"{pattern} holds no data file. Those are {kinds}.")
    if (others := [file.name for file in found if not kind_of(file)]) and report:
        warn(f"{len(others)} files in {pattern} are not data files, and are left out: {', '.join(others[:3])}.")
    return files


def _files_under(path: Path, splits: tuple[str, ...]) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / _OF_SPLITS).exists():
        if not (split := next((name for name in splits if (path / name).is_dir()), None)):
            names = ", ".join(sorted(entry.name for entry in path.iterdir() if entry.is_dir()))
            raise InputError(f"{path} has no split {' or '.join(splits)}. Name one of its folders: {names}.")
        return _files_under(path / split, splits)
    entries = sorted(entry for entry in path.iterdir() if entry.name[0] != ".")
    if (path / _OF_TABLE).exists():  # the library leaves what it has since made of the table beside it
        entries = [entry for entry in entries if not entry.match("cache-*.arrow")]
    return [file for entry in entries for file in _files_under(entry, splits)]


def _fetch(source: DataSource, cache: Path) -> list[Path]:
    """The library keeps each split as Arrow files. Since its version 4 it runs no data set's script."""
    import datasets

    if not console.is_terminal:
        datasets.disable_progress_bars()
    try:
        split = source.splits[0]
        if len(source.splits) > 1:
            names = datasets.load_dataset(source.name, source.config)
            split = next((each for each in source.splits if each in names), split)
        table = datasets.load_dataset(source.name, source.config, split=split)
    except Exception as error:  # it passes on those of the hub's client and of each file format
        raise InputError(
            f"No data file matches {source.name}, and the Hugging Face hub did not give it as a data set "
            f"({first_line(error.__cause__ or error)}). Check the name and the connection. To choose a part, write "
            f'{{ path = "{source.name}", config = "...", split = "..." }}.'
        ) from None
    paths = [Path(entry["filename"]) for entry in table.cache_files]
    if "[" not in split:
        return paths
    key = [[content_digest(path, cache) for path in paths], split]
    return [cached_folder(cache, "slice", key, lambda to: table.to_parquet(to / "rows.parquet")) / "rows.parquet"]
