"""A checkpoint folder: sharded tensors, the model's other files, and a manifest that vouches for them all."""

import json
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truemesh.console import warn
from truemesh.errors import InputError
from truemesh.files import (
    commit,
    file_digest,
    json_digest,
    read_files,
    read_json_object,
    set_aside,
    staging_path,
    write_files,
)
from truemesh.parallel.process import gather_objects
from truemesh.state.contents import State
from truemesh.state.pieces import PieceReader, write_pieces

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

    def load(self, state: State) -> None:
        PieceReader(str(self.folder)).fill(state.pieces().items())

    def model_files(self) -> dict[str, bytes]:
        return read_files(self.folder / "model")


def save_checkpoint(
    parent: Path,
    step: int,
    state: State,
    model_files: Mapping[str, bytes],
    identity: Mapping[str, Any],
    rank: int,
) -> None:
    """Every rank calls this. The folder gets its name in one rename, once all of it is on disk."""
    folder = parent / f"step-{step:08}"
    staged = staging_path(folder)
    if rank == 0:
        for leftover in parent.glob(staging_path(parent / "step-*").name):
            shutil.rmtree(leftover)
        write_files(staged / "model", model_files)
    gather_objects(None)

    own = state.pieces(first_copies=True)
    files = write_pieces(own, staged, rank) + [staged / "model" / name for name in model_files if rank == 0]
    entries = {
        path.relative_to(staged).as_posix(): {"bytes": path.stat().st_size, "sha256": file_digest(path)}
        for path in files
    }
    listed = {name: entry for of_rank in gather_objects(entries) for name, entry in of_rank.items()}
    if rank == 0:
        if unseen := [name for name in listed if not (staged / name).exists()]:
            raise FileNotFoundError(f"the first rank cannot see {unseen[0]}, so the hosts do not share this folder")
        manifest = {"format_version": FORMAT_VERSION, "step": step, "identity": identity, "files": listed}
        (staged / MANIFEST).write_text(json.dumps({**manifest, "sha256": json_digest(manifest)}, indent=1))
        if folder.exists():  # a damaged one that the run fell back from
            set_aside(folder, "damaged")
        commit(staged, folder)


def open_checkpoint(folder: Path) -> Checkpoint:
    """Reads every byte, and raises DamagedCheckpoint if one is not as it was written."""

    def damaged(cause: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"The checkpoint {folder} is damaged: {cause}.")

    try:
        manifest = read_json_object(folder / MANIFEST)
    except InputError:
        raise damaged(f"{MANIFEST} is missing or unreadable") from None
    checksum, version = manifest.pop("sha256", None), manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"The checkpoint {folder} has format version {version}, and this truemesh reads up to {FORMAT_VERSION}. "
            "Upgrade truemesh."
        )
    if checksum != json_digest(manifest):
        raise damaged(f"{MANIFEST} does not match its checksum")

    def fault(name: str) -> str | None:
        path, entry = folder / name, manifest["files"][name]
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
    return Checkpoint(folder, manifest["step"], manifest["identity"])


def newest_checkpoint(parent: Path) -> Checkpoint | None:
    """The newest sound checkpoint, with a warning for each damaged one that it passes. None if there are none."""
    steps = {int(match[1]): path for path in parent.glob("step-*") if (match := re.fullmatch(r"step-(\d+)", path.name))}
    faults: list[DamagedCheckpoint] = []
    for step in sorted(steps, reverse=True):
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
