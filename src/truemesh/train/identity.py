"""What must stay the same for a run to go on from a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from truemesh.data.corpus import Corpus
from truemesh.errors import InputError
from truemesh.models.config import defining_keys
from truemesh.models.source import ModelSource
from truemesh.state.checkpoint import Checkpoint
from truemesh.state.pretrained import Pretrained
from truemesh.train.recipe import Recipe


def model_identity(source: ModelSource, pretrained: Pretrained | None) -> dict[str, Any]:
    """By contents, so that a model's folder may move. The name is only for messages."""
    return {
        "name": source.name,
        "config": defining_keys(source.config),
        "weights": pretrained and pretrained.fingerprint,
    }


def data_identity(recipe: Recipe, corpus: Corpus) -> dict[str, Any]:
    """Everything that decides the rows of a step."""
    return {
        "data.train": f"{corpus.documents} documents, {corpus.tokens} tokens, digest {corpus.fingerprint[:16]}",
        "data.seq_len": recipe.data.seq_len,
        "data.pack": recipe.data.pack,
        "data.shuffle": recipe.data.shuffle,
        "train.batch": recipe.train.batch,
        "train.seed": recipe.train.seed,
    }


def check_same_model(checkpoint: Checkpoint, now: Mapping[str, Any]) -> None:
    then = checkpoint.identity["model"]
    changes = _changes(then["config"], now["config"])
    if then["weights"] != now["weights"]:
        changes.append("it started from other weights")
    if changes:
        raise InputError(
            f"{checkpoint.folder.parent.parent} holds a run of another model, {then['name']}: "
            f"{'; '.join(changes[:4])}. Choose another --out, or name the run's own model."
        )


def check_same_data(checkpoint: Checkpoint, now: Mapping[str, Any]) -> None:
    if changes := _changes(checkpoint.identity["data"], now):
        raise InputError(
            f"{checkpoint.folder.parent.parent} holds a run that was given other rows: {'; '.join(changes)}. "
            "Restore that to resume. To train on from its weights, export them and use another --out."
        )


def check_still_frozen(checkpoint: Checkpoint, now: Sequence[str]) -> None:
    if thawed := sorted({*checkpoint.identity["frozen"]} - {*now}):
        raise InputError(
            f"{checkpoint.folder.parent.parent} holds a run in which {thawed[0]} was frozen, so it has no optimizer "
            "state. Restore model.freeze to resume. To train it from here, export the run and use another --out."
        )


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # Only keys that both have: a newer transformers adds and drops config keys.
    return [f"{key} was {value} and is now {now[key]}" for key, value in then.items() if now.get(key, value) != value]
