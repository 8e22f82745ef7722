"""Writing a model as a Hugging Face folder."""

import json
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from truemesh.checkpoint.pieces import split_by_size
from truemesh.checkpoint.reading import MANIFEST
from truemesh.console import note, warn
from truemesh.data.images import PROCESSOR_FILES
from truemesh.data.tokenizer import end_tokens
from truemesh.data.tokenizer_files import TOKENIZER_FILES
from truemesh.errors import InputError
from truemesh.files import commit, staging_path, write_files
from truemesh.hf.adapter import adapter_files
from truemesh.hf.adapter_reading import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from truemesh.hf.markers import ending_at_a_turn
from truemesh.hf.mtp import copies_of_tables
from truemesh.hf.tensors import Plain, Stored
from truemesh.hf.untrained import untrained_tensors, with_earlier_heads
from truemesh.hf.whole_weights import WholeWeights
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.router import ROUTING_BIAS
from truemesh.models.custom import is_custom
from truemesh.models.fallback.weights import conversions_of
from truemesh.models.family import FALLBACK, Family, is_fallback, text_of
from truemesh.models.forms import Part, as_it_is
from truemesh.models.registry import family_of
from truemesh.models.scores import is_classifier
from truemesh.models.untrained import RECORD
from truemesh.models.weight_files import SINGLE_FILE, WEIGHTS_INDEX, whole_box
from truemesh.parallel.shard import Piece

DTYPES = ("bfloat16", "float16", "float32", "float64")
# A folder opens only with one of these.
_CONFIGS = ("config.json", ADAPTER_CONFIG)
# What an earlier model in the folder may have left, and transformers would read as part of this one.
_WEIGHT_FILES = ("model*.safetensors", WEIGHTS_INDEX, ADAPTER_WEIGHTS)
_MODEL_FILES = (*_CONFIGS, *_WEIGHT_FILES, "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)


def check_destination(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new folder for the export.")
    resolved = folder.resolve()
    if any((each / MANIFEST).exists() and each.name.startswith("step-") for each in (resolved, resolved.parent)):
        raise InputError(f"{folder} is part of a checkpoint. Name a new folder for the export.")
    leftover = staging_path(folder / "export")
    if folder.exists() and any(path != leftover for path in folder.iterdir()) and not overwrite:
        raise InputError(f"{folder} is not empty. Name a new folder, or pass --overwrite to replace the model in it.")


def export(
    weights: WholeWeights, folder: Path, dtype: torch.dtype | None, shard_bytes: int, adapter: bool = False
) -> list[str]:
    """Holds one output file in memory at a time. Returns the names of the files written."""
    folder = folder.resolve()
    if weights.base_name and folder == Path(weights.base_name).resolve():
        raise InputError(f"{folder} is the base model, which the run's adapters need as it is. Name another folder.")
    dtype = dtype or weights.dtype
    files = _of_adapter(weights, dtype) if adapter else _with_dtype(weights.files, dtype)
    files.pop(RECORD, None)
    weights = weights if adapter else with_earlier_heads(weights)
    untrained = {} if adapter or weights.has_mtp else untrained_tensors(weights.config, weights.files)
    # Inside a folder that exists, which may be a mount point or the working directory and cannot be renamed.
    staged = staging_path(folder / "export" if folder.exists() else folder)
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        if not adapter:
            _write_weights(exported_tensors(weights, dtype, shard_bytes, untrained), staged)
        write_files(staged, files)
        written = sorted(path.name for path in staged.iterdir())
        if folder.exists():
            _replace_model(staged, folder)
        else:
            commit(staged, folder)
        if adapter and weights.lora and weights.lora.nf4:
            note(
                "The adapter was trained on a base in nf4. For the same outputs, open that with "
                'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), or leave --adapter out.'
            )
        if adapter and is_classifier(weights.config):
            pad_id = text_of(weights.config)["pad_token_id"]
            note(
                "peft takes the base model's config. Open the adapter with num_labels=1, and set "
                f"model.config.get_text_config().pad_token_id = {pad_id}."
            )
        elif adapter and "generation_config.json" in files:
            note(
                "peft stops where the base model does. To stop where the adapter has learnt to, set "
                f'model.generation_config = GenerationConfig.from_pretrained("{folder}").'
            )
        return written
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def exported_tensors(
    weights: WholeWeights, dtype: torch.dtype, shard_bytes: int, untrained: Mapping[str, Stored] | None = None
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each file's name and its tensors, under transformers' keys. Unquantised `untrained` ones keep their dtype."""
    stored, family = weights.entries, None if is_custom(weights.config) else family_of(weights.config)
    if family and not family.has_routing_bias:
        stored = _without_unused_biases(stored, weights, family)
    outputs: dict[str, _Output] = {}
    for name, entry in stored.items():
        stored_as = dtype if entry.dtype.is_floating_point else entry.dtype
        if name.endswith(ROUTING_BIAS):  # its steps are too small for 16 bits
            stored_as = sum_dtype(stored_as)
        for part in (family.forms if family else as_it_is)(name, tuple(entry.shape), weights.config)[0]:
            outputs.setdefault(part.key, _Output(part.shape, stored_as)).parts.append((name, part))
    for key, name in copies_of_tables(stored, weights.config).items() if family else ():
        outputs[key] = _Output(shape := tuple(stored[name].shape), dtype, [(name, Part(key, shape))])
    copied = {key: tensor for key, tensor in (untrained or {}).items() if key not in outputs}
    for key, tensor in copied.items():
        is_plain = isinstance(tensor, Plain)
        outputs[key] = _Output(
            tensor.shape, tensor.read((slice(0, 1),) * len(tensor.shape)).dtype if is_plain else dtype
        )

    sizes = {key: math.prod(output.shape) * output.dtype.itemsize for key, output in outputs.items()}
    runs = _in_whole_layers(sizes, shard_bytes) if is_fallback(weights.config) else split_by_size(sizes, shard_bytes)
    for index, keys in enumerate(runs, start=1):
        tensors = {key: torch.empty(outputs[key].shape, dtype=outputs[key].dtype) for key in keys}
        weights.fill(
            (name, _piece_for(part, tensors[key], tuple(stored[name].shape)))
            for key in keys
            for name, part in outputs[key].parts
        )
        for key in copied.keys() & keys:
            tensors[key].copy_(copied[key].read(whole_box(copied[key].shape)))
        if lost := [name for name, t in tensors.items() if t.dtype == dtype == torch.float16 and t.isinf().any()]:
            raise InputError(f"{lost[0]} has values too large for float16. Export with --dtype bfloat16.")
        if is_fallback(weights.config):
            own = {key: tensors.pop(key) for key in keys if key not in copied}
            tensors |= {key: each.contiguous() for key, each in conversions_of(weights.config).to_files(own).items()}
            del own
        yield SINGLE_FILE if len(runs) == 1 else f"model-{index:05}-of-{len(runs):05}.safetensors", tensors


def _in_whole_layers(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """transformers may join any of a layer's tensors for its files."""
    layers = defaultdict(list)
    for key in sizes:
        layers[re.sub(r"(\.\d+\.).*", r"\1", key)].append(key)
    runs = split_by_size({layer: sum(map(sizes.__getitem__, keys)) for layer, keys in layers.items()}, limit)
    return [[key for layer in run for key in layers[layer]] for run in runs]


def _with_dtype(files: dict[str, bytes], dtype: torch.dtype) -> dict[str, bytes]:
    config, name = json.loads(files["config.json"]), str(dtype).removeprefix("torch.")
    config.pop(FALLBACK, None)
    for table in (config, *filter(None, map(config.get, ("text_config", "vision_config")))):
        table |= {"dtype": name, "torch_dtype": name}
    return {**files, "config.json": json.dumps(config, indent=2).encode() + b"\n"}


def _of_adapter(weights: WholeWeights, dtype: torch.dtype) -> dict[str, bytes]:
    """With a config.json, the folder would be taken for a whole model."""
    if weights.has_mtp:
        warn("peft has no place for the trained layers for multi-token prediction. To keep them, leave --adapter out.")
    files = adapter_files(weights.without_mtp(), dtype) | weights.files
    if not is_classifier(weights.config):
        files = ending_at_a_turn(files)
        if "generation_config.json" not in files and (ends := end_tokens(files)):
            files["generation_config.json"] = json.dumps({"eos_token_id": ends}).encode()
    del files["config.json"]
    return files


def _replace_model(staged: Path, folder: Path) -> None:
    """Keeps other files. The config goes first and comes back last, so a half-done folder does not open."""
    for pattern in _MODEL_FILES:
        for path in folder.glob(pattern):
            path.unlink()
    for path in sorted(staged.iterdir(), key=lambda path: path.name in _CONFIGS):
        commit(path, folder / path.name)


@dataclass
class _Output:
    """A tensor of the exported files, and the parts of the checkpoint's tensors that it holds."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: list[tuple[str, Part]] = field(default_factory=list)


def _write_weights(files: Iterator[tuple[str, dict[str, Tensor]]], folder: Path) -> None:
    weight_map, size = dict[str, str](), 0
    for file, tensors in files:
        try:
            save_file(tensors, folder / file, metadata={"format": "pt"})
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"Cannot write {file} in {folder.parent}: {error}") from None
        # safetensors makes its files private to their owner; the folder shows what the umask allows.
        (folder / file).chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    if SINGLE_FILE not in weight_map.values():
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        write_files(folder, {WEIGHTS_INDEX: json.dumps(index, indent=2).encode()})


def _piece_for(part: Part, output: Tensor, shape: tuple[int, ...]) -> Piece:
    view = part.oriented(output[part.where])
    return Piece(view[(None,) * len(part.at)], part.at + (0,) * view.ndim, shape)


def _without_unused_biases(stored: dict[str, Tensor], weights: WholeWeights, family: Family) -> dict[str, Tensor]:
    biases = {name: torch.empty(entry.shape) for name, entry in stored.items() if name.endswith(ROUTING_BIAS)}
    weights.fill((name, Piece.whole(bias)) for name, bias in biases.items())
    if not any(bias.any() for bias in biases.values()):
        return {name: entry for name, entry in stored.items() if name not in biases}
    warn(
        f"The run has a routing bias, which {family.architecture} lacks. It is exported as {ROUTING_BIAS}: truemesh "
        "reads that, but transformers will route without it."
    )
    return stored
