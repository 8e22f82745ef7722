"""A user's own model, named as `my.module:function`."""

import importlib
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from truemesh.errors import InputError, did_you_mean
from truemesh.layers.model import Model
from truemesh.layers.parameter import declarations_of
from truemesh.models.family import Config, is_fallback
from truemesh.spmd import Mesh

MODEL_TYPE = "truemesh_custom"


def is_function_name(name: str) -> bool:
    return re.fullmatch(r"[\w.]+:\w+", name) is not None and not Path(name).is_dir()


def is_custom(config: Config) -> bool:
    return config["model_type"] == MODEL_TYPE


def is_of_family(config: Config) -> bool:
    """Neither a user's own model, nor one that runs as transformers wrote it."""
    return not (is_custom(config) or is_fallback(config))


class UsersCode:
    """It travels to the ranks by its name. That of a script or a notebook, which they cannot import, travels whole."""

    def __init__(self, name: str) -> None:
        self.name, self.of_main = name, None
        self.of_main = self.find() if name.startswith("__main__:") else None

    def find(self) -> Any:
        module_name, _, function_name = self.name.partition(":")
        if self.of_main:
            return self.of_main
        module = self._import(module_name)
        if not callable(function := getattr(module, function_name, None)):
            advice = did_you_mean(function_name, dir(module))
            raise InputError(f"{module_name} has no function {function_name}.{advice}")
        return function

    def _import(self, name: str) -> ModuleType:
        return import_users_module(name)


class ModelFunction(UsersCode):
    def __call__(self, mesh: Mesh, small: bool) -> Model:
        with _users_code(f"Cannot build the model {self.name}", "called as function(mesh, small)"):
            model = self.find()(mesh, small)
        if not isinstance(model, Model):
            raise InputError(f"{self.name} returned a {type(model).__name__}. It must return a truemesh.layers.Model.")
        return model

    def _import(self, name: str) -> ModuleType:
        return importlib.import_module(name)


def mark_own_head(model: Model) -> None:
    """A projection onto the vocabulary in the last unit is the head, which Muon leaves to AdamW."""
    for module in (module for unit in [*model.units.values()][-1:] for module in unit.modules()):
        own = declarations_of(module)
        if "weight" in own and own["weight"].shape[0] == model.vocab_size:
            own["weight"] = replace(own["weight"], matrix=False)


def import_users_module(name: str) -> ModuleType:
    with _users_code(f"Cannot import {name}", "named without .py"):
        return importlib.import_module(name)


def described_failure(error: BaseException, hint: str = "") -> str:
    """With the last lines that it came through."""
    where = "".join(f"\n  at {frame.filename}:{frame.lineno}: {frame.line}" for frame in _own_frames(error)[:-4:-1])
    return f"{type(error).__name__}: {error}.{hint}{where}"


def _own_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """But for the first, which caught it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    return [frame for frame in frames if "importlib" not in frame.filename and frame.filename != __file__]


@contextmanager
def _users_code(failure: str, usage: str) -> Iterator[None]:
    # As `python -m` would have it, but last, so that a stray file cannot stand in for a library.
    sys.path.append(folder := str(Path.cwd()))
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        hint = "" if _own_frames(error) else f" It is looked for here and on PYTHONPATH, and {usage}."
        raise InputError(f"{failure}: {described_failure(error, hint)}") from None
    finally:
        del sys.path[max(index for index, entry in enumerate(sys.path) if entry == folder)]
