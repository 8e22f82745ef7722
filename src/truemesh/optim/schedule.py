"""The learning rate of each step."""

import math
from typing import NamedTuple


class LrSchedule(NamedTuple):
    kind: str
    warmup: int
    steps: int
    final_ratio: float
    decay_ratio: float

    def scale(self, step: int) -> float:
        """The share of the peak rate that `step` (from 1) uses. Past the last step, it stays as it was there."""
        peak = max(self.warmup, 1)
        step = min(step, max(self.steps, peak))
        if step <= peak:
            return step / peak
        if self.kind == "constant":
            return 1.0
        if self.kind == "cosine":
            remaining = (1 + math.cos(math.pi * (step - peak) / (self.steps - peak))) / 2
        elif self.kind == "linear":
            remaining = (self.steps - step) / (self.steps - peak)
        else:
            decay_steps = min(max(1, round(self.decay_ratio * self.steps)), self.steps - peak)
            remaining = min(1.0, (self.steps - step) / decay_steps)
        return 1 - (1 - self.final_ratio) * (1 - remaining)
