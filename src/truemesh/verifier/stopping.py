"""A run whose validation losses are made up, so that it is known where it stops and which checkpoints it keeps."""

from dataclasses import replace
from unittest.mock import patch

from truemesh.checkpoint.reading import saved_steps
from truemesh.console import console
from truemesh.launch.ranks import Rank
from truemesh.run.job import Job
from truemesh.run.loop import train
from truemesh.verifier import thresholds
from truemesh.verifier.runs import Outcome, in_folder, resumed
from truemesh.verifier.trials import Trial

_RULES = {"validate_every": 1, "min_improvement": 1.0, "profile": []}
_PATIENCE, _EVERY, _MOST_KEPT = 3, 2, 2
# By step. Step 4 improves on step 1 by enough, though not on step 3. Step 5 is the best, but not by enough, and so
# patience ends at step 7.
_LOSSES = (20.0, 15.0, 16.0, 14.5, 13.8, 13.2, 15.0, 14.0, 1.0, 1.0)
_BEST_SO_FAR, _RESUMED, _LAST = (1, 3, 4, 5), 6, 7


def run_scripted(trial: Trial, rank: Rank) -> Outcome:
    """On each rank, with those of train.patience, checkpoint.keep and checkpoint.keep_best that the recipe has."""
    job = in_folder(trial.job, trial, "layout")
    has_patience, kept = job.settings.train.patience > 0, min(job.settings.checkpoint.keep, _MOST_KEPT)
    settings = job.settings.changed("train", patience=_PATIENCE * has_patience, **_RULES)
    settings = settings.changed("checkpoint", every=_EVERY, keep=kept)
    mesh = job.connect()
    with (
        patch.object(Job, "connect", lambda _: mesh),
        patch.object(job.task.find(), "validate", lambda task, _: {"loss": _LOSSES[task.engine.steps_done]}),
        thresholds.using(trial.shared_thresholds),
        console.capture(),
    ):
        train(replace(job, settings=settings.changed("train", steps=_RESUMED), is_validated=False), rank)
        job = replace(job, settings=settings.changed("train", steps=len(_LOSSES) - 1 if has_patience else _LAST))
        result = train(resumed(job, _RESUMED, mesh), rank)
    mesh.disconnect()
    return Outcome(0.0, [], _faults(job, result["steps"], result.get("best", {}).get("step")) if result else [], [])


def _faults(job: Job, last: int, best: int | None) -> list[str]:
    keys, found = job.settings.checkpoint, sorted(saved_steps(job.run.checkpoints))
    bests = _BEST_SO_FAR if keys.keep_best else ()
    saved = sorted({*range(_EVERY, _LAST, _EVERY), *bests, _LAST})
    expected = sorted({*saved[-keys.keep :], *bests[-1:]})
    return [
        *[f"The run ends at step {last}, and should at step {_LAST}."] * (last != _LAST),
        *[f"It keeps the checkpoints of steps {found}, and should those of {expected}."] * (found != expected),
        *[f"It names step {best} as the best, and should step {step}." for step in bests[-1:] if step != best],
    ]
