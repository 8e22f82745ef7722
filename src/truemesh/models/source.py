"""From a model's name to its config, its tokenizer and the folder of its weights."""

import copy
import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truemesh.console import console, warn
from truemesh.data.images import PROCESSOR_FILES, ImageFormat, default_processor_files
from truemesh.data.tokenizer_files import for_transformers_4, open_tokenizer, with_tokenizer
from truemesh.devices import seeded
from truemesh.errors import InputError
from truemesh.files import json_digest, read_files, read_json_object, refuse_lfs_pointer
from truemesh.layers.lora import Lora, add_adapters
from truemesh.layers.model import Model
from truemesh.layers.mtp import MTP
from truemesh.layers.parameter import Declaration
from truemesh.layers.plain import declare_plain_parameters
from truemesh.layers.router import ROUTING_BIAS, Router
from truemesh.layers.score import SCORE, replace_head
from truemesh.models import custom
from truemesh.models.chat_template import with_template
from truemesh.models.config import config_file, read_config
from truemesh.models.fallback.model import FallbackModel, initial_values
from truemesh.models.fallback.trial import trial_of
from truemesh.models.fallback.weights import conversions_of
from truemesh.models.family import Family, has_tower, is_fallback, text_of, with_room_for
from truemesh.models.folders import SMALL_FILES, find_folder
from truemesh.models.forms import as_it_is
from truemesh.models.gpt_oss import GPT_OSS
from truemesh.models.packing import has_mxfp4_experts, mark_packed, packed_declarations
from truemesh.models.registry import FAMILIES, PRESETS, family_of, register_installed_families
from truemesh.models.scores import as_classifier, is_classifier, with_one_pad_token, with_pad_id
from truemesh.models.tokens import GENERATION_CONFIG, generation_files, other_tokenizer, with_new_tokens
from truemesh.models.untrained import RECORD, record_of
from truemesh.models.weight_files import fetch_weights, has_head_of_its_own
from truemesh.spmd import Mesh


@dataclass(frozen=True)
class ModelSource:
    name: str
    config: dict[str, Any]
    # Everything that an export holds beside the weights, by file name.
    files: dict[str, bytes]
    # None for a preset or a user's function.
    folder: Path | None
    # Ranks know no registered family, so what builds the model travels with it.
    builder: Family | custom.ModelFunction
    # Asks a user's function for its miniature.
    small: bool = False
    lora: Lora | None = None
    # Globs over the parameters that are not trained.
    freeze: Sequence[str] = ()
    # Of multi-token prediction. With none, the model is built without those layers.
    mtp_depths: int = 0
    mtp_weight: float = 0.0
    # Of a reward model: it has a score in the place of its head.
    scores: bool = False
    # Of a reward model: the pad_token_id that it came with. As in TRL, that still says which embedding is not trained.
    embedding_pad_id: int | None = None
    # Whether its experts come in MXFP4. They then stay so while they are frozen.
    mxfp4: bool = False

    @property
    def pooling_pad_id(self) -> int | None:
        """transformers scores a row at its last token that is not this one."""
        return text_of(self.config).get("pad_token_id")

    def build(self, mesh: Mesh) -> Model:
        """The model for one rank of `mesh`. Its parameters take no memory yet."""
        if is_classifier(self.config) and not self.scores:
            raise InputError(
                f"{self.name} is a reward model, which has a score in the place of its head and predicts no tokens. "
                'Set task = "reward", or name a language model.'
            )
        model = self._build(mesh, seed=0)[0]
        if self.scores:
            replace_head(model)
        if self.mtp_depths and isinstance(self.builder, Family) and self.builder.mtp:
            model = self.builder.mtp.add_to(model, text_of(self.config), mesh, self.mtp_weight)
        if lora := self.lora:  # peft does not adapt these, and they may start from random values
            added = [MTP] if self.mtp_depths else [SCORE] if self.scores else []
            add_adapters(model, lora._replace(full=[*lora.full, *added]))
        for name in model.matching(self.freeze):
            model.get_parameter(name).requires_grad_(False)
        for name, module in model.named_modules():
            if isinstance(module, Router) and any(fnmatchcase(f"{name}.{ROUTING_BIAS}", glob) for glob in self.freeze):
                module.has_frozen_bias = True
        mark_packed(model, self.packed_declarations(model, nf4=bool(self.lora and self.lora.nf4)))
        return model

    def packed_declarations(self, model: Model, nf4: bool) -> dict[str, Declaration]:
        """Of the weights that are packed if they are frozen."""
        forms = self.builder.forms if isinstance(self.builder, Family) else as_it_is
        return packed_declarations(model, lambda name, shape: forms(name, shape, self.config), nf4, self.mxfp4)

    def plain_values(self, seed: int) -> dict[str, Tensor]:
        """The parameters of plain modules, as those draw them."""
        if not is_fallback(self.config):
            return self._build(Mesh(), seed)[1]
        with seeded(seed, torch.device("cpu")):
            return initial_values(self.config)

    def describe_custom(self) -> dict[str, Any]:
        """What stands in for the config.json of a user's model."""
        model = self._build(Mesh(), seed=0)[0]
        digest = json_digest(model.shapes())[:16]
        return {"model_type": custom.MODEL_TYPE, "vocab_size": model.vocab_size, "shapes_digest": digest}

    def _build(self, mesh: Mesh, seed: int) -> tuple[Model, dict[str, Tensor]]:
        # Whatever is drawn, such as a buffer, must be the same on every rank.
        with seeded(seed, torch.device("cpu")), ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            builder = self.builder
            config = with_pad_id(self.config, self.embedding_pad_id) if self.scores else self.config
            model = builder.build(config, mesh) if isinstance(builder, Family) else builder(mesh, self.small)
        values = declare_plain_parameters(model, mesh)
        if not isinstance(builder, Family):
            custom.mark_own_head(model)
        return model, values

    def with_vocabulary(self, rows: int) -> "ModelSource":
        """With room for so many tokens in the embedding and the head."""
        config = copy.deepcopy(self.config)
        text = config.get("text_config", config)
        if rows <= text["vocab_size"]:
            return self
        if custom.is_custom(config):
            raise InputError(
                f"With model.new_tokens the tokenizer has {rows} tokens, and {self.name} has room for "
                f"{text['vocab_size']}. Build the model with a larger vocabulary."
            )
        if text["pad_token_id"]:  # a negative one counts from the end
            text["pad_token_id"] %= text["vocab_size"]
        text |= with_room_for(text, rows)
        return replace(self, config=config, files=self.files | {"config.json": config_file(config)})

    def with_mtp(self, weight: float) -> "ModelSource":
        """With layers for multi-token prediction, which its config.json then names."""
        if not weight:
            return self
        if not (isinstance(self.builder, Family) and (mtp := self.builder.mtp)):
            known = ", ".join(name for name, family in FAMILIES.items() if family.mtp)
            raise InputError(
                f"model.mtp_weight is set, but {self.name} is of no family with multi-token prediction. Set it to 0, "
                f"or use a model of {known}."
            )
        config = copy.deepcopy(self.config)
        try:
            mtp.turn_on(text := config.get("text_config", config))
        except ValueError as error:
            raise InputError(f"{self.name}: {error}. Change its config.json, or set model.mtp_weight to 0.") from None
        files = self.files | {"config.json": config_file(config)}
        return replace(self, config=config, files=files, mtp_depths=text[mtp.depths_key], mtp_weight=weight)

    def with_scores(self) -> "ModelSource":
        """As a reward model, which its config.json then names."""
        if self.scores:
            return self
        if is_fallback(self.config):
            raise InputError(
                f"{self.name} runs as transformers wrote it, and only truemesh's own families can be reward models: "
                f"{', '.join(FAMILIES)}."
            )
        family = self.builder if isinstance(self.builder, Family) else None
        config, files = with_one_pad_token(as_classifier(self.config, family), self.files)
        if family and family.mtp:  # its export has no use for those layers
            files = {name: content for name, content in files.items() if name != RECORD}
        files = files | {"config.json": config_file(config) if family else json.dumps(config).encode()}
        return replace(self, config=config, files=files, scores=True, embedding_pad_id=self.pooling_pad_id)

    def image_format(self, max_pixels: int | None) -> ImageFormat | None:
        return ImageFormat.of(self.config, self.files, max_pixels) if has_tower(self.config) else None

    def fetch_weights(self) -> Path | None:
        """The folder with the model's weights, downloaded if need be. None if it has none."""
        return self.folder and fetch_weights(self.name, self.folder)


def find_model(
    name: str,
    tokenizer: str = "",
    chat_template: str = "",
    new_tokens: Sequence[str] = (),
    pretrained: bool = True,
    given: tuple[Path, dict[str, bytes]] | None = None,
) -> ModelSource:
    """`name` is a folder, else a preset, else a hub id; or module:function. The next are as in a recipe's [model].

    `given` is the folder and the files of a model that has been found already.
    """
    if custom.is_function_name(name):
        source = _own_model(name, tokenizer)
    else:
        source = _of_family(name, tokenizer, *(given or _find_files(name)))
        if pretrained and not given and source.folder:
            record = record_of(name, source.folder, family_of(source.config))
            mxfp4 = family_of(source.config) is GPT_OSS and has_mxfp4_experts(source.folder)
            source = _untied_if_saved_so(replace(source, files=source.files | record, mxfp4=mxfp4))
        elif not pretrained:
            source = replace(source, files={file: each for file, each in source.files.items() if file != RECORD})
    if new_tokens:
        files, rows = with_new_tokens(source.files, new_tokens)
        source = replace(source, files=files).with_vocabulary(rows)
    return replace(source, files=with_template(source.files, chat_template)) if chat_template else source


def _own_model(name: str, tokenizer: str) -> ModelSource:
    other = other_tokenizer(tokenizer or "bytes", vision=False)
    source = ModelSource(name, {}, {}, None, custom.ModelFunction(name))
    config = source.describe_custom() | other.special_tokens
    return replace(source, config=config, files={**other.files, "config.json": json.dumps(config).encode()})


def _find_files(name: str) -> tuple[Path | None, dict[str, bytes]]:
    """A preset has no folder."""
    register_installed_families()
    if name.lower() in PRESETS and not Path(name).is_dir():
        return None, {"config.json": json.dumps(dict(PRESETS[name.lower()])).encode()}
    folder = find_folder(name)
    if not (folder / "config.json").is_file():
        raise InputError(
            f"{name} has no config.json, so it is not a Hugging Face model folder. Nor is it the folder of a run, a "
            "checkpoint or a peft adapter on this machine."
        )
    if (folder / "adapter_config.json").exists():
        warn(f"{name} has an adapter beside its model, which is left out. To merge it, give it a folder of its own.")
    files = read_files(folder, SMALL_FILES)
    for file in files.keys() - ({"tokenizer.model"} if "tokenizer.json" in files else set()):
        refuse_lfs_pointer(folder / file)
    for settings in files.keys() & {"config.json", GENERATION_CONFIG, "chat_template.json"}:
        read_json_object(folder / settings)  # now, and not at the end of a run
    if "tokenizer.model" in files and "tokenizer.json" not in files:
        # Converted once, since each version of transformers does it differently. Rows of ids need no tokenizer.
        with suppress(InputError):
            files |= with_tokenizer({}, open_tokenizer(folder))
    return folder, files


def _of_family(name: str, tokenizer: str, folder: Path | None, files: dict[str, bytes]) -> ModelSource:
    register_installed_families()
    raw, origin = json.loads(files["config.json"]), f"{name}/config.json" if folder else name
    files = dict(for_transformers_4(files))
    tokenizer = tokenizer or ("" if folder else "bytes")
    if tokenizer:
        is_multimodal = isinstance(raw.get("text_config"), dict)
        with console.capture():  # its warnings come below
            reads_images = is_multimodal and has_tower(read_config(raw, origin))
        other = other_tokenizer(tokenizer, reads_images)
        keys = dict(other.special_tokens)
        if folder is None:  # a preset has no weights that would hold it to its vocabulary
            keys |= with_room_for(text_of(read_config(raw, origin)), other.size)
        kept = {name: content for name, content in files.items() if name in (*PROCESSOR_FILES, RECORD)}
        files = other.files | kept | generation_files(files, other)
        if is_multimodal:  # transformers stops at the outer ids, where there are any
            keys = {"text_config": raw["text_config"] | keys} | {key: keys[key] for key in keys.keys() & raw.keys()}
        raw |= keys | (other.vision_tokens if reads_images else {})
    config = read_config(raw, origin)
    if has_tower(config) and not files.keys() & {"preprocessor_config.json", "processor_config.json"}:
        if folder:
            warn(f"{name} has no preprocessor_config.json. Images keep their size, and are scaled to between -1 and 1.")
        files |= default_processor_files(config)
    files["config.json"] = config_file(config)
    family = family_of(config)
    if is_fallback(config):  # tried here, so that all ranks go by one result
        family = replace(family, build=partial(FallbackModel, trial=trial_of(config)))
    return ModelSource(name, config, files, folder, family)


def _untied_if_saved_so(source: ModelSource) -> ModelSource:
    if not (source.folder and source.config["tie_word_embeddings"]):
        return source
    tables = conversions_of(source.config).token_tables_in_files if is_fallback(source.config) else ()
    if not has_head_of_its_own(source.folder, *tables):
        return source
    warn(
        f"{source.name}/config.json ties the head to the embedding, but the weights have a head with other values. "
        "As in transformers, both are kept, and not tied."
    )
    config = copy.deepcopy(source.config)
    config["tie_word_embeddings"] = config.get("text_config", config)["tie_word_embeddings"] = False
    return replace(source, config=config, files=source.files | {"config.json": config_file(config)})
