"""From a model's name to its config, its tokenizer and the folder of its weights."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truemesh.console import console, warn
from truemesh.data.images import PROCESSOR_FILES, ImageFormat, default_processor_files
from truemesh.data.tokenizer_files import (
    BYTE_END_OF_TEXT,
    TOKENIZER_FILES,
    VISION_TOKENS,
    VOCABULARY_FILES,
    byte_tokenizer_files,
    open_tokenizer,
)
from truemesh.devices import seeded
from truemesh.errors import InputError, did_you_mean, first_line
from truemesh.files import json_digest, read_files, read_json_object, user_path
from truemesh.layers.lora import Lora, add_adapters
from truemesh.layers.model import Model
from truemesh.layers.plain import declare_plain_parameters
from truemesh.models import custom
from truemesh.models.config import config_file, read_config
from truemesh.models.family import Family, has_tower, text_of
from truemesh.models.registry import FAMILIES, PRESETS, register_installed_families
from truemesh.spmd import Mesh

WEIGHTS_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)
_UNREAD_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack")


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

    def build(self, mesh: Mesh) -> Model:
        """The model for one rank of `mesh`. Its parameters take no memory yet."""
        model = self._build(mesh, seed=0)[0]
        if self.lora:
            add_adapters(model, self.lora)
        for name in model.matching(self.freeze):
            model.get_parameter(name).requires_grad_(False)
        return model

    def plain_values(self, seed: int) -> dict[str, Tensor]:
        """The parameters of plain modules, as those draw them."""
        return self._build(Mesh(), seed)[1]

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
            model = builder.build(self.config, mesh) if isinstance(builder, Family) else builder(mesh, self.small)
        return model, declare_plain_parameters(model, mesh)

    def image_format(self, max_pixels: int | None) -> ImageFormat | None:
        return ImageFormat.of(self.config, self.files, max_pixels) if has_tower(self.config) else None

    def fetch_weights(self) -> Path | None:
        """The folder with the model's safetensors files, downloaded if need be. None if it has no weights."""
        if self.folder is None:
            return None
        local = user_path(self.name).is_dir()
        folder = self.folder if local else _download(self.name, ("model*.safetensors", WEIGHTS_INDEX))
        if any(folder.glob("*.safetensors")) or (folder / WEIGHTS_INDEX).exists():
            return folder
        names = [path.name for path in folder.iterdir()] if local else _hub_file_names(self.name)
        for name in sorted(names):
            if name.endswith((*_UNREAD_WEIGHTS, ".safetensors")) and name != "training_args.bin":
                raise InputError(
                    f"{self.name} has its weights in {name}, and truemesh reads only Hugging Face safetensors. "
                    "Convert them with save_pretrained, or set model.pretrained = false to start from random weights."
                )
        return None


def find_model(name: str, tokenizer: str = "") -> ModelSource:
    """`name` is a folder, else a preset, else a hub id; or module:function. `tokenizer` replaces the model's own."""
    if custom.is_function_name(name):
        files, special_tokens, *_ = _other_tokenizer(tokenizer or "bytes", vision=False)
        source = ModelSource(name, {}, {}, None, custom.ModelFunction(name))
        config = source.describe_custom() | special_tokens
        return replace(source, config=config, files={**files, "config.json": json.dumps(config).encode()})
    register_installed_families()
    if name.lower() in PRESETS and not Path(name).is_dir():
        folder, files, tokenizer = None, {}, tokenizer or "bytes"
        raw, origin = dict(PRESETS[name.lower()]), name
    else:
        folder = _find_folder(name)
        if not (folder / "config.json").is_file():
            is_run = (folder / "checkpoints").exists()
            hint = " To start from a run's weights, `truemesh export` them." if is_run else ""
            raise InputError(f"{name} has no config.json, so it is not a Hugging Face model folder.{hint}")
        raw, origin = read_json_object(folder / "config.json"), f"{name}/config.json"
        files = read_files(folder, _SMALL_FILES)
        for settings in files.keys() & {"generation_config.json", "chat_template.json"}:
            read_json_object(folder / settings)  # now, and not at the end of a run
    if tokenizer:
        is_multimodal = isinstance(raw.get("text_config"), dict)
        others, special_tokens, vision_tokens, size = _other_tokenizer(tokenizer, is_multimodal)
        if folder is None:  # a preset has no weights that would hold it to its vocabulary
            special_tokens["vocab_size"] = max(size, text_of(read_config(raw, origin))["vocab_size"])
        files = others | {name: content for name, content in files.items() if name in PROCESSOR_FILES}
        raw |= (
            {"text_config": raw["text_config"] | special_tokens, **vision_tokens} if is_multimodal else special_tokens
        )
    config = read_config(raw, origin)
    if has_tower(config) and not files.keys() & {"preprocessor_config.json", "processor_config.json"}:
        if folder:
            warn(f"{name} has no preprocessor_config.json. Images keep their size, and are scaled to between -1 and 1.")
        files |= default_processor_files(config)
    files["config.json"] = config_file(config)
    return ModelSource(name, config, files, folder, FAMILIES[config["model_type"]])


class _OtherTokenizer(NamedTuple):
    files: dict[str, bytes]
    # The config keys that must agree with it: for generation to stop, and for images to be found.
    special_tokens: dict[str, int | None]
    vision_tokens: dict[str, int]
    size: int


def _other_tokenizer(name: str, vision: bool) -> _OtherTokenizer:
    if name == "bytes":
        ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": BYTE_END_OF_TEXT}
        images = {key: BYTE_END_OF_TEXT + 1 + i for i, key in enumerate(VISION_TOKENS)}
        return _OtherTokenizer(byte_tokenizer_files(vision), ids, images, BYTE_END_OF_TEXT + 1)
    source = _find_folder(name)
    if not any((source / file).exists() for file in VOCABULARY_FILES):
        raise InputError(f"model.tokenizer is {name}, which has none of {', '.join(VOCABULARY_FILES)}.")
    opened = open_tokenizer(source)
    # The old pad_token_id would now name an ordinary token, and freeze its embedding.
    ids = {"bos_token_id": opened.bos_token_id, "pad_token_id": None, "eos_token_id": opened.eos_token_id}
    # Saved anew, because the original files may lean on their own model's config.json to name their class.
    with tempfile.TemporaryDirectory() as folder:
        opened.save_pretrained(folder)
        added = opened.get_added_vocab()
        images = {key: added[token] for key, token in VISION_TOKENS.items() if token in added}
        return _OtherTokenizer(read_files(Path(folder)), ids, images, len(opened))


def _find_folder(name: str) -> Path:
    path = user_path(name)
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise InputError(f"{name} is a file. Name the folder that holds config.json.")
    if "/" not in name:
        advice = did_you_mean(name.lower(), PRESETS) or f" The presets are {', '.join(PRESETS)}."
        raise InputError(f"{name} is not a folder, a preset or a hub id (owner/name).{advice}")
    if name.count("/") > 1 or name[0] in "./~":
        raise InputError(f"The folder {name} does not exist.")
    return _download(name, _SMALL_FILES)


def _download(repository: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class _HiddenBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    bars: Any = None if console.is_terminal else _HiddenBar
    try:
        return Path(snapshot_download(repository, allow_patterns=list(patterns), tqdm_class=bars))
    except Exception as error:  # the hub's client passes on those of its HTTP library
        raise _hub_error(repository, error) from None


def _hub_file_names(repository: str) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository)
    except Exception as error:
        raise _hub_error(repository, error) from None


def _hub_error(repository: str, error: Exception) -> InputError:
    return InputError(
        f"{repository} is not a folder here, and the Hugging Face hub did not give it ({first_line(error)}). "
        "Check the name and the connection; a gated model needs `hf auth login`."
    )
