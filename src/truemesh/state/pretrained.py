"""Reading weights from a Hugging Face folder, each rank only its own slices."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from truemesh.console import warn
from truemesh.errors import InputError
from truemesh.files import read_json_object
from truemesh.layers.model import Model
from truemesh.parallel.shard import Shard

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_FLOATS = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class Pretrained:
    # For each parameter, its file and its key in that file.
    locations: dict[str, tuple[Path, str]]
    # Of the first and last rows of every tensor: tells two models of one shape apart without reading them whole.
    fingerprint: str

    def load(self, shards: dict[str, Shard]) -> None:
        for name, shard in shards.items():
            piece = shard.piece(shard.tensor)
            if piece.values.numel():
                piece.values.copy_(_stored(*self.locations[name])[piece.box])


def find_pretrained(folder: Path, model: Model) -> Pretrained:
    """Match the folder's tensors to the model's parameters. A missing one is an error; an unused one is reported."""
    files = _files_by_key(folder)
    unused = {key for key in files if not key.endswith("rotary_emb.inv_freq")}  # follows from the config
    locations = {}
    digest = hashlib.sha256()
    for name, (declaration, holders) in model.declared().items():
        # A model that was saved without its head has no "model." in its keys.
        aliases = (key for alias, _, _ in holders for key in dict.fromkeys((alias, alias.removeprefix("model."))))
        keys = [key for key in aliases if key in files]
        if not keys:
            raise InputError(f"{folder} has no tensor {name}, which its config.json calls for.")
        unused -= set(keys)
        tensors = [_stored(files[key], key) for key in keys]
        for key, tensor in zip(keys, tensors, strict=True):
            if tuple(tensor.get_shape()) != declaration.shape:
                shapes = f"{tuple(tensor.get_shape())}, but config.json calls for {declaration.shape}"
                raise InputError(f"{files[key]}: {key} has shape {shapes}.")
            if tensor.get_dtype() not in _FLOATS:
                raise InputError(f"{files[key]}: {key} is stored as {tensor.get_dtype()}. Use unquantised weights.")
        if not all(torch.equal(tensors[0][:], other[:]) for other in tensors[1:]):
            raise InputError(
                f"{folder}: config.json ties {' and '.join(keys)}, but they hold different values. "
                "Set tie_word_embeddings to false to keep both."
            )
        locations[name] = (files[keys[0]], keys[0])
        digest.update(torch.cat([tensors[0][:1], tensors[0][declaration.shape[0] - 1 :]]).float().numpy().tobytes())
    if unused:
        warn(f"{folder}: the model does not use {len(unused)} of the tensors: {', '.join(sorted(unused)[:5])}.")
    return Pretrained(locations, digest.hexdigest())


def _stored(path: Path, key: str) -> Any:
    # Opened anew for each tensor: the pages of a mapped file count against the rank until it is closed.
    return safe_open(path, framework="pt").get_slice(key)


def _files_by_key(folder: Path) -> dict[str, Path]:
    # transformers too takes the single file over an index.
    if (folder / SINGLE_FILE).exists():
        paths = [folder / SINGLE_FILE]
    elif (folder / INDEX).exists():
        names = read_json_object(folder / INDEX).get("weight_map")
        if not isinstance(names, dict):
            raise InputError(f"{folder / INDEX} has no weight_map.")
        paths = sorted({folder / Path(str(name)).name for name in names.values()})
    else:
        paths = sorted(folder.glob("*.safetensors"))
    files: dict[str, Path] = {}
    for path in paths:
        try:
            keys = safe_open(path, framework="pt").keys()
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read {path}: {error}. Download or copy the model again.") from None
        for key in keys:
            if files.setdefault(key, path) != path:
                raise InputError(f"{key} is in both {files[key]} and {path}. Remove the file that does not belong.")
    return files
