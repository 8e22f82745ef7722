"""A trial's export, run by transformers. That shares no code with us, so it shows what one device has wrong too."""

import importlib.metadata
import inspect
import itertools
import json
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.batch import NO_TARGET
from truemesh.checkpoint.reading import Checkpoint
from truemesh.console import console
from truemesh.data.collate import collate
from truemesh.data.documents import Document
from truemesh.data.images import ImageFormat
from truemesh.engine import RankEngine
from truemesh.errors import first_line
from truemesh.hf.export import export
from truemesh.layers.model import Model
from truemesh.layers.mtp import is_mtp
from truemesh.layers.router import ROUTING_BIAS
from truemesh.models.custom import is_of_family
from truemesh.models.fallback.config import quietly
from truemesh.models.fallback.float64 import in_float64
from truemesh.models.family import Family, text_of
from truemesh.models.registry import family_of
from truemesh.models.source import ModelSource
from truemesh.models.untrained import RECORD
from truemesh.parallel.shard import Piece
from truemesh.run.finding import merged
from truemesh.run.job import Job
from truemesh.spmd import Mesh
from truemesh.verifier import exports
from truemesh.verifier.comparison import TOLERANCES, Comparison
from truemesh.verifier.gaps import NotCovered
from truemesh.verifier.trials import Trial

_DIFFERS = "One device does not match transformers"
# 5.17, for one, ignores Nemotron-H's time_step_limit and gpt-oss's swiglu_limit.
_FOLLOWED_VERSION = (5, 27)
_SHORT, _MOST_WITH_IMAGES = 3, 4
_MAMBA_CHUNK = 16
_REWRITTEN = ("config.json", RECORD)


class _OtherShape(Exception):
    """Of a weight in the export, than the exported config gives it."""


def has_counterpart(source: ModelSource) -> bool:
    """A model without a family is transformers' own, and a reward model has no cross-entropy."""
    return is_of_family(source.config) and not source.scores


def fault_against_transformers(trial: Trial) -> str | None:
    """After the layout's run, from its last checkpoint: the loss and the gradients of a few documents."""
    checkpoint, job, folder = trial.last_checkpoint(), trial.job, trial.folder / "transformers"
    with console.capture():
        export(merged(checkpoint), folder, torch.float64, exports.bytes_of_a_file(job.source))
    rows, form = _rows(job), job.source.image_format(None)
    try:
        with silently(), in_float64():
            loss, lacking = _run_in_transformers(folder, [*itertools.chain(*rows)], form)
    except _OtherShape as error:
        return f"{_DIFFERS}, which expects another shape of {error} than the export has."
    except Exception as error:  # it may be too old for the model, or want kernels that need a GPU
        cause = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        raise NotCovered(f"a comparison with transformers, which fails with {cause}") from None
    untrained = family_of(job.source.config).untrained  # a miniature has no such weights
    if lacking := lacking.difference(untrained(lacking) if untrained else ()):
        return f"{_DIFFERS}, which finds no {min(lacking)} in the export."

    engine = _plain_engine(job, checkpoint)
    batch = collate(rows, job.settings.data.seq_len, Mesh(), form, job.source.mtp_depths)
    if int((~batch.is_padding()).sum()) != sum(len(document.tokens) for row in rows for document in row):
        return "In a row of many documents, tokens and padding are not told apart."
    # Both sides work out RoPE's angles in float64, or their roundings would now and then choose other experts.
    with in_float64():
        own = engine.forward_backward([batch]).loss
    of_merged = exports.weights_in(folder / "gradients", replace(job.source, mtp_depths=0))
    gradients = _through_adapters(engine, job.source, of_merged)
    theirs, ours = (Comparison(folder, is_theirs, 0, TOLERANCES["float64"]) for is_theirs in (True, False))
    theirs.see(1, "loss", {"loss": Piece.whole(loss)})
    theirs.see(1, "gradient", {name: Piece.whole(grad) for name, grad in gradients.items()})
    ours.see(1, "loss", {"loss": Piece.whole(own)})
    ours.see(1, "gradient", {name: _gradient_of(engine, name) for name in reversed(gradients)})
    if ours.has_parted():
        return f"{_DIFFERS}. The first difference is in {ours.wrong[0]}.{doubt_about_version()}"
    for name, content in job.source.files.items():
        if name not in _REWRITTEN and not ((folder / name).exists() and (folder / name).read_bytes() == content):
            return f"The export does not have the model's {name}."
    key = _changed_key(job.source.files["config.json"], (folder / "config.json").read_bytes())
    return key and f"The export's config.json does not have the model's {key}."


def doubt_about_version() -> str:
    """A sentence to follow a difference from transformers, or nothing."""
    installed = importlib.metadata.version("transformers")
    if tuple(map(int, installed.split(".")[:2])) >= _FOLLOWED_VERSION:
        return ""
    return (
        f" Upgrade transformers and try again: truemesh's models follow {'.'.join(map(str, _FOLLOWED_VERSION))}, "
        f"and {installed} may compute this one otherwise."
    )


def _changed_key(own: bytes, exported: bytes) -> str | None:
    """Even one that is null, which would otherwise get a default. What it changes may lie past a trial's tokens."""
    before, after = ({**config, **text_of(config)} for config in map(json.loads, (own, exported)))
    keys = (key for key in before if not key.endswith(("dtype", "_config")))
    return next((key for key in keys if key not in after or after[key] != before[key]), None)


def _rows(job: Job) -> list[list[Document]]:
    """One document that fills its row, three that share one, many of one length, and some that have images."""
    length, draw = job.settings.data.seq_len, np.random.default_rng(0)
    form, vocab_size = job.source.image_format(None), text_of(job.source.config)["vocab_size"]
    text = np.setdiff1d(np.arange(vocab_size), [form.token] if form else [])

    def document(size: int) -> Document:
        return Document(draw.choice(text, size), np.where(draw.random(size) < 0.8, draw.choice(text, size), NO_TARGET))

    rows = [[document(length)], [document(size) for size in (length // 8 + 1, 2, length // 4)]]
    rows.append([document(_SHORT) for _ in range(length // _SHORT)])
    return rows + [[each] for each in itertools.islice(_with_whole_images(job), _MOST_WITH_IMAGES)]


def _with_whole_images(job: Job) -> Iterator[Document]:
    if not (form := job.source.image_format(None)) or job.has_examples:
        return
    for index in range(len(job.rows) * 2):
        for document in job.rows[index]:
            tokens = sum(image.grid[0] * image.grid[1] for image in document.images)
            if tokens and tokens == (document.tokens == form.token).sum():
                yield document


def load(folder: Path, has_images: bool) -> tuple[Any, set[str]]:
    """transformers' model, in float64, and the weights that it does not find."""
    import transformers

    auto: Any = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    if hasattr(text, "chunk_size"):  # Mamba's, which takes memory by its square and leaves the result as it is
        text.chunk_size = _MAMBA_CHUNK
    for key in ("vision_config", "audio_config"):
        if not has_images and (tower := getattr(config, key, None)):
            tower.num_hidden_layers = 0  # truemesh does not run it, so it has its true size
    # Its fused attention has no softcap, and its grouped matmul no float64.
    ways = {"attn_implementation": "eager"} if getattr(text, "attn_logit_softcapping", None) else {}
    ways |= {"experts_implementation": "eager"}
    model, report = auto.from_pretrained(
        folder, config=config, dtype=torch.float64, output_loading_info=True, ignore_mismatched_sizes=True, **ways
    )
    if report["mismatched_keys"]:
        raise _OtherShape(min(report["mismatched_keys"])[0])
    for name, bias in model.state_dict(keep_vars=True).items():
        if name.endswith(ROUTING_BIAS):  # some versions give a closed group a score of 0, and need the others above it
            bias.data = bias.data.double() - bias.data.min()
    return model, set(report["missing_keys"])


def _run_in_transformers(folder: Path, documents: list[Document], form: ImageFormat | None) -> tuple[Tensor, set[str]]:
    """Each document is a row. Returns the loss and the weights that it lacks, and saves the gradients as a model."""
    import transformers

    model, lacking = load(folder, bool(form))
    count, losses = sum(int((each.targets != NO_TARGET).sum()) for each in documents), []
    for _, group in itertools.groupby(documents, lambda each: id(each) if each.images else len(each.tokens)):
        alike = [*group]
        tokens, targets = torch.tensor(np.array([(each.tokens, each.targets) for each in alike], np.int64)).unbind(1)
        with without_gpu_kernels(model):
            logits = model(tokens, use_cache=False, **_image_inputs(alike[0], form)).logits.flatten(0, 1)
        losses.append(F.cross_entropy(logits, targets.flatten(), ignore_index=NO_TARGET, reduction="sum") / count)
        losses[-1].backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    model.generation_config = transformers.GenerationConfig()  # it refuses to save some that it has read
    model.save_pretrained(folder / "gradients")
    shutil.copy(folder / "config.json", folder / "gradients")
    return torch.stack(losses).sum().detach(), lacking


@contextmanager
def without_gpu_kernels(model: Any) -> Iterator[None]:
    """Where fla or mamba-ssm is installed, some versions of transformers (5.17) call it for tensors on a CPU too.

    With the package `kernels` as well, the plain functions are out of reach, and `verify` says that it failed.
    """
    with ExitStack() as stack:
        for module in {sys.modules[type(layer).__module__] for layer in model.modules()}:
            for name, function in inspect.getmembers(module, inspect.isfunction):
                if function.__code__.co_filename.endswith("hub_kernels.py") and hasattr(function, "__wrapped__"):
                    stack.enter_context(patch.object(module, name, function.__wrapped__))
        yield


@contextmanager
def silently() -> Iterator[None]:
    from transformers.utils import logging

    with quietly(), ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _image_inputs(document: Document, form: ImageFormat | None) -> dict[str, Any]:
    if not (form and document.images):
        return {}
    patches = [form.patches(image.path, image.grid) for image in document.images]
    grids = [[1, *(side * form.merge_size for side in image.grid)] for image in document.images]
    return {
        "pixel_values": torch.from_numpy(np.concatenate(patches)).double(),
        "image_grid_thw": torch.tensor(grids),
        "mm_token_type_ids": torch.from_numpy(document.tokens == form.token).int()[None],
    }


def _plain_engine(job: Job, checkpoint: Checkpoint) -> RankEngine:
    """Without what transformers lacks: dropout in adapters, other losses, and in some families a routing bias."""
    family, settings = family_of(job.source.config), job.settings.on_one_device()
    settings = settings.changed("train", compile="none", recompute="none", reproducible=False)
    source = replace(job.source, mtp_weight=0.0, builder=replace(family, build=in_float64()(family.build)))
    engine = replace(job, settings=settings, checkpoint=checkpoint, source=source).build_engine(Mesh(), trains=False)
    engine.model.eval()
    drop_own_routing_biases(engine.model, family)
    return engine


def drop_own_routing_biases(model: Model, family: Family) -> None:
    for router in () if family.has_routing_bias else model.routers:
        for bias in router.buffers():
            bias.zero_()


def _through_adapters(engine: RankEngine, source: ModelSource, of_merged: Mapping[str, Piece]) -> dict[str, Tensor]:
    """The gradients of what is trained, from those of the merged weights."""
    own = {name: shard.piece(shard.tensor).values.detach() for name, shard in engine.shards.items()}
    trained = {
        name: own[name].requires_grad_()
        for name, shard in engine.shards.items()
        if shard.parameter.requires_grad and not is_mtp(name)
    }
    weights = exports.with_adapters_merged(own, source.lora)
    total = torch.stack([(weights[name] * of_merged[name].values).sum() for name in of_merged if name in weights]).sum()
    return dict(zip(trained, torch.autograd.grad(total, [*trained.values()]), strict=True)) if trained else {}


def _gradient_of(engine: RankEngine, name: str) -> Piece:
    shard = engine.shards[name]
    return shard.piece(torch.zeros_like(shard.tensor) if shard.grad is None else shard.grad)
