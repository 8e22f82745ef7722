"""`truemesh.train`, and the way from a recipe to work on its ranks, which the commands share."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from truemesh.api.process import as_a_fresh_process, callers, files_as_input, own_ranks
from truemesh.check.before_training import check_before_training
from truemesh.checkpoint.index import DamagedCheckpoint
from truemesh.checkpoint.reading import falling_back
from truemesh.errors import InputError
from truemesh.launch.ranks import Answer, Rank, no_answer
from truemesh.plan.gate import fit_to_memory
from truemesh.run import loop
from truemesh.run.job import Job, prepare_training
from truemesh.run.preparing import with_every_host
from truemesh.run.recipe import Recipe
from truemesh.run.recipe_file import dotted_keys, open_recipe
from truemesh.run.reports.trackers import check_reports, reporting
from truemesh.run.stopping import check_stopping

Metrics = dict[str, Any]


def train(
    recipe: str | os.PathLike[str] | None = None, *, on_step: Callable[[Metrics], Any] | None = None, **tables: Any
) -> dict[str, Any]:
    """The `train` command. Returns its JSON object.

    Each keyword is a key or a table of the recipe, and wins over the file. `on_step` is called in this process with
    each step's line of metrics.jsonl, and may return True to save and stop.
    """
    if not (on_step is None or callable(on_step)):
        raise InputError(f"on_step must be a function of a step's metrics, not a {type(on_step).__name__}.")
    with as_a_fresh_process():
        return run_training(open_recipe(recipe, dotted_keys(tables), or_demo=True), on_step)


def run_training(recipe: Recipe, on_step: Callable[[Metrics], Any] | None = None) -> dict[str, Any]:
    failures: list[Exception] = []

    def wants_end(metrics: Metrics) -> bool:
        try:
            answer = on_step and on_step(metrics)
        except Exception as error:  # the run is saved first
            failures.append(error)
            return True
        # Not just any true value: a lambda that logs returns what `write` does.
        return (answer.tolist() if isinstance(answer, Tensor | np.generic) else answer) is True

    def prepare(damaged: Sequence[DamagedCheckpoint], recipe: Recipe, held: ExitStack) -> Job:
        check_reports(recipe)
        check_stopping(recipe)
        job = prepare_training(recipe, held, check_before_training, fit_to_memory, damaged)
        held.enter_context(reporting(job.settings, job.run, job.steps_done))
        return job

    work = partial(loop.train, tells_caller=on_step is not None)
    result = falling_back(lambda damaged: on_ranks(recipe, partial(prepare, damaged), work, wants_end))
    if failures:
        raise failures[0]
    return result


def on_ranks(
    recipe: Recipe,
    prepare: Callable[[Recipe, ExitStack], Job],
    work: Callable[[Job, Rank], Any],
    answer: Answer = no_answer,
) -> Any:
    """One process prepares the job, and every rank works on it. Returns the first's result."""
    with ExitStack() as held:
        ranks = held.enter_context(callers(recipe))
        start = own_ranks(recipe, held, "truemesh.run.loop")
        with with_every_host(ranks):
            job = ranks.once(files_as_input()(partial(prepare, recipe, held)))
        if started := start():
            ranks = held.enter_context(started)
            held.enter_context(started.passing_on_signals())
        return ranks.first_result(partial(work, job), answer)
