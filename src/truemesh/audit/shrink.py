"""The small recipe that `verify` runs in place of the real one."""

import json
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from truemesh.data.batch import NO_TARGET
from truemesh.data.images import ImageFormat, default_processor_files
from truemesh.errors import InputError
from truemesh.models import custom
from truemesh.models.config import defining_keys
from truemesh.models.family import text_of
from truemesh.models.miniature import miniature
from truemesh.models.source import ModelSource
from truemesh.spmd import Mesh
from truemesh.train.recipe import MeshTable, Recipe

_SEQ_LEN = 24
# Far below any real gradient norm, so that clipping fires.
_CLIP = 1e-2
_BIAS_RATE = 0.02


def shrink(recipe: Recipe, source: ModelSource, folder: Path) -> tuple[Recipe, ModelSource, list[str]]:
    """Every axis and feature that is on stays on. Also returns what changed, in words."""
    small = recipe.model_copy(deep=True)
    mesh, train, data, optim = small.mesh, small.train, small.data, small.optim
    config = _shrink_mesh(mesh, source)
    if source.config["model_type"] == custom.MODEL_TYPE:
        changes = ["the model: built with small=True"]
    else:
        old = defining_keys(source.config)
        changes = [
            f"{key}: {old[key]} -> {new}"
            for key, new in defining_keys(config).items()
            if type(new) is int and new != old[key]
        ]
    train.micro_batch = min(train.micro_batch or 1, 2)
    train.batch = 2 * train.micro_batch * mesh.data_ranks
    train.device, train.compiler = "cpu", "aot_eager" if train.compile != "none" else train.compiler
    data.seq_len = _SEQ_LEN
    # A large step shows a wrong update. The epsilon keeps Adam from blowing rounding noise up to such a step.
    optim.lr, optim.eps, optim.warmup, optim.clip = 1e-2, max(optim.eps, 1e-6), 1, optim.clip and _CLIP
    # Large enough to change the choice of experts.
    small.moe.bias_rate = small.moe.bias_rate and _BIAS_RATE

    for table in ("mesh", "train", "data", "optim", "moe"):
        before, after = getattr(recipe, table).model_dump(), getattr(small, table).model_dump()
        changes += [f"{table}.{key}: {before[key]} -> {new}" for key, new in after.items() if new != before[key]]
    files = default_processor_files(config) if "vision_config" in config else source.files
    source, data.max_pixels = replace(source, config=config, files=files, folder=None, small=True), None
    rows = _write_rows(folder, text_of(config)["vocab_size"], 3 * train.batch - 1, source.image_format(None))
    data.train, data.cache = [str(rows)], str(folder / "cache")
    changes.append("the data and the weights: random")
    return small, source, changes


def _shrink_mesh(mesh: MeshTable, source: ModelSource) -> dict[str, Any]:
    """In place, to the fewest ranks that ep falls over in the same way and the model fits. Returns the small config."""

    def wide_parts(dp_shard: int, tp: int, ep: int) -> list[bool]:
        small = Mesh(dp_shard=dp_shard, tp=tp, ep=ep)
        parts = [small.expert_shard.size, dp_shard // small.expert_shard.size, small.expert_tp.size]
        return [size > 1 for size in (*parts, tp // small.expert_tp.size)]

    is_custom, original = source.config["model_type"] == custom.MODEL_TYPE, (mesh.dp_shard, mesh.tp, mesh.ep)
    experts = replace(source, small=True).build(Mesh()).expert_multiple if is_custom else 0
    sizes = [(shard, tp, ep) for shard in range(1, 7) for tp in range(1, 7) for ep in range(1, shard * tp + 1)]
    for dp_shard, tp, ep in [*sorted(sizes, key=lambda each: (each[0] * each[1], each[2])), original]:
        if dp_shard * tp % ep or experts % ep or wide_parts(dp_shard, tp, ep) != wide_parts(*original):
            continue
        if is_custom:
            config = source.config | custom.describe(source.name, small=True)
        elif not (config := miniature(source.config, mesh.tp, tp, ep) or {}):
            continue
        mesh.dp_replicate, mesh.dp_shard, mesh.tp, mesh.ep = min(mesh.dp_replicate, 2), dp_shard, tp, ep
        return config
    raise InputError(f"No small mesh like this one fits the experts of {source.name} with small=True. Give it twelve.")


def _write_rows(folder: Path, vocab_size: int, count: int, form: ImageFormat | None) -> Path:
    """Unequal lengths and masks, and few enough that the run goes past the first epoch."""
    draw, lines = random.Random(0), []
    for index in range(count):
        ids, images = [draw.randrange(vocab_size) for _ in range(draw.randint(3, _SEQ_LEN))], []
        if form:
            ids = [token for token in ids if token != form.token] or [0]
            # In a third of the documents, so that some ranks go without.
            if index % 3 == 0:
                height, width, side = draw.randint(1, 2), draw.randint(1, 3), form.patch_size * form.merge_size
                images.append(f"{index}.png")
                size = (width * side, height * side)
                Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1])).save(folder / images[0])
                ids = [*ids[:1], *[form.token] * (height * width), *ids[-_SEQ_LEN // 2 :]]
        masked = 0.6 * draw.random()
        labels = [NO_TARGET if draw.random() < masked else token for token in ids[:-1]] + ids[-1:]
        lines.append(json.dumps({"input_ids": ids, "labels": labels, "images": images}) + "\n")
    path = folder / "rows.jsonl"
    path.write_text("".join(lines))
    return path
