"""Writing checkpoints, so that a kill or a full disk at any moment leaves the earlier ones whole."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from truemesh.checkpoint.copying import Copier
from truemesh.checkpoint.index import Contents, Layout, cuts_of, list_name, sealed
from truemesh.checkpoint.pieces import SLAB_ELEMENTS, write_pieces
from truemesh.checkpoint.pruning import Spared, delete_leftovers, prune
from truemesh.checkpoint.reading import FORMAT_VERSION, MANIFEST, folder_of_step, saved_steps
from truemesh.checkpoint.state import WEIGHTS, State
from truemesh.devices import copy_to_host, use_device
from truemesh.errors import SharedRunError, Stopped
from truemesh.files import commit, json_digest, staging_path, sync, write_files
from truemesh.parallel.ranks import from_any_rank, totals
from truemesh.parallel.shard import Piece, Shard
from truemesh.spmd import Mesh

T = TypeVar("T")


@dataclass
class Saver:
    """Every rank makes the same calls. A folder gets its name in one rename, once all of it is on disk.

    The ranks exchange a few numbers, and none opens another's tensors.
    """

    parent: Path
    model_files: Mapping[str, bytes]
    identity: Mapping[str, Any]
    mesh: Mesh
    # So many of the newest stay, or with 0, all.
    keep: int = 0
    # And the steps that this names. Only the first rank asks.
    spared: Spared = lambda others: ()
    # Flushed before each checkpoint, or a power cut could leave them behind it.
    logs: Sequence[Path] = ()
    # The newest that is saved, or is being saved.
    step: int = 0
    copier: Copier | None = None
    _written: Future[dict[str, Contents]] | None = None

    def __enter__(self) -> "Saver":
        """What a kill or a full disk has left undone is done now that the ranks have found `step` sound."""
        if self.step:
            if self.mesh.rank == 0:
                self.prune()
            if self.copier:
                self.copier.add(*saved_steps(self.parent))
                self.copier.advance()
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if not kind or issubclass(kind, SharedRunError | Stopped):  # after any other, some ranks may not get here
            try:
                self.finish()
            except SharedRunError:
                self._await_copies(in_a_hurry=True)
                raise
            self._await_copies(in_a_hurry=kind is Stopped)

    @property
    def is_writing(self) -> bool:
        return self._written is not None and not self._written.done()

    def begin(self, step: int, state: State, background: bool) -> None:
        """In the `background`, a copy of the state on the host is written, and training may go on before `finish`."""
        self.finish()
        self.step = step
        self._together(self._prepare)
        (pieces, slabs), await_copies = state.to_save(SLAB_ELEMENTS), None
        if background:
            copies, await_copies = copy_to_host((each.values for each in pieces.values()), state.mesh.device)
            pieces = {name: pieces[name]._replace(values=copy) for name, copy in zip(pieces, copies, strict=True)}
        trained = [name for name, shard in state.shards.items() if shard.parameter.requires_grad]
        writer = ThreadPoolExecutor(1, "checkpoint", use_device, (state.mesh.device,))
        self._written = writer.submit(self._write, pieces, slabs, trained, state.cut_tensors(), await_copies)
        writer.shutdown(wait=not background)

    def finish(self) -> None:
        """Wait for all ranks' files, name the folder, and only then delete old ones. A copy is not waited for."""
        if written := self._written:
            self._written, rank = None, self.mesh.rank
            own = {"rank": rank, "files": self._together(written.result)}
            # A sum of the ranks' digests stands for all bytes, and ties each rank's list to this checkpoint.
            words = [int(json_digest(own)[at : at + 10], 16) for at in range(0, 60, 10)]
            digest = json_digest(totals(words, self.mesh.device))
            self._together(lambda: self._write_small({list_name(rank): sealed(own | {"digest": digest})}))
            self._together(lambda: self._commit(digest) if rank == 0 else None)
            if self.copier:
                self.copier.add(self.step)
        if self.copier and self.copier.advance() and self.mesh.rank == 0:
            self.prune()

    def prune(self) -> None:
        """Delete the checkpoints that are not to stay. For the first rank alone."""
        prune(saved_steps(self.parent), self.keep, [*self.spared(()), *([self.copier.step] if self.copier else ())])

    @property
    def _folder(self) -> Path:
        return folder_of_step(self.parent, self.step)

    def _await_copies(self, in_a_hurry: bool) -> None:
        if self.copier:
            self.copier.wait(only=self.step if in_a_hurry else None)
            if self.mesh.rank == 0 and self.step:
                self.prune()

    def _together(self, action: Callable[[], T]) -> T:
        """If one rank fails, all do."""
        fault = None
        try:
            result = action()
        except (OSError, FloatingPointError) as error:
            fault = str(error)
        if fault := from_any_rank(fault, self.mesh):
            if self.mesh.rank == 0:  # on a full disk, that makes room for the next attempt
                shutil.rmtree(staging_path(self._folder), ignore_errors=True)
            raise SharedRunError(
                f"Cannot save step {self.step} in {self.parent}: {fault}. Earlier checkpoints are intact."
            )
        return result

    def _prepare(self) -> None:
        if self.mesh.rank == 0:
            delete_leftovers(self.parent)
            staging_path(self._folder).mkdir(parents=True)
            for log in filter(Path.exists, self.logs):
                sync(log)

    def _write(
        self,
        pieces: dict[str, Piece],
        slabs: Iterable[tuple[str, Piece]],
        trained: list[str],
        cut: Mapping[str, Shard],
        await_copies: Callable[[], None] | None,
    ) -> dict[str, Contents]:
        if await_copies:
            await_copies()
        # A finite gradient can still carry a weight out of range.
        for name in trained:
            if (piece := pieces.get(WEIGHTS + name)) and not piece.values.sum().isfinite():
                raise FloatingPointError(f"{name} is not finite. A lower optim.lr may help")
        staged, rank, layouts = staging_path(self._folder), self.mesh.rank, dict[str, Layout]()
        if not staged.exists():
            raise FileNotFoundError(f"rank {rank} cannot see {staged}, so the hosts do not share this folder")
        files = write_pieces(pieces, staged, rank, slabs, layouts)
        pieces.clear()
        for path in files:
            sync(path)
        if name := self._layout_names.get(rank, ""):
            with_cuts = {key: each._replace(cuts=cuts_of(cut[key])) for key, each in layouts.items() if key in cut}
            table = {key: each._asdict() for key, each in (layouts | with_cuts).items()}
            self._write_small({name: json.dumps(table).encode()})
        if rank == 0:
            self._write_small(self._model)
        return {path.name: contents for path, contents in files.items()}

    @property
    def _layout_names(self) -> dict[int, str]:
        """The first rank of a pipeline stage has the first element of each of its tensors."""
        per_stage = self.mesh.size // self.mesh.pp.size
        return {stage * per_stage: f"tensors-{stage:03}.json" for stage in range(self.mesh.pp.size)}

    @property
    def _model(self) -> dict[str, bytes]:
        return {f"model/{name}": content for name, content in self.model_files.items()}

    def _write_small(self, files: Mapping[str, bytes]) -> None:
        write_files(staged := staging_path(self._folder), files)
        for name in files:
            sync(staged / name)

    def _commit(self, digest: str) -> None:
        staged = staging_path(self._folder)
        small = self._model | {name: (staged / name).read_bytes() for name in self._layout_names.values()}
        files = {name: {"bytes": len(each), "sha256": hashlib.sha256(each).hexdigest()} for name, each in small.items()}
        manifest = {"format_version": FORMAT_VERSION, "step": self.step, "identity": self.identity, "files": files}
        self._write_small({MANIFEST: sealed(manifest | {"ranks": self.mesh.size, "digest": digest}, indent=1)})
        commit(staged, self._folder, {(staged / name).parent for name in small})
        self.prune()
