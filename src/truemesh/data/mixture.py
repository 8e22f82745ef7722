"""Which part of a mixture each row comes from. That follows from the weights, so a resume needs only their history."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

# A mixture's pattern repeats after about so many rows. Changing it changes the rows of every run on a mixture.
ROUND = 1 << 18
# So many rows of a pattern are worked out at once.
_WINDOW = 1 << 12


@dataclass(frozen=True)
class Phase:
    """From row `start` on, the parts take turns, evenly spread."""

    start: int
    # Each part's turns in a round, by its number. Of two that are due at once, the earlier here goes first.
    turns: Mapping[int, int]
    # The rows that each part gave before `start`.
    before: Mapping[int, int]

    @property
    def shares(self) -> dict[int, float]:
        return {part: turns / sum(self.turns.values()) for part, turns in self.turns.items()}

    def find(self, index: int) -> tuple[int, int]:
        """A row's part, and how many rows that has given before."""
        rounds, place = divmod(index - self.start, sum(self.turns.values()))
        first, order = _window(tuple(self.turns.values()), place // _WINDOW)
        at, turn = order[place - int(first.sum())].tolist()
        part = [*self.turns][at]
        return part, self.before.get(part, 0) + rounds * self.turns[part] + turn

    def given(self, index: int) -> Counter[int]:
        """How many of all rows before this one each part gave."""
        rounds, place = divmod(index - self.start, sum(self.turns.values()))
        first, order = _window(tuple(self.turns.values()), place // _WINDOW)
        counts = (first + np.bincount(order[: place - int(first.sum()), 0], minlength=len(first))).tolist()
        own = {part: rounds * turns + count for (part, turns), count in zip(self.turns.items(), counts, strict=True)}
        return Counter(self.before) + Counter(own)


def turns_of(weights: Sequence[float]) -> dict[int, int]:
    return {part: max(1, round(ROUND * (weight / sum(weights)))) for part, weight in enumerate(weights) if weight}


def phases_of(changes: Iterable[tuple[int, Mapping[int, int]]]) -> tuple[Phase, ...]:
    """From rising first rows, each with its turns. A change to the same shares is none, and the pattern goes on."""
    phases: list[Phase] = []
    for start, given in dict(changes).items():
        turns = {part: count // math.gcd(*given.values()) for part, count in given.items()}
        if not phases or turns != phases[-1].turns:
            phases.append(Phase(start, turns, phases[-1].given(start) if phases else {}))
    return tuple(phases)


@functools.lru_cache(maxsize=16)
def _window(turns: tuple[int, ...], number: int) -> tuple[np.ndarray, np.ndarray]:
    """A little more than that window of a round: the turns that each part had before, and [rows, 2] of part and turn.

    A part's turn k is due at (k + 0.5) / turns of the round.
    """
    counts, edges = np.array(turns), (number * _WINDOW - len(turns), (number + 1) * _WINDOW + len(turns))
    first, last = (np.ceil(counts * (edge / sum(turns)) - 0.5).astype(np.int64).clip(0, counts) for edge in edges)
    parts, own = np.repeat(np.arange(len(turns)), last - first), np.concatenate([*map(np.arange, first, last)])
    return first, np.stack([parts, own], 1)[np.argsort((own + 0.5) / counts[parts], kind="stable")]
