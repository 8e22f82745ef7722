"""Writes recipe.md from the recipe's classes: `make docs`."""

import json
import typing
from pathlib import Path

from truemesh.run.recipe import GroupTable, SourceTable, recipe_keys

INTRODUCTION = """\
# Recipe keys

Every key is also a flag: `mesh.dp_shard` is `--mesh.dp-shard`. `make docs` writes this page from the code.
"""


def row(name, field):
    kinds = [field.annotation, *typing.get_args(field.annotation)]
    choices = [
        choice for kind in kinds if typing.get_origin(kind) is typing.Literal for choice in typing.get_args(kind)
    ]
    among = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
    default = "" if field.is_required() or field.default is None else f"`{json.dumps(field.default)}`"
    return f"| `{name}` | {default} | {field.description.replace('*', chr(92) + '*')}{among} |"


def page():
    tables = {}
    for key, field in recipe_keys().items():
        table, _, name = key.rpartition(".")
        tables.setdefault(f"`[{table}]`" if table else "Outside the tables", {})[name] = field
    tables["An entry of `data.train` or `data.validation`"] = SourceTable.model_fields
    tables["An entry of `optim.groups`"] = GroupTable.model_fields
    header = "| Key | Default | Means |\n|---|---|---|"
    sections = (
        "\n".join([f"## {title}\n", header, *map(row, keys, keys.values()), ""]) for title, keys in tables.items()
    )
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    Path(__file__).with_name("recipe.md").write_text(page())
