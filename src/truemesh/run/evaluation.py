"""The mean loss over a set of rows, for `truemesh eval` and for validation in training."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from truemesh.batch import Batch
from truemesh.data.rows import Rows
from truemesh.engine import RankEngine
from truemesh.errors import SharedRunError
from truemesh.launch.ranks import Rank
from truemesh.run.job import Job
from truemesh.run.reports.progress import counting

# Asking all ranks whether to stop drains a pipeline.
_MICRO_BATCHES_BETWEEN_POLLS = 8


def evaluate(job: Job, rank: Rank) -> dict[str, Any]:
    engine = job.build_engine(job.connect(), trains=False)
    return mean_loss(job, job.rows, engine, lambda: None) | {"step": job.steps_done}


def mean_loss(job: Job, rows: Rows, engine: RankEngine, poll: Callable[[], object]) -> dict[str, Any]:
    """All ranks call `poll` now and then."""
    mesh, indices = engine.mesh, range(len(rows))
    batch = job.settings.train.micro_batch * mesh.dp.size

    def micro_batches() -> Iterator[Batch]:
        for start in counting(indices[::batch], "Evaluating", shown=mesh.rank == 0):
            if start // batch % _MICRO_BATCHES_BETWEEN_POLLS == 0:
                poll()
            yield from job.share_of(rows, indices[start : start + batch], batch, mesh)

    total, targets = engine.evaluate(micro_batches())
    if not math.isfinite(loss := (total / targets).item()):
        raise SharedRunError(f"The validation loss is {loss}: the model's weights or activations are not finite.")
    return {"loss": loss, "tokens": int(targets)}
