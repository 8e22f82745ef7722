"""The tasks' steps for the run on one device: each loss by its formula, one example at a time and with no padding."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.batch import NO_TARGET, Batch
from truemesh.data.examples import Example, continued
from truemesh.layers.head import Head
from truemesh.run.folder import Line
from truemesh.run.job import Job
from truemesh.run.recipe import TASKS
from truemesh.run.settings import Settings
from truemesh.run.tasks.answers import AnswersTask, wins
from truemesh.run.tasks.distill import Distill
from truemesh.run.tasks.packed import PackedExamples
from truemesh.run.tasks.rollouts import Group, split_to_fit
from truemesh.run.tasks.samples import SamplesTask
from truemesh.run.tasks.task import Worked

# The loss and the metrics of one example. Those of samples are sums over their tokens.
Terms = dict[str, Tensor]
_REAL_STEP = AnswersTask.forward_backward


class _Answer(NamedTuple):
    # Of each target, by the model and by the reference. Without a reference, that has zeros.
    logprobs: Tensor
    reference: Tensor
    values: dict[str, Tensor]


@contextmanager
def plain_tasks(job: Job) -> Iterator[None]:
    """A task of the user's own stays as it is, and so does a teacher whose whole logits would be too large."""
    with (
        patch.object(AnswersTask, "forward_backward", _learn_answers) if job.settings.task in TASKS else nullcontext(),
        patch.object(SamplesTask, "_examples", _samples) if job.settings.task in TASKS else nullcontext(),
        patch.object(Distill, "forward_backward", _learn_from_teacher) if job.source.small else nullcontext(),
    ):
        yield


def _learn_answers(task: AnswersTask, step: int, examples: list[Example]) -> Worked:
    settings = task.settings
    if not examples:
        return _REAL_STEP(task, step, examples)
    if task.has_reference:
        found = task.reference.logprobs(examples)
        examples = [each.with_values(reference=own) for each, own in zip(examples, found, strict=True)]
    if settings.task == "kto":
        examples = _with_kl(task, examples)
    formulas: dict[str, Callable[..., Terms]] = {"dpo": _dpo, "kto": _kto, "reward": _reward}
    formula = formulas.get(settings.task) or partial(_grpo, is_first_update=(step - 1) % settings.grpo.updates == 0)
    count = sum(each.targets if settings.task == "grpo" else 1 for each in examples)
    packed, terms = PackedExamples(examples, task.job, task.mesh, task.temperature), list[Terms]()

    def loss(index: int, by_token: Tensor) -> Tensor:
        answers: dict[int, list[_Answer]] = {}
        for number, (row, _, answer), at in packed.targets(index):
            values = {name: by_token.new_tensor(each[answer]) for name, each in examples[number].values.items()}
            reference = values.get("reference", by_token.new_zeros(len(at)))
            answers.setdefault(number, []).append(_Answer(by_token[row, at], reference, values))
        terms.extend(own := [formula(settings, *each) for each in answers.values()])
        return sum((each["loss"] for each in own), 0 * by_token.sum()) / count

    task.engine.forward_backward(packed.batches, loss)
    names = [name for name in terms[0] if name != "loss"]
    means = {name: torch.stack([each[name].detach().double() for each in terms]).sum() / count for name in names}
    return Worked(packed.batches, means)


def _dpo(settings: Settings, chosen: _Answer, rejected: _Answer) -> Terms:
    beta, variant = settings.dpo.beta, settings.dpo.variant
    pool = torch.sum if variant == "sigmoid" else torch.mean
    better, worse = (pool(each.logprobs - each.reference) for each in (chosen, rejected))
    match variant:
        case "sigmoid":
            loss = F.softplus(beta * (worse - better), threshold=50)
        case "ipo":
            loss = (better - worse - 0.5 / beta) ** 2
        case "simpo":
            loss = F.softplus(beta * (worse - better) + settings.dpo.gamma, threshold=50)
        case _:
            loss = beta * F.softplus(worse.exp().logit() - better.exp().logit(), threshold=50) - better
    return {
        "loss": loss,
        "margin": beta * (better - worse),
        "accuracy": wins(better - worse, pool(chosen.logprobs) + pool(rejected.logprobs)),
        "chosen_reward": beta * better,
        "rejected_reward": beta * worse,
    }


def _with_kl(task: AnswersTask, examples: list[Example]) -> list[Example]:
    mismatched = [each.only(slice(1, 2)) for each in examples]
    found = PackedExamples(mismatched, task.job, task.mesh).logprobs(task.engine)
    moved = [(now - each.values["reference"][0]).sum() for (now,), each in zip(found, mismatched, strict=True)]
    return [each.only(slice(1)).with_values(kl=[max(statistics.fmean(moved), 0.0)]) for each in examples]


def _kto(settings: Settings, answer: _Answer) -> Terms:
    keys, kl = settings.kto, answer.values["kl"]
    sign, weight = (1, keys.desirable_weight) if answer.values["label"] else (-1, keys.undesirable_weight)
    margin = sign * keys.beta * ((answer.logprobs - answer.reference).sum() - kl)
    accuracy = wins(margin, keys.beta * answer.reference.sum())
    return {"loss": weight * (1 - margin.sigmoid()), "margin": margin, "accuracy": accuracy, "kl": kl}


def _reward(settings: Settings, chosen: _Answer, rejected: _Answer) -> Terms:
    better, worse = chosen.logprobs.sum(), rejected.logprobs.sum()
    loss = F.softplus(worse - better + chosen.values["margin"], threshold=50)
    return {
        "loss": loss + settings.reward.center * (better + worse) ** 2,
        "margin": better - worse,
        "accuracy": wins(better - worse, better),
        "score": (better + worse) / 2,
    }


def _grpo(settings: Settings, *samples: _Answer, is_first_update: bool) -> Terms:
    keys, terms = settings.grpo, list[Terms]()
    lowest, highest = 1 - keys.clip, 1 + (keys.clip_high or keys.clip)
    for logprobs, reference, values in samples:
        change = logprobs - (logprobs.detach() if is_first_update else values["sampled"])
        ratio = (change if keys.ratio == "token" else change.mean().expand_as(change)).exp()
        advantage = values["advantage"]
        bounded = ratio.clamp(max=highest) if advantage > 0 else ratio.clamp(min=lowest)
        kl = change.exp() * ((reference - logprobs).expm1() - (reference - logprobs)) if keys.beta else 0 * change
        own = {"loss": keys.beta * kl - advantage * bounded, "clipped": (bounded != ratio) & (advantage != 0)}
        terms.append(own | {"sampler_gap": (logprobs - values["sampled"]).abs()} | ({"kl": kl} if keys.beta else {}))
    return {name: torch.cat([each[name] for each in terms]).sum() for name in terms[0]}


def _samples(task: SamplesTask, groups: list[Group]) -> list[Example]:
    settings, examples = task.settings, list[Example]()
    for prompt, lines in groups:
        rewards = [_reward_of(line, settings.grpo.weights) for line in lines]
        scored = torch.tensor([each for each in rewards if each is not None], dtype=torch.float64)
        answers, values = [], {"advantage": list[Any](), "sampled": list[Any]()}
        for line, reward in zip(lines, rewards, strict=True):
            if line["finished"] or not settings.grpo.drop_cut:
                advantage = 0 if reward is None or len(scored) < 2 else (reward - scored.mean()) / (scored.std() + 1e-4)
                answers.append([continued(prompt.documents[0], line["completion_ids"])])
                values["advantage"].append(float(advantage))
                values["sampled"].append(line["logprobs"])
        examples += split_to_fit(Example(prompt.where, answers, values), settings.data.seq_len, task.job.shares_prompts)
    return examples


def _reward_of(line: Line, weights: Sequence[float]) -> Any:
    """A line has each function's score only if there are several."""
    scores = [*line.get("rewards", {}).values()]
    terms = [(weights[at] if weights else 1) * score for at, score in enumerate(scores) if score is not None]
    return sum(terms) if terms else line["reward"]


def _learn_from_teacher(task: Distill, step: int, batches: Sequence[Batch]) -> Worked:
    keys = task.settings.distill

    def logits_of(head: Head, x: Tensor) -> Tensor:
        weight = head.weight if head.trained_ids is None else head.weight.index_add(0, head.trained_ids, head.lora_rows)
        logits = F.linear(x.flatten(0, 1), weight)
        return head.softcap * (logits / head.softcap).tanh() if head.softcap else logits

    def loss(taught: Tensor, targets: Tensor, head: Head, x: Tensor) -> Tensor:
        logits, has_target = logits_of(head, x), targets != NO_TARGET
        own, theirs = ((each[has_target] / keys.temperature).log_softmax(1) for each in (logits, taught))
        soft = F.kl_div(own, theirs, reduction="sum", log_target=True)
        hard = F.cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="sum")
        return (1 - keys.hard_share) * soft + keys.hard_share * hard

    found = task.teacher.logprobs([batch._replace(instead_of_loss=logits_of) for batch in batches])
    losses = [partial(loss, taught, batch.targets.flatten()) for taught, batch in zip(found, batches, strict=True)]
    task.engine.forward_backward(
        [batch._replace(instead_of_loss=own) for batch, own in zip(batches, losses, strict=True)]
    )
    return Worked(batches)
