"""The model as it started, at the cost of a second model only where nothing else will do."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from zipfile import BadZipFile

import numpy as np

from truemesh.console import note, warn
from truemesh.data.examples import Example
from truemesh.data.rows import Rows
from truemesh.engine import RankEngine
from truemesh.files import json_digest, replacing
from truemesh.layers.lora import without_adapters
from truemesh.models.custom import is_custom
from truemesh.parallel.ranks import gather_objects
from truemesh.run.job import Job
from truemesh.run.reports.progress import counting
from truemesh.run.tasks.packed import PackedExamples


def is_base(job: Job) -> bool:
    """Whether the model without its adapters is the reference."""
    return bool(job.source.lora and not job.source.lora.full)


class Reference:
    """Every rank makes the same calls."""

    def __init__(self, job: Job, engine: RankEngine, temperature: float = 1.0) -> None:
        self.job, self.engine, self.temperature = job, engine, temperature
        self._copy: RankEngine | None = None
        # By corpus: [examples, 2] of answers' summed log-probabilities. NaN where they are not yet known.
        corpora = (part.corpus for rows in (job.rows, job.validation) if rows for part in rows.parts)
        self._sums = {corpus.fingerprint: np.full((corpus.documents, 2), np.nan) for corpus in corpora}

    def logprobs(self, examples: Sequence[Example]) -> list[list[np.ndarray]]:
        """Of each target of each answer."""
        with self._as_it_started() as engine:
            return PackedExamples(examples, self.job, engine.mesh, self.temperature).logprobs(engine)

    def sums(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """Of each answer, for examples of the run's data. Each is computed once."""
        if self.job.settings.train.reproducible and is_base(self.job):
            # A resumed run has forgotten them, and would pack other examples together.
            return [np.array([each.sum(dtype=np.float64) for each in own]) for own in self.logprobs(examples)]
        if new := list({each.origin: each for each in examples if np.isnan(self._of(each)[0])}.values()):
            for example, answers in zip(new, self.logprobs(new), strict=True):
                self._of(example)[:] = [answer.sum(dtype=np.float64) for answer in answers]
        return [*map(self._of, examples)]

    def compute_ahead(self, wanted: Iterable[tuple[Rows, range]], poll: Callable[[], object]) -> None:
        """The sums of these rows, before the weights change. The run's folder keeps them for a resume."""
        if is_base(self.job):
            return
        if self.job.checkpoint or not is_custom(self.job.source.config):  # its code may have changed since
            self._load()
        size, speaks = self.job.settings.train.batch, self.engine.mesh.rank == 0
        missing = [
            (rows, indices[at : at + size])
            for rows, indices in wanted
            for at in range(0, len(indices), size)
            if any(np.isnan(self._sums[corpus][number, 0]) for corpus, number in rows.origins(indices[at : at + size]))
        ]
        if not missing:
            return
        if speaks and self.job.writes:
            note(f"Ref    the model as it started reads up to {sum(len(each) for _, each in missing):,} rows, once")
        self._copy = None if self.engine.steps_done else self.engine
        try:
            for number in counting(range(len(missing)), "Reference", speaks):
                poll()
                self.sums(missing[number][0].examples(missing[number][1]))
        finally:
            self._copy = None
            if speaks and self.engine.optim:
                self._save()

    @contextmanager
    def _as_it_started(self) -> Iterator[RankEngine]:
        if is_base(self.job):
            with without_adapters(self.engine.model):
                yield self.engine
        else:
            self._copy = self._copy or replace(self.job, checkpoint=None).build_frozen(self.engine.mesh)
            yield self._copy

    def _of(self, example: Example) -> np.ndarray:
        corpus, number = example.origin
        return self._sums[corpus][number]

    def _key(self, corpus: str) -> str:
        """All that the sums depend on."""
        model, train = self.job.identity["model"], self.job.settings.train
        # The batch decides which answers KTO mismatches.
        own = [corpus, model["config"], model["weights"], train.seed, train.dtype, train.batch, self.job.settings.task]
        return json_digest(own + ["nf4"] * (self.job.settings.lora.base == "nf4"))

    def _load(self) -> None:
        path, found = self.job.run.reference, {}
        if self.engine.mesh.rank == 0 and path.exists():
            try:
                with np.load(path) as file:
                    found = {corpus: file[key] for corpus in self._sums if (key := self._key(corpus)) in file}
            except (OSError, ValueError, EOFError, BadZipFile):
                warn(f"{path} is damaged, so the reference's log-probabilities are computed again.")
        self._sums |= gather_objects(found)[0]

    def _save(self) -> None:
        with replacing(self.job.run.reference) as staged, staged.open("wb") as file:
            np.savez(file, allow_pickle=False, **{self._key(corpus): sums for corpus, sums in self._sums.items()})
