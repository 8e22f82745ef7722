"""A run's own layout beside the memory that it has here, and what would fit if that does not."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from truemesh.data.rows import Rows
from truemesh.errors import InputError, first_line
from truemesh.layers.model import Model
from truemesh.models.source import ModelSource
from truemesh.parallel.room import size_of
from truemesh.plan.estimate import Estimate, Estimator, Layout
from truemesh.plan.hardware import BUDGET_SHARE
from truemesh.plan.local import unmeasured
from truemesh.run.layout import divisors
from truemesh.run.reproducible import is_pinned_by_compiler
from truemesh.run.settings import Settings

_IN_WORDS = {"full": "in full", "selective": "selectively", "none": "not at all"}


class Need(NamedTuple):
    estimator: Estimator
    # Of the run's own layout.
    own: Estimate


def need_of(settings: Settings, source: ModelSource, model: Model, rows: Rows | None, is_engine: bool) -> Need:
    train = settings.train
    hardware = unmeasured(train.device, settings.mesh.ranks).within(train.memory_gib)
    try:
        estimator = Estimator(settings, source, model, hardware, rows, has_many_calls=is_engine)
        layout = Layout(settings.mesh, train.micro_batch, train.recompute, train.hold_weights)
        return Need(estimator, estimator.estimate(layout))
    except InputError:
        raise
    except Exception as error:  # a user's model need not run on fake tensors
        raise InputError(
            f"Its memory cannot be estimated, since the step does not run on fake tensors: {first_line(error)}"
        ) from None


def described(need: Need) -> str:
    """For the run's overview."""
    counts = Counter(mode for _, mode in need.own.block_modes)
    modes = ", ".join(f"{counts[mode]} {words}" for mode, words in _IN_WORDS.items() if counts[mode])
    return f"Memory {_beside_the_room(need)}" + f". Blocks recomputed: {modes}" * bool(modes)


def shortage(need: Need) -> str:
    """What is needed, what there is, and what would fit."""
    (estimator, own), settings = need, need.estimator.settings
    train, ranks, ways = settings.train, settings.mesh.ranks, [*_ways_to_fit(estimator, own)]
    if train.memory_gib and own.memory <= unmeasured(train.device, ranks).usable_bytes:
        ways.append(f"--train.memory-gib {_rounded_up(own.memory / BUDGET_SHARE / 2**30):g}")
    how = "Whatever is recomputed" if train.recompute == "auto" else f'With train.recompute = "{train.recompute}"'
    advice = (
        f"This would work: {', or '.join(ways)}."
        if ways
        else (
            f"No train.micro_batch or train.recompute would fit. `truemesh plan --hardware local --devices {ranks}`, "
            "with this recipe, tries other meshes, shorter rows and LoRA."
        )
    )
    return f"{how}, it needs {_beside_the_room(need)}. {advice}"


def _ways_to_fit(estimator: Estimator, own: Estimate) -> Iterator[str]:
    """Flags, each with an estimate that fits. They are put together only if none is enough alone."""
    layout, rows = own.layout, estimator.settings.micro_batches * own.layout.micro_batch
    smaller = [size for size in divisors(rows, layout.micro_batch) if layout.mesh.takes(rows // size)]
    smaller = [layout.micro_batch] if estimator.settings.train.reproducible else smaller

    def largest_that_fits(start: Layout) -> Layout | None:
        tried = [start._replace(micro_batch=size) for size in smaller]
        if not estimator.estimate(tried[0]).fits:
            return None
        return next(each for each in reversed(tried) if estimator.estimate(each).fits)

    is_pinned = is_pinned_by_compiler(estimator.settings)
    auto = layout._replace(recompute="full" if is_pinned else "auto")
    found = [each for each in (largest_that_fits(layout), auto) if each and estimator.estimate(each).fits]
    for start in (auto, auto._replace(hold_weights=is_pinned)):
        found = found or [each for each in [largest_that_fits(start)] if each]
    for each in found:
        changed = {key: new for (key, new), old in zip(each._asdict().items(), layout, strict=True) if new != old}
        yield " ".join(f"--train.{key.replace('_', '-')} {str(value).lower()}" for key, value in changed.items())


def _beside_the_room(need: Need) -> str:
    hardware = need.estimator.hardware
    room, whole = size_of(hardware.usable_bytes), size_of(hardware.memory_gib * 2**30)
    return f"about {size_of(need.own.memory)} a rank, where {whole} leave room for {room}"


def _rounded_up(number: float) -> float:
    """To three digits."""
    unit = 10 ** (math.floor(math.log10(number)) - 2)
    return math.ceil(number / unit) * unit
