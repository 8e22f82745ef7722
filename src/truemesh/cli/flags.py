"""A flag for every recipe key."""

import argparse
import json
import re
import tomllib
import types
import typing
from typing import Any, Literal, NoReturn

from truemesh.errors import InputError
from truemesh.run.recipe import SourceTable, recipe_keys


class Parser(argparse.ArgumentParser):
    """Takes `_` and `-` alike in a flag's name, and reports a mistake as any other bad input."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def with_dashes(argument: str) -> str:
    return re.sub(r"^--[^=]+", lambda flag: flag[0].replace("_", "-"), argument)


def add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    groups: dict[str, Any] = {"": parser}
    for key, field in recipe_keys().items():
        table, _, name = key.rpartition(".")
        if table not in groups:
            groups[table] = parser.add_argument_group(f"[{table}]")
        kind = _without_none(field.annotation)
        options: dict[str, Any] = {"dest": key, "default": argparse.SUPPRESS}
        if kind is bool:
            negated = with_dashes(f"--{table}.no-{name}")
            groups[table].add_argument(negated, action="store_const", const="false", help=argparse.SUPPRESS, **options)
            options |= {"nargs": "?", "const": "true"}
        elif typing.get_origin(kind) is list:
            options |= {"nargs": "*", "action": "extend"}
        default = "" if field.default in (None, "", []) else f" Default: {json.dumps(field.default)}."
        groups[table].add_argument(
            with_dashes(f"--{key}"), metavar=_metavar(kind), help=field.description + default, **options
        )


def recipe_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """The values of the recipe flags that were given, by dotted key."""
    given = vars(arguments)
    return {key: _value(given[key], _without_none(f.annotation)) for key, f in recipe_keys().items() if key in given}


def _without_none(kind: Any) -> Any:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    return typing.get_args(kind)[0] if typing.get_origin(kind) is typing.Annotated else kind


def _metavar(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return "|".join(typing.get_args(kind))
    if typing.get_origin(kind) is list:
        return _metavar(_without_none(typing.get_args(kind)[0]))
    return {bool: "true|false", int: "N", float: "X", str: "NAME", SourceTable: "SOURCE"}.get(kind, "TOML")


def _value(given: Any, kind: Any) -> Any:
    """Text that does not parse is passed on as it is, for the recipe's own check to refuse by name."""
    if isinstance(given, list):
        if len(given) == 1 and isinstance(whole := _literal(given[0]), list):
            return whole
        return [_value(item, _without_none(typing.get_args(kind)[0])) for item in given]
    if kind is SourceTable:
        return _literal(given) if given.startswith("{") else given
    if kind is str or typing.get_origin(kind) is Literal:
        return given
    return _literal(given.lower() if kind is bool else given)


def _literal(text: str) -> Any:
    for parse in (lambda: tomllib.loads(f"value = {text}")["value"], lambda: json.loads(text), lambda: float(text)):
        try:
            return parse()
        except (ValueError, RecursionError):
            continue
    return text
