"""The run on one device, made as plain as it can be. A bug in code that both runs share would not show."""

import statistics
from dataclasses import dataclass, fields, replace
from typing import Any

from truemesh.batch import Batch
from truemesh.data.collate import collate
from truemesh.data.rows import Rows
from truemesh.engine import RankEngine
from truemesh.run.job import Job
from truemesh.run.recipe import CheckpointTable
from truemesh.spmd import Mesh

# For a whole group of samples, each with its own prompt.
_ROOMIER = 8


@dataclass(frozen=True)
class _Unpacked(Job):
    """Each document has a row to itself, each answer has its own prompt, and a vision tower always runs."""

    shares_prompts = False

    def share_of(self, rows: Rows, indices: range, batch: int, mesh: Mesh) -> list[Batch]:
        documents = [[document] for index in indices for document in rows[index]] or [[]]
        form = next((part.corpus.image_format for part in rows.parts if part.corpus.images), None)
        return [collate(documents, self.settings.data.seq_len, mesh, form, self.source.mtp_depths)]


def plain_job(job: Job, keeps_rows: bool, compares_load: bool) -> Job:
    """In float64 and in one pass, with no recomputation, compilation or shortcut."""
    settings = job.settings.on_one_device().model_copy(update={"checkpoint": CheckpointTable(every=0)})
    plain: dict[str, Any] = {"dtype": "float64", "recompute": "none", "compile": "none", "reproducible": False}
    settings = settings.changed("train", micro_batch=settings.train.batch, **plain)
    job = replace(job, settings=settings, takes_shortcuts=False, is_validated=False)
    if keeps_rows or reads_rows(job):
        return job
    if job.has_examples:
        if compares_load and job.source.build(Mesh()).routers:  # which count a prompt as often as it is read
            return job
        job = replace(job, settings=settings.changed("data", seq_len=_ROOMIER * settings.data.seq_len))
    return _Unpacked(**{field.name: getattr(job, field.name) for field in fields(Job)})


def reads_rows(job: Job) -> bool:
    """The balancing loss is a mean over rows, and so may be what a user's layer does."""
    return bool(job.settings.moe.aux_loss) or not job.source.build(Mesh()).has_only_known_layers()


def losses_as_trained(job: Job, engine: RankEngine) -> list[float]:
    """Of each source to validate on, by the training step and not by validation's own code. Samples have none."""
    if not (job.validation and job.settings.task in ("lm", "distill", "dpo", "kto", "reward")):
        return []
    if not engine.has_only_known_layers:  # which may treat a row otherwise beside other rows
        return []
    task, batch, undo = job.new_task(), job.settings.train.batch, engine.snapshot()
    task.start(job, engine, lambda: None)

    def mean_loss(rows: Rows) -> float:
        losses, weights = [], []
        for indices in (range(len(rows))[start : start + batch] for start in range(0, len(rows), batch)):
            loaded = rows.examples(indices) if job.has_examples else job.share_of(rows, indices, batch, engine.mesh)
            task.forward_backward(1, loaded)
            losses.append(float(engine.pending[-1].loss))
            weights.append(len(loaded) if job.has_examples else int(engine.pending[-1].targets))
        return statistics.fmean(losses, weights)

    found = [mean_loss(Rows.of(part)) for part in job.validation.parts]
    undo()
    return found
