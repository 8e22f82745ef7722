"""A pipeline schedule, played through: how long its ranks wait, and what they hold on the way."""

import functools
import re
from collections import deque
from typing import NamedTuple

import numpy as np

from truemesh._torch import pipelining as torch_pipelining
from truemesh.parallel.schedules import SCHEDULE_CLASSES
from truemesh.parallel.stage_ranks import ranks_of_stages

FORWARD, BACKWARD, WEIGHTS_BACKWARD = range(3)
# The counts that a moment has of each of its rank's stages.
IN_FLIGHT, PUT_OFF, HAS_GRADIENTS, FORWARDS_LEFT, BACKWARDS_LEFT = range(5)
# With this many micro-batches a rank, every schedule has reached its steady state.
_STEADY = 3


class Action(NamedTuple):
    stage: int
    # F, B, or the two halves of a split backward: I for the input's gradient and W for the weights'.
    letter: str
    micro_batch: int


class Order(NamedTuple):
    # How long a rank waits in a step if the stages are even, in micro-batches of one stage.
    waiting: float
    # The moments at which a rank's memory may peak: its stages and their counts, and the stage and work that start.
    stages: np.ndarray
    counts: np.ndarray
    active: np.ndarray
    work: np.ndarray


def order_of(schedule: str, ranks: int, micro_batches: int, splits: bool) -> Order:
    repeats = schedule != "gpipe" and not (schedule == "interleaved" and micro_batches % ranks)
    played = min(micro_batches, _STEADY * ranks) if repeats else micro_batches
    return _played(schedule, ranks, played, splits)


@functools.cache
def _played(schedule: str, ranks: int, micro_batches: int, splits: bool) -> Order:
    actions, of_stages = _actions(schedule, ranks, micro_batches), ranks_of_stages(schedule, ranks)
    actions = [[whole for action in own if (whole := _as_it_runs(action, splits))] for own in actions]
    moments = []
    for rank, own in enumerate(actions):
        stages = [stage for stage, each in enumerate(of_stages) if each == rank]
        moments += [(stages, *moment) for moment in _moments(own, stages, micro_batches)]
    waiting = _duration(actions, len(of_stages)) - micro_batches * len(of_stages) / ranks
    return Order(waiting, *map(np.array, zip(*moments, strict=True)))


def _actions(schedule: str, ranks: int, micro_batches: int) -> list[list[Action]]:
    if schedule not in ("gpipe", "1f1b"):
        listed = torch_pipelining.schedule_actions(SCHEDULE_CLASSES[schedule], ranks, micro_batches)
        found = (re.findall(r"(\d+)([FBIW])(\d+)", text) for text in listed)
        return [[Action(int(stage), letter, int(number)) for stage, letter, number in own] for own in found]
    actions = []
    for rank in range(ranks):
        ahead = micro_batches if schedule == "gpipe" else ranks - 1 - rank
        turns = [(number, "F", number) for number in range(micro_batches)]
        turns += [(number + ahead + 0.5, "B", number) for number in range(micro_batches)]  # type: ignore[misc]
        actions.append([Action(rank, letter, number) for _, letter, number in sorted(turns)])
    return actions


def _as_it_runs(action: Action, splits: bool) -> Action | None:
    """The first stage has no input, and leaves all to W. Other stages that cannot split do all in I."""
    if action.letter in "FB" or (splits and action.stage):
        return action
    return action._replace(letter="B") if (action.letter == "W") == (action.stage == 0) else None


def _duration(actions: list[list[Action]], stages: int) -> float:
    """A forward, and each half of a backward, is a third of a micro-batch."""
    queues, clocks = [deque(own) for own in actions], [0] * len(actions)
    ready: dict[tuple[int, bool, int], int] = {}
    while any(queues):
        left = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue:
                stage, letter, number = queue[0]
                is_forward = letter == "F"
                sender = stage - 1 if is_forward else stage + 1
                arrives = ready.get((sender, is_forward, number)) if 0 <= sender < stages and letter != "W" else 0
                if arrives is None:
                    break
                clocks[rank] = max(clocks[rank], arrives) + (2 if letter == "B" else 1)
                ready.setdefault((stage, is_forward, number), clocks[rank])
                queue.popleft()
        if left == sum(map(len, queues)):
            raise RuntimeError("The schedule's ranks wait for each other.")
    return max(clocks) / 3


def _moments(actions: list[Action], stages: list[int], micro_batches: int) -> list[tuple[list[list[int]], int, int]]:
    """Of those that differ only in how much of the step is left, the last."""
    counts = {stage: [0, 0, 0, micro_batches, micro_batches] for stage in stages}
    moments = {}
    for stage, letter, _ in actions:
        work, own = {"F": FORWARD, "W": WEIGHTS_BACKWARD}.get(letter, BACKWARD), counts[stage]
        now = [list(each) for each in counts.values()]
        moments[stage, work, *(tuple(each[:FORWARDS_LEFT]) for each in now)] = now, stage, work
        own[IN_FLIGHT] += {"F": 1, "I": 0}.get(letter, -1)
        own[PUT_OFF] += {"I": 1, "W": -1}.get(letter, 0)
        own[HAS_GRADIENTS] |= letter in "BW"
        own[FORWARDS_LEFT] -= letter == "F"
        own[BACKWARDS_LEFT] -= letter in "BI"
    return list(moments.values())
