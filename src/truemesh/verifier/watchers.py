"""Parts of the run, wrapped so that each call is held to a rule. What breaks one is added to `faults`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from truemesh.data.examples import Example
from truemesh.engine import RankEngine
from truemesh.layers import head
from truemesh.run.folder import Line
from truemesh.run.job import Job
from truemesh.run.tasks import rewards
from truemesh.run.tasks.distill import Distill
from truemesh.run.tasks.rollouts import Rollouts
from truemesh.sampling import sampler
from truemesh.sampling.drafts import Draft, Sample, Sampling
from truemesh.spmd import I, S, redistribute
from truemesh.verifier.dropout import Dropout
from truemesh.verifier.random_rows import PROMPT_SUM
from truemesh.verifier.varied_rows import is_made_to_end


def _add_once(faults: list[str], fault: str) -> None:
    if fault not in faults:
        faults.append(fault)


@contextmanager
def watching_the_teacher(faults: list[str], weights: Mapping[str, Tensor]) -> Iterator[None]:
    """It has the `weights` of its files, in the dtype that the run computes in."""
    plainly = Distill.start

    def start(task: Distill, job: Job, engine: RankEngine, poll: Callable[[], object]) -> None:
        plainly(task, job, engine, poll)
        for name, piece in task.teacher.state.pieces_of_weights().items():
            if name in weights:
                held, wanted = (each.to(engine.options.dtype) for each in (piece.values, weights[name][piece.box]))
                if not torch.equal(held, wanted):
                    faults.append(f"The teacher does not have {name} as its files do")
                    return

    with patch.object(Distill, "start", start):
        yield


@contextmanager
def watching_evaluations(dropout: Dropout) -> Iterator[None]:
    """Of every engine: a teacher's and a reference's too."""
    watched: dict[str, Any] = {
        name: dropout.evaluating()(getattr(RankEngine, name)) for name in ("evaluate", "logprobs")
    }
    with patch.multiple(RankEngine, **watched):
        yield


@contextmanager
def watching_the_head(faults: list[str]) -> Iterator[None]:
    """A model that has learnt so little guesses too few tokens right for its accuracy to show a wrong guess."""
    plainly, of_chunk = head._top_tokens, head._of_chunk

    def checked(logits: Tensor, ids: Tensor, own: head.Head) -> Tensor:
        for each in (logits.round(), logits):  # with ties, as in bfloat16, and without
            found = plainly(each, ids, own)
            if not torch.equal(found, redistribute(each, own.mesh.tp, S(1), I).argmax(1)):
                _add_once(faults, "Validation takes another token for the likeliest")
        return found

    def counted(hidden: Tensor, weight: Tensor, rows: Tensor | None, targets: Tensor, ids: Tensor, *rest: Any) -> Any:
        goal, of_teacher, hits = rest
        if hits is not None:  # with the likeliest tokens as the targets, every guess is right
            logits = head._capped(head._logits(hidden, weight, rows, ids, goal.head), goal.head.softcap)[0]
            best = plainly(head._without_padding(logits, ids, goal.head), ids, goal.head)
            of_chunk(hidden, weight, rows, best, ids, goal, of_teacher, right := torch.zeros_like(hits))
            if right.tolist() != [len(best)] * 2:
                _add_once(faults, "Validation does not count the tokens that are guessed right")
        return of_chunk(hidden, weight, rows, targets, ids, *rest)

    with patch.multiple(head, _top_tokens=checked, _of_chunk=counted):
        yield


@contextmanager
def watching_the_seeds(faults: list[str]) -> Iterator[None]:
    """Ranks that are forked from one process hash a text alike, and a later start does not."""

    def checked(parts: tuple[object, ...]) -> int:
        if not all(isinstance(part, int) for part in parts):
            _add_once(faults, "A seed is hashed from more than whole numbers, so it differs between two starts")
        return hash(parts)

    with patch("truemesh.engine.hash", checked), patch("truemesh.parallel.repeatable.hash", checked):
        yield


@contextmanager
def watching_the_sampler(faults: list[str]) -> Iterator[None]:
    """Of one validation, or of steps that are taken once. Validations have the same seeds each time."""
    plainly, drawn = sampler.next_uniform, list[float]()

    def noted(draft: Draft, seed: int) -> float:
        drawn.append(plainly(draft, seed))
        return drawn[-1]

    with patch.object(sampler, "next_uniform", noted):
        yield
    faults += ["The sampler draws two tokens with the same random number"] * (len({*drawn}) < len(drawn))


@contextmanager
def watching_samples_end(faults: list[str]) -> Iterator[None]:
    """Those of a miniature, of which some are made to."""

    def checked(engine: RankEngine, prompts: Any, count: int, sampling: Sampling, *rest: Any) -> list[list[Sample]]:
        groups = sampler.sample(engine, prompts, count, sampling, *rest)
        for prompt, group in enumerate(groups):
            for ids, _, is_finished, _ in group:
                if is_finished != (ids[-1] in sampling.ends or is_made_to_end(prompt, ids, sampling)):
                    _add_once(faults, "A sample that has ended counts as cut, or one that is cut as ended")
        return groups

    with patch("truemesh.run.tasks.rollouts.sample", checked):
        yield


@contextmanager
def watching_the_rewards(faults: list[str]) -> Iterator[None]:
    """Those of a miniature, which depend on a sample's ids alone."""
    plainly, call, given = Rollouts._judged, rewards._call, dict[str, list[Any]]()

    def noted(function: Callable[..., Any], columns: Mapping[str, list[Any]]) -> Any:
        given.update(columns)
        return call(function, columns)

    def judged(rollouts: Rollouts, samples: list[tuple[Example, Sample]]) -> list[Line]:
        lines, first = plainly(rollouts, samples), rollouts.judging.rewards[0]
        for at, ((prompt, drawn), line) in enumerate(zip(samples, lines, strict=True)):
            asked = prompt.documents[0].tokens.tolist()
            if given["completion_ids"][at] != drawn.ids or given[PROMPT_SUM][at] != sum(asked):
                _add_once(faults, "A reward is not given a sample's ids beside the columns of its own row")
            (score,), (weight, *others) = first.find()([drawn.ids]), rollouts.judging.weights
            if line["rewards"][first.name] != score if others else line["reward"] != weight * score:
                _add_once(faults, "A sample gets the score of another")
            if rollouts.tokenizer.exists:
                decode = partial(rollouts.tokenizer.opened.decode, skip_special_tokens=True)
                written, text = drawn.ids[: -1 if drawn.is_finished else None], given["completions"][at]
                if text != decode(written) and decode(asked) + text != decode(asked + written):
                    _add_once(faults, "A reward is not given the text of all of a sample but its end token")
        return lines

    with patch.object(Rollouts, "_judged", judged), patch.object(rewards, "_call", noted):
        yield


@contextmanager
def watching_validations(faults: list[str]) -> Iterator[None]:
    """The sampler in each, by itself."""
    with patch.object(Rollouts, "validate", watching_the_sampler(faults)(Rollouts.validate)):
        yield
