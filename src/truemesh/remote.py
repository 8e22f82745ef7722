"""Files behind a URL, through fsspec, whose packages take their credentials from the environment."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from truemesh.errors import InputError, first_line

# Each kind of storage has its own word for what changes with a file's contents. The surest comes first.
_STAMPS = ("ETag", "etag", "md5Hash", "blob_id", "generation", "Last-Modified", "last_modified", "mtime", "created")
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|_KEY")
# In seconds.
_PATIENCE = 20
_WEB = ("http://", "https://")


def is_url(name: str) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+-]+://", name))


def without_secrets(text: str) -> str:
    """With no URL's password, and no query, which is where a signed link has its key."""
    return re.sub(r"(https?://[^\s?\"]*)\?[^\s'\"\\)]*", r"\1", re.sub(r"://[^/\s:@\"]*:[^/\s\"]*@", "://", text))


@contextmanager
def storage_of(url: str, verb: str = "read") -> Iterator[tuple[Any, str]]:
    """The file system, and the path in it. Whatever fails inside is bad input, with its cause."""
    import fsspec

    try:
        if url.startswith(_WEB):
            from aiohttp import ClientTimeout

            # By default a silent server is given five minutes, and so is a whole download.
            yield fsspec.core.url_to_fs(url, timeout=ClientTimeout(sock_connect=_PATIENCE, sock_read=3 * _PATIENCE))
        else:
            yield fsspec.core.url_to_fs(url)
    except InputError:
        raise
    except Exception as error:  # each package has errors of its own
        raise InputError(without_secrets(f"Cannot {verb} {url} ({_cause(error)}). {_advice(error, url)}")) from None


def _cause(error: BaseException) -> str:
    # To fsspec, whatever a web server answers or fails to answer is a missing file.
    cause = first_line(error.__cause__ or error) if isinstance(error, FileNotFoundError) else first_line(error)
    for name, value in os.environ.items():
        if len(value) > 7 and _SECRET_VARIABLE.search(name):
            cause = cause.replace(value, f"${name}")
    return cause


def _advice(error: Exception, url: str) -> str:
    is_s3 = url.startswith("s3")
    if isinstance(error, ImportError):
        return "Run pip install 'truemesh[s3]'." if is_s3 else "Install fsspec's package for this kind of URL."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return "It is downloaded into data.cache, whose disk is full."
    if is_s3 and (isinstance(error, PermissionError) or "Credentials" in type(error).__name__):
        return "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
    return f"Check the name and the connection{', and AWS_ENDPOINT_URL' * is_s3}."


def listing(pattern: str) -> Iterator[list[tuple[str, int, str]]]:
    """For each file or folder that a URL matches, its files: each with its URL, size and stamp."""
    with storage_of(pattern) as (storage, path):
        storage.invalidate_cache()
        if storage.async_impl and not pattern.startswith(_WEB):
            _check_answers(storage, path)
        # What names the server and its user is no part of a path.
        start, is_web = pattern.rpartition(path)[0], pattern.startswith(_WEB)
        root, *rest = re.split(r"[^/]*[*?[]", path.partition("?")[0] if is_web else path, maxsplit=1)
        try:
            matches = storage.glob(path, detail=True) if rest else {path: storage.info(path)}
        except FileNotFoundError as error:
            if error.__cause__ and "404" not in str(error.__cause__).partition(",")[0]:
                raise
            matches = {}
        if not matches and (rest or not is_web):  # a missing bucket and a server that is down also match nothing
            storage.ls(root if rest else path.rpartition("/")[0] or path)
        for match, info in sorted(matches.items(), key=lambda each: each[0].split("/")):
            is_folder = info["type"] == "directory" or str(info.get("url", match)).endswith("/")
            found = storage.find(match, detail=True) if is_folder else {match: info}
            files = []
            for name in sorted(found, key=lambda name: name.split("/")):
                is_hidden = "/." in name[len(root) - 1 :] and not re.search(r"(^|/)\.", path[len(root) :])
                if name == path or not (is_hidden or name.endswith("/") or (is_web and "?" in name)):
                    # A web page's links tell nothing of their files.
                    info = storage.info(name) if found[name]["size"] is None else found[name]
                    files.append(
                        (start + name if start else storage.unstrip_protocol(name), info["size"] or 0, _stamp(info))
                    )
            yield files


def _check_answers(storage: Any, path: str) -> None:
    """A client tries a silent server for minutes. The listing itself can have no deadline, since it may be long."""
    try:
        storage.exists(path, timeout=_PATIENCE)
    except TimeoutError:
        raise TimeoutError(f"no answer in {_PATIENCE} seconds") from None
    except OSError:  # an answer, which the listing will get too
        pass


def _stamp(info: dict[str, Any]) -> str:
    return next((str(info[key]) for key in _STAMPS if info.get(key)), "")


def download(url: str, size: int, stamp: str, to: Path) -> Path:
    with storage_of(url) as (storage, path):
        storage.get_file(path, str(to))
        storage.invalidate_cache(path)
        # Or the cache would hold the new contents under the stamp of the old.
        if (size and to.stat().st_size != size) or (stamp and storage.info(path).get("ETag", stamp) != stamp):
            raise InputError(f"{without_secrets(url)} changed while it was being read. Run the command again.")
    return to
