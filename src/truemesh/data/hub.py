"""Data sets of the Hugging Face hub: their commit, and the files of one split. No data set's script is run."""

import dataclasses
import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from truemesh.console import console, warn
from truemesh.data.cache import cached_folder
from truemesh.data.formats import kind_of
from truemesh.errors import InputError, first_line
from truemesh.files import json_digest, read_json_object

# A split of up to so many bytes stays in the hub's own cache, so that another tokenizer can read it offline.
_MOST_KEPT = 10**10
# The library's readers that make the same rows of a file as ours, and the keys of a config that do not change them.
_SAME_ROWS = {"parquet": r"\.parquet", "arrow": r"\.arrow", "json": r"\.(jsonl|ndjson|jsonl?\.(gz|zst))"}
_NO_OPTIONS = ("name", "version", "description", "data_dir", "data_files")


class Part(NamedTuple):
    """What a recipe chooses of a data set."""

    name: str
    commit: str | None
    config: str | None
    # The first of these that it has.
    splits: tuple[str, ...]
    files: str | None


class HubFile(NamedTuple):
    repository: str
    commit: str
    path: str
    size: int
    stamp: str
    is_kept: bool

    def download(self, folder: Path) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        which: Any = {
            "repo_id": self.repository,
            "filename": self.path,
            "repo_type": "dataset",
            "revision": self.commit,
        }
        with _asking(self.repository):
            is_shared = self.is_kept or isinstance(try_to_load_from_cache(**which), str)
            return Path(hf_hub_download(**which, cache_dir=None if is_shared else folder))


@contextmanager
def _asking(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # those of the hub's client and of each file format
        raise InputError(
            f"No data file matches {name}, and the Hugging Face hub did not give it as a data set "
            f"({first_line(error.__cause__ or error)}). Check the name and the connection. To choose a part, write "
            f'{{ path = "{name}", config = "...", split = "...", revision = "..." }}.'
        ) from None


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def commit_of(name: str, revision: str | None, cache: Path) -> str | None:
    """Offline, the one that was last seen, if any."""
    if is_commit(revision):
        return revision
    from huggingface_hub import dataset_info, errors

    last_seen = cache / "revisions" / json_digest([name, revision])
    with _asking(name):
        try:
            commit = dataset_info(name, revision=revision, timeout=30, expand=["sha"]).sha
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise type(error)(str(error).partition("\n\n")[2], response=error.response) from None
        except Exception as error:
            if not (last_seen.exists() and is_commit(commit := last_seen.read_text())):
                if revision:
                    raise
                return None
            warn(f"The hub did not answer ({first_line(error)}), so {name} is read as last seen, at {commit:.8}.")
            return commit
    with suppress(OSError):  # a cache may be read-only
        last_seen.parent.mkdir(parents=True, exist_ok=True)
        last_seen.write_text(commit or "")
    return commit


def files_of(part: Part, cache: Path) -> list[HubFile | Path]:
    """Those yet to be fetched, or else tables that the datasets library has made. The answer is kept."""

    def build(folder: Path) -> None:
        with _asking(part.name):
            (folder / "files.json").write_text(json.dumps({"files": _find(part, folder)}))

    folder = cached_folder(cache, "hub", part, build)
    listed = read_json_object(folder / "files.json")["files"]
    found = [folder / each if isinstance(each, str) else HubFile(*each) for each in listed]
    if all(isinstance(each, HubFile) or each.exists() for each in found):
        return found
    shutil.rmtree(folder)  # the library's cache has been cleared
    return files_of(part, cache)


def _find(part: Part, folder: Path) -> list[HubFile] | list[str]:
    import datasets
    from huggingface_hub import list_repo_tree

    if not console.is_terminal:
        datasets.disable_progress_bars()
    chosen = {_split_names(part.splits[0])[0]: part.files} if part.files else None
    builder = datasets.load_dataset_builder(part.name, part.config, revision=part.commit, data_files=chosen)
    is_prepared = Path(builder.cache_dir, "dataset_info.json").exists()
    if part.commit and builder.hash != part.commit:  # offline, the library takes whichever it has
        raise ConnectionError(f"it cannot be reached, and the commit {part.commit:.8} is not in the cache")
    known = builder.info.splits if is_prepared else builder.config.data_files
    split = next((each for each in part.splits if each in known), part.splits[0])
    names = [*known] if split == "all" else _split_names(split)
    if missing := [name for name in names if name not in known]:
        raise InputError(f"{part.name} has no split {missing[0]}. It has {', '.join(map(str, known))}.")
    if is_prepared and "[" not in split:
        return [entry["filename"] for entry in builder.as_dataset(split).cache_files]
    if is_prepared:
        builder.as_dataset(split).to_parquet(folder / "rows.parquet")
        return ["rows.parquet"]
    paths = [url.partition(f"@{builder.hash}/")[2] for name in names for url in known[name]]
    if "[" in split or not _gives_same_rows(builder, paths):
        _convert(builder, {name: known[name] for name in names}, split, folder / "rows.parquet")
        return ["rows.parquet"]
    tree = list_repo_tree(part.name, recursive=True, revision=builder.hash, repo_type="dataset")
    files: dict[str, Any] = {entry.path: entry for entry in tree}
    is_kept = sum(files[path].size for path in paths) <= _MOST_KEPT
    return [HubFile(part.name, builder.hash, path, files[path].size, files[path].blob_id, is_kept) for path in paths]


def _split_names(split: str) -> list[str]:
    """Those in an expression such as train[:10%]+test."""
    return [each.partition("[")[0].strip() for each in split.split("+")]


def _gives_same_rows(builder: Any, paths: list[str]) -> bool:
    options = [each for each in dataclasses.fields(builder.config) if each.name not in _NO_OPTIONS]
    return (
        builder.name in _SAME_ROWS
        and all(re.search(f"{_SAME_ROWS[builder.name]}$", path) and kind_of(Path(path)) for path in paths)
        and all(getattr(builder.config, each.name) == each.default for each in options)
        and not (builder.name == "json" and re.search("ClassLabel|Image", repr(builder.info.features)))
    )


def _convert(builder: Any, files: dict[str, list[str]], split: str, to: Path) -> None:
    """By the library. For the first rows of a split, it is given no more files than it takes to have them."""
    first_rows = re.fullmatch(r"([\w.]+)\[[\d_]*:([\d_]+)\]", split)
    most = max(map(len, files.values()))
    count = 1 if first_rows else most
    while True:
        builder.config.data_files = {name: urls[:count] for name, urls in files.items()}
        with tempfile.TemporaryDirectory(dir=to.parent) as scratch:
            builder.download_and_prepare(f"{scratch}/arrow", verification_mode="no_checks")
            rows = sum(each.num_examples for each in builder.info.splits.values())
            if not first_rows or count >= most or rows >= int(first_rows[2]):
                builder.as_dataset(split).to_parquet(to)
                return
        count = min(4 * count, math.ceil(count * int(first_rows[2]) / max(rows, 1)))
