"""What the recipe makes of each of the run's steps and of each parameter. A trial has only a few of either."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from truemesh.data.tokenizer import Tokenizer
from truemesh.data.tokenizer_files import has_tokenizer
from truemesh.engine import RankEngine
from truemesh.layers.linear import WholeLinear
from truemesh.layers.lora import is_adapter
from truemesh.layers.model import Model, reads_images
from truemesh.layers.mtp import is_mtp
from truemesh.layers.parameter import constant
from truemesh.layers.score import SCORE_WEIGHT
from truemesh.models.custom import is_of_family
from truemesh.models.source import ModelSource
from truemesh.parallel.options import Options
from truemesh.run.recipe import Recipe
from truemesh.run.settings import Settings
from truemesh.sampling import sampler
from truemesh.sampling.drafts import Draft
from truemesh.spmd import Mesh
from truemesh.verifier.comparison import TOLERANCES
from truemesh.verifier.formulas import orthogonal

_LIMIT = TOLERANCES["float64"].limit
_RATES = 10_000
# Of prompts, of their samples and of their tokens.
_MOST_DRAWS = 40


def fault_in_settings(settings: Settings, source: ModelSource, model: Model) -> str | None:
    """`model` is the source's, on one device."""
    faults, train = [*_faults_in_schedule(settings)], settings.train
    if (rows := settings.micro_batches * train.micro_batch * settings.mesh.data_ranks) < train.batch:
        faults.append(f"The ranks' micro-batches have room for {rows} of a step's {train.batch} rows.")
    if settings.optim.kind == "muon":
        faults += _faults_in_muon(settings)
    if settings.task == "grpo":
        faults += _faults_in_draws(settings)
    if is_of_family(source.config):  # other code names its modules as it likes
        faults += _faults_in_parameters(settings, source, model)
    return faults[0] if faults else None


def fault_in_token_rows(recipe: Recipe, source: ModelSource) -> str | None:
    """Of the tokens that the recipe names. A model without a family trains its whole tables instead."""
    if not (source.lora and is_of_family(source.config) and has_tokenizer(source.files)):
        return None
    if len({*source.lora.tokens}) < len(source.lora.tokens):
        return "A token has two trained rows."
    tokenizer = Tokenizer(source.files).opened
    for token in [*recipe.model.new_tokens, *(recipe.lora.tokens or ())]:
        ids = {tokenizer.convert_tokens_to_ids(token), *tokenizer.encode(token, add_special_tokens=False)}
        if ids.isdisjoint(source.lora.tokens):
            return f"The row of {token} is not trained."
    return None


def _faults_in_schedule(settings: Settings) -> Iterator[str]:
    optim, last, schedule = settings.optim, settings.train.steps, settings.optim_options.schedule
    peak = max(1, optim.warmup)
    falls_from = max(peak, last - max(1, round(optim.decay_ratio * last))) if optim.schedule == "wsd" else peak
    for step in sorted({*range(1, last, 1 + last // _RATES), min(peak, last), last}):
        fallen = 0.0 if optim.schedule == "constant" else max(0, step - falls_from) / max(1, last - falls_from)
        fallen = math.sin(fallen * math.pi / 2) ** 2 if optim.schedule == "cosine" else fallen
        share = min(1, step / peak) - fallen * (1 - optim.final_lr_ratio)
        if abs(schedule.scale(step) - share) > _LIMIT:
            yield f"Step {step} has {schedule.scale(step):.6g} of the learning rate, and should have {share:.6g}."


def _faults_in_draws(settings: Settings) -> Iterator[str]:
    sizes = settings.train.batch, settings.grpo.group, settings.grpo.max_tokens
    places = itertools.product(*(range(min(size, _MOST_DRAWS)) for size in sizes))
    drawn = [sampler.next_uniform(Draft(prompt, number, [0] * tokens), 1) for prompt, number, tokens in places]
    if len({*drawn}) < len(drawn):
        yield "In a step of the true size, the sampler draws two tokens with the same random number."


def _faults_in_muon(settings: Settings) -> Iterator[str]:
    """In the run's dtype, where a trial's update is too small beside its weights to be judged."""
    dtype, generator = settings.train.dtype, torch.Generator().manual_seed(0)
    options = Options(dtype=getattr(torch, dtype), reproducible=settings.train.reproducible)
    tolerance, optim = TOLERANCES[dtype], settings.optim_options._replace(lr=1.0, overrides=())
    for size in (1e-6, 1e-3, 1e2):
        engine = RankEngine(Model({"layer": WholeLinear(Mesh(), 64, 24, constant(0))}, 0), Mesh(), options, optim)
        (shard,), grad = engine.shards.values(), size * torch.randn(24, 64, dtype=torch.float64, generator=generator)
        shard.parameter.grad = grad.to(shard.parameter.dtype, copy=True)
        assert engine.optimizer
        engine.optimizer.step(1.0, torch.tensor(True))
        plain = -orthogonal(grad)
        if not tolerance.size_of(shard.tensor - plain) <= tolerance.limit * tolerance.size_of(plain):
            yield f"In {dtype}, Muon's update is not that of its formula for a gradient of about {size:g}."


def _faults_in_parameters(settings: Settings, source: ModelSource, model: Model) -> Iterator[str]:
    plain = replace(source, lora=None, freeze=()).build(Mesh())
    frozen = {name for name, each in plain.named_parameters() if not each.requires_grad}
    optim, lora, options = settings.optim, settings.lora, settings.optim_options
    towers = tuple(f"{name}." for name, unit in model.units.items() if reads_images(unit))
    for name, entry in (declared := model.declared()).items():
        names, is_trained = [each for each, _, _ in entry.holders], model.get_parameter(name).requires_grad
        is_chosen = (
            not lora.rank or is_adapter(name) or is_mtp(name) or name == SCORE_WEIGHT or _is_in(names, lora.full)
        )
        may_train = is_chosen and not _matches(names, settings.model.freeze)
        # lora.full names modules as transformers has them, so it need not reach all that it matches here.
        if is_trained != may_train and (is_trained or not (lora.rank or name in frozen)):
            yield f"{name} is {'trained' if is_trained else 'frozen'}, which the recipe does not ask for."
        is_dense_adapter = name.endswith(".lora_A") and len(entry.declaration.shape) == 2
        if is_dense_adapter and lora.targets and not _is_in(names, lora.targets):
            yield f"{name} adapts what lora.targets does not name."
        if is_dense_adapter and not lora.targets and name.startswith(towers):
            yield f"{name} adapts a vision tower, which lora.targets does not name."
        adapted = declared.get(name.removesuffix("lora_B") + "weight") if name.endswith(".lora_B") else None
        if optim.kind == "muon" and adapted and adapted.declaration.parts != entry.declaration.parts:
            yield f"Muon does not split {name} into the parts of the projection that it adapts."
        if optim.kind == "muon" and entry.declaration.rows_of_parts and min(entry.declaration.shape[-2:]) == 1:
            yield f"Muon takes {name}, which is only a vector."
        own = next((group for group in optim.groups if _matches(names, [group.match])), None)
        lr = optim.lr if own is None or own.lr is None else own.lr
        decay = optim.weight_decay * (len(entry.declaration.shape) > 1)
        wanted = lr, decay if own is None or own.weight_decay is None else own.weight_decay
        if (found := tuple(options.group_of(entry))) != wanted:
            yield f"{name} has the learning rate and weight decay {found}, and should have {wanted}."


def _matches(names: Sequence[str], globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for name in names for glob in globs)


def _is_in(names: Sequence[str], modules: Sequence[str]) -> bool:
    """Of which the end of a name is enough."""
    return _matches([f".{name}" for name in names], [f"*.{module}.*" for module in modules])
