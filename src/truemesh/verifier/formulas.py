"""For the run on one device: plain formulas in place of work that is fused, running or split between ranks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh import engine
from truemesh.batch import NO_TARGET, Ahead, Batch
from truemesh.data.examples import Example
from truemesh.engine import RankEngine
from truemesh.kernels.grouped import grouped_linear
from truemesh.layers.linear import Linear
from truemesh.layers.lora import Lora, is_adapter
from truemesh.layers.model import Named
from truemesh.layers.mtp import MtpLayer
from truemesh.layers.reporting import MtpLoss
from truemesh.layers.router import AUX_LOSS, Router
from truemesh.layers.stacked import StackAdapter
from truemesh.optim import gradients
from truemesh.optim.adamw import AdamW
from truemesh.optim.balance import balance
from truemesh.optim.muon import Muon
from truemesh.parallel.metrics import Metrics
from truemesh.run import skipping
from truemesh.run.folder import Line
from truemesh.run.settings import Settings
from truemesh.run.tasks.reference import Reference, is_base
from truemesh.sampling import Sampling, sampler
from truemesh.sampling.drafts import Draft


@contextmanager
def working_plainly(settings: Settings, lora: Lora | None) -> Iterator[None]:
    """A reference's log-probabilities are worked out anew each time, too."""
    states: dict[int, Tensor] = {}
    with (
        _balancing_plainly(settings.moe.aux_loss or 0.0),
        patch.object(MtpLoss, "report", partialmethod(_report_depths, settings.model.mtp_weight)),
        patch.multiple(Batch, looking_ahead=_looking_ahead, shifted=_shifted),
        patch.object(MtpLayer, "forward", lambda *given: _predict_ahead(states, *given)),
        patch.object(AdamW, "step", _adamw_step),
        patch.object(Muon, "step", _muon_step),
        patch.object(gradients, "excess", lambda norm, limit: 1 / (limit / (norm + 1e-6)).clamp(max=1)),
        patch.object(sampler, "choose", _choose),
        patch.object(sampler._Sampler, "_can_step", _can_step),
        patch.object(skipping, "Skipping", _Remembering),
        patch.multiple(Reference, sums=_reference_sums, compute_ahead=lambda *_: None, _as_it_started=_as_it_started),
        _adapting_plainly(lora.dropout) if lora else nullcontext(),
    ):
        yield


@contextmanager
def _adapting_plainly(dropout: float) -> Iterator[None]:
    def product(layer: Linear, x: Tensor, bias: Tensor | None = None, _: Tensor | None = None) -> Tensor:
        y = F.linear(x, layer.weight, bias)
        if not layer.lora_scale:
            return y
        return y + layer.lora_scale * F.linear(F.dropout(x, dropout, layer.training), layer.lora_A) @ layer.lora_B.T

    def of_experts(adapter: StackAdapter, x: Tensor, sizes: Tensor) -> Tensor:
        down = grouped_linear(F.dropout(x, dropout, adapter.training), adapter.lora_A, sizes)
        return adapter.lora_scale * grouped_linear(down, adapter.lora_B.flatten(1, -2), sizes)

    with patch.object(Linear, "_product", product), patch.object(StackAdapter, "forward", of_experts):
        yield


def _choose(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    logprobs = (logits / sampling.temperature).log_softmax(1)
    odds = logprobs.exp()
    ranked, order = odds.sort(descending=True, stable=True)
    odds = odds.scatter(1, order, ranked * (ranked.cumsum(1) - ranked < sampling.top_p))
    shares = odds.cumsum(1) / odds.sum(1, keepdim=True)
    tokens = (shares[:, None, :-1] < uniforms[..., None]).sum(-1)
    return tokens, logprobs.gather(1, tokens)


def _can_step(own: sampler._Sampler, draft: Draft) -> bool:
    """Under LongRoPE a text is read anew for each token, until it is well past the switch."""
    is_past = own._length(draft) > own.setting.short_context + 2 or not own.setting.short_context
    return own.setting.has_cache and is_past and draft.goes_on(own.sampling)


class _Remembering(skipping.Skipping):
    """It has all the run's lines, and tells a spike from them anew at each step."""

    lines: Sequence[Line] = ()

    @property
    def highest_loss(self) -> float:
        losses = [line["loss"] for line in self.lines if line["tokens"] and "skipped" not in line]
        if not self.deviations or len(losses) < skipping._FEWEST_STEPS:
            return math.inf
        recent = np.array(losses[-skipping._RECENT_STEPS :])
        return float(recent.mean() + self.deviations * recent.std(ddof=1))

    def count(self, line: Line) -> bool:
        self.lines = [*self.lines, line]
        return super().count(line)


def _reference_sums(reference: Reference, examples: Sequence[Example]) -> list[np.ndarray]:
    return [np.array([answer.sum() for answer in own]) for own in reference.logprobs(examples)]


@contextmanager
def _as_it_started(reference: Reference) -> Iterator[RankEngine]:
    """Adapters of zeros are none. A copy is built as the policy is."""
    if not is_base(reference.job):
        reference._copy = reference._copy or reference.job.build_engine(reference.engine.mesh)
        yield reference._copy
        return
    own = [shard.tensor for name, shard in reference.engine.shards.items() if is_adapter(name)]
    kept = [each.clone() for each in own]
    for each in own:
        each.zero_()
    yield reference.engine
    for each, values in zip(own, kept, strict=True):
        each.copy_(values)


def _adamw_step(adamw: AdamW, lr_scale: float, is_sound: Tensor, excess: Tensor | None = None) -> None:
    first, second = adamw.betas
    for name, shard in adamw.shards.items():
        if (grad := shard.grad) is None or not is_sound:
            continue
        grad, group = grad if excess is None else grad / excess, adamw.groups[name]
        count, lr = int(adamw.updates[name].add_(1)), group.lr * lr_scale
        mean = adamw.exp_avg[name].lerp_(grad, 1 - first) / (1 - first**count)
        square = adamw.exp_avg_sq[name].lerp_(grad.square(), 1 - second) / (1 - second**count)
        shard.tensor.mul_(1 - lr * group.weight_decay).sub_(lr * mean / (square.sqrt() + adamw.eps))


def _muon_step(muon: Muon, lr_scale: float, is_sound: Tensor, excess: Tensor | None = None) -> None:
    muon.adamw.step(lr_scale, is_sound, excess)
    for name, shard in muon.shards.items():
        if (grad := shard.grad) is None or not is_sound:
            continue
        grad, group = grad if excess is None else grad / excess, muon.groups[name]
        update = 0.05 * grad + 0.95 * muon.momentum[name].mul_(0.95).add_(0.05 * grad)
        # A fused weight has its parts' rows in turn, for each head.
        sizes = [*(shard.declaration.parts or update.shape[-2:-1])]
        parts = update.unflatten(-2, (-1, sum(sizes))).split(sizes, -2)
        update = torch.cat([orthogonal(part.flatten(-3, -2)).view(part.shape) for part in parts], -2).view(grad.shape)
        lr = group.lr * lr_scale
        shard.tensor.mul_(1 - lr * group.weight_decay).sub_(lr * update)


def orthogonal(x: Tensor) -> Tensor:
    if x.shape[-2] > x.shape[-1]:
        return orthogonal(x.mT).mT.contiguous()
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return 0.2 * x.shape[-1] ** 0.5 * x.contiguous()


@contextmanager
def _balancing_plainly(aux_loss: float) -> Iterator[None]:
    """Counts are kept under the router that made them, so that no key or order can give them to another."""
    divide_by, finish_step, counts = Metrics.divide_by, Metrics.finish_step, dict[Router, Tensor]()

    def started(metrics: Metrics, *given: Any) -> None:
        divide_by(metrics, *given)
        for router in metrics.routers:
            router.aux_weight = aux_loss / len(metrics.routers)

    def finished(metrics: Metrics, *totals: Tensor) -> Any:
        counts.update({router: metrics.totals.get(router, torch.zeros(router.experts)) for router in metrics.routers})
        return finish_step(metrics, *totals)

    def balanced(_routers: object, _counts: object, rate: float, is_sound: Tensor) -> dict[str, Tensor]:
        for router, own in counts.items():
            if is_sound and not router.has_frozen_bias:
                bias = router.e_score_correction_bias
                bias += rate * (own.mean() - own).sign().to(bias.dtype)
        return balance([*counts], [*counts.values()], 0.0, is_sound)

    with (
        patch.object(Router, "_report", _report_load),
        patch.multiple(Metrics, divide_by=started, finish_step=finished),
        patch.object(engine, "balance", balanced),
    ):
        yield


def _report_load(router: Router, scores: Tensor, choices: Tensor, is_real: Tensor, reports: Any) -> None:
    for of_row, chosen, is_token in zip(scores, choices, is_real, strict=True):
        counts, tokens = chosen[is_token].flatten().bincount(minlength=router.experts), max(1, int(is_token.sum()))
        reports.add_sum(router, counts)
        if router.aux_weight:
            shares = of_row[is_token] / (of_row[is_token].sum(1, keepdim=True) + 1e-20)
            term = router.experts * (counts * shares.sum(0)).sum() / tokens**2
            reports.add_sum(AUX_LOSS, term)
            reports.add_loss("rows", router.aux_weight * term)


def _report_depths(loss: MtpLoss, weight: float, totals: Sequence[Tensor], batch: Batch) -> None:
    assert batch.reports is not None
    for total, ahead, of_loss, of_targets in zip(totals, batch.ahead, loss.losses, loss.counts, strict=True):
        batch.reports.add_sum(of_loss, total)
        batch.reports.add_sum(of_targets, (ahead.targets != NO_TARGET).sum())
        batch.reports.add_loss(of_targets, weight / len(totals) * total)


def _looking_ahead(batch: Batch, depths: int) -> Batch:
    """Each depth is the one before it, moved on by one token."""
    is_last = F.pad(batch.places.diff() != 1, (0, 1), value=True)

    def moved(tensor: Tensor, filler: int) -> Tensor:
        return F.pad(tensor[:, 1:], (0, 1)).masked_fill(is_last, filler)

    found = [
        Ahead(batch.tokens, batch.targets, batch.images.slots if batch.images else None, torch.zeros_like(is_last))
    ]
    for _ in range(depths):
        tokens, targets, slots, past_end, _ = found[-1]
        slots = None if slots is None else moved(slots, -1)
        found.append(Ahead(moved(tokens, 0), moved(targets, NO_TARGET), slots, moved(past_end, True)))
    return batch._replace(ahead=tuple(found[1:]))


def _shifted(batch: Batch, depth: int) -> Batch:
    own = batch.ahead[depth]
    images = batch.images._replace(slots=own.slots) if batch.images and own.slots is not None else None
    return batch._replace(tokens=own.tokens, targets=own.targets, images=images, past_end=own.past_end)


def _predict_ahead(states: dict[int, Tensor], layer: MtpLayer, x: Tensor, batch: Batch, *named: Tensor) -> Named:
    """`states` has the hidden states of each depth so far."""
    if not layer.training:
        return Named(x, {layer.hidden: x})
    hidden = layer.eh_proj(torch.cat([layer.enorm(named[0]), layer.hnorm(states.get(layer.index - 1, x))], -1))
    for block in layer.blocks:
        hidden = block(hidden, batch.shifted(layer.index))
    states[layer.index] = layer.norm(hidden)
    return Named(x, {layer.hidden: states[layer.index]})
