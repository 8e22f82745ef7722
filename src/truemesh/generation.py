"""`truemesh generate`: a model's weights in an engine on one device, and its answer to a prompt."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from truemesh.batch import NO_TARGET
from truemesh.checkpoint.reading import Checkpoint
from truemesh.console import warn
from truemesh.data.chat import Labelled
from truemesh.data.documents import Document, with_documents
from truemesh.data.images import ImageFormat
from truemesh.data.messages import Message
from truemesh.data.prompts import stop_tokens
from truemesh.data.shapes import FileRow
from truemesh.data.tokenizer import Tokenizer
from truemesh.devices import current_device, default_device_type, fastest_dtype
from truemesh.engine import RankEngine
from truemesh.errors import InputError
from truemesh.hf.whole_weights import WholeWeights
from truemesh.models import custom
from truemesh.models.fallback.model import FallbackModel
from truemesh.models.fallback.positions import positions_of
from truemesh.models.family import has_tower
from truemesh.models.registry import family_of
from truemesh.models.source import ModelSource, find_model
from truemesh.parallel.options import Options
from truemesh.parallel.room import require_room, weight_bytes
from truemesh.sampling import Sampling, sample, text_of
from truemesh.spmd import Mesh


@dataclass
class Speaker:
    engine: RankEngine
    source: ModelSource
    tokenizer: Tokenizer
    # Whether it was trained on conversations, if that is known.
    chats: bool | None = None
    # Those that it was trained with.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def reply(self, prompt: str | Sequence[Message], images: Sequence[Path], sampling: Sampling) -> tuple[str, int]:
        """The text that follows, up to an end token or a stop string, and the number of tokens that were written."""
        if images and (isinstance(prompt, str) or not has_tower(self.source.config)):
            raise InputError("--image needs a model that reads images, and its chat template.")
        form = self.source.image_format(None) if images else None
        asked, stops = self._encode(prompt, images, form), _stop_strings(self.tokenizer.files)

        def has_stop(_: int, ids: list[int]) -> bool:
            return bool(stops) and any(map(text_of(ids, asked, self.tokenizer).__contains__, stops))

        ends, room = stop_tokens(self.tokenizer, for_chat=False), self._room_after(asked, sampling.max_tokens)
        given = sampling._replace(
            max_tokens=room, ends=ends, is_enough=has_stop, known_tokens=len(self.tokenizer.opened)
        )
        if sampling.temperature:
            given = given._replace(draw=partial(_draw, sampling, torch.Generator().manual_seed(sampling.seed)))
        ((answer,),) = sample(self.engine, [asked], 1, given, form)
        if room < sampling.max_tokens and not answer.is_finished:
            warn(f"The answer is cut short, since the model takes only {len(asked.tokens) + room - 1} tokens.")
        ids = answer.ids[:-1] if answer.ids[-1] in ends else answer.ids
        text = text_of(ids, asked, self.tokenizer)
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)], len(ids)

    def _encode(self, prompt: str | Sequence[Message], images: Sequence[Path], form: ImageFormat | None) -> Document:
        opened, row = self.tokenizer.opened, FileRow("The prompt", template_kwargs=self.template_kwargs, images=images)
        if isinstance(prompt, str):
            ids = opened(prompt)["input_ids"] or [self.tokenizer.end_of_text]
        elif self.tokenizer.has_template:
            rendered = self.tokenizer.encode_rendered(replace(row, messages=prompt), form, as_prompt=True)
            ids = rendered.ids or [self.tokenizer.end_of_text]
        else:
            raise InputError("The model has no chat template. Leave --chat and --system out.")
        parts = [Labelled(ids, [NO_TARGET] * len(ids))]
        return with_documents(row, parts, self.engine.model.vocab_size, form).documents[0]

    def _room_after(self, prompt: Document, wanted: int) -> int:
        """Some of transformers' models cannot read past a last position."""
        model = self.engine.model
        if not (isinstance(model, FallbackModel) and (positions := positions_of(model.inner)).why_no_more):
            return wanted
        if len(prompt.tokens) > positions.most:
            raise InputError(f"The prompt has {len(prompt.tokens)} tokens, and the model takes only {positions.most}.")
        return min(wanted, int(positions.most) - len(prompt.tokens) + 1)


def speaker_of(weights: WholeWeights, checkpoint: Checkpoint | None, function: str | None) -> Speaker:
    """`checkpoint` is the one that the weights come from, if any. `function` builds a model of the user's own."""
    if checkpoint and custom.is_custom(weights.config):
        source = _own_model(weights, function, checkpoint.identity["model"]["name"])
        mesh, dtype = Mesh(), weights.dtype
    else:
        source = ModelSource("", weights.config, weights.files, None, family_of(weights.config))
        mesh = Mesh(device=current_device(default_device_type()))
        dtype = getattr(torch, fastest_dtype(default_device_type()))
    if not (tokenizer := Tokenizer(weights.files)).exists:
        raise InputError("The model has no tokenizer, so it cannot read a prompt. Train with model.tokenizer.")
    # Frozen, so that the weights have no wider copy.
    source = replace(source, freeze=["*"], mxfp4=weights.mxfp4)
    # A packed model has no room for merged weights, so its adapters stay apart.
    is_packed = source.mxfp4 or bool(weights.lora and weights.lora.nf4)
    check_room(source := replace(source, lora=weights.lora if is_packed else None), mesh.device.type, dtype)
    engine = RankEngine(source.build(mesh), mesh, Options(dtype))
    if is_packed:
        weights.fill_apart(engine.state)
    else:
        weights.fill(engine.state.pieces_of_weights().items())
    run = checkpoint.identity if checkpoint else {}
    return Speaker(engine, source, tokenizer, run.get("chats"), run.get("chat_template_kwargs", {}))


def check_room(source: ModelSource, device_type: str, dtype: torch.dtype) -> None:
    needs = {"weights": weight_bytes(replace(source, freeze=["*"]).build(Mesh()), dtype, dtype)}
    require_room(needs, device_type, 1, "generate runs on one device. An Engine samples on a mesh.")


def _draw(sampling: Sampling, generator: torch.Generator, logits: torch.Tensor) -> int:
    """Not the sampler's own, since a --seed must go on giving the text that it always has."""
    logits = logits.float().cpu()
    odds, tokens = ((logits - logits.max()).double() / sampling.temperature).softmax(0).sort(descending=True)
    odds[odds.cumsum(0) - odds >= sampling.top_p] = 0
    return int(tokens[torch.multinomial(odds, 1, generator=generator)])


def _stop_strings(files: dict[str, bytes]) -> list[str]:
    given = json.loads(files.get("generation_config.json", b"{}")).get("stop_strings")
    return [stop for stop in (given if isinstance(given, list) else [given]) if stop and isinstance(stop, str)]


def _own_model(weights: WholeWeights, named: str | None, trained: str) -> ModelSource:
    if not named or not custom.is_function_name(named):
        raise InputError(
            "The run is of a model of your own, and a checkpoint does not get to choose code to run. "
            f"Name it with --model {trained}."
        )
    source = find_model(named)
    if source.config["shapes_digest"] != weights.config["shapes_digest"]:
        raise InputError(f"{named} has other parameters than the run's model.")
    return source
