"""Finding data files and reading their rows."""

import codecs
import glob
import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

from truemesh.console import warn
from truemesh.errors import InputError, did_you_mean
from truemesh.files import user_path

# Tokenising takes about a hundred times a text's size in memory, so a longer text file becomes several documents.
MAX_TEXT_DOCUMENT = 1 << 20


@dataclass(frozen=True)
class Row:
    """One document as its file gives it: text, token ids or a conversation. With none, it is empty and gets skipped."""

    where: str
    text: str = ""
    input_ids: Sequence[int] = ()
    labels: Sequence[int] | None = None
    # A message's content is a string, or if it holds an image, parts of the types "text" and "image".
    messages: Sequence[dict[str, Any]] = ()
    tools: list[Any] | None = None
    images: Sequence[Path] = ()


def find_files(patterns: Sequence[str], report_others: bool = False) -> list[Path]:
    """The files that each file name, folder or glob stands for, in the order given and then by name."""
    return [path for pattern in patterns for path in _expand(pattern, report_others)]


def read_rows(path: Path, on_bytes: Callable[[int], None] = lambda position: None) -> Iterator[Row]:
    """The file's rows. `on_bytes` is told how far the reading has come."""
    with path.open("rb") as raw:
        start = raw.peek(2)[:2]
        encoding = "utf-16" if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        # Bad bytes pass as lone surrogates, so that the error can name their line.
        text = io.TextIOWrapper(raw, encoding=encoding, errors="surrogateescape")
        try:
            for row in _READERS[path.suffix.lower()](path, text):
                on_bytes(raw.tell())
                yield row
        except UnicodeError as error:
            raise InputError(f"{path} is not valid {encoding} text ({error}). Save it as UTF-8.") from None


def _expand(pattern: str, report_others: bool) -> list[Path]:
    path = user_path(pattern)
    kinds = " or ".join(_READERS)
    if path.is_file():
        if path.suffix.lower() not in _READERS:
            raise InputError(f"{path} is not a kind of data file that truemesh reads. Give {kinds} files.")
        return [path]
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        siblings = map(str, path.parent.iterdir()) if path.parent.is_dir() else ()
        raise InputError(f"No data file matches {pattern}.{did_you_mean(str(path), siblings)}")
    # `**` matches both a folder and the files in it.
    found = list(dict.fromkeys(file for match in matches for file in _files_under(match)))
    files = [file for file in found if file.suffix.lower() in _READERS]
    if not files:
        raise InputError(f"{pattern} holds no {kinds} file.")
    if (others := [file.name for file in found if file.suffix.lower() not in _READERS]) and report_others:
        warn(f"Only {kinds} files are read, so {len(others)} in {pattern} are left out: {', '.join(others[:3])}.")
    return files


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for entry in sorted(path.iterdir()) if entry.name[0] != "." for file in _files_under(entry)]


def _check_encoding(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the text is not valid Unicode. Save the file as UTF-8.") from None


def _read_text(path: Path, file: TextIO) -> Iterator[Row]:
    lines: list[str] = []
    size, number, first = 0, 1, 1
    while line := file.readline(MAX_TEXT_DOCUMENT):
        _check_encoding(line, f"{path}:{number}")
        if "\0" in line:
            raise InputError(f"{path}:{number}: a NUL character, so this is not UTF-8 text. Save the file as UTF-8.")
        if size + len(line) > MAX_TEXT_DOCUMENT:
            yield Row(f"{path}:{first}", "".join(lines))
            lines, size, first = [], 0, number
        lines.append(line)
        size += len(line)
        number += line.endswith("\n")
    yield Row(f"{path}:{first}", "".join(lines))


def _read_jsonl(path: Path, file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(file, start=1):
        if line.isspace():
            continue
        where = f"{path}:{number}"
        try:
            # Files joined with `cat` keep their byte-order marks.
            value = json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{where}: not valid JSON ({cause}). Each line must be one JSON object.") from None
        yield _parse_row(value, where, path.parent)


def _parse_row(value: Any, where: str, folder: Path) -> Row:
    row = _parse_content(value, where)
    names = value.get("images") or row.images
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str | Path) for name in names):
        raise InputError(f'{where}: "images" must be a list of file names.')
    return replace(row, images=[folder / user_path(name) for name in names]) if names else row


def _parse_content(value: Any, where: str) -> Row:
    shapes = 'A row is {"text": "..."}, {"messages": [...]} or {"input_ids": [...]}.'
    if not isinstance(value, dict):
        raise InputError(f"{where}: the line is not a JSON object. {shapes}")
    # A tokenised export often keeps its text column; the ids are the more exact of the two.
    if value.get("input_ids") is not None:
        return _parse_ids(value, where)
    if value.get("messages") is not None:
        return _parse_chat(value, where)
    if not value.keys() & {"text", "input_ids", "messages"}:
        raise InputError(f"{where}: the row's keys are {', '.join(list(value)[:8]) or 'none'}. {shapes}")
    text = value.get("text")
    if not isinstance(text, str | None):
        raise InputError(f'{where}: "text" must be a string, not {type(text).__name__}.')
    _check_encoding(text or "", where)
    return Row(where, text or "")


def _parse_chat(value: dict[str, Any], where: str) -> Row:
    given, tools = value["messages"], value.get("tools") or None
    if not isinstance(given, list) or not all(
        isinstance(each, dict) and isinstance(each.get("role"), str) for each in given
    ):
        raise InputError(f'{where}: "messages" must be a list of {{"role": ..., "content": ...}}.')
    if not isinstance(tools, list | None):
        raise InputError(f'{where}: "tools" must be a list.')
    _check_encoding(json.dumps([given, tools], ensure_ascii=False), where)
    if given and not any(message["role"] == "assistant" for message in given):
        roles = ", ".join(dict.fromkeys(message["role"] for message in given))
        raise InputError(
            f'{where}: no message has the role "assistant", so there is nothing to learn. It has {roles:.80}.'
        )
    messages, images = [], list[Path]()
    for message in given:
        if "content" not in message and not message.get("tool_calls"):
            raise InputError(f'{where}: a message of the {message["role"]:.20} has no "content".')
        # Tables give every message every key, and templates take a key that is there for one in use.
        present = {key: each for key, each in message.items() if each is not None and (each or key != "tool_calls")}
        messages.append(present | {"content": _parse_parts(present.get("content", ""), images, where)})
    return Row(where, messages=messages, tools=tools, images=images)


def _parse_parts(content: Any, images: list[Path], where: str) -> str | list[dict[str, str]]:
    """Adds the files that the parts name to `images`."""
    if isinstance(content, str):
        return content
    parts = []
    for part in content if isinstance(content, list) else [{}]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "image_url":
            kind, part = "image", url if isinstance(url := part.get("image_url"), dict) else {"url": url}
        if kind == "image":
            parts.append({"type": "image"})
            images += [Path(part[key]) for key in ("image", "path", "url") if isinstance(part.get(key), str)][:1]
        elif kind == "text" and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        else:
            raise InputError(
                f'{where}: "content" must be a string, or a list of parts of the types "text" and "image".'
            )
    return parts if {"type": "image"} in parts else "".join(part["text"] for part in parts)


def _parse_ids(value: dict[str, Any], where: str) -> Row:
    ids, labels = value["input_ids"], value.get("labels")
    for key, numbers in (("input_ids", ids), ("labels", labels)):
        if numbers is not None and not (isinstance(numbers, list) and set(map(type, numbers)) <= {int}):
            raise InputError(f'{where}: "{key}" must be a list of whole numbers.')
    if labels is not None and len(labels) != len(ids):
        raise InputError(f"{where}: {len(ids)} input_ids but {len(labels)} labels. Give a label for each token.")
    if isinstance(mask := value.get("attention_mask"), list) and 0 in mask:
        raise InputError(f'{where}: "attention_mask" marks padding, which would be trained on. Give rows unpadded.')
    for key in ("completion_mask", "assistant_masks", "loss_mask"):
        if labels is None and isinstance(mask := value.get(key), list) and 0 in mask:
            raise InputError(f'{where}: "{key}" is not read. Give "labels", with -100 for the tokens to leave out.')
    return Row(where, input_ids=ids, labels=labels)


_READERS = {".jsonl": _read_jsonl, ".txt": _read_text}
