"""The learning rate of each step and each parameter."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase

from truemesh.errors import InputError
from truemesh.layers.model import Declared
from truemesh.state.optimizer import Group
from truemesh.train.recipe import GroupTable, OptimTable


def lr_scale(optim: OptimTable, step: int, steps: int) -> float:
    """The share of the peak rate that `step` (from 1) uses. Depends on nothing else, so a resume cannot lose it."""
    peak = max(optim.warmup or 0, 1)
    if step <= peak:
        return step / peak
    if optim.schedule == "constant":
        return 1.0
    if optim.schedule == "cosine":
        remaining = (1 + math.cos(math.pi * (step - peak) / (steps - peak))) / 2
    else:
        decay_steps = min(max(1, round(optim.decay_ratio * steps)), steps - peak)
        remaining = min(1.0, (steps - step) / decay_steps)
    return 1 - (1 - optim.final_lr_ratio) * (1 - remaining)


def assign_groups(optim: OptimTable, declared: Mapping[str, Declared]) -> dict[str, Group]:
    groups = {}
    for name, entry in declared.items():
        settings = {"lr": optim.lr, "weight_decay": optim.weight_decay if len(entry.declaration.shape) >= 2 else 0.0}
        if match := next((group for group in optim.groups if _matches(group, entry)), None):
            settings |= match.model_dump(exclude={"match"}, exclude_none=True)
        groups[name] = Group(**settings)
    return groups


def check_groups(optim: OptimTable, declared: Mapping[str, Declared]) -> None:
    for group in optim.groups:
        if not any(_matches(group, entry) for entry in declared.values()):
            raise InputError(
                f'optim.groups: "{group.match}" matches no parameter. A pattern must match a whole name, such as '
                f"{' or '.join(list(declared)[:3])}; use * for the rest."
            )


def _matches(group: GroupTable, entry: Declared) -> bool:
    """A tied parameter answers to each of its names."""
    return any(fnmatchcase(alias, group.match) for alias, _, _ in entry.holders)
