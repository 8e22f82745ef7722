"""The files under a folder or a glob of this machine, wherever its links lead."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

# A link to its own folder can be followed some 40 times, but two such links for ever.
_MOST_VISITS = 1000


class Walk:
    """In the order of names, without hidden ones. With `repeats`, a folder is entered by every way that leads to it."""

    def __init__(self, repeats: bool) -> None:
        self.repeats = repeats
        # The links that were not followed.
        self.passed: dict[str, None] = {}

    def matches(self, pattern: str) -> list[str]:
        """As glob.glob, whose ** follows links without end."""
        start, *rest = re.split(r"(?<![^/])\*\*(?:/|$)", pattern, maxsplit=1)
        found = glob.glob(start) if start else [""]  # noqa: PTH207
        if rest:
            folders = [path for root in found for path, is_folder in self._under(root, Counter()) if is_folder]
            below = (self.matches(os.path.join(glob.escape(each), rest[0] or "*")) for each in folders)  # noqa: PTH118
            found = [path for paths in (folders * (not rest[0]), *below) for path in paths]
        return [str(path) for path in sorted(map(Path, found)) if not self._loops(path)]

    def files(self, path: str) -> list[str]:
        if not Path(path).is_dir():
            return [path]
        return [each.removeprefix("./") for each, is_folder in self._under(path, Counter()) if not is_folder]

    def _under(self, folder: str, visits: Counter[str]) -> Iterator[tuple[str, bool]]:
        visits[real := os.path.realpath(folder)] += 1
        if visits[real] > (_MOST_VISITS if self.repeats else 1):
            self.passed[folder] = None
            return
        yield folder, True
        for entry in sorted(os.scandir(folder or "."), key=lambda entry: entry.name):
            if entry.name[0] == "." or (entry.is_symlink() and self._loops(Path(entry.path))):
                continue
            is_folder = Path(entry.path).is_dir() if entry.is_symlink() else entry.is_dir()
            yield from self._under(entry.path, visits) if is_folder else [(entry.path, False)]

    def _loops(self, path: Path) -> bool:
        """Whether it is a link to itself, or to a folder that it is in."""
        if not path.is_symlink():
            return False
        target = Path(os.path.realpath(path))
        if loops := target.is_symlink() or (not self.repeats and path.parent.resolve().is_relative_to(target)):
            self.passed[str(path)] = None
        return loops
