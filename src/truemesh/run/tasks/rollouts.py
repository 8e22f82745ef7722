"""Groups of samples with their rewards, as lines of samples.jsonl. Every rank has all of them."""

import hashlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truemesh.console import warn
from truemesh.data.examples import Example, continued, length_of
from truemesh.data.prompts import are_ids
from truemesh.data.rows import Rows
from truemesh.engine import RankEngine
from truemesh.errors import InputError
from truemesh.parallel.ranks import gather_objects
from truemesh.run.data import tokenizer_of
from truemesh.run.evaluation import in_batches
from truemesh.run.folder import Line, append_lines
from truemesh.run.job import Job
from truemesh.run.tasks.task import BadStep
from truemesh.sampling import Sample, Sampling, sample, text_of


class Group(NamedTuple):
    prompt: Example
    lines: list[Line]

    @property
    def rewards(self) -> Tensor:
        return torch.from_numpy(np.array([line["reward"] for line in self.lines], np.float64))

    def example(self, advantages: Sequence[float], drops_cut: bool) -> Example:
        """Of the very ids that were drawn: their text might tokenise otherwise. A cut sample gets no end token."""
        kept = [at for at, line in enumerate(self.lines) if line["finished"] or not drops_cut]
        answers = [[continued(self.prompt.documents[0], self.lines[at]["completion_ids"])] for at in kept]
        values = {"advantage": [advantages[at] for at in kept], "sampled": [self.lines[at]["logprobs"] for at in kept]}
        return Example(self.prompt.where, answers, values)


class Rollouts:
    """The first rank calls the rewards, once for all of a step's samples, so that no mesh changes what they see."""

    def __init__(self, job: Job, engine: RankEngine) -> None:
        self.job, self.engine, self.keys, self.judging = job, engine, job.settings.grpo, job.prepared
        self.is_first, self.tokenizer = engine.mesh.rank == 0, tokenizer_of(job.settings, job.source)
        self._has_warned = False

    def of_step(self, step: int, prompts: list[Example], is_resumed: bool) -> list[Group]:
        """A run that resumes between two updates reads their samples back: the weights that drew them are gone."""
        path = self.job.run.samples
        if is_resumed:
            lines = gather_objects(self.job.run.samples_of(step) if self.is_first else None)[0]
            if [line.get("temperature") for line in lines] == [self.keys.temperature] * (
                len(prompts) * self.keys.group
            ):
                return self._grouped(prompts, lines)
            if self.is_first:
                warn(f"{path} has no samples of step {step} that fit these keys, so the next updates are on new ones.")
        lines = [{"step": step, **line} for line in self._lines(prompts, "step", step)]
        if self.is_first and not is_resumed:
            unsaved = ("logprobs", "temperature") if self.keys.updates == 1 else ()
            append_lines(path, ({key: each for key, each in line.items() if key not in unsaved} for line in lines))
        return self._grouped(prompts, lines)

    def validate(self, rows: Rows, poll: Callable[[], object]) -> dict[str, Any]:
        """With the same seeds each time. The loss is the negative reward."""
        groups, size = list[Group](), self.job.settings.train.batch
        for number, prompts in enumerate(in_batches(rows, size, rows.examples, self.engine.mesh, poll)):
            groups += self._grouped(prompts, self._lines(prompts, "validation", number * size))
        if "reward" not in (found := figures(groups)):
            raise BadStep(f"Every reward returned None for every sample of {rows.parts[0].corpus.name}.")
        tokens = sum(len(line["completion_ids"]) for group in groups for line in group.lines)
        return {"loss": -found["reward"], **found, "examples": len(groups), "tokens": tokens}

    def _grouped(self, prompts: list[Example], lines: list[Line]) -> list[Group]:
        size = self.keys.group
        return [Group(prompt, lines[at * size :][:size]) for at, prompt in enumerate(prompts)]

    def _lines(self, prompts: list[Example], *occasion: object) -> list[Line]:
        keys, documents = self.keys, [prompt.documents[0] for prompt in prompts]
        seed = int.from_bytes(hashlib.sha256(repr((self.job.settings.train.seed, *occasion)).encode()).digest()[:7])
        form = self.job.rows.parts[0].corpus.image_format if any(each.images for each in documents) else None
        sampling = Sampling(
            keys.max_tokens, keys.temperature, keys.top_p, seed, self.judging.ends, reads_last_token=False
        )
        groups = sample(self.engine, documents, keys.group, sampling, form)
        judged: list[Line] | str = []
        if self.is_first:
            try:
                judged = self._judged(
                    [(prompt, each) for prompt, group in zip(prompts, groups, strict=True) for each in group]
                )
            except InputError as error:
                judged = str(error)
        if isinstance(judged := gather_objects(judged)[0], str):
            raise BadStep(judged)
        return judged

    def _judged(self, samples: list[tuple[Example, Sample]]) -> list[Line]:
        lines = [self._line(*each) for each in samples]
        self.judging.judge(lines, [prompt.row for prompt, _ in samples])
        if not self._has_warned and (unscored := [line["row"] for line in lines if line["reward"] is None]):
            warn(f"{unscored[0]}: every reward returned None for a sample. It and any like it get no advantage.")
            self._has_warned = True
        return lines

    def _line(self, prompt: Example, drawn: Sample) -> Line:
        ids, given = prompt.documents[0].tokens.tolist(), prompt.row["prompt"]
        line = {"row": prompt.where, "prompt_ids": ids, "completion_ids": drawn.ids, "finished": drawn.is_finished}
        if self.tokenizer.exists:
            line["prompt"] = self.tokenizer.opened.decode(ids) if are_ids(given) else given
            written = drawn.ids[:-1] if drawn.is_finished else drawn.ids
            line["completion"] = text_of(written, prompt.documents[0], self.tokenizer, skips_special=True)
        return line | {"logprobs": drawn.logprobs.tolist(), "temperature": self.keys.temperature}


def figures(groups: Sequence[Group]) -> dict[str, float]:
    """Means, of the samples or the groups that have a value."""
    lines = [line for group in groups for line in group.lines]
    scored = ([line["reward"] for line in group.lines if line["reward"] is not None] for group in groups)
    spreads = [statistics.stdev(each) if len(each) > 1 else 0.0 for each in scored]
    values = {
        "reward": [line["reward"] for line in lines],
        **{f"reward/{name}": [line["rewards"][name] for line in lines] for name in lines[0].get("rewards", ())},
        "reward_std": spreads,
        "flat_groups": [spread == 0 for spread in spreads],
        "sample_tokens": [len(line["completion_ids"]) for line in lines],
        "cut_samples": [not line["finished"] for line in lines],
    }
    known = {name: [value for value in each if value is not None] for name, each in values.items()}
    return {name: statistics.fmean(each) for name, each in known.items() if each}


def split_to_fit(example: Example, seq_len: int, shares_prompt: bool) -> Iterator[Example]:
    """Parts of a group that each fit in a row, with a prompt of their own."""
    start = 0
    for stop in range(1, len(example.answers) + 1):
        if (
            stop == len(example.answers)
            or length_of(example.only(slice(start, stop + 1)).laid_out(shares_prompt)) > seq_len
        ):
            yield example.only(slice(start, stop))
            start = stop
