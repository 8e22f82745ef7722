"""The trials of a recipe, one after another, up to the first difference."""

import math
import tempfile
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from truemesh.console import note
from truemesh.errors import InputError, RunError
from truemesh.launch.local import LocalRanks
from truemesh.launch.process import tune_process
from truemesh.launch.ranks import Rank, Ranks
from truemesh.models.source import ModelSource
from truemesh.run.layout import check_machine, check_memory
from truemesh.run.recipe import MeshTable, Recipe
from truemesh.run.resolving import resolve_any_batch
from truemesh.run.settings import Settings
from truemesh.verifier import gaps
from truemesh.verifier.against_transformers import fault_against_transformers, has_counterpart
from truemesh.verifier.comparison import STAGES, Finding
from truemesh.verifier.evaluating import fault_in_evaluation
from truemesh.verifier.exports import fault_in_untrained
from truemesh.verifier.meshes import USUAL_RANKS, small_meshes
from truemesh.verifier.own_data import fault_in_data, fault_in_tokenising
from truemesh.verifier.pixels import fault_in_pixels
from truemesh.verifier.probe import first_parting
from truemesh.verifier.runs import Outcome, differs_on_one_device, run_layout, run_reference
from truemesh.verifier.same_bits import run_alone, run_for_bits
from truemesh.verifier.shrink import changes, small_source
from truemesh.verifier.stopping import run_scripted
from truemesh.verifier.trials import LOOP, Kind, Trial, full_trial, small_trials
from truemesh.verifier.true_settings import fault_in_settings, fault_in_token_rows
from truemesh.verifier.true_weights import fault_in_exported_adapter, fault_in_reading
from truemesh.verifier.weight_files import fault_in_slices, is_at_hand, pretrained_models

_SHRUNK_SECONDS = 120
_NOT_THE_MESH = (
    "The mesh is not the cause: on one device, too, the recipe differs there from the plain run, which has one pass "
    "and no resume, recomputation or shortcut."
)
# What one device does in a trial, if it has a reference, and then each rank.
_RUNS: dict[Kind, tuple[Callable[[Trial], object], Callable[[Trial, Rank], Outcome | None]]] = {
    "watched": (run_reference, lambda trial, _: run_layout(trial, None, "layout")),
    "scripted": (lambda _: None, run_scripted),
    "same bits": (run_alone, run_for_bits),
}


class Verdict(NamedTuple):
    # In float64. None if the layout's run did not finish, or a tensor is missing or not finite.
    max_error: float | None
    first_difference: str | None
    shrunk: list[str]
    not_covered: list[str]
    # False for a fault that shows without a comparison of the two, and so may be one device's too.
    blames_layout: bool = True


class _Difference(NamedTuple):
    text: str
    blames_layout: bool


def _of_layout(text: str | None) -> _Difference | None:
    return _Difference(text, True) if text else None


def _by_itself(text: str | None) -> _Difference | None:
    return _Difference(text, False) if text else None


def verify(
    recipe: Recipe, full: bool = False, seconds: float | None = None, locate: bool = True, ranks: int = USUAL_RANKS
) -> Verdict:
    """A mesh of at most so many `ranks` is run as it is."""
    settings, source, model = resolve_any_batch(recipe)
    if settings.train.recompute == "auto":
        note("Blocks are recomputed in full, selectively and not at all in turn, whatever the memory")
    with tempfile.TemporaryDirectory(prefix="truemesh-verify-") as name, _Runner(seconds, locate) as runner:
        if full:
            check_machine(settings)
            check_memory(settings, model, "train")
            difference = runner.first_difference([full_trial(settings, source, Path(name))])
            return Verdict(runner.max_error, difference.text if difference else None, [], gaps.of_full_run(settings))
        meshes, lost = small_meshes(settings.mesh, ranks, partial(_fits, settings, source))
        if not meshes:
            raise InputError(
                f"No small mesh like this one fits the experts of {source.name} with small=True. Give it twelve."
            )
        runner.seconds = seconds or _SHRUNK_SECONDS * max(1, meshes[0].ranks / USUAL_RANKS)
        trials = small_trials(settings, source, meshes, Path(name))
        first = next(trials)
        shrunk = changes(settings, source, first.job.settings, first.job.source)
        note("Shrunk " + "; ".join(shrunk))
        difference = runner.first_difference([first]) or runner.first_difference(trials)
        with_files = [*filter(is_at_hand, pretrained_models(settings, source))]
        for each in with_files:
            difference = difference or _of_layout(fault_in_slices(each))
        difference = difference or _by_itself(fault_in_settings(settings, source, model))
        difference = difference or _by_itself(fault_in_token_rows(recipe, source))
        difference = difference or _by_itself(fault_in_pixels(source, settings.data.max_pixels, Path(name, "images")))
        difference = difference or _by_itself(fault_in_tokenising(first.job, Path(name, "in parts")))
        left = [runner.not_compared]
        checks: list[Callable[[], str | None]] = [partial(fault_in_reading, each) for each in with_files]
        checks += [partial(fault_in_evaluation, first), partial(fault_in_exported_adapter, first)]
        if any(each is source for each in with_files):
            checks.append(lambda: fault_in_untrained(first.last_checkpoint(), source, Path(name, "untrained")))
        if "train" in recipe.data.model_fields_set:
            checks.append(partial(fault_in_data, settings, source, Path(name, "cache")))
        for check in checks:
            try:
                difference = difference or _by_itself(check())
            except gaps.NotCovered as gap:
                left.append(str(gap))
        if difference:
            return Verdict(runner.max_error, difference.text, shrunk, [], difference.blames_layout)
        left = [*gaps.of_miniature(settings, source, first, lost), *filter(None, left)]
        return Verdict(runner.max_error, None, shrunk, left)


def _fits(settings: Settings, source: ModelSource, mesh: MeshTable) -> bool:
    small = small_source(settings, source, mesh, LOOP.scale)
    return small is not None and gaps.can_split(settings, small, mesh)


class _Runner(ExitStack):
    """Keeps the ranks for as long as the trials have the same mesh."""

    def __init__(self, seconds: float | None, locate: bool) -> None:
        super().__init__()
        self.seconds, self.locate = seconds, locate
        self.max_error: float | None = 0.0
        self.mesh: MeshTable | None = None
        # Why transformers cannot run the model, once it has failed to.
        self.not_compared = ""

    def first_difference(self, trials: Iterable[Trial]) -> _Difference | None:
        for trial in trials:
            if difference := self._run(trial):
                about = trial.plan.about
                return difference._replace(text=f"{about.capitalize()}: {difference.text}") if about else difference
        return None

    def _run(self, trial: Trial) -> _Difference | None:
        settings = trial.job.settings
        first = f"{trial.steps} steps in float64 on one device, then on the layout ({settings.mesh})"
        note(f"Running {f'again {trial.plan.about}' if trial.plan.about else first}")
        self._start(settings)
        on_one_device, on_each_rank = _RUNS[trial.plan.kind]
        try:
            if trial.has_reference:
                on_one_device(trial)
        except InputError:
            raise
        except Exception as failure:
            return _by_itself(self._failed("One device does not run.", failure))
        try:
            error, wrong, faults, _ = self._outcome(partial(on_each_rank, trial))
        except Exception as failure:
            return _of_layout(self._failed("One device runs, and the layout does not.", failure))
        if (trial.dtype == "float64" or wrong) and self.max_error is not None:
            self.max_error = max(self.max_error, error) if math.isfinite(error) else None
        if wrong:
            earliest = min(wrong, key=lambda finding: (finding.step, STAGES.index(finding.stage)))
            text = self._describe(trial, earliest)
            if settings.mesh.ranks == 1 or (self.locate and differs_on_one_device(trial, earliest)):
                return _by_itself(f"{text}\n{_NOT_THE_MESH}")
            return _of_layout(text)
        if faults:
            return _Difference(faults[0], blames_layout=trial.plan.kind == "same bits")
        return _by_itself(self._against_transformers(trial))

    def _against_transformers(self, trial: Trial) -> str | None:
        if not (trial.plan.meets_transformers and has_counterpart(trial.job.source)) or self.not_compared:
            return None
        try:
            return fault_against_transformers(trial)
        except gaps.NotCovered as gap:
            self.not_compared = str(gap)
            return None
        except Exception as failure:
            return self._failed("The layout runs, and one device does not export or run its checkpoint.", failure)

    def _failed(self, which: str, failure: Exception) -> str:
        self.max_error, is_told = None, isinstance(failure, InputError | RunError)
        return f"{which} {failure if is_told else ''.join(traceback.format_exception(failure)).rstrip()}"

    def _start(self, settings: Settings) -> None:
        """The ranks start up while one device runs."""
        if settings.mesh == self.mesh:
            return
        self.close()
        self.mesh, count, device = settings.mesh, settings.mesh.ranks, settings.train.device
        tune_process(device, 1)
        patience = timedelta(seconds=self.seconds) if self.seconds else None
        self.ranks = self.enter_context(LocalRanks(count, device, patience=patience) if count > 1 else Ranks())

    def _outcome(self, on_each_rank: Callable[[Rank], Outcome | None]) -> Outcome:
        outcome = self.ranks.first_result(on_each_rank)
        assert outcome
        return outcome

    def _describe(self, trial: Trial, first: Finding) -> str:
        text = f"At step {first.step} the first difference is in {first}, on rank {first.rank}."
        # Examples are packed to suit the mesh, so their activations cannot be compared token by token.
        # Nor can those of a reproducible run, whose ranks take turns and have empty micro-batches.
        can_probe = trial.dtype == "float64" and not (trial.job.has_examples or trial.job.settings.train.reproducible)
        if not (self.locate and can_probe and first.stage in ("loss", "gradient")):
            return text
        reference = run_reference(trial, first.step)
        _, wrong, _, ranks = self._outcome(lambda _: run_layout(trial, first.step, "probed"))
        settings = trial.job.settings
        if not wrong:
            causes = "train.compile, and without " * (settings.train.compile != "none")
            causes += "a resume, and without " * any(leg.start + 1 == first.step for leg in trial.plan.legs[1:])
            causes += "the skipping of padding and of tokens that are no target"
            return f"{text} It is gone without {causes}, if one device packs its documents as the run does."
        grads = [finding.name for finding in wrong if (finding.step, finding.stage) == (first.step, "gradient")]
        place = first_parting(reference, ranks, settings.mesh.cp, settings.mesh.tp, grads)
        return f"{text} The runs part in {place}." if place else text
