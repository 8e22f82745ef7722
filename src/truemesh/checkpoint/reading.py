"""A checkpoint folder: sharded tensors, the model's other files, and a manifest that vouches for them all."""

import fcntl
import hashlib
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from truemesh.checkpoint.index import DamagedCheckpoint, Index, Layout, files_of_rank, list_name, read_object
from truemesh.checkpoint.pieces import PieceReader, index_of_format_1
from truemesh.checkpoint.places import Place, Url, names_in, read
from truemesh.checkpoint.state import WEIGHTS, State
from truemesh.console import warn
from truemesh.errors import InputError, SharedRunError
from truemesh.files import json_digest
from truemesh.parallel.ranks import from_any_rank
from truemesh.parallel.shard import Piece
from truemesh.spmd import Mesh

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_HASHED_BYTES = 8 << 20
P = TypeVar("P", bound=Place)
T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    folder: Place
    step: int
    # What the run must still agree with to resume from here.
    identity: dict[str, Any]
    # The files in model/ that the manifest vouches for.
    model_names: tuple[str, ...]
    reader: PieceReader

    @property
    def base(self) -> str | None:
        """Of a LoRA run on a pretrained model: that model, whose weights the checkpoint leaves out."""
        return self.identity["model"]["base"]

    def load(self, state: State) -> None:
        self.reader.fill(state.pieces().items())

    def load_weights(self, pieces: Mapping[str, Piece]) -> None:
        self.reader.fill((WEIGHTS + name, piece) for name, piece in pieces.items())

    def model_files(self) -> dict[str, bytes]:
        files = {name: read(self.folder / "model" / name) for name in self.model_names}
        if None in files.values():
            raise InputError(f"The checkpoint {self.folder} was deleted while it was being read.")
        return {name: bytes(content or b"") for name, content in files.items()}


@contextmanager
def read_together(mesh: Mesh) -> Iterator[None]:
    """If one rank finds damage or cannot read, all raise its error."""
    fault: Exception | None = None
    try:
        yield
    except InputError as error:
        fault = error
    except OSError as error:  # a file system's bad moment is no bad input, so a scheduler should try again
        fault = SharedRunError(f"Rank {mesh.rank} cannot read the checkpoint: {error}.")
    if fault := from_any_rank(fault, mesh):
        raise fault


def falling_back(start: Callable[[Sequence[DamagedCheckpoint]], T]) -> T:
    """Whenever the ranks find their checkpoint damaged, start again, with what they have found so far."""
    damaged: list[DamagedCheckpoint] = []
    while True:
        try:
            return start(damaged)
        except DamagedCheckpoint as fault:
            if any(fault.args[0] == known.args[0] for known in damaged):  # it was named, and has no other in its place
                raise
            damaged.append(DamagedCheckpoint(*fault.args))  # without the traceback, which holds a model


def open_checkpoint(folder: Place, resumes: bool = False) -> Checkpoint:
    """Raises DamagedCheckpoint if a byte is not as it was written. No run deletes it while the result is in use.

    For a run that `resumes`, and behind a URL, the tensors are only checked as they are read.
    """
    if resumes or isinstance(folder, Url):
        return _opened(folder)
    with ExitStack() as held:
        with suppress(OSError):  # some file systems have no locks
            held.callback(os.close, descriptor := os.open(folder / MANIFEST, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        (checkpoint := _opened(folder)).reader.check()
        weakref.finalize(checkpoint.reader.index, held.pop_all().close)
        return checkpoint


def _manifest_of(folder: Place) -> dict[str, Any]:
    manifest = read_object(folder, MANIFEST)
    checksum, version = manifest.pop("sha256", None), manifest.get("format_version")
    # A newer format may have checksums of another kind, but a flipped bit must not pass for one.
    is_ours = any(checksum == json_digest(manifest | {"format_version": each + 1}) for each in range(FORMAT_VERSION))
    if isinstance(version, int) and version > FORMAT_VERSION and not is_ours:
        raise InputError(
            f"The checkpoint {folder} has format version {version}, and this truemesh reads up to {FORMAT_VERSION}. "
            "Upgrade truemesh."
        )
    if checksum != json_digest(manifest):
        raise DamagedCheckpoint(folder, f"{MANIFEST} does not match its checksum")
    if outside := [name for name in manifest["files"] if {"", ".."} & {*name.split("/")}]:
        raise DamagedCheckpoint(folder, f"{outside[0]} is outside it")
    return manifest


def _opened(folder: Place) -> Checkpoint:
    manifest = _manifest_of(folder)
    files, is_first_format = manifest["files"], manifest["format_version"] == 1

    def check(name: str) -> None:
        size, digest, found = files[name]["bytes"], hashlib.sha256(), 0
        for start in range(0, size + 1, _HASHED_BYTES):
            if (content := read(folder / name, start, min(start + _HASHED_BYTES, size + 1))) is None:
                raise DamagedCheckpoint(folder, f"{name} is missing")
            digest.update(content)
            found += len(content)
        if found != size:
            raise DamagedCheckpoint(folder, f"{name} does not have its {size:,} bytes")
        if digest.hexdigest() != files[name]["sha256"]:
            raise DamagedCheckpoint(folder, f"{name} does not match its checksum")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, files))
    # torch's reader takes in every safetensors file that it finds.
    for name in names_in(folder) if isinstance(folder, Path) else ():
        is_ours = name in files if is_first_format else re.fullmatch(r"rank-\d+-\d+\.safetensors", name)
        if name.endswith(".safetensors") and not is_ours:
            raise DamagedCheckpoint(folder, f"{name} is not one of its files")
    if is_first_format:
        index = index_of_format_1(folder, {name: each["bytes"] for name, each in files.items() if "/" not in name})
    else:
        tables = (read_object(folder, name) for name in files if name.startswith("tensors-"))
        tensors = {name: Layout(**layout) for table in tables for name, layout in table.items()}
        index = Index(folder, tensors, manifest["ranks"], manifest["digest"])
    names = tuple(name.removeprefix("model/") for name in files if name.startswith("model/"))
    return Checkpoint(folder, manifest["step"], manifest["identity"], names, PieceReader(index))


def share_of_files(folder: Path, mesh: Mesh) -> list[str]:
    """Between them, the ranks have all but the manifest. On the mesh that saved it, each has what it wrote."""
    manifest = _manifest_of(folder)
    names = [*manifest["files"]][mesh.rank :: mesh.size]
    for writer in range(mesh.rank, manifest.get("ranks", 0), mesh.size):
        names += [*files_of_rank(folder, writer, manifest["digest"]), list_name(writer)]
    return names


def folder_of_step(parent: P, step: int) -> P:
    return parent / f"step-{step:08}"  # type: ignore[return-value]


def saved_steps(parent: P) -> dict[int, P]:
    """Oldest first."""
    steps = {int(match[1]): name for name in names_in(parent) if (match := re.fullmatch(r"step-(\d+)", name))}
    return {step: parent / steps[step] for step in sorted(steps)}  # type: ignore[misc]


def copied_steps(parent: P) -> dict[int, P]:
    """An object store cannot rename a folder, so a copy is whole once it has its manifest."""
    return {step: folder for step, folder in saved_steps(parent).items() if (folder / MANIFEST).exists()}


def newest_checkpoint(
    parent: Path | None, copies: Place | None = None, damaged: Sequence[DamagedCheckpoint] | None = None
) -> Checkpoint | None:
    """The newest sound one in either, with a warning for each damaged one that it passes. None if there are none.

    A run that resumes gives the damage that its ranks have found so far.
    """
    found: list[tuple[int, Place]] = [*(saved_steps(parent).items() if parent else ())]
    found += copied_steps(copies).items() if copies else ()
    faults: list[DamagedCheckpoint] = []
    for step, folder in sorted(found, key=lambda each: -each[0]):
        if known := [fault for fault in damaged or () if fault.args[0] == folder]:
            faults += known
            continue
        try:
            checkpoint = open_checkpoint(folder, resumes=damaged is not None)
        except DamagedCheckpoint as fault:
            if step not in saved_steps(folder.parent):  # its run has just saved a newer one
                return newest_checkpoint(parent, copies, damaged)
            faults.append(fault)
            continue
        for passed in faults:
            warn(f"{passed} Falling back to step {step}" + f" in {copies}" * (folder.parent != parent) + ".")
        return checkpoint
    if faults:
        raise InputError(f"{faults[0]} The run has no sound checkpoint: restore one from a copy, or start a new run.")
    return None
