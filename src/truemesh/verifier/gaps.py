"""What the real run does and `verify` did not."""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

from truemesh.check.trace import trace_step
from truemesh.console import console
from truemesh.devices import memory_of_a_rank
from truemesh.layers.model import Model
from truemesh.models.custom import is_custom
from truemesh.models.family import is_fallback
from truemesh.models.source import ModelSource
from truemesh.run.recipe import MeshTable
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import task_class
from truemesh.spmd.checker.errors import ShardingError
from truemesh.spmd.checker.mode import Checker
from truemesh.verifier import thresholds
from truemesh.verifier.trials import Trial, longest_row
from truemesh.verifier.weight_files import is_at_hand, pretrained_models

_OURS = Path(__file__).parents[1]
# What types the step is no part of it.
_NOT_RUN = tuple(str(_OURS / name) for name in ("check", "spmd/checker", "verifier", "run/recipe.py"))
_SHOWN_LINES = 8
# A file, and a line of it with the line that ran before.
Branch = tuple[str, int, int]


class NotCovered(Exception):
    """What cannot be checked here, and why."""


# Of a check that goes on past what it cannot cover.
FaultOrGap = str | NotCovered


def of_full_run(settings: Settings) -> list[str]:
    return [
        *[f"{settings.train.dtype}, and so its sums"] * (settings.train.dtype != "float64"),
        *["validation"] * bool(settings.data.validation or settings.data.hold_out),
    ]


def of_miniature(settings: Settings, source: ModelSource, first: Trial, lost_traits: list[str]) -> list[str]:
    train, mesh, gaps = settings.train, settings.mesh, []
    if first.job.settings.mesh != mesh:
        lost = f", and with it that {', '.join(lost_traits)}" if lost_traits else ""
        way = f"--ranks {mesh.ranks} runs it here, in about {mesh.ranks / 4:.0f} GiB"
        gaps.append(f"the true mesh ({mesh}){lost}" + (f". {way}" if _fits_this_machine(mesh) else ""))
    if train.device != "cpu":
        gaps.append("the GPU's kernels and collectives")
    if settings.options.has_inductor:
        gaps.append("the code that inductor makes: the graphs were traced, and run op by op")
    if settings.data.seq_len > (longest := longest_row(settings, first.job.source)):
        gaps.append(f"tokens past the first {longest} of a row")
    for each in pretrained_models(settings, source):
        if not is_at_hand(each):
            gaps.append(f"reading the files of {each.name}, which were not downloaded")
        if each.mxfp4:
            gaps.append(f"loading the MXFP4 files of {each.name} onto the ranks: its miniature's weights were drawn")
    return gaps + _code_left_out(settings, source, first)


def can_split(settings: Settings, small: ModelSource, mesh: MeshTable) -> bool:
    """A user's miniature has sizes of its own, which a wide tp may not divide."""
    if not (is_custom(small.config) and mesh.tp > 2):
        return True
    try:
        trace_step(settings.model_copy(update={"mesh": mesh}), small, rank=0)
    except ShardingError:
        return True
    except Exception:
        return False
    return True


def _fits_this_machine(mesh: MeshTable) -> bool:
    return memory_of_a_rank("cpu", mesh.ranks) >= 2**30 / 2


def _code_left_out(settings: Settings, source: ModelSource, first: Trial) -> list[str]:
    """Both steps are traced on fake tensors, as `check` does it. Kernels do not run on those."""
    if is_fallback(source.config):
        return ["any code of transformers' model that only the true size reaches, which is not looked for"]
    small = first.job.settings.changed("train", dtype=settings.train.dtype)
    if task_class(settings)(settings).other_model():  # which a trace takes at its true size
        settings, small = (each.model_copy(update={"task": "lm"}) for each in (settings, small))
    try:
        # First, so that what runs only once in a process is the miniature's.
        seen = _branches(lambda: trace_step(small, first.job.source, rank=0), thresholds.SOME)
        left = _branches(lambda: trace_step(settings.changed("train", device="cpu"), source, rank=0), {}) - seen
        for scaled in (thresholds.TRUE, thresholds.MOST):
            left -= _branches(lambda: trace_step(small, first.job.source, rank=0), scaled) if left else left
    except Exception:
        return ["any code that only the true size reaches: the step could not be traced, and `truemesh check` says why"]
    lines = [f"{_short(file)}:{line}" for file, line in sorted({(file, line) for file, _, line in left})]
    more = f" and {len(lines) - _SHOWN_LINES} more" if len(lines) > _SHOWN_LINES else ""
    return [f"code that only the true size reaches: {', '.join(lines[:_SHOWN_LINES])}{more}"] if lines else []


def _libraries() -> tuple[str, ...]:
    """Wherever pip has put them: a cluster's packages often lie in several folders."""
    installed = [f"{folder}{os.sep}" for folder in map(Path, sys.path) if any(folder.glob("*.dist-info"))]
    return *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *torch.__path__, *installed, "<"


def _branches(work: Callable[[], object], scaled: thresholds.Thresholds) -> set[Branch]:
    with thresholds.using(scaled), console.capture(), _tracing() as found:
        work()
    return found


@contextmanager
def _tracing() -> Iterator[set[Branch]]:
    """Of truemesh and of the user's own code, in this thread."""
    found: set[Branch] = set()
    is_watched: dict[str, bool] = {}
    libraries = _libraries()

    def on_call(frame: FrameType, *_: Any) -> Any:
        if (file := frame.f_code.co_filename) not in is_watched:
            is_ours = file.startswith(str(_OURS))
            is_watched[file] = not file.startswith(_NOT_RUN) if is_ours else not file.startswith(libraries)
        # A trace takes out the blocks that repeat.
        if not is_watched[file] or frame.f_code is Model.remove_unit.__code__:
            return None
        last = [0]

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            if event == "line":
                found.add((file, last[0], frame.f_lineno))
                last[0] = frame.f_lineno
            return on_line

        return on_line

    def untraced(*arguments: Any, dispatch: Callable[..., Any] = Checker.__torch_dispatch__) -> Any:
        """Most of the time goes in typing each op."""
        with _traced_by(None):
            return dispatch(*arguments)

    with patch.object(Checker, "__torch_dispatch__", untraced), _traced_by(on_call):
        yield found


@contextmanager
def _traced_by(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


def _short(file: str) -> str:
    for root in (_OURS.parent, Path.cwd()):
        with suppress(ValueError):
            return str(Path(file).relative_to(root))
    return file
