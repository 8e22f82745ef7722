"""A checkpoint folder: sharded tensors, the model's other files, and a manifest that vouches for them all."""

import functools
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truemesh.checkpoint.pieces import PieceReader
from truemesh.checkpoint.state import WEIGHTS, State
from truemesh.console import warn
from truemesh.errors import InputError
from truemesh.files import file_digest, json_digest, read_json_object, set_aside
from truemesh.parallel.shard import Piece

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(InputError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    # What the run must still agree with to resume from here.
    identity: dict[str, Any]
    # The files in model/ that the manifest vouches for.
    model_names: tuple[str, ...]

    @property
    def base(self) -> str | None:
        """Of a LoRA run on a pretrained model: that model, whose weights the checkpoint leaves out."""
        return self.identity["model"]["base"]

    def load(self, state: State) -> None:
        self._reader.fill(state.pieces().items())

    def load_weights(self, pieces: Mapping[str, Piece]) -> None:
        self._reader.fill((WEIGHTS + name, piece) for name, piece in pieces.items())

    @functools.cached_property
    def _reader(self) -> PieceReader:
        return PieceReader(self.folder)

    def model_files(self) -> dict[str, bytes]:
        return {name: (self.folder / "model" / name).read_bytes() for name in self.model_names}


def open_checkpoint(folder: Path) -> Checkpoint:
    """Reads every byte, and raises DamagedCheckpoint if one is not as it was written."""

    def damaged(cause: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"The checkpoint {folder} is damaged: {cause}.")

    try:
        manifest = read_json_object(folder / MANIFEST)
    except InputError:
        raise damaged(f"{MANIFEST} is missing or unreadable") from None
    checksum, version = manifest.pop("sha256", None), manifest.get("format_version")
    # A newer format may have checksums of another kind, but a flipped bit must not pass for one.
    is_ours = any(checksum == json_digest(manifest | {"format_version": each + 1}) for each in range(FORMAT_VERSION))
    if isinstance(version, int) and version > FORMAT_VERSION and not is_ours:
        raise InputError(
            f"The checkpoint {folder} has format version {version}, and this truemesh reads up to {FORMAT_VERSION}. "
            "Upgrade truemesh."
        )
    if checksum != json_digest(manifest):
        raise damaged(f"{MANIFEST} does not match its checksum")

    def fault(name: str) -> str | None:
        path, entry = folder / name, manifest["files"][name]
        if ".." in Path(name).parts or Path(name).is_absolute() or "//" in name:
            return f"{name} is outside it"
        if not path.is_file():
            return f"{name} is missing"
        if (size := path.stat().st_size) != entry["bytes"]:
            return f"{name} has {size:,} bytes and should have {entry['bytes']:,}"
        return None if file_digest(path) == entry["sha256"] else f"{name} does not match its checksum"

    with ThreadPoolExecutor() as pool:
        faults = [cause for cause in pool.map(fault, manifest["files"]) if cause]
    # The reader takes in every safetensors file that it finds.
    faults += [
        f"{p.name} is not one of its files" for p in folder.glob("*.safetensors") if p.name not in manifest["files"]
    ]
    if faults:
        raise damaged(faults[0])
    names = tuple(name.removeprefix("model/") for name in manifest["files"] if name.startswith("model/"))
    return Checkpoint(folder, manifest["step"], manifest["identity"], names)


def folder_of_step(parent: Path, step: int) -> Path:
    return parent / f"step-{step:08}"


def saved_steps(parent: Path) -> dict[int, Path]:
    """Oldest first."""
    matches = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in parent.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def set_aside_after(parent: Path, step: int) -> None:
    """The damaged ones that a run fell back from must not count among those that it keeps."""
    for later, folder in saved_steps(parent).items():
        if later > step:
            set_aside(folder, "damaged")


def newest_checkpoint(parent: Path) -> Checkpoint | None:
    """The newest sound checkpoint, with a warning for each damaged one that it passes. None if there are none."""
    steps = saved_steps(parent)
    faults: list[DamagedCheckpoint] = []
    for step in reversed(steps):
        try:
            checkpoint = open_checkpoint(steps[step])
        except DamagedCheckpoint as fault:
            faults.append(fault)
            continue
        for passed in faults:
            warn(f"{passed} Falling back to step {step}.")
        return checkpoint
    if faults:
        raise InputError(f"{faults[0]} The run has no sound checkpoint: restore one from a copy, or start a new run.")
    return None
