"""What must stay the same for a run to go on from a checkpoint."""

from collections.abc import Mapping
from typing import Any

from truemesh.checkpoint.reading import Checkpoint
from truemesh.console import warn
from truemesh.data.rows import Rows
from truemesh.data.token_files import HASHED_BYTES
from truemesh.data.token_rows import TokenCorpus
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.hf.pretrained import Pretrained
from truemesh.layers.lora import Lora
from truemesh.models.config import defining_keys
from truemesh.models.source import ModelSource
from truemesh.run.mixture import history
from truemesh.run.reproducible import conditions
from truemesh.run.settings import Settings
from truemesh.run.setup import Setup
from truemesh.spmd import Mesh


def of_model(source: ModelSource, pretrained: Pretrained | None) -> dict[str, Any]:
    """By contents, so that a model's folder may move. The name is only for messages."""
    place = str(source.folder) if user_path(source.name).is_dir() else source.name
    return {
        "name": source.name,
        "config": defining_keys(source.config),
        "weights": pretrained and pretrained.fingerprint,
        "lora": source.lora and _of_lora(source.lora),
        "base": place if source.lora and pretrained else None,
    } | ({"mtp": True} if source.mtp_depths else {})


def _of_lora(lora: Lora) -> dict[str, Any]:
    return lora._asdict() | {"targets": sorted(lora.targets), "full": sorted(lora.full), "tokens": list(lora.tokens)}


def of_setup(setup: Setup) -> dict[str, Any]:
    """Of a run that is tied to no data, as an Engine's is."""
    source = setup.source
    return {
        "model": of_model(source, setup.pretrained),
        "data": {},
        "files": {},
        "chats": False,
        # For `generate`, which must ask as the run did.
        "chat_template_kwargs": setup.settings.data.chat_template_kwargs,
        "frozen": source.build(Mesh()).matching(source.freeze) if source.freeze else [],
        "warmup": setup.settings.optim.warmup,
        **({"mxfp4": True} if setup.keeps_mxfp4 else {}),
        "optimizer": setup.settings.optim.kind,
        **({"reproducible": conditions(setup.settings)} if setup.settings.train.reproducible else {}),
    }


def of_rows(settings: Settings, rows: Rows) -> dict[str, Any]:
    corpora = [part.corpus for part in rows.parts]
    # Everything that decides the rows of a step.
    data = {
        "task": settings.task,
        "data.train": " + ".join(
            f"{each.documents} documents, {each.tokens} tokens, digest {each.fingerprint[:16]}" for each in corpora
        ),
        "data.hold_out": settings.data.hold_out,
        "data.seq_len": settings.data.seq_len,
        "data.pack": settings.data.pack,
        "data.shuffle": settings.data.shuffle,
        "train.batch": settings.train.batch,
        "train.seed": settings.train.seed,
    }
    # Only to say which file it was, once the tokens are known to differ.
    files = {name: digest[:16] for corpus in corpora for name, digest in corpus.files.items()}
    chats = any(corpus.conversations for corpus in corpora)
    shards = [shard.file for corpus in corpora if isinstance(corpus, TokenCorpus) for shard in corpus.shards]
    # Large token files are known only by samples.
    sampled = (each for file in shards if file.size > HASHED_BYTES for each in (file, file.index) if each)
    stamps = {file.name: file.stamp for file in sampled}
    return {"data": data, "files": files, "chats": chats, "mixture": history(rows), "stamps": stamps}


def check_resumable(checkpoint: Checkpoint, now: Mapping[str, Any]) -> None:
    then, run = checkpoint.identity, checkpoint.folder.parent.parent
    check_same_model(checkpoint, now["model"])
    if changes := _changes(then["data"] and {"task": "lm"} | then["data"], now["data"]):
        if then["data"]["data.train"] != now["data"]["data.train"] and not changes[0].startswith("task "):
            changes = [*_changed_files(then["files"], now["files"]), *changes]
        raise InputError(
            f"{run} holds a run that was given other rows: {'; '.join(changes)}. "
            "Restore that to resume: entries with weights may be added, and one is dropped by weight = 0. "
            "To train on from its weights, export them and use another --out."
        )
    stamps = now.get("stamps", {})
    if written := [
        name for name, stamp in then.get("stamps", {}).items() if stamp and stamps.get(name, stamp) != stamp
    ]:
        warn(
            f"{written[0]}{f' and {len(written) - 1:,} more' * (len(written) > 1)} may have been written since the run "
            "last started. The size and three samples are the same, and the rest of a token file is not compared."
        )
    if (kind := then.get("optimizer", "adamw")) != now["optimizer"]:
        raise InputError(
            f'{run} holds a run with the state of optim.kind = "{kind}", which "{now["optimizer"]}" cannot go on from. '
            "Restore optim.kind to resume. To switch, name the run as model.name, with another --out."
        )
    if thawed := sorted({*then["frozen"]} - {*now["frozen"]}):
        raise InputError(
            f"{run} holds a run in which {thawed[0]} was frozen, so it has no optimizer state. "
            "Restore model.freeze to resume. To train it from here, export the run and use another --out."
        )


def check_same_model(checkpoint: Checkpoint, now: Mapping[str, Any]) -> None:
    then = checkpoint.identity["model"]
    if then.get("mtp") != now.get("mtp"):
        raise InputError(
            f"{checkpoint.folder.parent.parent} holds a run {'with' if then.get('mtp') else 'without'} multi-token "
            "prediction. Restore model.mtp_weight. To switch, name the run as model.name, with another --out."
        )
    changes = _changes(then["config"], now["config"])
    if then["lora"] or now["lora"]:
        changes += _changes(_lora_keys(then["lora"]), _lora_keys(now["lora"]))
    if then["weights"] != now["weights"]:
        changes.append("it started from other weights")
    if changes:
        raise InputError(
            f"{checkpoint.folder.parent.parent} holds a run of another model, {then['name']}: "
            f"{'; '.join(changes[:4])}. Choose another --out, or name the run's own model."
        )


def _lora_keys(saved: Mapping[str, Any] | None) -> dict[str, Any]:
    """An older run has the defaults of the keys that it lacks. Dropout may change, as a learning rate may."""
    keys: dict[str, Any] = _of_lora(Lora(**saved)) if saved else {"rank": 0}
    if saved:
        keys["base"] = "nf4" if keys.pop("nf4") else "not nf4"
    return {f"lora.{key}": value for key, value in keys.items() if key != "dropout"}


def _changed_files(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    old, new = {*then.values()}, {*now.values()}
    changes = [f"{name} {'has changed' if name in then else 'is new'}" for name in now if now[name] not in old]
    changes += [f"{name} is gone" for name in then if name not in now and then[name] not in new]
    if not changes:
        return ["the files are the same, so it is their order, the columns, the images, the tokenizer or its template"]
    return changes[:4] + [f"{len(changes) - 4} more files differ"] * (len(changes) > 4)


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # Only keys that both have: a newer transformers adds and drops config keys.
    return [f"{key} was {value} and is now {now[key]}" for key, value in then.items() if now.get(key, value) != value]
