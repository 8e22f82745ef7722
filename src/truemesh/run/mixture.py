"""A mixture's history: what a checkpoint keeps of it, and how a resumed run goes on from there."""

import bisect
import math
from dataclasses import replace
from typing import Any

from truemesh.checkpoint.reading import Checkpoint
from truemesh.console import note
from truemesh.data.mixture import ROUND, phases_of
from truemesh.data.rows import Rows
from truemesh.run.settings import Settings


def history(rows: Rows) -> list[Any]:
    """For a run's identity: each phase's first row, and its pairs of part and turns."""
    return [[phase.start, [*map(list, phase.turns.items())]] for phase in rows.phases]


def continued(rows: Rows, settings: Settings, checkpoint: Checkpoint, tokens: str) -> tuple[Rows, Checkpoint]:
    """The rows that the run has had, and then the recipe's. Also the checkpoint, as if it had known any new entry.

    `tokens` describes the parts, as an identity does. If one of the run's is not among them, nothing is changed.
    """
    then, unmatched = checkpoint.identity, dict(enumerate(tokens.split(" + ")))
    numbers = []
    for old in then["data"].get("data.train", "").split(" + "):
        if (number := next((number for number, new in unmatched.items() if new == old), None)) is None:
            return rows, checkpoint
        numbers.append(number)
        del unmatched[number]
    done = settings.rows_before(checkpoint.step)
    if not (saved := then.get("mixture")):
        own = [rows.phases[0].turns.get(number, 0) for number in numbers]
        saved = [[0, enumerate(_turns_of_an_older_run(then["data"]["the mixture"], own))]]
    past = [(start, {numbers[part]: n for part, n in turns}) for start, turns in saved if start < done]
    now = bisect.bisect_right(rows.phases, done, key=lambda phase: phase.start) - 1
    planned = [(max(done, phase.start), phase.turns) for phase in rows.phases[now:]]
    if then["data"]["data.train"] != tokens:
        checkpoint = replace(checkpoint, identity={**then, "data": then["data"] | {"data.train": tokens}})
    return replace(rows, phases=phases_of(past + planned)), checkpoint


def _turns_of_an_older_run(saved: str, now: list[int]) -> list[int]:
    """It saved only its shares. Those of a lopsided mixture fit turns that differ by one, so the recipe's go first."""
    shares = [float(each.rstrip("%")) / 100 for each in saved.split(", ")]
    totals = sorted(range(ROUND - len(shares), ROUND + len(shares)), key=lambda total: abs(total - ROUND))
    guesses = [now, *([max(1, round(share * total)) for share in shares] for total in totals)]
    fitting = (turns for turns in guesses if ", ".join(f"{n / max(1, sum(turns)):.4%}" for n in turns) == saved)
    return next(fitting, guesses[1])


def tell_of_changes(rows: Rows, settings: Settings, done: int) -> None:
    """Of those that are still to come."""
    for phase in rows.phases[1:]:
        step = math.ceil(phase.start / settings.train.batch) * settings.grpo.updates
        if done <= step < settings.train.steps:
            shares = (f"{phase.shares.get(number, 0):.1%} {part.corpus.name}" for number, part in enumerate(rows.parts))
            note(f"Mix    after step {step:,}: {', '.join(shares)}")
