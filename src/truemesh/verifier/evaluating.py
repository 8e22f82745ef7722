"""`truemesh eval` of a trial's run. It chooses its checkpoint, its rows and its reference by itself."""

import math
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

from truemesh.console import console
from truemesh.launch.ranks import Rank
from truemesh.run import eval_job
from truemesh.run.evaluation import evaluate
from truemesh.run.folder import read_lines
from truemesh.spmd import Mesh
from truemesh.verifier.comparison import TOLERANCES, numbers_in
from truemesh.verifier.runs import as_both_runs_are, in_folder
from truemesh.verifier.trials import Trial

_LIMIT = TOLERANCES["float64"].limit


def fault_in_evaluation(trial: Trial) -> str | None:
    """Once the layout has run. On one device it gives the figures of the run's last validation."""
    if not (job := in_folder(trial.job, trial, "layout")).validation:
        return None
    settings = job.settings.on_one_device().changed("train", compile="none")
    resolved = settings, job.source, job.source.build(Mesh())
    with (
        # No name leads to a miniature.
        patch.multiple(eval_job, resolve=lambda _: resolved, _as_saved=lambda recipe, _: recipe),
        as_both_runs_are(trial),
        console.capture(),
        ExitStack() as held,
    ):
        chosen = eval_job.prepare_evaluation(settings, held, job.run.path)
        found = numbers_in(evaluate(replace(chosen, prepared=job.prepared), Rank()), "")
    logged = numbers_in(read_lines(job.run.validation)[-1], "")
    for name in filter(found.__contains__, logged):
        own, then = float(found[name].values), float(logged[name].values)
        if not math.isclose(own, then, rel_tol=_LIMIT, abs_tol=_LIMIT):
            return f"`eval` gives the run's{name} as {own:.10g}, and its last validation gave {then:.10g}."
    return None
