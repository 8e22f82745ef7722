"""Steps that are not applied: those that are not finite, and spikes of the loss.

All that decides this is in `metrics.jsonl`, which a resume cuts back to its checkpoint, so no checkpoint holds it.
"""

import itertools
import math
import statistics
import string
from collections import defaultdict, deque
from collections.abc import Iterable

from truemesh.checkpoint.reading import folder_of_step
from truemesh.run.folder import Line
from truemesh.run.job import Job
from truemesh.run.recipe import TrainTable

# The steps that a spike stands out from: the most, and the fewest.
_RECENT_STEPS, _FEWEST_STEPS = 100, 20
# In a warning.
_NAMED_DOCUMENTS = 200


class Skipping:
    """Every rank has one, and gives it the same lines."""

    def __init__(self, train: TrainTable, earlier: Iterable[Line]) -> None:
        self.deviations, self.most_in_a_row = train.skip_spikes, train.stop_after_skips
        self.losses: deque[float] = deque(maxlen=_RECENT_STEPS)
        self.in_a_row, self.was_last_skipped, self.has_applied_any = 0, False, False
        for line in earlier:
            self.count(line)

    @property
    def highest_loss(self) -> float:
        """That the next step may have, and be applied."""
        if not self.deviations or len(self.losses) < _FEWEST_STEPS:
            return math.inf
        return statistics.fmean(self.losses) + self.deviations * statistics.stdev(self.losses)

    def why_skipped(self, line: Line) -> str:
        """Empty if the step was not. The engine decides the same on its device."""
        loss, norm = line["loss"], line["grad_norm"]
        if not math.isfinite(loss + norm):
            return f"its {'gradient' if math.isfinite(loss) else 'loss'} is not finite"
        if loss > (highest := self.highest_loss):
            return f"its loss of {loss:.4f} is a spike, above the {highest:.4f} that train.skip_spikes allows"
        return ""

    def count(self, line: Line) -> bool:
        """Returns whether so many in a row were skipped that the run stops."""
        self.was_last_skipped = "skipped" in line
        self.in_a_row += self.was_last_skipped
        if is_applied(line):
            self.in_a_row, self.has_applied_any = 0, True
            self.losses.append(line["loss"])
        if self.in_a_row < self.most_in_a_row:
            return False
        # Whoever resumes accepts the new level of the loss, as after a change of the mixture.
        self.in_a_row = 0
        self.losses.clear()
        return True


def is_applied(line: Line) -> bool:
    return bool(line.get("tokens")) and "skipped" not in line


def as_skipped(line: Line) -> Line:
    """JSON has no numbers that are not finite."""
    return {name: value if math.isfinite(value) else None for name, value in line.items()} | {"skipped": True}


def warning(job: Job, step: int, cause: str) -> str:
    # Of token files, each row that is named must be read.
    everywhere = (place for index in job.settings.rows_of_step(step) for place in job.rows.where(index))
    places = [*itertools.islice(everywhere, _NAMED_DOCUMENTS + 1)]
    numbers = defaultdict(list)
    for place in dict.fromkeys(places[:_NAMED_DOCUMENTS]):
        file = place.rstrip(string.digits)
        numbers[file].append(place.removeprefix(file))
    named = "; ".join(file + ", ".join(own) for file, own in numbers.items())
    if len(places) > _NAMED_DOCUMENTS:
        named += "; and more"
    return (
        f"Step {step} is skipped, since {cause}. Its rows are from {named}. "
        f"To see them, run: truemesh data {job.run.recipe} --step {step}"
    )


def why_stopped(job: Job, step: int) -> str:
    return (
        f"Stopped after {job.settings.train.stop_after_skips} skipped steps in a row, and saved step {step}. If their "
        "rows are to blame, the same command goes on after them. If the run has diverged, delete "
        f"{folder_of_step(job.run.checkpoints, step)}{', in the copy too,' * bool(job.claim)} and lower optim.lr."
    )
