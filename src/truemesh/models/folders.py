"""From a name to the folder that has a model's small files, and what else a folder may hold."""

from pathlib import Path

from truemesh.console import warn
from truemesh.data.images import PROCESSOR_FILES
from truemesh.data.tokenizer_files import TOKENIZER_FILES
from truemesh.errors import InputError, did_you_mean
from truemesh.files import user_path
from truemesh.models import hub
from truemesh.models.registry import PRESETS

SMALL_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)


def find_folder(name: str) -> Path:
    """`name` is a folder, or else a hub id."""
    path = user_path(name)
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise InputError(f"{name} is a file. Name the folder that holds config.json.")
    nearby = [str(each) for each in path.parent.glob("*") if each.is_dir()]
    if "/" not in name:
        advice = did_you_mean(name, nearby) or did_you_mean(name.lower(), PRESETS)
        advice = advice or f" The presets are {', '.join(PRESETS)}."
        raise InputError(f"{name} is not a folder, a preset or a hub id (owner/name).{advice}")
    if name.count("/") > 1 or name[0] in "./~" or name[-1] == "/":
        raise InputError(f"The folder {name} does not exist.{did_you_mean(str(path), nearby)}")
    if not (folder := hub.download(name, SMALL_FILES)):
        raise InputError(f"{name} on the hub has neither a config.json nor a tokenizer.")
    if path.parent.is_dir():
        warn(f"The folder {path.parent} has no {path.name}, so {name} is the one on the Hugging Face hub.")
    return folder


def is_run(folder: Path) -> bool:
    return (folder / "checkpoints").is_dir() or (folder / "metrics.jsonl").is_file()


def is_checkpoint(folder: Path) -> bool:
    """A damaged one too."""
    return (folder / "manifest.json").exists() or any(folder.glob("rank-*.safetensors"))


def is_adapter(folder: Path) -> bool:
    """One of peft's. Some trainers save the base model's config.json beside it."""
    has_model = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / "adapter_config.json").is_file() and not has_model
