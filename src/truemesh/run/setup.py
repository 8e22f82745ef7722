"""All that a rank needs to build its engine. It takes neither transformers nor any data."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self

from truemesh.checkpoint.reading import Checkpoint, read_together
from truemesh.checkpoint.state import State
from truemesh.console import note
from truemesh.data.shards import digests_of
from truemesh.data.sources import local_file
from truemesh.devices import current_device
from truemesh.engine import RankEngine
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.hf.pretrained import Pretrained
from truemesh.launch.torchrun import torchrun_ranks
from truemesh.layers.model import Model
from truemesh.models.source import ModelSource
from truemesh.parallel.initialise import draw_pieces, initialise
from truemesh.parallel.packed import Fill
from truemesh.parallel.ranks import from_any_rank
from truemesh.run.finding import weights_of
from truemesh.run.folder import RunFolder
from truemesh.run.reports import weights as whose
from truemesh.run.settings import Settings
from truemesh.spmd import Mesh


@dataclass(frozen=True)
class Setup:
    settings: Settings
    source: ModelSource
    pretrained: Pretrained | None
    checkpoint: Checkpoint | None
    # Whether the ranks will save into the run's folder.
    writes: bool = field(default=False, kw_only=True)

    @property
    def run(self) -> RunFolder:
        return RunFolder(user_path(self.settings.out))

    @property
    def steps_done(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def whose_weights(self) -> str:
        if self.checkpoint:
            return whose.of_checkpoint(self.checkpoint, self.source.name)
        return whose.of_source(self.settings, self.source, self.pretrained is not None)

    def shared_paths(self) -> list[Path]:
        """What every rank must see."""
        pretrained = self._needed_pretrained
        paths = [self.checkpoint and self.checkpoint.folder, *(pretrained.paths if pretrained else ())]
        return [path for path in paths if isinstance(path, Path)]

    def connect(self) -> Mesh:
        """Every rank calls this first."""
        train = self.settings.train
        device, timeout = current_device(train.device), timedelta(seconds=train.longest_wait)
        mesh = Mesh.connect(**self.settings.mesh.layout, device=device, timeout=timeout)
        with _new_file_in(self.run.path, mesh) if self.writes and torchrun_ranks() else nullcontext() as new:
            unseen = [f"cannot see {path}" for path in self.shared_paths() if not path.exists()]
            unseen += [f"cannot see what rank 0 writes in {self.run.path}"] * bool(new and not new.exists())
            fault = from_any_rank(f"Rank {mesh.rank} {unseen[0]}" if unseen else None, mesh)
        if fault:
            raise InputError(
                f"{fault}. Put out, data.cache, the model (HF_HOME, for the hub's) and any folder for "
                "checkpoint.copy_to on a file system that all hosts share."
            )
        return mesh

    def build_engine(self, mesh: Mesh, trains: bool = True, kind: Callable[..., RankEngine] = RankEngine) -> RankEngine:
        """With the checkpoint's state, else the model's own weights, else those of the seed."""
        settings, seed = self.settings, self.settings.train.seed
        if self._unpacks_mxfp4 and mesh.rank == 0:
            note("Frozen experts are not held in MXFP4, since the checkpoint's may have been trained.")
        model = replace(self.source, mxfp4=self.keeps_mxfp4).build(mesh)
        engine = kind(model, mesh, settings.options, settings.optim_options if trains else None, seed)
        engine.steps_done = self.steps_done
        with read_together(mesh) if self.checkpoint else nullcontext():
            self._fill(engine.state, trains)
        return engine

    def _fill(self, state: State, trains: bool) -> None:
        seed = self.settings.train.seed
        plain_values = cache(partial(self.source.plain_values, seed))
        if pretrained := self._needed_pretrained:
            pretrained.load_weights(state.pieces_of_weights())
        if self.checkpoint:
            self.checkpoint.load(self.saved_part(state))
        else:
            loaded = self.pretrained.locations if self.pretrained else {}
            left = state.shards.keys() - loaded.keys() - state.packed.keys()
            initialise({name: shard for name, shard in state.shards.items() if name in left}, seed, plain_values)
        self._load_packed(state, partial(draw_pieces, state.shards, seed, plain_values))
        if trains and not self.source.lora and (origin := self.checkpoint or self.pretrained):
            state.keep_unrounded(origin.load_weights)

    def build_frozen(self, mesh: Mesh) -> RankEngine:
        """A second model, such as a teacher. Its weights are held in the dtype that they are computed in."""
        settings = self.settings.changed("train", compile="none", recompute="none", hold_weights=False)
        frozen = replace(self, settings=settings.changed("lora", base=None), source=replace(self.source, freeze=["*"]))
        return frozen.build_engine(mesh, trains=False)

    def saved_part(self, state: State) -> State:
        """A LoRA run's checkpoints leave out a base model that can be read again."""
        return state.of_adapters() if self.source.lora and self.pretrained else state

    @cached_property
    def keeps_mxfp4(self) -> bool:
        """Not if the weights come from a run that may have trained the experts, which are then no longer MXFP4."""
        if not (self.source.mxfp4 and self.checkpoint) or self.checkpoint.base:
            return self.source.mxfp4
        then = self.checkpoint.identity
        return "mxfp4" in then and then["frozen"] == self.source.build(Mesh()).matching(self.source.freeze)

    def as_held(self, model: Model) -> tuple[Self, Model]:
        """To describe and to plan what the ranks will hold. `model` is the source's, on one device."""
        if not self._unpacks_mxfp4:
            return self, model
        source = replace(self.source, mxfp4=False)
        return replace(self, source=source), source.build(Mesh())

    @property
    def _unpacks_mxfp4(self) -> bool:
        if self.keeps_mxfp4 == self.source.mxfp4:
            return False
        return any(entry.declaration.packing for entry in self.source.build(Mesh()).declared().values())

    def _load_packed(self, state: State, draw: Fill) -> None:
        pretrained = self._needed_pretrained
        fill = pretrained.reader_of_slabs() if pretrained else self.checkpoint.load_weights if self.checkpoint else draw
        for name, shard in state.packed.items():
            shard.load(name, fill)

    @property
    def _needed_pretrained(self) -> Pretrained | None:
        """A checkpoint takes the place of the model's own weights, unless it holds only adapters."""
        return self.pretrained if not self.checkpoint or self.checkpoint.base else None


@contextmanager
def _new_file_in(folder: Path, mesh: Mesh) -> Iterator[Path | None]:
    """The first rank makes it. An old file would not do: each host may have a stale folder of that name."""
    new = None
    if mesh.rank == 0:
        with suppress(OSError):  # an Engine may never write, and makes its folder only when it does
            (path := next(filter(Path.exists, (folder, *folder.parents))) / f".shared-{uuid.uuid4().hex}").touch()
            new = path
    try:
        yield from_any_rank(new, mesh)
    finally:
        if new:
            new.unlink()


def find_weights(settings: Settings, source: ModelSource, model: Model) -> Pretrained | None:
    pretrained = weights_of(source, model) if settings.model.pretrained else None
    if pretrained and source.mxfp4 and not pretrained.in_mxfp4 >= source.packed_declarations(model, nf4=False).keys():
        raise InputError(
            f"{source.name}: config.json says that the experts are MXFP4, but not all of them are. "
            "That shows only now that they are downloaded. Run the command again, and they are read as they are."
        )
    whose.tell_of_random_mtp(settings, source, model, pretrained)
    whose.tell_of_scores(settings, source, pretrained)
    if not pretrained:
        whose.warn_of_random_weights(settings, source)
    elif source.lora:
        cache = user_path(settings.data.cache)
        return pretrained.by_every_byte(lambda path: digests_of([local_file(str(path))], cache)[0])
    return pretrained
