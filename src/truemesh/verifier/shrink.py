"""The small recipe that `verify` runs in place of the real one."""

import copy
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from truemesh.batch import token_multiple
from truemesh.data.images import default_processor_files
from truemesh.data.tokenizer_files import TOKENIZER_FILES
from truemesh.errors import InputError
from truemesh.layers.parameter import share
from truemesh.models import custom
from truemesh.models.config import config_file, defining_keys
from truemesh.models.fallback.trial import trial_of
from truemesh.models.family import has_tower, is_fallback, text_of, with_room_for
from truemesh.models.fit import Fit, TrueSizes, closest, traits
from truemesh.models.miniature import miniature
from truemesh.models.source import ModelSource
from truemesh.models.tokens import GENERATION_CONFIG
from truemesh.models.untrained import RECORD
from truemesh.run.recipe import GrpoTable, MeshTable, Recipe, SourceTable
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import task_class
from truemesh.spmd import Mesh
from truemesh.verifier import random_rows
from truemesh.verifier.random_rows import RowWriter

# Far below any real gradient norm, so that clipping fires.
_CLIP = 1e-2
_BIAS_RATE = 0.02
_RATIO_CLIP = 0.02
_PACKED_BLOCK = 64
MOST_PASSES = 33


class Scale(NamedTuple):
    """The most that a miniature has."""

    layers: int
    tokens: int
    # Of a sliding window.
    window: int
    vocabulary: int
    micro_batch: int
    passes: int
    # Whether it keeps its hundreds of experts, and packed weights their whole blocks.
    is_wide: bool = False
    # Whether it has as many passes as it may, and not as few as will do.
    has_most_passes: bool = False
    true_sizes: TrueSizes = "none"
    # Of one prompt, and the tokens of each. So many are too long for one row.
    samples: int = 4
    sample_tokens: int = 10
    # The steps that the data lasts for, at least.
    steps: int = 0


def small_source(settings: Settings, source: ModelSource, mesh: MeshTable, scale: Scale) -> ModelSource | None:
    """None if the model has no miniature for this mesh."""
    small = replace(source, folder=None, small=True)
    if custom.is_custom(source.config):
        if replace(small, lora=None).build(Mesh()).expert_multiple % mesh.ep:
            return None
        config: Any = source.config | small.describe_custom()
    elif is_fallback(source.config):
        if not (config := dict(trial_of(source.config).config or {})):
            raise InputError(f"transformers runs no miniature of {source.name}. Verify it with --full.")
    else:
        experts = replace(source, lora=None).build(Mesh()).expert_multiple if _may_have_experts(source) else 0
        block = _PACKED_BLOCK if scale.is_wide and (source.mxfp4 or settings.lora.base == "nf4") else 1
        meshes = Mesh(**settings.mesh.layout), Mesh(**mesh.layout)
        fit = Fit(
            *meshes, experts, scale.layers, block, scale.window, scale.vocabulary, scale.is_wide, scale.true_sizes
        )
        if not (config := miniature(source.config, fit)):
            return None
    files = default_processor_files(config) if has_tower(config) else dict(source.files)
    # A reward model takes its pad id from the tokenizer, whose ids are past a small vocabulary.
    files = {name: each for name, each in files.items() if name not in (RECORD, *TOKENIZER_FILES * source.scores)}
    files["config.json"] = json.dumps(config).encode() if custom.is_custom(config) else config_file(config)
    size, lora = text_of(config)["vocab_size"], source.lora
    if lora and lora.tokens:
        # In the first, a middle and the last slice of the small vocabulary, and on both sides of an edge.
        edge = share(size, mesh.tp)
        lora = lora._replace(tokens=sorted({1 % size, edge - 1, min(edge, size - 1), size // 2, size - 1}))
    small = replace(small, config=config, files=files, lora=lora)
    # Its few layers may all be among the frozen ones.
    trains = not small.freeze or any(parameter.requires_grad for parameter in small.build(Mesh()).parameters())
    return small if trains else replace(small, freeze=())


def _may_have_experts(source: ModelSource) -> bool:
    return any("expert" in key for key in text_of(source.config))


def shrink(
    settings: Settings, source: ModelSource, mesh: MeshTable, scale: Scale, folder: Path
) -> tuple[Settings, ModelSource]:
    """Every feature that is on stays on. Its data is written into `folder`."""
    small, task = Recipe.model_validate(settings.model_dump()), task_class(settings)(settings)
    task.prepare(source, [])
    reading, other_model = task.reading(source), task.other_model()
    if other_model and custom.is_custom(other_model.config) and custom.is_of_family(source.config):
        source, scale = _for_own_teacher(source, other_model, scale)
    model = small_source(settings, source, mesh, scale)
    assert model
    train, data, optim, vocab_size = small.train, small.data, small.optim, text_of(model.config)["vocab_size"]
    small.mesh, data.seq_len, data.max_pixels = mesh, _seq_len(settings, mesh, scale.tokens), None
    train.micro_batch = min(settings.train.micro_batch, scale.micro_batch)
    passes = _passes(settings, mesh, scale)
    # Only a reproducible run has data ranks whose last micro-batch is empty.
    empty = -(settings.train.batch // settings.train.micro_batch) % settings.mesh.data_ranks
    empty = min(empty, mesh.data_ranks - 1, empty if passes > 1 else 1)
    train.batch = (passes * mesh.data_ranks - empty) * train.micro_batch
    train.device, train.compiler = "cpu", "aot_eager" if train.compile != "none" else train.compiler
    # A large step shows a wrong update. The epsilon keeps Adam from blowing rounding noise up to such a step.
    optim.lr, optim.eps, optim.clip = 1e-2, max(optim.eps, 1e-6), optim.clip and _CLIP
    # Large enough to change the choice of experts.
    small.moe.bias_rate = small.moe.bias_rate and _BIAS_RATE
    if reading and reading.shape == "prompts":
        _shrink_sampling(small.grpo, scale)
        # So that some samples end, and others are cut.
        ends = json.dumps({"eos_token_id": [*range(5, vocab_size, scale.sample_tokens * 12 // 5)]}).encode()
        model = replace(model, files=model.files | {GENERATION_CONFIG: ends})

    has_images = not other_model or has_tower(other_model.config)
    writer = RowWriter(vocab_size, data.seq_len, model.image_format(None), reading and reading.shape, has_images)
    _write_data(small, writer, folder, scale.steps)
    return Settings.model_validate(small.model_dump()), model


def _for_own_teacher(source: ModelSource, teacher: ModelSource, scale: Scale) -> tuple[ModelSource, Scale]:
    """Its function decides how many tokens both miniatures have."""
    size, config = replace(teacher, small=True).build(Mesh()).vocab_size, copy.deepcopy(source.config)
    text = config.get("text_config", config)
    text |= dict.fromkeys(with_room_for(text, 0), size)
    return replace(source, config=config), scale._replace(vocabulary=size)


def _shrink_sampling(keys: GrpoTable, scale: Scale) -> None:
    keys.group, keys.max_tokens = scale.samples, scale.sample_tokens
    # The run resumes between two updates.
    keys.updates = 3 if keys.updates > 1 else 1
    # So that both bounds of the ratio are met.
    factor = min(1.0, _RATIO_CLIP / keys.clip) if keys.clip and keys.updates > 1 else 1.0
    keys.clip, keys.clip_high = factor * keys.clip, keys.clip_high and factor * keys.clip_high
    # Of several, either may have no score for a sample.
    several = [random_rows.reward_of_some, random_rows.reward_of_others]
    rewards = several if len(keys.rewards) > 1 else [random_rows.reward_of_ids]
    keys.rewards = [f"{each.__module__}:{each.__name__}" for each in rewards]
    keys.weights = keys.weights[: len(rewards)]


def _write_data(small: Recipe, writer: RowWriter, folder: Path, steps: int) -> None:
    """Little enough that the run goes past its first epoch, and that validation ends in a padded batch."""
    data, batch = small.data, small.train.batch
    assert small.train.micro_batch
    documents = max(8, steps * batch, (5 if data.pack and not writer.shape else 2) * batch - 1)
    entries = data.train[:3] if data.train[0].weights else data.train[:1]
    weights: list[Any] = [max(entry.weights.values()) or 1.0 if entry.weights else None for entry in entries]
    if any(step for entry in data.train for step in entry.weights):
        # The first source pauses, if there is another, and after the loop's first resume has most of the last step.
        weights[0] = {"0": weights[0], "2": weights[0] * (len(weights) == 1), "4": 8 * sum(weights)}
    # A mixture's first source is of text alone.
    writers = [replace(writer, has_images=False), *[writer] * (len(weights) - 1)] if weights[1:] else [writer]
    data.train = [
        SourceTable(path=own.write(folder / f"{index}.jsonl", -(-documents // len(weights))), weight=weight)
        for index, (own, weight) in enumerate(zip(writers, weights, strict=True))
    ]
    # Pairs and prompts are validated a step's worth at a time.
    rows = 2 * (batch if writer.shape else small.train.micro_batch * small.mesh.data_ranks) + 1
    held = [writer.write(folder / "held.jsonl", rows, one_a_row=True), writer.write(folder / "more.jsonl", 3)]
    data.validation = [SourceTable(path=path) for path in held[: len(data.validation) or bool(data.hold_out)]]
    data.hold_out, data.drop_long, data.cache = 0.0, False, str(folder / "cache")


def _seq_len(settings: Settings, mesh: MeshTable, least: int) -> int:
    """It needs padding, to be split between the ranks, if the original does."""
    multiple = token_multiple(mesh.cp, mesh.tp)
    is_padded = settings.data.seq_len % token_multiple(settings.mesh.cp, settings.mesh.tp) > 0 and multiple > 1
    return next(length for length in itertools.count(least) if (length % multiple > 0) == is_padded)


def _passes(settings: Settings, mesh: MeshTable, scale: Scale) -> int:
    """The micro-batches of a data rank's step."""

    def traits_of(count: int, pp: int) -> set[str]:
        stages = {"stages": 2 * pp} if pp > 1 and len(mesh.stage_ranks) > mesh.pp else {}
        return traits({"passes": count, "pp": pp, **stages}) | {f"odd: {count % 2}", f"one: {count == 1}"}

    possible = [count for count in range(1, max(MOST_PASSES, 2 * mesh.pp) + 1) if mesh.takes(count)]
    options = [count for count in possible if count <= min(scale.passes, settings.micro_batches)] or possible[:1]
    if scale.has_most_passes:
        return options[-1]
    return closest(traits_of(settings.micro_batches, settings.mesh.pp), options, lambda n: traits_of(n, mesh.pp))


def changes(settings: Settings, source: ModelSource, small: Settings, model: ModelSource) -> list[str]:
    """In words."""
    found = ["the model: built with small=True"]
    if not custom.is_custom(source.config):
        old, sizes = defining_keys(source.config), defining_keys(model.config).items()
        found = [f"{key}: {old[key]} -> {new}" for key, new in sizes if type(new) is int and new != old[key]]
    for table in ("mesh", "train", "data", "optim", "moe", "grpo"):
        before, after = getattr(settings, table).model_dump(), getattr(small, table).model_dump()
        changed = [key for key in after if after[key] != before[key] and key not in ("train", "validation", "cache")]
        found += [f"{table}.{key}: {before[key]} -> {after[key]}" for key in changed]
    return [*found, "the data and the weights: random"]
