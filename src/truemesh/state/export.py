"""Writing a checkpoint as a Hugging Face folder."""

import json
import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from truemesh.console import warn
from truemesh.data.images import PROCESSOR_FILES
from truemesh.data.tokenizer import TOKENIZER_FILES
from truemesh.errors import InputError
from truemesh.files import commit, staging_path, write_files
from truemesh.kernels.precision import sum_dtype
from truemesh.models.family import Config, Family
from truemesh.models.forms import ROUTING_BIAS, Part, as_it_is
from truemesh.models.registry import FAMILIES
from truemesh.parallel.shard import Piece
from truemesh.state.checkpoint import Checkpoint
from truemesh.state.contents import WEIGHTS
from truemesh.state.pieces import PieceReader, split_by_size
from truemesh.state.stored import INDEX, SINGLE_FILE

# What an earlier model in the folder may have left, and transformers would read as part of this one.
_MODEL_FILES = ("model*.safetensors", INDEX, "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)


def check_destination(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new folder for the export.")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise InputError(f"{folder} is not empty. Name a new folder, or pass --overwrite to replace the model in it.")


def export(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None, shard_bytes: int) -> list[str]:
    """Holds one output file in memory at a time. Returns the names of the files written."""
    folder = folder.resolve()
    # Inside a folder that exists, which may be a mount point or the working directory and cannot be renamed.
    staged = staging_path(folder / "export" if folder.exists() else folder)
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        files = checkpoint.model_files()
        config = json.loads(files["config.json"])
        dtype = _write_weights(checkpoint, config, staged, dtype, shard_bytes)
        name = str(dtype).removeprefix("torch.")
        for table in (config, *(config[key] for key in ("text_config", "vision_config") if key in config)):
            table |= {"dtype": name, "torch_dtype": name}
        write_files(staged, {**files, "config.json": json.dumps(config, indent=2).encode() + b"\n"})
        written = sorted(path.name for path in staged.iterdir())
        if folder.exists():
            _replace_model(staged, folder)
        else:
            commit(staged, folder)
        return written
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _replace_model(staged: Path, folder: Path) -> None:
    """Keeps other files. config.json goes first and comes back last, so a half-done folder does not open."""
    for pattern in ("config.json", *_MODEL_FILES):
        for path in folder.glob(pattern):
            path.unlink()
    for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
        commit(path, folder / path.name)


@dataclass
class _Output:
    """A tensor of the exported files, and the parts of the checkpoint's tensors that it holds."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: list[tuple[str, Part]] = field(default_factory=list)


def _write_weights(
    checkpoint: Checkpoint, config: Config, folder: Path, dtype: torch.dtype | None, shard_bytes: int
) -> torch.dtype:
    reader, family = PieceReader(str(checkpoint.folder)), FAMILIES.get(config["model_type"])
    metadata: dict[str, Any] = reader.read_metadata().state_dict_metadata
    stored = {key.removeprefix(WEIGHTS): entry for key, entry in sorted(metadata.items()) if key.startswith(WEIGHTS)}
    dtype = dtype or next(each.properties.dtype for each in stored.values() if each.properties.dtype.is_floating_point)
    if family and not family.has_routing_bias:
        stored = _without_unused_biases(stored, reader, family)
    outputs: dict[str, _Output] = {}
    for name, entry in stored.items():
        kind = dtype if entry.properties.dtype.is_floating_point else entry.properties.dtype
        if name.endswith(ROUTING_BIAS):  # its steps are too small for 16 bits
            kind = sum_dtype(kind)
        for part in (family.forms if family else as_it_is)(name, tuple(entry.size), config)[0]:
            outputs.setdefault(part.key, _Output(part.shape, kind)).parts.append((name, part))

    sizes = {key: math.prod(output.shape) * output.dtype.itemsize for key, output in outputs.items()}
    runs = split_by_size(sizes, shard_bytes)
    weight_map: dict[str, str] = {}
    for index, keys in enumerate(runs, start=1):
        file = SINGLE_FILE if len(runs) == 1 else f"model-{index:05}-of-{len(runs):05}.safetensors"
        tensors = {key: torch.empty(outputs[key].shape, dtype=outputs[key].dtype) for key in keys}
        reader.fill(
            (WEIGHTS + name, _piece_for(part, tensors[key], tuple(stored[name].size)))
            for key in keys
            for name, part in outputs[key].parts
        )
        if dtype == torch.float16 and (lost := [name for name, t in tensors.items() if t.isinf().any()]):
            raise InputError(f"{lost[0]} has values too large for float16. Export with --dtype bfloat16.")
        save_file(tensors, folder / file, metadata={"format": "pt"})
        # safetensors makes its files private to their owner; the folder shows what the umask allows.
        (folder / file).chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(keys, file)
    if len(runs) > 1:
        index_file = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index_file, indent=2))
    return dtype


def _piece_for(part: Part, output: Tensor, shape: tuple[int, ...]) -> Piece:
    view = part.oriented(output[part.where])
    return Piece(view[(None,) * len(part.at)], part.at + (0,) * view.ndim, shape)


def _without_unused_biases(stored: dict[str, Any], reader: PieceReader, family: Family) -> dict[str, Any]:
    biases = {name: torch.empty(entry.size) for name, entry in stored.items() if name.endswith(ROUTING_BIAS)}
    reader.fill((WEIGHTS + name, Piece.whole(bias)) for name, bias in biases.items())
    if not any(bias.any() for bias in biases.values()):
        return {name: entry for name, entry in stored.items() if name not in biases}
    warn(
        f"The run has a routing bias, which {family.architecture} lacks. It is exported as {ROUTING_BIAS}: truemesh "
        "reads that, but transformers will route without it."
    )
    return stored
