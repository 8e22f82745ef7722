"""What a run keeps of its sources when the command does not say: each data set's commit, and how files were counted."""

import functools
import tomllib
from typing import Any

from truemesh.checkpoint.places import read
from truemesh.checkpoint.reading import copied_steps, saved_steps
from truemesh.console import note
from truemesh.data.hub import commit_of, is_commit
from truemesh.data.sources import DataSource
from truemesh.files import read_toml, user_path
from truemesh.run.copy import copies_of
from truemesh.run.folder import RunFolder
from truemesh.run.recipe import DataTable, Recipe, SourceTable
from truemesh.run.settings import Settings


def with_commits(settings: Settings) -> Settings:
    """For the run's recipe.toml. An empty folder takes them from the copy that it will go on from."""
    data: DataTable = settings.data
    cache = user_path(settings.data.cache)
    named = {each.path for each in data.train + data.validation if DataSource(each.path).is_data_set}
    if named and not saved_steps((run := RunFolder(user_path(settings.out))).checkpoints):
        copies = copies_of(run, settings)
        if copies and copied_steps(copies) and (text := read(copies.parent / run.recipe.name)):
            data = _as_in(tomllib.loads(text.decode()), data)
    commit = functools.cache(lambda name, revision: commit_of(name, revision, cache))

    def pinned(entry: SourceTable) -> SourceTable:
        return entry.model_copy(update={"revision": commit(entry.path, entry.revision)} if entry.path in named else {})

    return settings.changed("data", train=[*map(pinned, data.train)], validation=[*map(pinned, data.validation)])


def with_sources_of(run: RunFolder, recipe: Recipe) -> Recipe:
    if not (run.has_own_recipe() and saved_steps(run.checkpoints)):
        return recipe
    return recipe.model_copy(update={"data": _as_in(read_toml(run.recipe, "recipe"), recipe.data)})


def _as_in(saved: dict[str, Any], data: DataTable) -> DataTable:
    """A commit that `data` gives wins. A branch or a tag does not, since it may have moved."""
    then = saved.get("data", {})
    earlier = DataTable.model_validate({key: then[key] for key in ("train", "validation") if key in then})

    def pinned(entry: SourceTable, among: list[SourceTable]) -> SourceTable:
        known = [each for each in among if each.path == entry.path and each.revision]
        if not known or is_commit(entry.revision):
            return entry
        same = max(known, key=lambda each: sum(getattr(entry, key) == value for key, value in each))
        if entry.revision:
            note(f"{entry.path} stays at the run's commit {same.revision:.8}, wherever {entry.revision} is now")
        return entry.model_copy(update={"revision": same.revision})

    # A run from before this key read a file as often as links led to it.
    repeats = data.repeat_files if "repeat_files" in data.model_fields_set else then.get("repeat_files", True)
    train = [pinned(entry, earlier.train) for entry in data.train]
    validation = [pinned(entry, earlier.validation + earlier.train) for entry in data.validation]
    return data.model_copy(update={"train": train, "validation": validation, "repeat_files": repeats})
