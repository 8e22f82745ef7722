"""The failures that reach the user as a message, without a traceback of the command itself."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Something that the user gave is wrong. The message names the cause and the way out."""


class RunError(Exception):
    """The input was accepted, and the work then failed."""


class SharedRunError(RunError):
    """One that every rank raises alike, so that one of them is enough to report it."""


class Stopped(Exception):
    """A signal ended the work early. Its arguments are the signal's number, and what to tell the user."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known word is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
