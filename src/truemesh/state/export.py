"""Writing a checkpoint as a Hugging Face folder."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from truemesh.data.tokenizer import TOKENIZER_FILES
from truemesh.errors import InputError
from truemesh.files import commit, staging_path, write_files
from truemesh.parallel.shard import Piece
from truemesh.state.checkpoint import Checkpoint
from truemesh.state.contents import WEIGHTS
from truemesh.state.pieces import PieceReader, split_by_size
from truemesh.state.pretrained import INDEX, SINGLE_FILE

# What an earlier model in the folder may have left, and transformers would read as part of this one.
_MODEL_FILES = ("model*.safetensors", INDEX, "generation_config.json", *TOKENIZER_FILES)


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
        dtype = _write_weights(checkpoint, staged, dtype, shard_bytes)
        files = checkpoint.model_files()
        name = str(dtype).removeprefix("torch.")
        config = {**json.loads(files["config.json"]), "dtype": name, "torch_dtype": name}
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


def _write_weights(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None, shard_bytes: int) -> torch.dtype:
    reader = PieceReader(str(checkpoint.folder))
    metadata: dict[str, Any] = reader.read_metadata().state_dict_metadata
    stored = {key.removeprefix(WEIGHTS): entry for key, entry in sorted(metadata.items()) if key.startswith(WEIGHTS)}
    dtypes = {name: entry.properties.dtype for name, entry in stored.items()}
    dtype = dtype or next(kind for kind in dtypes.values() if kind.is_floating_point)
    dtypes = {name: dtype if kind.is_floating_point else kind for name, kind in dtypes.items()}
    sizes = {name: entry.size.numel() * dtypes[name].itemsize for name, entry in stored.items()}
    runs = split_by_size(sizes, shard_bytes)
    weight_map: dict[str, str] = {}
    for index, names in enumerate(runs, start=1):
        file = SINGLE_FILE if len(runs) == 1 else f"model-{index:05}-of-{len(runs):05}.safetensors"
        tensors = {name: torch.empty(stored[name].size, dtype=dtypes[name]) for name in names}
        reader.fill({WEIGHTS + name: Piece.whole(t) for name, t in tensors.items()})
        if dtype == torch.float16 and (lost := [name for name, t in tensors.items() if t.isinf().any()]):
            raise InputError(f"{lost[0]} has values too large for float16. Export with --dtype bfloat16.")
        save_file(tensors, folder / file, metadata={"format": "pt"})
        # safetensors makes its files private to their owner; the folder shows what the umask allows.
        (folder / file).chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(names, file)
    if len(runs) > 1:
        index_file = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index_file, indent=2))
    return dtype
