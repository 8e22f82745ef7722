"""What must stay the same for a run to go on from a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from truemesh.data.rows import Rows
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.models.config import defining_keys
from truemesh.models.source import ModelSource
from truemesh.state.checkpoint import Checkpoint
from truemesh.state.pretrained import Pretrained
from truemesh.train.recipe import Recipe


def model_identity(source: ModelSource, pretrained: Pretrained | None) -> dict[str, Any]:
    """By contents, so that a model's folder may move. The name is only for messages."""
    place = str(source.folder) if user_path(source.name).is_dir() else source.name
    return {
        "name": source.name,
        "config": defining_keys(source.config),
        "weights": pretrained and pretrained.fingerprint,
        "lora": source.lora and source.lora._asdict() | {"targets": sorted(source.lora.targets)},
        "base": place if source.lora and pretrained else None,
    }


def data_identity(recipe: Recipe, rows: Rows) -> dict[str, Any]:
    """Everything that decides the rows of a step."""
    corpora = [part.corpus for part in rows.parts]
    return {
        "data.train": " + ".join(
            f"{each.documents} documents, {each.tokens} tokens, digest {each.fingerprint[:16]}" for each in corpora
        ),
        "the mixture": ", ".join(f"{share:.4%}" for share in rows.shares),
        "data.hold_out": recipe.data.hold_out,
        "data.seq_len": recipe.data.seq_len,
        "data.pack": recipe.data.pack,
        "data.shuffle": recipe.data.shuffle,
        "train.batch": recipe.train.batch,
        "train.seed": recipe.train.seed,
    }


def file_digests(rows: Rows) -> dict[str, str]:
    """Only to say which file it was, once the tokens are known to differ."""
    return {name: digest[:16] for part in rows.parts for name, digest in part.corpus.files.items()}


def check_resumable(checkpoint: Checkpoint, now: Mapping[str, Any]) -> None:
    check_same_model(checkpoint, now["model"])
    _check_same_data(checkpoint, now)
    _check_still_frozen(checkpoint, now["frozen"])


def check_same_model(checkpoint: Checkpoint, now: Mapping[str, Any]) -> None:
    then = checkpoint.identity["model"]
    changes = _changes(then["config"], now["config"])
    if then["lora"] or now["lora"]:
        settings = [
            {f"lora.{key}": value for key, value in (each["lora"] or {"rank": 0}).items()} for each in (then, now)
        ]
        changes += _changes(*settings)
    if then["weights"] != now["weights"]:
        changes.append("it started from other weights")
    if changes:
        raise InputError(
            f"{checkpoint.folder.parent.parent} holds a run of another model, {then['name']}: "
            f"{'; '.join(changes[:4])}. Choose another --out, or name the run's own model."
        )


def _check_same_data(checkpoint: Checkpoint, now: Mapping[str, Any]) -> None:
    then = checkpoint.identity
    if changes := _changes(then["data"], now["data"]):
        if then["data"]["data.train"] != now["data"]["data.train"]:
            changes = [*_changed_files(then["files"], now["files"]), *changes]
        raise InputError(
            f"{checkpoint.folder.parent.parent} holds a run that was given other rows: {'; '.join(changes)}. "
            "Restore that to resume. To train on from its weights, export them and use another --out."
        )


def _changed_files(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    changes = [
        f"{name} {'has changed' if name in then else 'is new'}" for name in now if now[name] not in then.values()
    ]
    changes += [f"{name} is gone" for name in then if name not in now and then[name] not in now.values()]
    if not changes:
        return ["the files are the same, so it is their order, the columns, the images, the tokenizer or its template"]
    return changes[:4] + [f"{len(changes) - 4} more files differ"] * (len(changes) > 4)


def _check_still_frozen(checkpoint: Checkpoint, now: Sequence[str]) -> None:
    if thawed := sorted({*checkpoint.identity["frozen"]} - {*now}):
        raise InputError(
            f"{checkpoint.folder.parent.parent} holds a run in which {thawed[0]} was frozen, so it has no optimizer "
            "state. Restore model.freeze to resume. To train it from here, export the run and use another --out."
        )


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # Only keys that both have: a newer transformers adds and drops config keys.
    return [f"{key} was {value} and is now {now[key]}" for key, value in then.items() if now.get(key, value) != value]
