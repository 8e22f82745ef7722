"""The weights that `verify` makes up. Zero biases and unit norms would hide bugs, such as a bias added twice."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor

from truemesh.engine import RankEngine
from truemesh.layers.model import Model
from truemesh.layers.mtp import is_mtp
from truemesh.layers.parameter import normal
from truemesh.layers.router import ROUTING_BIAS, Router
from truemesh.layers.score import SCORE_WEIGHT
from truemesh.models.config import config_file
from truemesh.models.custom import is_of_family
from truemesh.models.fallback.weights import conversions_of
from truemesh.models.family import is_fallback, with_room_for
from truemesh.models.registry import family_of
from truemesh.models.source import ModelSource
from truemesh.models.weight_files import WEIGHTS_INDEX, is_by_token
from truemesh.parallel.initialise import draw, initialise
from truemesh.parallel.options import Options
from truemesh.parallel.shard import Piece, Shard
from truemesh.run import setup
from truemesh.run.job import Job
from truemesh.spmd import Mesh

# As they are drawn, most recurrent heads forget within a few tokens, and what a chunk hands on would count for nothing.
_SLOWER_DECAY = 6
# A trained model has a few very large weights, and heads that forget at once. Only those reach a clamp or a softcap.
_OUTLIER_DEVIATIONS, _OUTLIER_FACTOR, _FASTER_DECAY = 2.5, 16, 2.5
# Some experts' scores then fall below zero, which changes no choice.
_BIAS_SHIFT = 0.7
# Strong layers blow a rounding up, above all where attention is nearly one-hot or adapters outweigh their base.
_CALMER, _CALMER_ADAPTERS = 0.5, 1 / 32


@contextmanager
def drawing_rough(has_outliers: bool, is_for_rounding: bool) -> Iterator[None]:
    """For every model that is built: a reference and a teacher too."""
    plainly, fill, filled = setup.initialise, setup.Setup._fill, list[setup.Setup]()

    def rough(shards: Mapping[str, Shard], *rest: Any) -> None:
        plainly(shards, *rest)
        pieces = {name: shard.piece(shard.tensor) for name, shard in shards.items()}
        # A teacher with the model's own weights would leave it no gradient.
        _roughen(pieces, "rough" if isinstance(filled[-1], Job) else "teacher")
        if is_for_rounding:
            _calm(pieces)
        if has_outliers:  # not in routers, where scores that have rounded to 1 would tie
            routers = router_weights(filled[-1].source.build(Mesh()))
            _add_outliers({name: piece for name, piece in pieces.items() if name not in routers})

    def noted(own: setup.Setup, *rest: Any) -> None:
        filled.append(own)
        fill(own, *rest)

    with patch.object(setup, "initialise", rough), patch.object(setup.Setup, "_fill", noted):
        yield


def _roughen(pieces: Mapping[str, Piece], stream: str) -> None:
    for name, piece in pieces.items():
        piece.values.add_(_noise(piece, min(0.2, piece.shape[-1] ** -0.5), f"{stream} {name}"))
        if name.endswith(".A_log"):  # every other head
            piece.values[piece.box[0].start % 2 :: 2] -= _SLOWER_DECAY
        if name.endswith(ROUTING_BIAS):
            piece.values.sub_(_BIAS_SHIFT)


def _calm(pieces: Mapping[str, Piece]) -> None:
    for name, piece in pieces.items():
        if name.endswith(".lora_B"):
            piece.values.mul_(_CALMER_ADAPTERS)
        elif name.endswith(".q_norm.weight") or (len(piece.shape) > 1 and not is_by_token(name)):
            piece.values.mul_(_CALMER)


def _add_outliers(pieces: Mapping[str, Piece]) -> None:
    for name, piece in pieces.items():
        if name.endswith(".A_log"):  # the heads that were not slowed
            piece.values[1 - piece.box[0].start % 2 :: 2] += _FASTER_DECAY
        elif len(piece.shape) > 1:
            piece.values[_noise(piece, 1, f"outliers {name}").abs() > _OUTLIER_DEVIATIONS] *= _OUTLIER_FACTOR


def _noise(like: Piece, deviation: float, name: str) -> Tensor:
    draw(noise := like._replace(values=torch.empty_like(like.values)), normal(deviation), name, seed=0)
    return noise.values


def router_weights(model: Model) -> list[str]:
    """With these at zero all tokens choose the same experts, however their values are rounded."""
    return [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Router)]


def as_pretrained(
    source: ModelSource,
    folder: Path,
    is_for_rounding: bool,
    held_in: torch.dtype | None = None,
    has_new_token: bool = False,
    stream: str = "rough",
) -> tuple[ModelSource, dict[str, Tensor]]:
    """Writes rough weights as a Hugging Face folder. Returns the model that reads it, and what that should read.

    Frozen weights that are `held_in` a narrow dtype come in it. If it `has_new_token`, the files lack the last one.
    Those for rounding lack the layers that a run may add: a reward model's score, and multi-token prediction.
    """
    plain = replace(source, lora=None, freeze=())
    engine = RankEngine(plain.build(Mesh()), Mesh(), Options())
    initialise(engine.shards, 0, lambda: plain.plain_values(0))
    # A family that is published without a routing bias has one in the export of a run that trained it.
    pieces, has_bias = engine.state.pieces_of_weights(), family_of(source.config).has_routing_bias or is_for_rounding
    pieces = {name: piece for name, piece in pieces.items() if has_bias or not name.endswith(ROUTING_BIAS)}
    # Outside a family, a buffer may be a mask or a table, which must stay as it is.
    learnt = {name: piece for name, piece in pieces.items() if name in engine.shards or name.endswith(ROUTING_BIAS)}
    _roughen(pieces if is_of_family(source.config) else learnt, stream)
    _calm(pieces if is_for_rounding else {})
    weights = {name: piece.values for name, piece in pieces.items()}
    for name in router_weights(engine.model) if is_for_rounding else ():
        weights[name].zero_()
    for values in weights.values() if is_for_rounding else ():  # as a few in any large tensor are
        values.view(-1)[::7] = values.view(-1)[::7].bfloat16()
    for values in weights.values() if held_in else ():
        values.copy_(values.to(held_in))
    folder.mkdir()
    config = copy.deepcopy(dict(source.config))
    if is_for_rounding and is_of_family(config):
        weights = {name: values for name, values in weights.items() if not (is_mtp(name) or name == SCORE_WEIGHT)}
        config |= {"architectures": [family_of(config).architecture]} if source.scores else {}
    stored = dict(weights)
    if has_new_token and not (held_in or is_fallback(config)):
        text = config.get("text_config", config)
        text |= {key: rows - 1 for key, rows in with_room_for(text, 0).items()}
        for name in filter(is_by_token, weights):
            stored[name] = weights[name][:-1]
            weights[name][-1] = stored[name].double().mean(0)
    (folder / "config.json").write_bytes(
        source.files["config.json"] if config == source.config else config_file(config)
    )
    # Weights that came in bfloat16 could not be told from those that a run has rounded.
    _write(stored, source, folder, rounds=not is_for_rounding)
    return read_from(folder, source), weights


def read_from(folder: Path, source: ModelSource) -> ModelSource:
    """The same model, with its weights in this Hugging Face folder, also if they were a run's."""
    plain = ModelSource(*(getattr(source, field.name) for field in fields(ModelSource)))
    return replace(plain, name=str(folder), folder=folder)


def _write(weights: dict[str, Tensor], source: ModelSource, folder: Path, rounds: bool) -> None:
    """A file for each layer. The layers take turns at the forms and the dtypes that such files have."""
    files, family = defaultdict[int, dict[str, Tensor]](dict), family_of(source.config)
    for name, values in weights.items():
        layer = int(match[1]) + 1 if (match := re.search(r"\.(\d+)\.", name)) else 0
        if is_rounded := rounds and layer % 2 and values.is_floating_point():
            values.copy_(values.bfloat16())
        forms = family.forms(name, tuple(values.shape), source.config)
        for part in forms[-1 if layer % 3 == 2 and values.ndim > 2 else 0]:
            dtype = torch.bfloat16 if is_rounded else values.dtype
            stored = files[layer].setdefault(part.key, torch.zeros(part.shape, dtype=dtype))
            part.oriented(stored[part.where]).copy_(values[part.at])
    file_of: dict[str, str] = {}
    for index, tensors in enumerate(files.values(), start=1):
        tensors = conversions_of(source.config).to_files(tensors) if is_fallback(source.config) else tensors
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        file = f"model-{index:05}-of-{len(files):05}.safetensors"
        save_file(contiguous, folder / file, {"format": "pt"})
        file_of |= dict.fromkeys(tensors, file)
    (folder / WEIGHTS_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
