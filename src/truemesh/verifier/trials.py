"""The runs that `verify` makes of a recipe. Each is like the real run in another respect."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from truemesh.check.kinds import kinds_of
from truemesh.checkpoint.reading import Checkpoint, newest_checkpoint
from truemesh.console import console
from truemesh.data.collate import collate
from truemesh.data.documents import Document
from truemesh.engine import RankEngine
from truemesh.models.custom import is_custom, is_of_family
from truemesh.models.fallback.positions import positions_of
from truemesh.models.family import is_fallback, text_of
from truemesh.models.fit import DEEP, SHALLOW
from truemesh.models.source import ModelSource
from truemesh.parallel.blocks import modes_in_turn
from truemesh.parallel.options import Options
from truemesh.run.folder import RunFolder
from truemesh.run.job import Job, new_job
from truemesh.run.recipe import MeshTable
from truemesh.run.settings import Settings
from truemesh.run.setup import Setup, find_weights
from truemesh.run.tasks.answers import AnswersTask
from truemesh.run.tasks.finding import task_class
from truemesh.run.tasks.samples import SamplesTask
from truemesh.spmd import Mesh
from truemesh.verifier import thresholds
from truemesh.verifier.meshes import USUAL_RANKS
from truemesh.verifier.random_weights import as_pretrained
from truemesh.verifier.shrink import MOST_PASSES, Scale, shrink, small_source
from truemesh.verifier.thresholds import Thresholds
from truemesh.verifier.true_sizes import truest_scale
from truemesh.verifier.varied_rows import Step, VariedRows
from truemesh.verifier.weight_files import has_weights

# A watched trial is compared with a plain run on one device, at each stage of each step. A scripted one has made-up
# validation losses and legs of its own. For the same bits, one device runs as the layout does.
Kind = Literal["watched", "scripted", "same bits"]


class Leg(NamedTuple):
    """Steps that the layout takes with one engine. One device takes them all with one."""

    start: int
    stop: int
    thresholds: Thresholds = thresholds.TRUE


class Plan(NamedTuple):
    # What it has that the first trial has not, in words.
    about: str
    scale: Scale
    legs: Sequence[Leg]
    steps: tuple[Step, ...]
    dtype: str = "float64"
    # Whether it validates, and its last checkpoint is then read on another mesh and exported.
    goes_to_the_end: bool = False
    # Tracing the graphs takes longer than all else, so few trials do.
    compiles: bool = False
    takes_shortcuts: bool = True
    # Whether it is also exported in bfloat16.
    exports_rounded: bool = False
    # In standard deviations. A large negative number makes a spike of every step that has two before it.
    skip_spikes: float = 0.0
    # Whether transformers then runs its export. One whose model and rows are no larger than another's need not.
    meets_transformers: bool = False
    # That AdamW has counted when it starts.
    earlier_updates: int = 0
    kind: Kind = "watched"

    @property
    def is_scripted(self) -> bool:
        return self.kind == "scripted"

    @property
    def has_large_numbers(self) -> bool:
        """Of tokens, positions or experts: more than a byte can count."""
        scale = self.scale
        return max(scale.tokens, scale.vocabulary) > 256 or scale.is_wide or scale.true_sizes != "none"

    @property
    def watches_dtypes(self) -> bool:
        """Hundreds of experts would show a count that is kept in a byte, in any dtype."""
        return self.dtype == "bfloat16" or self.scale.is_wide

    def scaled(self, **sizes: Any) -> "Plan":
        return self._replace(scale=self.scale._replace(**sizes))


_SHORTEST_ROW, _MOST_PADDING = 23, 16
_FULL_STEP = Step(length="filled", targets="all")
LOOP = Plan(
    "",
    Scale(layers=3, tokens=26, window=5, vocabulary=67, micro_batch=3, passes=9),
    # The second takes up a checkpoint that was written while the first went on.
    (Leg(0, 4, thresholds.SOME), Leg(3, 4), Leg(4, 5, thresholds.MOST)),
    # What a step leaves behind meets a larger step, and then a smaller one.
    (
        Step(rows="few", length="equal", targets="all"),
        _FULL_STEP,
        Step(rows="ragged", length="filled", targets="in one row", is_whole=True),
        Step(length="short", targets="few"),
        Step(),
    ),
    goes_to_the_end=True,
    meets_transformers=True,
)
_MANY_LAYERS = LOOP._replace(legs=[Leg(0, 1)], steps=(Step(),)).scaled(layers=DEEP, micro_batch=1, passes=1)
# Past every threshold of tokens on a CPU.
LONG_ROWS = Plan(
    "",
    Scale(2, 1100, 900, 300, 1, 1, is_wide=True),
    [Leg(0, 2)],
    (_FULL_STEP, Step(length="filled", targets="few")),
    meets_transformers=True,
    earlier_updates=300,
)
_ONE_STEP = Plan("", LOOP.scale._replace(layers=2, micro_batch=1, passes=1), [Leg(0, 1)], (Step(),))
_TINY_DOCUMENTS = _ONE_STEP._replace(about="with documents of one token", steps=(Step("all", "one token", "all"),))
# Made-up documents have few targets, so a run that picks them out always or never would only be met picking.
_WITHOUT_PICKS = _ONE_STEP._replace(
    about="with all tokens as targets", steps=(_FULL_STEP,), compiles=True, takes_shortcuts=False
)
# More than 16 bits can count. A vocabulary of up to so many tokens is little more than the other trials have.
_LARGE_VOCABULARY, _SMALL_VOCABULARY = 70_000, 4096
_TRUE_SIZES = _ONE_STEP._replace(steps=(_FULL_STEP,), meets_transformers=True)
# A small model has the time for a resume and a second step.
_WHOLE_MODEL = _TRUE_SIZES._replace(legs=[Leg(0, 1), Leg(1, 2)], steps=(_FULL_STEP, Step()), earlier_updates=300)
_WITH_TRUE = {"heads": "with the true heads", "widths": "with the true widths", "all": "with the whole model"}
# The second leg must find the first one's losses, and leave out its spike. A loss may well fall by ten deviations.
_SPIKES = _ONE_STEP._replace(about="with spikes", legs=[Leg(0, 3), Leg(3, 4)], skip_spikes=-1000.0)
_SCRIPTED = _ONE_STEP._replace(about="with made-up validation losses", kind="scripted")
_SAME_BITS = Plan(
    "for the same bits", LOOP.scale._replace(passes=3), [Leg(0, 2)], (_FULL_STEP, Step()), kind="same bits"
)
# Only one device has the time for these two. With spikes, a run goes past the steps that they are told from.
_MANY_STEPS = _ONE_STEP._replace(steps=(Step(), Step(targets="none"))).scaled(micro_batch=2, steps=30)
_MOST_STEPS_WITH_SPIKES, _MOST_STEPS = 130, 40
_LONG_SAMPLES = _ONE_STEP._replace(legs=[Leg(0, 2)]).scaled(vocabulary=300, window=200, micro_batch=2)
_MOST_SAMPLES, _MOST_SAMPLE_TOKENS = 9, 300
# Past the whole numbers that bfloat16 has.
_ROUNDED = Plan(
    "",
    Scale(2, 520, 400, 300, 1, 2),
    [Leg(0, 3, thresholds.OF_LONGER_ROWS)],
    (_FULL_STEP, Step(rows="ragged", length="short", targets="few"), Step(targets="none")),
)


@dataclass(frozen=True)
class Trial:
    plan: Plan
    job: Job
    folder: Path
    # What the job's pretrained weights should be read as, if they are made up.
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    # Whether the numbers of both runs can be expected to agree.
    has_reference: bool = True
    # Of the experts. One trial does not, so that one device may read a shared prompt anew for each answer.
    compares_load: bool = True
    # As `weights`, of a teacher.
    teachers_weights: Mapping[str, Tensor] = field(default_factory=dict)
    # Whether the real run has the kernels in C++, which a miniature, with no inductor, would not choose.
    builds_kernels: bool = False
    # If not, a rounding may change what a layer chooses, so it is only compared which parameters get a gradient.
    is_smooth: bool = True

    @property
    def dtype(self) -> str:
        return self.plan.dtype

    @property
    def steps(self) -> int:
        return self.plan.legs[-1].stop

    @property
    def compared_steps(self) -> int:
        """In a dtype that rounds, the last has no target."""
        return self.steps if self.dtype == "float64" else self.steps - 1 if self.is_smooth else 1

    def last_checkpoint(self, side: str = "layout") -> Checkpoint:
        """Once that has run."""
        checkpoint = newest_checkpoint(RunFolder(self.folder / side).checkpoints)
        assert checkpoint
        return checkpoint

    @property
    def has_outliers(self) -> bool:
        """Among its weights. They would leave a loss on pairs no gradient, and other code need not bear them."""
        return self.plan.scale.is_wide and is_of_family(self.job.source.config) and not self.job.has_examples

    @property
    def shared_thresholds(self) -> Thresholds:
        """A larger model is past the true ones, and would take long to draw in small blocks."""
        is_large = self.plan.has_large_numbers or self.plan.scale.layers >= DEEP or not self.job.source.small
        return thresholds.TRUE if is_large else thresholds.OF_BOTH


def full_trial(settings: Settings, source: ModelSource, folder: Path) -> Trial:
    legs = [leg._replace(thresholds=thresholds.TRUE) for leg in LOOP.legs]
    plan = LOOP._replace(legs=legs, meets_transformers=False)
    return Trial(plan, _job(settings, source, plan, validates=False), folder)


def small_trials(settings: Settings, source: ModelSource, meshes: list[MeshTable], folder: Path) -> Iterator[Trial]:
    """Each is made when its turn comes."""

    def trial(plan: Plan, mesh: MeshTable = meshes[0]) -> Trial:
        most = longest if plan.scale.true_sizes == "none" else settings.data.seq_len
        tokens = max(_SHORTEST_ROW, min(plan.scale.tokens, most))
        plan = plan.scaled(layers=max(plan.scale.layers, kinds), tokens=tokens)
        return _small_trial(settings, source, mesh, plan, Path(tempfile.mkdtemp(dir=folder)))

    small = small_source(settings, source, meshes[0], LOOP.scale)
    assert small
    kinds, longest = _layers_for_all_kinds(settings, source, meshes[0]), longest_row(settings, small)
    layers = max(LOOP.scale.layers, len(meshes[0].stage_ranks) - 1)
    yield (first := trial(LOOP._replace(compiles=True, exports_rounded=True).scaled(layers=layers)))
    own, depth = (text_of(each.config).get("num_hidden_layers", 0) for each in (first.job.source, source))
    if own < min(depth, DEEP):
        mesh = next((mesh for mesh in meshes if mesh.ranks <= USUAL_RANKS), meshes[0])
        yield trial(_MANY_LAYERS._replace(about=f"with {min(depth, DEEP)} layers"), mesh)
    if longest > 2 * LOOP.scale.tokens:
        yield trial(LONG_ROWS._replace(about=f"with rows of about {longest} tokens"))
    if meshes[0].cp > 1 and settings.data.pack and not first.job.has_examples:
        yield trial(_TINY_DOCUMENTS)
    if first.job.picking == "always" and not first.job.has_examples:
        yield trial(_WITHOUT_PICKS)
    vocabulary = min(text_of(source.config)["vocab_size"], _LARGE_VOCABULARY)
    if vocabulary > _SMALL_VOCABULARY and is_of_family(source.config):
        plan = _ONE_STEP._replace(about=f"with a vocabulary of {vocabulary:,}", meets_transformers=True)
        yield trial(plan.scaled(vocabulary=vocabulary))
    base = LOOP.scale._replace(layers=kinds)
    if is_of_family(source.config) and (scale := truest_scale(settings, source, meshes[0], base)):
        plan = _WHOLE_MODEL if scale.true_sizes == "all" else _TRUE_SIZES
        yield trial(plan._replace(about=_WITH_TRUE[scale.true_sizes], scale=scale))
    if (passes := min(settings.micro_batches, MOST_PASSES)) > first.job.settings.micro_batches:
        yield trial(
            _ONE_STEP._replace(about=f"with {passes} micro-batches").scaled(passes=passes, has_most_passes=True)
        )
    if settings.train.skip_spikes:
        yield trial(_SPIKES)
    if stops_or_saves_on_all_ranks := settings.train.patience or settings.checkpoint.keep_best:
        yield trial(_SCRIPTED)
    if (dtype := settings.train.dtype) != "float64":
        rounded = trial(_ROUNDED._replace(about=f"in {dtype}", dtype=dtype))
        is_known = rounded.job.source.build(Mesh()).has_only_known_layers()
        # Samples may turn on a rounding.
        yield replace(rounded, has_reference=not first.job.has_examples, is_smooth=is_known)
    if settings.train.reproducible and meshes[0].ranks > 1:
        yield trial(_SAME_BITS._replace(dtype=dtype).scaled(layers=layers))
    for mesh in meshes[1:]:
        yield trial(
            LOOP._replace(about=f"on {mesh}", meets_transformers=False).scaled(
                layers=max(2, len(mesh.stage_ranks) - 1)
            ),
            mesh,
        )
    if settings.checkpoint.keep and not stops_or_saves_on_all_ranks:
        yield trial(_SCRIPTED._replace(about="with checkpoints to delete"), MeshTable())
    for plan in _of_one_device(settings, first.job, longest):
        yield trial(plan, MeshTable())


def _of_one_device(settings: Settings, first: Job, longest_row: int) -> Iterator[Plan]:
    train, grpo = settings.train, settings.grpo
    # Only spikes and a reference's results are remembered for longer than a step, outside the checkpoint.
    most_steps = _MOST_STEPS_WITH_SPIKES if train.skip_spikes else _MOST_STEPS if first.has_examples else 0
    if isinstance(first.new_task(), SamplesTask):
        if (tokens := min(grpo.max_tokens, _MOST_SAMPLE_TOKENS, longest_row * 2 // 5)) > LOOP.scale.sample_tokens:
            plan = _LONG_SAMPLES._replace(about=f"with samples of up to {tokens} tokens")
            yield plan.scaled(samples=min(grpo.group, _MOST_SAMPLES), sample_tokens=tokens, tokens=tokens * 5 // 2)
    elif (steps := min(train.steps, most_steps)) > len(LOOP.steps):
        legs = [Leg(0, steps - 3), Leg(steps - 3, steps)]
        yield _MANY_STEPS._replace(about=f"with {steps} steps", legs=legs, skip_spikes=float(train.skip_spikes > 0))


def _small_trial(settings: Settings, source: ModelSource, mesh: MeshTable, plan: Plan, folder: Path) -> Trial:
    small, model = shrink(
        settings if plan.compiles else settings.changed("train", compile="none"), source, mesh, plan.scale, folder
    )
    weights: dict[str, Tensor] = {}
    # The files of a model in MXFP4 would have to be in that too.
    if settings.model.pretrained and has_weights(source) and not (source.mxfp4 or plan.scale.is_wide):
        # The last token of a whole model may be one that its config names.
        grows = bool(settings.model.new_tokens) and plan.scale.true_sizes != "all"
        model, weights = as_pretrained(
            model, folder / "model", plan.dtype != "float64", small.options.frozen_dtype, grows
        )
    else:
        small = small.changed("model", pretrained=False)
    compares_load = not (plan.scale.is_wide and issubclass(task_class(small), AnswersTask))
    if not compares_load:
        small = small.changed("moe", bias_rate=0.0, aux_loss=0.0)
    job = _job(small, model, plan, validates=plan.goes_to_the_end or plan.is_scripted or plan.dtype == "bfloat16")
    rows = VariedRows(job.rows.parts, job.rows.phases, small.train.batch, mesh.data_ranks, small.data.pack, plan.steps)
    # Only the loop also validates before its first step.
    job = replace(job, rows=rows, is_validated=not plan.goes_to_the_end)
    train = settings.train
    builds_kernels = settings.options.builds_kernels and train.device == "cpu" and train.dtype != "bfloat16"
    trial = Trial(plan, job, folder, weights, not plan.is_scripted, compares_load, builds_kernels=builds_kernels)
    return trial if plan.scale.is_wide else _with_teachers_files(trial)


def _with_teachers_files(trial: Trial) -> Trial:
    job, true = trial.job, trial.job.new_task().other_model()
    if not (isinstance(job.prepared, Setup) and true and has_weights(true)) or true.mxfp4:
        return trial
    folder, is_rounded = trial.folder / "teacher", trial.dtype != "float64"
    source, weights = as_pretrained(job.prepared.source, folder, is_rounded, stream="teacher")
    with console.capture():
        pretrained = find_weights(job.prepared.settings, source, source.build(Mesh()))
    teacher = replace(job.prepared, source=source, pretrained=pretrained)
    return replace(trial, job=replace(job, prepared=teacher), teachers_weights=weights)


def _layers_for_all_kinds(settings: Settings, source: ModelSource, mesh: MeshTable) -> int:
    def kinds(layers: int) -> int:
        small = small_source(settings, replace(source, lora=None, freeze=()), mesh, LOOP.scale._replace(layers=layers))
        assert small
        return len({*kinds_of(small.build(Mesh())).values()})

    if not is_of_family(source.config):  # its miniature has the layers that it has
        return SHALLOW
    return max(range(2, SHALLOW + 1), key=lambda layers: (kinds(layers), -layers))


def longest_row(settings: Settings, small: ModelSource) -> int:
    """That a trial has. A miniature may have a table of positions, and a user's says nothing of its size."""
    tokens = min(settings.data.seq_len, LONG_ROWS.scale.tokens)
    if is_fallback(small.config):
        return int(min(tokens, positions_of(small.build(Mesh()).inner).most))
    if is_custom(small.config):
        row = np.zeros(max(tokens, LOOP.scale.tokens) + _MOST_PADDING, np.int64)
        try:
            engine = RankEngine(small.build(Mesh()), Mesh(), Options())
            engine.evaluate([collate([[Document(row, row)]], len(row), Mesh(), None)])
        except Exception:
            return min(tokens, _SHORTEST_ROW)
    return tokens


def _job(settings: Settings, source: ModelSource, plan: Plan, validates: bool) -> Job:
    model, steps = source.build(Mesh()), plan.legs[-1].stop
    every = 2 if plan.dtype == "float64" else steps
    settings = settings.changed("train", dtype=plan.dtype, steps=steps, epochs=None, validate_every=every)
    settings = settings.changed("train", skip_spikes=plan.skip_spikes, stop_after_skips=steps + 1)
    settings = settings.changed("optim", warmup=min(settings.optim.warmup, max(2, steps // 3), steps - 1))
    if plan.dtype == "bfloat16":  # Adam's first step is a gradient's sign, which a rounding may flip
        settings = settings.changed("optim", lr=settings.optim.lr / 10)
        # So narrow that it shows if the sampler's rounding is taken for a change of the policy.
        settings = settings.changed("grpo", clip=1e-6, clip_high=1e-6) if settings.task == "grpo" else settings
    if settings.train.recompute == "auto":
        settings = settings.changed("train", block_modes=modes_in_turn(model))
    settings = settings.changed("checkpoint", every=max(1, steps // 3), copy_to="")
    if not plan.is_scripted:
        settings = settings.changed("train", patience=0).changed("checkpoint", keep=0, keep_best=False)
    # Made-up data has nothing to report.
    with (
        console.capture() if source.small else nullcontext(),
        thresholds.using(thresholds.OF_FILES if source.small else {}),
    ):
        return new_job(settings, source, model, validates)
