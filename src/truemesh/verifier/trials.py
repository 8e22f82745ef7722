"""The runs that `verify` makes of a recipe. Each is like the real run in another respect."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from truemesh.models.fallback.positions import positions_of
from truemesh.models.family import is_fallback
from truemesh.models.fit import DEEP, SHALLOW
from truemesh.models.source import ModelSource
from truemesh.parallel.blocks import modes_in_turn
from truemesh.run.job import Job, new_job
from truemesh.run.recipe import CheckpointTable, MeshTable
from truemesh.run.settings import Settings
from truemesh.spmd import Mesh
from truemesh.verifier import thresholds
from truemesh.verifier.meshes import USUAL_RANKS
from truemesh.verifier.random_weights import as_pretrained
from truemesh.verifier.shrink import Scale, shrink
from truemesh.verifier.thresholds import Thresholds
from truemesh.verifier.varied_rows import Step, VariedRows
from truemesh.verifier.weight_files import has_weights

SHORT_ROWS = Scale(DEEP, tokens=26, window=5, vocabulary=67, micro_batch=3, passes=9)
# Past every threshold of tokens on a CPU.
LONG_ROWS = Scale(SHALLOW, tokens=1100, window=900, vocabulary=300, micro_batch=1, passes=2, is_wide=True)
# Past the whole numbers that bfloat16 has.
ROUNDED = Scale(SHALLOW, tokens=300, window=40, vocabulary=300, micro_batch=1, passes=3)
# What a step leaves behind meets a larger step, and then a smaller one.
_STEPS = (
    Step(rows="few", targets="all", has_images=False),
    Step(length="filled", targets="all"),
    Step(rows="ragged", length="filled", targets="in one row"),
    Step(),
    Step(length="short", targets="few"),
)


class Leg(NamedTuple):
    """Steps that the layout takes with one engine. One device takes them all with one."""

    start: int
    stop: int
    thresholds: Thresholds = thresholds.TRUE


# The second takes up a checkpoint that was written while the first went on.
_LOOP = (Leg(0, 4, thresholds.SOME), Leg(3, 4, thresholds.MOST), Leg(4, 5))


@dataclass(frozen=True)
class Trial:
    # What it has that the first has not, in words.
    about: str
    job: Job
    folder: Path
    legs: Sequence[Leg]
    # What the job's pretrained weights should be read as, if they are made up.
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    # Whether the numbers of both runs can be expected to agree.
    has_reference: bool = True

    @property
    def dtype(self) -> str:
        return self.job.settings.train.dtype

    @property
    def steps(self) -> int:
        return self.legs[-1].stop

    @property
    def is_whole_loop(self) -> bool:
        return len(self.legs) > 1


def full_trial(settings: Settings, source: ModelSource, folder: Path) -> Trial:
    legs = [leg._replace(thresholds=thresholds.TRUE) for leg in _LOOP]
    return Trial("", _job(settings, source, "float64", legs, validates=False), folder, legs)


def small_trials(settings: Settings, source: ModelSource, meshes: list[MeshTable], folder: Path) -> Iterator[Trial]:
    """Each is made when its turn comes."""
    # Its files would have to be in MXFP4 too.
    loads = settings.model.pretrained and has_weights(source) and not source.mxfp4

    def trial(
        about: str, mesh: MeshTable, scale: Scale, legs: Sequence[Leg], steps: tuple[Step, ...], dtype: str = "float64"
    ) -> Trial:
        own = folder / str(len([*folder.iterdir()]))
        own.mkdir()
        small, model = shrink(
            settings if not about else settings.changed("train", compile="none"), source, mesh, scale, own
        )
        weights: dict[str, Tensor] = {}
        with thresholds.using(thresholds.OF_BOTH):
            if loads and not scale.is_wide:
                model, weights = as_pretrained(model, own / "model", fixes_routing=dtype != "float64")
            else:
                small = small.changed("model", pretrained=False)
        job = _job(small, model, dtype, legs, validates=not scale.is_wide)
        if not job.has_examples:
            job = replace(
                job, rows=VariedRows(job.rows.parts, job.rows.turns, small.train.batch, mesh.data_ranks, steps)
            )
        return Trial(about, job, own, legs, weights)

    def loop(about: str, mesh: MeshTable) -> Trial:
        layers = DEEP if mesh is deep else max(SHALLOW, len(mesh.stage_ranks))
        return trial(about, mesh, SHORT_ROWS._replace(layers=layers), _LOOP, _STEPS)

    # Time grows with ranks times layers.
    deep = next((mesh for mesh in meshes if mesh.ranks <= USUAL_RANKS), meshes[0])
    yield (first := loop("", meshes[0]))
    longest = int(min(settings.data.seq_len, _longest_row(first.job.source)))
    if longest > 2 * SHORT_ROWS.tokens:
        scale = LONG_ROWS._replace(tokens=min(LONG_ROWS.tokens, longest))
        yield trial(
            f"with rows of about {scale.tokens} tokens", meshes[0], scale, [Leg(0, 1)], (Step(length="filled"),)
        )
    # Samples, and the choices in a layer that truemesh does not know, may turn on a rounding.
    is_smooth = not first.job.has_examples and first.job.source.build(Mesh()).has_only_known_layers()
    if (dtype := settings.train.dtype) == "bfloat16" or (dtype == "float32" and is_smooth):
        scale = ROUNDED._replace(tokens=max(SHORT_ROWS.tokens, min(ROUNDED.tokens, longest)))
        rounded = trial(
            f"in {dtype}",
            meshes[0],
            scale,
            [Leg(0, 2, thresholds.SOME_TENSORS)],
            (_STEPS[1], Step(targets="none")),
            dtype,
        )
        yield replace(rounded, has_reference=is_smooth)
    yield from (loop(f"on {mesh}", mesh) for mesh in meshes[1:])


def _longest_row(source: ModelSource) -> float:
    return positions_of(source.build(Mesh()).inner).most if is_fallback(source.config) else float("inf")


def _job(settings: Settings, source: ModelSource, dtype: str, legs: Sequence[Leg], validates: bool) -> Job:
    model, steps = source.build(Mesh()), legs[-1].stop
    settings = settings.changed("train", dtype=dtype, steps=steps, epochs=None, validate_every=2, patience=0)
    settings = settings.changed("optim", warmup=min(settings.optim.warmup, 2, steps - 1))
    if settings.train.recompute == "auto":
        settings = settings.changed("train", block_modes=modes_in_turn(model))
    saving = CheckpointTable(every=1, background=settings.checkpoint.background)
    return new_job(settings.model_copy(update={"checkpoint": saving}), source, model, validates)
