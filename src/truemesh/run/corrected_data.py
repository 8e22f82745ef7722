"""Resuming a run whose files an earlier version turned into other tokens, targets or rows than this one does."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from truemesh.checkpoint.index import DamagedCheckpoint, read_object
from truemesh.checkpoint.places import Place
from truemesh.checkpoint.reading import MANIFEST, Checkpoint, copied_steps, saved_steps
from truemesh.console import warn
from truemesh.data.corpus import BY_FILE, Corpus
from truemesh.data.tokenizer import Tokenizer
from truemesh.errors import InputError
from truemesh.files import read_toml, user_path
from truemesh.run.copy import copies_of
from truemesh.run.folder import RunFolder
from truemesh.run.recipe import DataTable
from truemesh.run.settings import Settings

# Saved with a run. Raise it with each correction of what a row's tokens or targets are.
TARGET_RULES = 2


def with_corrected_data(
    checkpoint: Checkpoint, now: Mapping[str, Any], settings: Settings, files: dict[str, bytes], run: RunFolder
) -> Checkpoint:
    """As if it had been given today's tokens, if the rules are all that changed. Otherwise as it is."""
    then = checkpoint.identity
    tokens = now["data"]["data.train"]
    if then.get("target_rules") == TARGET_RULES or then["data"].get("data.train", tokens) == tokens:
        return checkpoint
    is_same_input = (
        [*then["files"].values()] == [*now["files"].values()]
        and _same_keys(settings.data, run)
        and _essence(Tokenizer(checkpoint.model_files())) == _essence(Tokenizer(files))
    )
    if not is_same_input:
        return checkpoint
    warn(
        f"{run.path} began under an earlier version, which made wrong tokens or targets of some of its rows. It goes "
        f"on with corrected ones ({then['data']['data.train']} became {tokens}). The rows are packed anew, so this "
        "epoch may repeat some and miss others. `truemesh data` shows what is learnt."
    )
    warn_if_held_out_anew(checkpoint, tokens, settings.data)
    return replace(checkpoint, identity={**then, "data": then["data"] | {"data.train": tokens}})


def warn_if_held_out_anew(checkpoint: Checkpoint, tokens: str, data: DataTable) -> None:
    """`tokens` describes today's, as the run's identity does."""
    then = checkpoint.identity["data"]
    if data.hold_out and not data.validation and then.get("data.train", tokens) != tokens:
        warn(
            "data.hold_out chooses documents by their tokens, and those are not what the run began with. It may have "
            "trained on some that are now held out, which makes the validation loss too low. Give data.validation."
        )


def was_packed_whole(settings: Settings, corpus: Corpus) -> bool:
    """Whether the run, or its copy, began on this corpus before large ones were packed by file. It keeps its rows."""
    run = RunFolder(user_path(settings.out))
    folders: list[Place] = [*saved_steps(run.checkpoints).values()]
    with suppress(InputError):  # which matters only to training, and that meets it again
        if not folders and (copies := copies_of(run, settings)):
            folders = [*copied_steps(copies).values()]
    for folder in reversed(folders):
        with suppress(DamagedCheckpoint, KeyError):  # a damaged one is passed over
            then = read_object(folder, MANIFEST)["identity"]["data"]["data.train"]
            return bool(
                re.search(rf"\b{corpus.documents} documents, {corpus.tokens} tokens, digest (?!{BY_FILE})", then)
            )
    return False


def _same_keys(data: DataTable, run: RunFolder) -> bool:
    if data.drop_long or data.chat_template_kwargs:
        return False
    if not run.has_own_recipe():
        return True
    then = DataTable.model_validate(read_toml(run.recipe, "recipe").get("data", {}))
    return then.max_pixels == data.max_pixels and _columns(then) == _columns(data)


def _columns(data: DataTable) -> list[dict[str, str]]:
    return [entry.columns for entry in data.train if entry.columns]


def _essence(tokenizer: Tokenizer) -> Any:
    """Its files are spelt differently by each version."""
    return tokenizer.exists and (tokenizer.opened.get_vocab(), tokenizer.opened.chat_template)
