"""Reading a recipe from a TOML file and flags, and writing one back."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from truemesh.errors import InputError, did_you_mean
from truemesh.files import BACKSLASHES, read_toml, user_path
from truemesh.launch.torchrun import torchrun_ranks
from truemesh.run.folder import RunFolder
from truemesh.run.recipe import GroupTable, Recipe, SourceTable, recipe_keys

_PATHS = {
    *("out", "model.name", "model.tokenizer", "data.cache", "checkpoint.copy_to"),
    *("data.train", "data.train.path", "data.validation", "data.validation.path"),
}
_DEMO = {
    "out": "runs/demo",
    "data.seq_len": 256,
    "train.steps": 200,
    "train.batch": 8,
    "train.device": "cpu",
    "optim.lr": 3e-3,
}


def open_recipe(name: str | os.PathLike[str] | None, overrides: Mapping[str, Any], or_demo: bool) -> Recipe:
    """As `read_recipe`. With `or_demo`, one that names no model and no data is the demo."""
    if not isinstance(name, str | os.PathLike | None):
        raise InputError(
            f"A recipe is the path of a TOML file, not a {type(name).__name__}. Give its tables as keywords."
        )
    path = None if name is None else user_path(os.fspath(name))
    changes_mesh = any(key.startswith("mesh.") for key in overrides)
    if or_demo and path is None and not overrides.keys() & {"model.name", "data.train"}:
        demo = {key: value for key, value in _DEMO.items() if key != "train.steps" or "train.epochs" not in overrides}
        overrides = {**demo, **({} if changes_mesh or torchrun_ranks() else {"mesh.dp_shard": 2}), **overrides}
    recipe = read_recipe(path, overrides)
    if path and (run := RunFolder(path.parent)).recipe == path and run.has_own_recipe():
        # A run's own recipe means that run wherever it has moved, and on any mesh.
        recipe.out = overrides.get("out", str(run.path))
        if "train.micro_batch" not in overrides and recipe.train.micro_batch:
            recipe.train.micro_batch = recipe.mesh.micro_batch_for(recipe.train.batch, recipe.train.micro_batch)
        if "train.hold_weights" not in overrides and changes_mesh:
            recipe.train.hold_weights = None
    return recipe


def dotted_keys(tables: Mapping[str, Any]) -> dict[str, Any]:
    """From keywords that are keys or tables. Paths and tuples become what a TOML file would have."""

    def as_in_toml(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: as_in_toml(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [as_in_toml(each) for each in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    keys: dict[str, Any] = {}
    for name, value in as_in_toml(tables).items():
        is_table = isinstance(value, dict) and "." not in name
        keys |= {f"{name}.{key}": each for key, each in value.items()} if is_table else {name: value}
    return keys


def read_recipe(path: Path | None, overrides: Mapping[str, Any]) -> Recipe:
    """`overrides` has dotted keys, and wins over the file."""
    if path and (inside := path / "recipe.toml").is_file():
        raise InputError(f"Cannot read the recipe {path}: Is a directory. Did you mean {inside}?")
    tables = read_toml(path, "recipe") if path else {}
    # A length given by a flag replaces the file's, in whichever unit that is.
    if isinstance(train := tables.get("train"), dict) and overrides.keys() & {"train.steps", "train.epochs"}:
        tables["train"] = {key: value for key, value in train.items() if key not in ("steps", "epochs")}
    for key, value in overrides.items():
        table, _, name = key.rpartition(".")
        target = tables.setdefault(table, {}) if table else tables
        if isinstance(target, dict):  # anything else is refused below
            target[name] = value
    _refuse_windows_paths(tables)
    try:
        return Recipe.model_validate(tables)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(part for part in error["loc"] if isinstance(part, str))
        origin = "" if path is None or any(f"{key}.".startswith(f"{flag}.") for flag in overrides) else f"{path}: "
        if error["type"] == "extra_forbidden":
            raise InputError(f"{origin}Unknown key {key}.{nearest_key(key)}") from None
        raise InputError(origin + what_is_wrong(key, error)) from None


def _refuse_windows_paths(value: Any, key: str = "") -> None:
    if isinstance(value, dict | list) and any(each.startswith(key) for each in _PATHS):
        for name, each in value.items() if isinstance(value, dict) else (("", each) for each in value):
            _refuse_windows_paths(each, f"{key}.{name}".strip("."))
    elif isinstance(value, str) and key in _PATHS and not os.path.lexists(value):
        if re.search("[\b\t\n\f\r]", value):  # what became of the \t in "data\train.jsonl"
            raise InputError(f"{key} is {value!r}, with a control character. {BACKSLASHES}")
        if re.match(r"[A-Za-z]:[\\/]|.*\w\\\w", value):
            raise InputError(f"{key} is the Windows path {value}. Write it with /, and under WSL, C: as /mnt/c.")


def recipe_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(recipe.model_dump(exclude={*recipe.unused_tables()}, exclude_none=True))


def nearest_key(key: str) -> str:
    """Advice for an unknown key. The right name in the wrong table comes before a near spelling."""
    inner: dict[str, Any] = {"optim.groups": GroupTable, "data.train": SourceTable, "data.validation": SourceTable}
    keys = [*recipe_keys(), *(f"{outer}.{name}" for outer, table in inner.items() for name in table.model_fields)]
    same_name = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    if same_name:
        return f" Did you mean {same_name[0]}?"
    return did_you_mean(key, [*keys, *Recipe.model_fields]) or " `truemesh train --help` lists the keys."


def what_is_wrong(key: str, error: Any) -> str:
    """One of pydantic's errors, about a known key."""
    if error["type"] == "missing":
        return f"{key} is missing."
    wanted = "should be a table" if error["type"] == "model_type" else error["msg"].partition(" ")[2]
    return f"{key} {wanted.partition(' after validation')[0]}, not {error['input']!r:.80}."
