"""JSON within limits of size and depth, with errors that name their line. An array is read an element at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

# Characters in one row of a data file, and levels of lists and objects.
MAX_ROW, MAX_DEPTH = 1 << 24, 64
_CHUNK = 1 << 20
_NOT_BLANK = re.compile(r"[^ \t\n\r\ufeff]")


class BadText(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


class _RepeatedKey(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs) and (keys := [key for key, value in pairs if found[key] != value]):
        raise _RepeatedKey(f'an object has two values for "{keys[0]:.40}". Remove one.')
    return found


# pandas leaves NaN for a missing text.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda name: None)


def too_long(line: int) -> BadText:
    return BadText(line, f"the row is longer than the limit of {MAX_ROW:,} characters. Split it into several.")


def parse_json(text: str, line: int) -> Any:
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _explained(error, line, " Each line must be one JSON object.") from None
    return _within_depth(value, line) if text.count("[") + text.count("{") > MAX_DEPTH else value


def json_values(file: IO[str]) -> Iterator[tuple[int, Any]]:
    """The elements of the arrays in the file, and the values outside any, each with the line on which it starts."""
    scanner = _Scanner(file)
    while scanner.peek():
        if not scanner.takes("["):
            yield scanner.value()
        elif not scanner.takes("]"):
            yield scanner.value()
            while scanner.takes(","):
                yield scanner.value()
            if not scanner.takes("]"):
                cause = "a comma or ] should come here" if scanner.peek() else "the file ends inside the array"
                raise BadText(scanner.line, f"not valid JSON ({cause}).")


class _Scanner:
    def __init__(self, file: IO[str]) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the file's end."""
        while not (found := _NOT_BLANK.search(self.text, self.at)):
            self._move_to(len(self.text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def takes(self, character: str) -> bool:
        is_next = self.peek() == character
        self.at += is_next
        return is_next

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                # An escape or a word such as `false` may lie across the end of what has been read.
                if error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16:
                    if len(self.text) - self.at > MAX_ROW:
                        raise too_long(self.line) from None
                    if self._read_more():
                        continue
                raise BadText(self.line + self.text.count("\n", self.at, error.pos), _invalid(error.msg)) from None
            except (ValueError, RecursionError) as error:
                raise _explained(error, self.line) from None
        if end - self.at > MAX_ROW:
            raise too_long(self.line)
        line, brackets = self.line, sum(self.text.count(each, self.at, end) for each in "[{")
        self._move_to(end)
        return line, _within_depth(value, line) if brackets > MAX_DEPTH else value

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def _read_more(self) -> bool:
        if more := self.file.read(max(_CHUNK, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)


def _within_depth(value: Any, line: int) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [each for each in level if isinstance(each, list | dict)]):
            return value
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    raise _explained(RecursionError(), line)


def _explained(error: Exception, line: int, advice: str = "") -> BadText:
    if isinstance(error, RecursionError):
        return BadText(line, f"the row is nested deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(error, _RepeatedKey):
        return BadText(line, str(error))
    if isinstance(error, json.JSONDecodeError):
        return BadText(line, _invalid(f"{error.msg.removesuffix(' at')}, column {error.pos + 1}") + advice)
    return BadText(line, _invalid("a number has thousands of digits"))


def _invalid(cause: str) -> str:
    return f"not valid JSON ({cause.removesuffix(' starting at').removesuffix(' at')})."
