"""A model of transformers as a Model: its layers are the units, and its own forward runs them."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truemesh import _torch
from truemesh.batch import NO_TARGET, Batch
from truemesh.errors import InputError
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.head import Head
from truemesh.layers.model import Model
from truemesh.models.fallback.batching import ForwardPass, forward_passes, logits_only_for
from truemesh.models.fallback.config import quietly, transformers_model
from truemesh.models.fallback.float64 import in_float64
from truemesh.models.fallback.modules import Projection, declaration_of, is_projection, layers_of
from truemesh.models.fallback.trial import Trial, trial_of
from truemesh.models.fallback.weights import conversions_of
from truemesh.models.family import Config, text_of
from truemesh.spmd import Mesh


class FallbackModel(Model):
    """It has the very modules of transformers' model, and so the same names."""

    inner: Any
    dtype = torch.float32

    def __init__(self, config: Config, mesh: Mesh, trial: Trial | None = None) -> None:
        super().__init__({}, text_of(config)["vocab_size"])
        self.mesh, self.trial = mesh, trial or trial_of(config)
        inner = transformers_model(config, attn_implementation="eager" if self.trial.needs_eager else None)
        if outside := [name for name in inner.state_dict() if "." not in name]:
            raise InputError(f"{type(inner).__name__} holds {outside[0]} outside its modules, which is not supported.")
        # Out of the module tree, which would have every name twice.
        vars(self)["inner"] = inner
        # The embedding comes first, so that a tied weight has its name.
        embedding = inner.get_input_embeddings()
        for name, child in sorted(inner.named_children(), key=lambda each: embedding not in each[1].modules()):
            self.add_module(name, child)
        self._exchange_projections()
        self.units = dict(layers_of(self))
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name not in self.trial.unused)
        for prefix, module in self.named_modules():
            vars(module)["declarations"] = {
                name: declaration_of(f"{prefix}.{name}", module, tuple(each.shape))
                for name, each in module.named_parameters(recurse=False, remove_duplicate=False)
            }
        for unit in self.units.values():
            unit.forward = functools.partial(self._run_unit, unit, unit.forward)

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.units.values())

    def forward(self, batch: Batch, x: Any = None) -> Tensor:
        self.inner.training = self.training
        tokens, targets = batch.tokens.flatten(), batch.targets.flatten()
        logprobs = torch.zeros(len(tokens), dtype=sum_dtype(self.dtype), device=tokens.device)
        every, picks = None, batch.picks if self.trial.can_pick and not batch.instead_of_loss else None
        for own in forward_passes(batch, self.trial.batching, self.mesh):
            inputs = {"position_ids": batch.positions} if self.trial.batching == "packed" else {}
            # One rank tells of slow kernels.
            with self._precision(), quietly() if self.mesh.rank else nullcontext(), logits_only_for(picks, self.inner):
                output = self.inner(input_ids=tokens[own.indices], use_cache=False, return_dict=True, **inputs)
            if picks is not None:
                own = ForwardPass(picks, own.is_real.flatten()[picks])
            logits, wanted = output.logits.flatten(0, 1), targets[own.indices].where(own.is_real, NO_TARGET).flatten()
            if batch.instead_of_loss:  # padding repeats a document's first token, and must not replace its logits
                every = logits.new_empty(len(tokens) + 1, logits.shape[1]) if every is None else every
                every[own.indices.where(own.is_real, len(tokens)).flatten()] = logits
                continue
            logits = logits if batch.temperature == 1 else logits.to(logprobs.dtype) / batch.temperature
            losses = F.cross_entropy(logits.to(logprobs.dtype), wanted, ignore_index=NO_TARGET, reduction="none")
            logprobs = logprobs.index_add(0, own.indices.flatten(), -losses)
            if batch.hits is not None:
                batch.hits.add_(torch.stack([(logits.argmax(1) == wanted).sum(), (wanted != NO_TARGET).sum()]))
        if batch.instead_of_loss and every is not None:
            return batch.instead_of_loss(self, every[:-1].unflatten(0, batch.tokens.shape))
        in_units = {parameter for unit in self.units.values() for parameter in unit.parameters()}
        logprobs = _using(logprobs, [parameter for parameter in self.parameters() if parameter not in in_units])
        # A copy, since FSDP2 warns of a result that is a view.
        return logprobs.view(batch.tokens.shape).clone() if batch.wants_logprobs else -logprobs.sum()

    def keeps_documents_apart(self) -> bool:
        return True

    def takes_picks(self) -> bool:
        return True

    def has_logits(self) -> bool:
        return True

    def whole_logits(self, x: Tensor) -> Tensor:
        """As a Head's. What `instead_of_loss` is given are the logits already."""
        return x

    def run_in(self, dtype: torch.dtype, device_type: str) -> None:
        super().run_in(dtype, device_type)
        self.dtype = dtype
        for name, module in self.named_modules():
            if name.endswith(".embed_positions") and dtype == torch.bfloat16:  # a buffer would widen the stream
                module.register_forward_hook(lambda _, args, y: y.to(dtype) if isinstance(y, Tensor) else y)
        stacks = [each.shape for name, each in self.named_parameters() if "expert" in name and each.ndim == 3]
        # Its grouped matmul takes neither float64 nor rows that are not a multiple of 16 bytes.
        if dtype == torch.float64 or any(size % 8 for shape in stacks for size in shape[1:]):
            self.inner.set_experts_implementation("eager")

    def training_flops_per_token(self, seq_len: int) -> int:
        """Of the projections and the head alone."""
        return super().training_flops_per_token(seq_len) + 6 * self.inner.get_input_embeddings().weight.numel()

    def _precision(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.bfloat16:  # as in transformers' Trainer. Buffers stay in float32.
            return torch.autocast(self.mesh.device.type, self.dtype, cache_enabled=False)
        return in_float64() if self.dtype == torch.float64 else nullcontext()

    def _run_unit(self, unit: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._precision():  # again, for a recomputation
            leaves, rebuild = _torch.flatten_tree(forward(*args, **kwargs))
        first = next(index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
        leaves[first] = _using(leaves[first], list(unit.parameters()))
        return rebuild(leaves)

    def _exchange_projections(self) -> None:
        head, exchanged = self.inner.get_output_embeddings(), dict[nn.Module, Projection]()
        for name, module in list(self.named_modules(remove_duplicate=False)):
            if not is_projection(module) or module is head:
                continue
            if module not in exchanged:
                exchanged[module] = Projection(self.mesh, module)
            owner, _, leaf = name.rpartition(".")
            # On a GPU, Mamba's kernel reads the weight of its out_proj.
            if name in self.trial.bypassed or (leaf == "out_proj" and hasattr(self.get_submodule(owner), "A_log")):
                exchanged[module].why_no_adapter = f"transformers reads the weight of {leaf} without calling it"
            elif f"{name}.weight" in self.trial.unused:
                exchanged[module].why_no_adapter = "text does not pass through them"
            for model in (self, self.inner):
                model.set_submodule(name, exchanged[module])


def has_plain_head(model: Model) -> bool:
    """A subclass, or a unit around a head, may add to the summed loss what it must not add to each log-probability."""
    return isinstance(model, FallbackModel) or type([*model.units.values()][-1]).forward is Head.forward


def initial_values(config: Config) -> dict[str, Tensor]:
    """All of them, as transformers draws them."""
    transposed = conversions_of(config).transposed
    drawn = transformers_model(config, has_values=True).named_parameters(remove_duplicate=False)
    return {name: parameter.detach().T if name in transposed else parameter.detach() for name, parameter in drawn}


def _using(y: Tensor, parameters: list[nn.Parameter]) -> Tensor:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return _Using.apply(y, *trained) if trained and torch.is_grad_enabled() else y


class _Using(torch.autograd.Function):
    """Gives each parameter a gradient of zero, so that a rank whose expert had no token sums what the others sum."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, *parameters: Tensor) -> Tensor:
        ctx.like = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return y.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *(grad.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.like)
