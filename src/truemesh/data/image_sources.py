"""The file of each image that a row gives: by its path, as a `file:` or `data:` URL, or as its bytes."""

import base64
import hashlib
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from truemesh.data.cache import cached_folder
from truemesh.data.messages import BadRow
from truemesh.files import user_path

_LONGEST_PATH = 4096


def image_file(image: Any, folder: Path, cache: Path) -> Path:
    """A path is relative to `folder`. Bytes are unpacked into the cache."""
    # The datasets library keeps an image's bytes in the table, or else its path.
    given = image.get("bytes") or image.get("path") or image.get("url") if isinstance(image, dict) else image
    if isinstance(given, bytes):
        return _unpacked(given, cache)
    if not isinstance(given, str | Path):
        raise BadRow('"images" must be a list of file names.')
    name = str(given)
    if name[:5].lower() == "data:":
        return _unpacked(_decoded(name), cache)
    if len(name) > _LONGEST_PATH:
        raise BadRow(f"the image {name:.40}... is no file's name. Put data:image/png;base64, in front of Base64.")
    if name[:5].lower() == "file:":
        url = urlsplit(name)
        return folder / unquote(url.path if url.netloc in ("", "localhost") else url.netloc + url.path)
    if re.match(r"\w{2,}://", name):
        raise BadRow(f"the image {name:.80} is a link, and none is fetched. Download it, and name the file.")
    return folder / user_path(name)


def _decoded(url: str) -> bytes:
    header, _, content = url.partition(",")
    try:
        raw = unquote_to_bytes(content)
        return base64.urlsafe_b64decode(raw + b"==") if header.lower().endswith(";base64") else raw
    except ValueError:
        raise BadRow(f"the image {url:.40}... is not valid Base64.") from None


def _unpacked(image: bytes, cache: Path) -> Path:
    key = hashlib.sha256(image).hexdigest()
    return cached_folder(cache / "images", "image", key, lambda to: (to / "image").write_bytes(image)) / "image"
