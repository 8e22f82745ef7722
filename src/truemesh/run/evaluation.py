"""The mean loss and the token accuracy over a set of rows, for `truemesh eval` and for validation in training."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from truemesh.batch import Batch
from truemesh.data.rows import Rows
from truemesh.engine import RankEngine, Scores
from truemesh.errors import RunError, SharedRunError
from truemesh.launch.ranks import Rank
from truemesh.parallel.ranks import from_any_rank
from truemesh.run.job import Job
from truemesh.run.reports.progress import counting, headline_figures
from truemesh.spmd import Mesh

# Asking all ranks whether to stop drains a pipeline.
_MICRO_BATCHES_BETWEEN_POLLS = 8
T = TypeVar("T")


class NotFinite(SharedRunError):
    """Of a validation's loss."""


class Unreadable(SharedRunError):
    """Of a validation's rows."""


def evaluate(job: Job, rank: Rank) -> dict[str, Any]:
    task = job.new_task()
    task.start(job, job.build_engine(job.connect(), trains=False), lambda: None)
    return task.validate(job.rows) | {"step": job.steps_done}


def mean_loss(
    job: Job,
    rows: Rows,
    engine: RankEngine,
    poll: Callable[[], object],
    completed: Callable[[list[Batch]], Sequence[Batch]] = list,
) -> dict[str, Any]:
    """Of all the rows, and under "sources", of each part's. All ranks call `poll` now and then."""
    parts = (_micro_batches(job, Rows.of(part), engine.mesh, poll) for part in rows.parts)
    scores = [engine.evaluate(batch for batches in part for batch in completed(batches)) for part in parts]
    return _means(Scores(*map(sum, zip(*scores, strict=True)))) | _by_source(rows, [*map(_means, scores)])


def of_each_source(rows: Rows, measure: Callable[[Rows], dict[str, Any]]) -> dict[str, Any]:
    """As `mean_loss`, from each part's means. Each counts as much as it has "examples"."""
    parts = [measure(Rows.of(part)) for part in rows.parts]
    counts = {key: sum(part[key] for part in parts) for key in ("examples", "tokens")}
    keys = [key for key in parts[0] if all(key in part for part in parts)]
    means = {key: sum(part[key] * (part["examples"] / counts["examples"]) for part in parts) for key in keys}
    return means | counts | _by_source(rows, parts)


def in_batches(
    rows: Rows, size: int, read: Callable[[range], T], mesh: Mesh, poll: Callable[[], object], between_polls: int = 1
) -> Iterator[T]:
    """What `read` makes of the indices of each `size` rows. If one rank cannot read its own, all raise Unreadable."""
    for start in counting(range(0, len(rows), size * between_polls), "Evaluating", shown=mesh.rank == 0):
        poll()
        indices, batches, fault = range(len(rows))[start:][: size * between_polls], [], None
        try:
            batches = [read(indices[at:][:size]) for at in range(0, len(indices), size)]
        except (RunError, OSError) as error:
            fault = str(error)
        if fault := from_any_rank(fault, mesh):
            raise Unreadable(fault)
        yield from batches


def _micro_batches(job: Job, rows: Rows, mesh: Mesh, poll: Callable[[], object]) -> Iterator[list[Batch]]:
    train = job.settings.train
    # The rows that are taken together decide each other's padding.
    batch = train.batch if train.reproducible else train.micro_batch * mesh.dp.size
    read = partial(job.share_of, rows, batch=batch, mesh=mesh)
    return in_batches(rows, batch, read, mesh, poll, _MICRO_BATCHES_BETWEEN_POLLS)


def _means(scores: Scores) -> dict[str, Any]:
    accuracy = {"accuracy": scores.hits / scores.ranked} if scores.ranked else {}
    return {"loss": scores.loss / scores.targets, "tokens": scores.targets, **accuracy}


def _by_source(rows: Rows, means: list[dict[str, Any]]) -> dict[str, Any]:
    sources = [{"name": part.corpus.name, **own} for part, own in zip(rows.parts, means, strict=True)]
    if bad := next((source for source in sources if not math.isfinite(source["loss"])), None):
        raise NotFinite(
            f"The validation loss is {bad['loss']}: the model's weights or activations are not finite on {bad['name']}."
        )
    return {"sources": sources}


def figures_of(means: Mapping[str, Any]) -> str:
    """For a person to read."""
    return f"loss {means['loss']:.4f}" + headline_figures(means)


def source_lines(means: Mapping[str, Any]) -> list[str]:
    """None, unless there are several sources."""
    sources = means.get("sources", ())
    return [f"  {figures_of(source)}  {source['name']}" for source in sources] if len(sources) > 1 else []
