"""`truemesh check`: type the step on the first and last rank of each axis, and compare what those ranks do."""

import itertools
import re
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from truemesh.check.trace import Case, Trace, trace_step
from truemesh.check.traffic import Transfer, bytes_by_axis
from truemesh.console import note
from truemesh.data.builtin import PYTHON_DOCS
from truemesh.errors import InputError
from truemesh.models.family import has_tower, is_fallback
from truemesh.models.source import ModelSource
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import task_class
from truemesh.spmd import MissingRule, ShardingError
from truemesh.spmd.checker.errors import locate
from truemesh.spmd.checker.mode import Collective

_BY_SLICING = (
    "\n  fix: Types cannot follow what depends on the rank. Make the whole tensor on every rank, and take this rank's "
    "slice with redistribute(x, axis, R, S(dim))."
)


@dataclass
class Report:
    ranks: int
    # "ok", "bug", or "unchecked" when the checker could not type the step and so knows nothing either way.
    verdict: str = "ok"
    errors: list[str] = field(default_factory=list)
    bytes: dict[str, int] = field(default_factory=dict)
    transfers: list[Transfer] = field(default_factory=list)
    trace: Trace | None = None


def check(settings: Settings, source: ModelSource, is_ours: bool = False) -> Report:
    """Code that `is_ours` has no way to learn its rank that the trace would miss."""
    report = Report(settings.mesh.ranks)
    rank, task = 0, task_class(settings)(settings)
    task.prepare(source, [])
    other_model, plainly = task.other_model(), settings.model_copy(update={"task": "lm"})
    if other_model and settings.train.recompute == "auto":  # whose choice is of the trained model's blocks
        plainly = plainly.changed("train", recompute="none")
    if other_model and (of_other := check(plainly, other_model)).errors:
        return replace(of_other, errors=[f"In {other_model.name}: {error}" for error in of_other.errors])
    if is_fallback(source.config):
        note("Check  types the step around transformers' code, which has no collective. verify runs that code too.")
    try:
        report.trace = first = trace_step(settings, source, rank)
        may_starve = settings.mesh.ep > 1 or (has_tower(source.config) and report.ranks > 1)
        # Code that never asks for its rank does the same on all. One more rank, or the starved one, shows that.
        others = _last_ranks(settings)
        for rank in others if first.rank_readers else [] if may_starve or is_ours else others[-1:]:
            other = trace_step(settings, source, rank)
            _compare_collectives(first, other)
            _compare_ops(first, other)
        if may_starve:
            rank = report.ranks - 1
            _compare_collectives(first, trace_step(settings, source, rank, Case.STARVED))
        if has_tower(source.config):
            trace_step(settings, source, rank, Case.NO_IMAGES)
        if settings.task != "lm" or any(entry.path != PYTHON_DOCS for entry in settings.data.train):
            trace_step(settings, source, rank, Case.FEW_TARGETS)
    except InputError:
        raise
    except Exception as error:
        report.verdict = (
            "bug" if isinstance(error, ShardingError) and not isinstance(error, MissingRule) else "unchecked"
        )
        text = _with_rows_in_order(str(error)) if isinstance(error, ShardingError) else _crash(error)
        report.errors = [f"{text}\n  on rank {rank}" if rank else text]
        return report
    report.transfers = first.transfers(settings)
    report.bytes = bytes_by_axis(report.transfers, first.mesh)
    return report


def check_for_any_device(settings: Settings, source: ModelSource) -> Report:
    """A recipe that names neither device nor dtype may be checked on a CPU, and then run on GPUs in bfloat16."""
    report = check(settings, source)
    if report.errors or settings.train.dtype == "bfloat16" or report.ranks == 1 or is_fallback(source.config):
        return report
    note("Check  also types the step in bfloat16, which GPUs would use. The bytes are those of float32.")
    # The first pass has shown that no code learns its rank unseen.
    narrow = check(settings.changed("train", dtype="bfloat16"), source, is_ours=True)
    return replace(narrow, errors=[f"In bfloat16: {error}" for error in narrow.errors]) if narrow.errors else report


def _with_rows_in_order(message: str) -> str:
    """The types know of equal slices, and not that the trainer gives each rank of cp two chunks of a row."""
    problem, label, fix = message.partition("fix: ")
    if "redistribute(x, mesh.cp" not in fix or "S(" not in fix:
        return message
    fix = re.sub(r"redistribute\(x, mesh\.cp(/ep)?, S\((1|dim)\), R\)", "whole_rows(x, mesh.cp)", fix)
    return (
        f"{problem}{label}{fix}\n  note: A rank of cp has two chunks of each row, so redistribute leaves tokens "
        "out of order, which only verify sees. Use whole_rows and own_tokens of truemesh.layers, or batch.positions."
    )


def _last_ranks(settings: Settings) -> list[int]:
    """The last rank of each axis, with the other axes at their first; and the last of all."""
    stride, ranks = settings.mesh.ranks, {settings.mesh.ranks - 1}
    for size in settings.mesh.sizes.values():
        stride //= size
        ranks.add((size - 1) * stride)
    return sorted(ranks - {0})


def _compare_collectives(first: Trace, other: Trace) -> None:
    def identity(sent: Collective | None) -> object:
        if sent is None:
            return None
        # The place counts too: two ranks that enter like collectives from different lines mix unrelated tensors.
        return sent.kind, sent.axis.name, sent.dtype, other.checker.starved or sent.shape, sent.site.frames[:1]

    names = [_name_of(trace) for trace in (first, other)]
    for pair in itertools.zip_longest(first.checker.collectives, other.checker.collectives):
        if identity(pair[0]) != identity(pair[1]):
            lines = ["The ranks do not enter the same collectives, so the step would hang or mix up tensors"]
            for name, sent in zip(names, pair, strict=True):
                lines += [f"  {name} is next in {_describe(sent)}", *(locate(sent.site) if sent else [])]
            lines.append("  fix: Let every rank enter every collective, if only with an empty or zero tensor.")
            raise ShardingError("\n".join(lines))


def _compare_ops(first: Trace, other: Trace) -> None:
    names = [_name_of(trace) for trace in (first, other)]
    for name, digest in first.constants.items():
        if other.constants.get(name) != digest:
            raise ShardingError(f"{name} holds other values on {names[1]} than on {names[0]}{_BY_SLICING}")
    for frame, op in dict.fromkeys([*first.checker.ops.numbers, *other.checker.ops.numbers]):
        own, theirs = (trace.checker.ops.numbers.get((frame, op), []) for trace in (first, other))
        place = f"\n    at {frame}\n       | {frame.source}"
        if len(own) != len(theirs):
            raise ShardingError(
                f"{op} runs {len(own)} times on {names[0]} and {len(theirs)} on {names[1]}{place}{_BY_SLICING}"
            )
        for numbers in zip(own, theirs, strict=True):
            if numbers[0] != numbers[1]:
                given = " and ".join(f"{each} on {name}" for each, name in zip(numbers, names, strict=True))
                raise ShardingError(f"{op} is given the numbers {given}{place}{_BY_SLICING}")


def _name_of(trace: Trace) -> str:
    mesh = trace.mesh
    places = ", ".join(f"{atom} {getattr(mesh, atom).rank}" for atom, size in mesh.sizes.items() if size > 1)
    return f"rank {mesh.rank} ({places})" + (trace.case.value and f", {trace.case.value},")


def _describe(sent: Collective | None) -> str:
    if sent is None:
        return "no collective: its step has ended"
    article = "a" if sent.kind == "reduce-scatter" else "an"
    return f"{article} {sent.kind} over {sent.axis.name} of {str(sent.dtype).removeprefix('torch.')}{list(sent.shape)}"


def _crash(error: Exception) -> str:
    """An exception in the step is no type error, but the user needs its line all the same."""
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1] / "spmd"))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    places = "".join(f"\n    at {frame.filename}:{frame.lineno}\n       | {frame.line}" for frame in frames[:-4:-1])
    return f"The step does not run on fake tensors: {type(error).__name__}: {error}{places}"
