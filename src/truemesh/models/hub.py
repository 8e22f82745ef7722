"""A model's files from the Hugging Face hub."""

from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from truemesh.errors import InputError, did_you_mean, first_line

_DOWNLOADS_AT_ONCE = 8


def download(repository: str, *choices: tuple[str, ...]) -> Path | None:
    """The folder with the files of the first of these sets of globs that matches any. None if none does.

    File by file, since snapshot_download lists the files of a commit, which some mirrors of the hub cannot do.
    """
    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        names = list_repo_files(repository)
    except Exception as error:  # the hub's client passes on those of its HTTP library
        if (folder := cached(repository)) and any(any(folder.glob(glob)) for globs in choices for glob in globs):
            return folder
        raise _refusal(repository, error) from None
    matches = ([name for name in names if any(fnmatchcase(name, glob) for glob in globs)] for globs in choices)
    if not (wanted := next(filter(None, matches), None)):
        return None
    try:
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            paths = list(pool.map(partial(hf_hub_download, repository), wanted))
    except Exception as error:
        raise _refusal(repository, error) from None
    folder, *others = {Path(path).parents[name.count("/")] for name, path in zip(wanted, paths, strict=True)}
    if others:
        raise InputError(f"{repository} changed on the hub while it was being read. Run the command again.")
    return folder


def file_names(repository: str) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository)
    except Exception as error:
        raise _refusal(repository, error) from None


def cached(repository: str) -> Path | None:
    """The folder with what has been downloaded before."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
    except (OSError, ValueError):
        return None


def _refusal(repository: str, error: Exception) -> InputError:
    nearby = (str(path) for path in Path(repository).parent.glob("*") if path.is_dir())
    advice = (
        did_you_mean(repository, nearby) or " Check the name and the connection; a gated model needs `hf auth login`."
    )
    return InputError(
        f"{repository} is not a folder here, and the Hugging Face hub did not give it ({first_line(error)}).{advice}"
    )
