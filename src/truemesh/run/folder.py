"""A run's folder: its recipe, its metrics and its checkpoints."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from truemesh.console import warn
from truemesh.errors import InputError, RunError
from truemesh.files import set_aside, write_atomically

RECIPE_HEADER = "# Written by truemesh, with every default filled in.\n"
# Of metrics.jsonl, validation.jsonl or samples.jsonl.
Line = dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.recipe = path, path / "recipe.toml"
        self.metrics, self.validation = path / "metrics.jsonl", path / "validation.jsonl"
        self.checkpoints, self.traces = path / "checkpoints", path / "traces"
        self.samples, self.reference = path / "samples.jsonl", path / "reference.npz"
        self.logs = (self.metrics, self.validation, self.samples)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it. The lock ends with the process, however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is using {self.path}. Stop it, or choose another --out.") from None
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as the run's folder: {error.strerror}. Choose another --out."
            ) from None
        with lock:
            yield

    def start_from(self, step: int, recipe_text: str, keep_recipe: bool) -> None:
        """Record the recipe, and drop the metrics of the steps after `step`, which will be run again."""
        if not self.has_own_recipe():
            for path in (self.recipe, *([] if step else self.logs)):
                if path.exists():
                    warn(f"{path} was not written by truemesh, and is kept as {set_aside(path, 'orig').name}.")
        if not (keep_recipe and self.recipe.exists()):
            write_atomically(self.recipe, RECIPE_HEADER + recipe_text)
        for path in (self.metrics, *[self.validation] * self.validation.exists()):
            kept = [line for line in read_lines(path) if step and line["step"] <= step]
            write_atomically(path, "".join(json.dumps(line) + "\n" for line in kept))
        if self.samples.exists():  # which may be larger than the memory
            os.truncate(
                self.samples, sum(len(text) for _, text in takewhile(lambda each: each[0] <= step, self._samples()))
            )

    def samples_of(self, step: int) -> list[Line]:
        return [json.loads(text) for number, text in self._samples() if number == step] if self.samples.exists() else []

    def _samples(self) -> Iterator[tuple[int, bytes]]:
        """Each line with its step, up to the first that a kill has left unfinished."""
        with self.samples.open("rb") as file:
            for text in file:
                if not ((found := re.match(rb'{"step": (\d+),', text)) and text.endswith(b"}\n")):
                    return
                yield int(found[1]), text

    def has_own_recipe(self) -> bool:
        return self.recipe.is_file() and self.recipe.read_bytes().startswith(RECIPE_HEADER.encode())


def append_line(path: Path, line: Mapping[str, Any]) -> None:
    append_lines(path, [line])


def append_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    try:
        with path.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. The checkpoints are intact.") from None


def read_lines(path: Path) -> list[Line]:
    """The whole ones. A kill can leave half of the last."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
    return lines
