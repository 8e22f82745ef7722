"""Messages for people. All go to standard error, which leaves standard output to results."""

import re

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def note(message: str, style: str | None = None) -> None:
    # Messages quote the user's files, which must not get to drive the terminal.
    console.print(_CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], message), style=style)


def warn(message: str) -> None:
    note(f"warning: {message}", style="yellow")
