"""The small recipe that `verify` runs in place of the real one."""

import json
import random
from dataclasses import replace
from pathlib import Path

from truemesh.data.batch import NO_TARGET
from truemesh.models import custom
from truemesh.models.miniature import miniature
from truemesh.models.source import ModelSource
from truemesh.train.recipe import Recipe

_SEQ_LEN = 24
# Far below any real gradient norm, so that clipping fires.
_CLIP = 1e-2


def shrink(recipe: Recipe, source: ModelSource, folder: Path) -> tuple[Recipe, ModelSource, list[str]]:
    """Every axis and feature that is on stays on. Also returns what changed, in words."""
    small = recipe.model_copy(deep=True)
    mesh, train, data, optim = small.mesh, small.train, small.data, small.optim
    if source.config["model_type"] == custom.MODEL_TYPE:
        config, mesh.tp = source.config | custom.describe(source.name, small=True), min(mesh.tp, 2)
        changes = ["the model: built with small=True"]
    else:
        config, mesh.tp = miniature(source.config, mesh.tp)
        changes = [
            f"{key}: {source.config[key]} -> {new}"
            for key, new in config.items()
            if type(new) is int and new != source.config[key]
        ]
    mesh.dp_replicate, mesh.dp_shard = min(mesh.dp_replicate, 2), min(mesh.dp_shard, 2)
    train.micro_batch = min(train.micro_batch or 1, 2)
    train.batch = 2 * train.micro_batch * mesh.data_ranks
    train.device, train.compiler = "cpu", "aot_eager" if train.compile != "none" else train.compiler
    data.seq_len = _SEQ_LEN
    # A large step shows a wrong update. The epsilon keeps Adam from blowing rounding noise up to such a step.
    optim.lr, optim.eps, optim.warmup, optim.clip = 1e-2, max(optim.eps, 1e-6), 1, optim.clip and _CLIP

    for table in ("mesh", "train", "data", "optim"):
        before, after = getattr(recipe, table).model_dump(), getattr(small, table).model_dump()
        changes += [f"{table}.{key}: {before[key]} -> {new}" for key, new in after.items() if new != before[key]]
    data.train, data.cache = (
        [str(_write_rows(folder, config["vocab_size"], 3 * train.batch - 1))],
        str(folder / "cache"),
    )
    changes.append("the data and the weights: random")
    return small, replace(source, config=config, folder=None, small=True), changes


def _write_rows(folder: Path, vocab_size: int, count: int) -> Path:
    """Unequal lengths and masks, and few enough that the run goes past the first epoch."""
    draw, lines = random.Random(0), []
    for _ in range(count):
        ids = [draw.randrange(vocab_size) for _ in range(draw.randint(3, _SEQ_LEN))]
        masked = 0.6 * draw.random()
        labels = [NO_TARGET if draw.random() < masked else token for token in ids[:-1]] + ids[-1:]
        lines.append(json.dumps({"input_ids": ids, "labels": labels}) + "\n")
    path = folder / "rows.jsonl"
    path.write_text("".join(lines))
    return path
