"""The mean loss and the token accuracy over a set of rows, for `truemesh eval` and for validation in training."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from truemesh.batch import Batch
from truemesh.data.rows import Rows
from truemesh.engine import RankEngine, Scores
from truemesh.errors import SharedRunError
from truemesh.launch.ranks import Rank
from truemesh.run.job import Job
from truemesh.run.reports.progress import counting
from truemesh.spmd import Mesh

# Asking all ranks whether to stop drains a pipeline.
_MICRO_BATCHES_BETWEEN_POLLS = 8


def evaluate(job: Job, rank: Rank) -> dict[str, Any]:
    engine = job.build_engine(job.connect(), trains=False)
    return mean_loss(job, job.rows, engine, lambda: None) | {"step": job.steps_done}


def mean_loss(job: Job, rows: Rows, engine: RankEngine, poll: Callable[[], object]) -> dict[str, Any]:
    """Of all the rows, and under "sources", of each part's. All ranks call `poll` now and then."""
    scores = [engine.evaluate(_micro_batches(job, Rows.of(part), engine.mesh, poll)) for part in rows.parts]
    sources = [{"name": part.corpus.name, **_means(own)} for part, own in zip(rows.parts, scores, strict=True)]
    return _means(Scores(*map(sum, zip(*scores, strict=True)))) | {"sources": sources}


def _micro_batches(job: Job, rows: Rows, mesh: Mesh, poll: Callable[[], object]) -> Iterator[Batch]:
    indices, batch = range(len(rows)), job.settings.train.micro_batch * mesh.dp.size
    for start in counting(indices[::batch], "Evaluating", shown=mesh.rank == 0):
        if start // batch % _MICRO_BATCHES_BETWEEN_POLLS == 0:
            poll()
        yield from job.share_of(rows, indices[start : start + batch], batch, mesh)


def _means(scores: Scores) -> dict[str, Any]:
    if not math.isfinite(loss := scores.loss / scores.targets):
        raise SharedRunError(f"The validation loss is {loss}: the model's weights or activations are not finite.")
    accuracy = {"accuracy": scores.hits / scores.ranked} if scores.ranked else {}
    return {"loss": loss, "tokens": scores.targets, **accuracy}


def figures_of(means: Mapping[str, Any]) -> str:
    """For a person to read."""
    return f"loss {means['loss']:.4f}" + (f"  accuracy {means['accuracy']:.2%}" if "accuracy" in means else "")


def source_lines(means: Mapping[str, Any]) -> list[str]:
    """None, unless there are several sources."""
    sources = means["sources"]
    return [f"  {figures_of(source)}  {source['name']}" for source in sources] if len(sources) > 1 else []
