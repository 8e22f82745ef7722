"""Finding the best layouts. Traces take time, so on a large cluster the search moves from good meshes to their like."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from truemesh.errors import InputError, RunError
from truemesh.models.family import text_of
from truemesh.parallel.options import RECOMPUTE_MODES
from truemesh.plan.estimate import Estimate, Layout
from truemesh.plan.meshes import SCHEDULES, Meshes, Split
from truemesh.plan.question import Question
from truemesh.run.recipe import MeshTable
from truemesh.run.reproducible import COMPILED_MODES, is_pinned_by_compiler, why_no_mesh
from truemesh.run.resolving import can_hold

# In traced ops: under a minute on a laptop. Up to so many devices, twice that usually reaches every mesh.
BUDGET, _FEW_DEVICES = 60_000, 8
# A larger micro-batch that gains less is not worth its memory.
_WORTHWHILE = 1.01
# Of meshes that differ only in their schedule.
_EstimatesOf = Callable[[list[MeshTable]], list[Estimate]]


class Found(NamedTuple):
    # Best first.
    estimates: list[Estimate]
    # The choices of tp, cp and ep: how many there are, and how many were tried.
    splits: int
    tried: int
    # Of the meshes on which the model does not run.
    failures: dict[str, Exception]


class Search:
    def __init__(self, question: Question) -> None:
        self.question, self.pins, self.estimator = question, question.pins, question.estimator()
        others = self.estimator.others
        traced = [self.estimator.traces, *([others.frozen] if others.has_teacher else [])]
        models = [(text_of(each.source.config), each.model) for each in traced]
        self.meshes = Meshes(self.estimator.settings, models, question.devices, self.pins)
        self.recomputes = [self.pins["train.recompute"]] if "train.recompute" in self.pins else RECOMPUTE_MODES
        if is_pinned_by_compiler(self.estimator.settings):
            self.recomputes = [mode for mode in self.recomputes if mode in COMPILED_MODES] or ["full"]
        self.failures: dict[str, Exception] = {}

    def ranked(self, on_progress: Callable[[float], None]) -> Found:
        """The best layout of each mesh, and the one that the recipe's own keys make of it."""
        if not self.meshes.splits:
            raise InputError(self._why_no_mesh())
        found, tried, budget = [], 0, BUDGET * (1 if self.question.devices > _FEW_DEVICES else 2)
        for tried, estimates in enumerate(self._explored(self._listed, budget), 1):
            found += estimates
            on_progress(max(tried / len(self.meshes.splits), self.estimator.work / budget))
        if not found:
            error = next(iter(self.failures.values()))
            problem = f"{type(error).__name__}: {error}"
            raise RunError(f"The step does not run on fake tensors: {problem}\n`truemesh check` shows where.")
        return Found(sorted(found, key=lambda each: each.rank), len(self.meshes.splits), tried, self.failures)

    def first_that_fits(self, budget: int) -> Estimate | None:
        return next((each for found in self._explored(self._frugal, budget) for each in found if each.fits), None)

    def own_layout(self) -> Layout | None:
        """The recipe's, as `train` would run it, if that is on as many devices."""
        mesh = self.question.recipe.mesh
        return self._as_in_recipe(mesh) if mesh.ranks == self.question.devices else None

    def _explored(self, estimates_of: _EstimatesOf, budget: float) -> Iterator[list[Estimate]]:
        """What each split gives. The next is always one beside the best so far."""
        left, ranks, seeds = list(self.meshes.splits), dict[Split, tuple[float, ...]](), self._seeds()
        while left and (self.estimator.work < budget or not ranks):
            beside = (other for split in sorted(ranks, key=ranks.__getitem__) for other in self._neighbours(split))
            split = next(each for choices in (seeds, beside, left) for each in choices if each in left)
            left.remove(split)
            estimates = [*self._of_split(split, estimates_of)]
            if estimates:
                ranks[split] = min(each.rank for each in estimates)
            yield estimates

    def _of_split(self, split: Split, estimates_of: _EstimatesOf) -> Iterator[Estimate]:
        for pp, same_depth in itertools.groupby(self.meshes.of(split), lambda meshes: meshes[0].pp):
            for meshes in same_depth:
                try:
                    yield from estimates_of(meshes)
                except Exception as error:  # a user's model need not run on every axis
                    self.failures[str(meshes[0])] = error
                    if pp == 1:
                        return
                    break

    def _seeds(self) -> list[Split]:
        """Those nearest to the usual layouts: without tp or with a host's, and with a host's experts or all apart."""
        host, own, splits = self.question.hardware.devices_per_host, self.question.recipe.mesh, self.meshes.splits
        wanted = [Split(tp, 1, ep) for tp in (1, host) for ep in (host, self.question.devices)]
        wanted += [Split(own.tp, own.cp, own.ep)] * (own.ranks == self.question.devices)

        def nearest(to: Split) -> Split:
            return min(splits, key=lambda split: sum(max(a / b, b / a) for a, b in zip(split, to, strict=True)))

        return [nearest(split) for split in wanted[-1:] + wanted] if splits else []

    def _neighbours(self, split: Split) -> Iterator[Split]:
        for axis in ("ep", "tp", "cp"):
            line = [each for each in self.meshes.splits if each._replace(**{axis: getattr(split, axis)}) == split]
            at = line.index(split)
            yield from line[max(0, at - 1) : at + 2]

    def _listed(self, meshes: list[MeshTable]) -> list[Estimate]:
        estimate, own_mesh = self.estimator.estimate, self.question.recipe.mesh
        frugal = self._most_frugal(meshes[0])
        if self.estimator.least_memory(frugal) > self.question.hardware.usable_bytes:
            best = estimate(frugal)
        else:
            tried = [each for mesh in meshes for holds in self._holds(mesh) for each in self._climbed(mesh, holds)]
            tried += self._in_one_pass(meshes[0], tried)
            best = min(tried, key=lambda each: each.rank)
        own: list[Layout | None] = [self.own_layout() if own_mesh.layout == meshes[0].layout else None]
        if self.question.recipe.train.model_fields_set & {"micro_batch", "recompute"} and not own[0]:
            own.append(self._as_in_recipe(best.layout.mesh))
        return [best, *(estimate(layout) for layout in own if layout and layout != best.layout)]

    def _frugal(self, meshes: list[MeshTable]) -> list[Estimate]:
        layout = self._most_frugal(meshes[0])
        if self.estimator.least_memory(layout) > self.question.hardware.usable_bytes:
            return []
        tried = [self.estimator.estimate(layout)]
        return tried + self._in_one_pass(meshes[0], tried)

    def _most_frugal(self, mesh: MeshTable) -> Layout:
        return Layout(mesh, self.meshes.micro_batches(mesh)[0], self.recomputes[-1], self._holds(mesh)[0])

    def _climbed(self, mesh: MeshTable, holds: bool) -> Iterator[Estimate]:
        """Micro-batches of rising size, with more recomputation wherever the next does not fit."""
        sizes, recomputes, last = _spaced(self.meshes.micro_batches(mesh)), [*self.recomputes], None
        while sizes and recomputes:
            estimate = self.estimator.estimate(Layout(mesh, sizes[0], recomputes[0], holds))
            if estimate.fits and last and estimate.tokens_per_s < last.tokens_per_s * _WORTHWHILE:
                return
            yield estimate
            (sizes if estimate.fits else recomputes).pop(0)
            last = estimate if estimate.fits else last

    def _in_one_pass(self, mesh: MeshTable, tried: list[Estimate]) -> list[Estimate]:
        """With no earlier micro-batch's gradients to keep, the largest may fit where a smaller one does not."""
        rows, estimates = self.estimator.settings.train.batch // mesh.data_ranks, list[Estimate]()
        limit = self.question.hardware.usable_bytes
        might_help = any(0 < each.memory - limit < each.parts_by_name["gradients"] for each in tried)
        if mesh.pp == 1 and might_help and rows in self.meshes.micro_batches(mesh):
            for recompute in reversed(self.recomputes):
                estimates.append(self.estimator.estimate(Layout(mesh, rows, recompute, self._holds(mesh)[0])))
                if not estimates[-1].fits:
                    break
        return estimates

    def _holds(self, mesh: MeshTable) -> list[bool]:
        if is_pinned_by_compiler(self.estimator.settings):
            return [True]
        if "train.hold_weights" in self.pins:
            return [self.pins["train.hold_weights"]]
        return [False, True] if can_hold(self.estimator.settings.model_copy(update={"mesh": mesh})) else [False]

    def _as_in_recipe(self, mesh: MeshTable) -> Layout | None:
        given, settings = self.question.recipe.train, self.estimator.settings.model_copy(update={"mesh": mesh})
        size = given.micro_batch or self.estimator.default_micro_batch(settings)
        if settings.train.reproducible:
            size = settings.train.micro_batch
            if why_no_mesh(settings, mesh, self.estimator.model):
                return None
        elif settings.train.batch % mesh.data_ranks or size not in self.meshes.micro_batches(mesh):
            return None
        if mesh.pp == 1:  # its schedule is of no account
            mesh = mesh.model_copy(update={"schedule": self.pins.get("mesh.schedule", SCHEDULES[0])})
        layout = Layout(mesh, size, given.recompute, bool(given.hold_weights))
        if given.hold_weights is None:
            return layout._replace(hold_weights=self.estimator.would_hold(layout))
        return layout

    def _why_no_mesh(self) -> str:
        question, batch = self.question, self.estimator.settings.train.batch
        pins = "".join(f", {key} = {value}" for key, value in self.pins.items())
        problem = f"No mesh of {question.devices} devices runs this model with train.batch = {batch}{pins}."
        if self.pins.get("mesh.ep", 1) > 1 and not self.estimator.model.expert_multiple:
            return f"{problem} The model has no experts: leave --mesh.ep out."
        if self.estimator.settings.train.reproducible:
            sizes = {key.removeprefix("mesh."): size for key, size in self.pins.items() if key.startswith("mesh.")}
            if reason := why_no_mesh(self.estimator.settings, MeshTable(**sizes), self.estimator.model):
                return f"train.reproducible does not cover {reason}"
        unit = question.devices * self.pins.get("train.micro_batch", 1)
        for larger in (-(-batch // unit) * unit, -(-batch // unit) * unit * 2):
            if Search(question.changed("train", batch=larger)).meshes.splits:
                return f"{problem} This would work: --train.batch {larger}."
        return (
            f"{problem} The sizes of pp, dp_replicate, dp_shard, cp and tp must multiply to --devices, tp cannot be "
            "above the attention heads, and ep must divide both the experts and dp_shard * cp * tp. Leave a flag out."
            + " The layout must suit the teacher too."
            * self.estimator.others.has_teacher
        )


def _spaced(sizes: list[int]) -> list[int]:
    """Each at least twice the one before, and the last."""
    kept = sizes[:1]
    for size in sizes[1:]:
        kept += [size] * (size >= 2 * kept[-1] or size == sizes[-1])
    return kept
