"""The files of a Hugging Face folder's weights, safetensors or torch's own, and the tensors in them."""

import functools
import pickle
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from truemesh.console import warn
from truemesh.errors import InputError, first_line
from truemesh.files import read_json_object, refuse_lfs_pointer, user_path
from truemesh.models import hub

SINGLE_FILE, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
Box = tuple[slice, ...]

_SAFETENSORS = ("model*.safetensors", WEIGHTS_INDEX)
_TORCH_FILES = ("pytorch_model*.bin", "pytorch_model.bin.index.json")
_UNREAD = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".safetensors", ".distcp", ".onnx")
_FLOATS = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Plain:
    path: Path
    key: str
    shape: tuple[int, ...]
    # As safetensors names it.
    dtype: str

    @property
    def sources(self) -> tuple["Plain", ...]:
        return (self,)

    @property
    def fault(self) -> str | None:
        if self.dtype in _FLOATS.values():
            return None
        return f"is stored as {self.dtype}. Use unquantised weights, block FP8 with its scales, or MXFP4"

    def read(self, box: Box) -> Tensor:
        if self.path.suffix == ".bin":
            return _torch_file(self.path)[self.key][box]
        # Opened anew each time: the pages of a mapped file count against the rank until it is closed.
        file = safe_open(self.path, framework="pt")
        return file.get_slice(self.key)[box] if self.shape else file.get_tensor(self.key)


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def fetch_weights(name: str, folder: Path) -> Path | None:
    """`folder` has the small files of the model `name`. None if that has no weights."""
    is_local = user_path(name).is_dir()
    found = folder if is_local else hub.download(name, _SAFETENSORS, _TORCH_FILES)
    if found and _weight_files(found, lambda warning: None):
        return found
    for file in sorted([path.name for path in folder.iterdir()] if is_local else hub.file_names(name)):
        if file.endswith(_UNREAD) and file != "training_args.bin":
            raise InputError(
                f"{name} has its weights in {file}, and truemesh reads only model.safetensors, pytorch_model.bin and "
                "their shards. Convert them with save_pretrained, or set model.pretrained = false to start from "
                "random weights."
            )
    return None


def list_tensors(folder: Path, report: Callable[[str], None] = warn) -> dict[str, Plain]:
    tensors: dict[str, Plain] = {}
    for path in _weight_files(folder, report):
        for tensor in _tensors_in(path):
            if other := tensors.get(tensor.key):
                raise InputError(
                    f"{tensor.key} is in both {other.path} and {path}. Remove the file that does not belong."
                )
            tensors[tensor.key] = tensor
    return tensors


def is_by_token(key: str) -> bool:
    """Whether it is an embedding or the head, which have a row for each token."""
    return f".{key}".endswith((_EMBEDDING, ".embeddings.weight", ".embed_tokens_per_layer.weight", _HEAD))


def has_head_of_its_own(folder: Path, embedding_name: str = "embed_tokens", head_name: str = "lm_head") -> bool:
    """Whether the weights that are at hand have a head that differs from their embedding."""
    try:
        tensors = list_tensors(folder, lambda warning: None)
    except InputError:  # it is raised again if the weights are needed
        return False
    head = tensors.get(f"{head_name}.weight") or tensors.get(f"language_model.{head_name}.weight")
    end = f"{embedding_name.rpartition('.')[2]}.weight"
    embedding = next((tensors[key] for key in sorted(tensors, key=len) if key.endswith(end)), None)
    if not (head and embedding and head.shape == embedding.shape) or head.fault or embedding.fault:
        return False
    slabs = ((slice(at, min(at + 1024, head.shape[0])),) for at in range(0, head.shape[0], 1024))
    return not all(torch.equal(head.read(box).float(), embedding.read(box).float()) for box in slabs)


def _tensors_in(path: Path) -> list[Plain]:
    refuse_lfs_pointer(path)
    try:
        if path.suffix == ".bin":
            held = _torch_file(path).items()
            return [Plain(path, key, tuple(each.shape), _FLOATS.get(each.dtype, str(each.dtype))) for key, each in held]
        file = safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}. Download or copy the model again.") from None
    headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118  (it is no dict)
    return [Plain(path, key, tuple(header.get_shape()), header.get_dtype()) for key, header in headers.items()]


def _torch_file(path: Path) -> dict[str, Tensor]:
    stat = path.stat()
    return _loaded(path, stat.st_mtime_ns, stat.st_size)


@functools.lru_cache(maxsize=1)
def _loaded(path: Path, *version: int) -> dict[str, Tensor]:
    """The last one stays open, since a file lists its tensors only by making them all. The oldest cannot be mapped."""
    try:
        held = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise InputError(
                f"Cannot read {path}: it is damaged, or in the format from before torch 1.6, which torch "
                f"{torch.__version__} cannot open safely. If you trust it, open it with torch.load(weights_only=False) "
                "and save it again."
            ) from None
        raise InputError(
            f"Cannot read {path}: it is damaged, or holds more than tensors and could run code when opened. "
            "Download or copy the model again. If you trust it, convert it with save_pretrained."
        ) from None
    except Exception as error:  # torch raises many kinds
        raise InputError(f"Cannot read {path}: {first_line(error)}. Download or copy the model again.") from None
    if not (isinstance(held, dict) and all(type(key) is str for key in held)):
        raise InputError(f"{path} holds no state dict. Save the model with save_pretrained.")
    return {key: value.detach() for key, value in held.items() if isinstance(value, Tensor)}


def _weight_files(folder: Path, report: Callable[[str], None]) -> list[Path]:
    """As in transformers, safetensors come first."""
    for single in (folder / SINGLE_FILE, folder / "pytorch_model.bin"):
        if found := _single_or_shards(single, report):
            return found
    return sorted(folder.glob("*.safetensors"))


def _single_or_shards(single: Path, report: Callable[[str], None]) -> list[Path]:
    """Saving a model over an older one can leave the old index, or the old shards."""
    folder, index = single.parent, single.with_name(f"{single.name}.index.json")
    shards = sorted(folder.glob(f"{single.stem}-*-of-*{single.suffix}"))
    if single.exists():  # transformers too takes it over an index
        if shards:
            report(f"{folder} has both {single.name} and {shards[0].name}. Only the first is read.")
        return [single]
    if not index.exists():
        return shards
    names = read_json_object(index).get("weight_map")
    if not (names and isinstance(names, dict)):
        raise InputError(f"{index} has no weight_map.")
    listed = {folder / Path(str(name)).name for name in names.values()}
    if shards and not any(path.exists() for path in listed):
        report(f"{index} names files that are not there. Reading {shards[0].name} and its fellows.")
        return shards
    series = {path.name.partition("-of-")[2] for path in listed}
    return sorted(listed | {path for path in shards if path.name.partition("-of-")[2] in series})
