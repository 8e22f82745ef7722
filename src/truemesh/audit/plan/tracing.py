"""Running one pass of the real model onto a tape, with one unit of each kind."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truemesh.audit.holdings import Inventory
from truemesh.audit.kinds import keep_one_of_each
from truemesh.audit.plan.fusion import fuse
from truemesh.audit.plan.hardware import Hardware
from truemesh.audit.plan.profile import Profile, profile_of
from truemesh.audit.plan.tape import Tape
from truemesh.audit.trace import Case, sample_batch
from truemesh.layers.head import Head, chunk_tokens
from truemesh.layers.model import Model
from truemesh.models.source import ModelSource
from truemesh.parallel.blocks import compiled_units, recompute_blocks
from truemesh.parallel.fsdp2 import uses_fsdp2
from truemesh.parallel.graph import apply_graph, begin_step
from truemesh.parallel.pipeline import untie
from truemesh.parallel.weights import Engine, give_buffers, set_master_dtypes
from truemesh.spmd import Mesh, compat
from truemesh.train.balance import Balancer
from truemesh.train.patterns import freeze
from truemesh.train.recipe import Recipe


class Tracer:
    """For the meshes that have the same tp, cp and ep as the recipe's, and so the same layers."""

    def __init__(self, recipe: Recipe, source: ModelSource, hardware: Hardware, kind_of: dict[str, str]) -> None:
        self.source, self.hardware = source, hardware
        self.mesh = Mesh(**recipe.mesh.layout)
        self.mesh.report_to(Tape())
        self.model = source.build(self.mesh)
        freeze(self.model, recipe)
        self.inventory = Inventory(self.model, kind_of)
        keep_one_of_each(self.model, kind_of)
        for layer in self.model.modules():
            if isinstance(layer, Head):
                layer.chunk = chunk_tokens(hardware.device)

    def profile(self, recipe: Recipe, engine: Engine) -> Profile:
        """FSDP2's parameters are whole in the trace. What it does around a unit is worked out from their sizes."""
        model, mesh, tape, train = self.model, Mesh(**recipe.mesh.layout), Tape(), recipe.train
        mesh.report_to(tape)
        batch = sample_batch(recipe, self.source, mesh, Case.FULL)
        with _restored(model), compat.fake_tensor_mode(), ExitStack() as stack:
            if self.hardware.device != "cpu" and train.compile == "none":
                stack.enter_context(mock.patch.object(F, "rms_norm", _FusedNorm.run))
            if mesh.pp.size > 1:
                untie(model, [[name] for name in model.units], [0] * len(model.units))
            compiled = compiled_units(model, train.compile or "none", self.hardware.device)
            recompute_blocks(model, train.recompute)
            _give_weights(model, mesh, engine, tape)
            Balancer(model, mesh, recipe)
            stream_bytes = _watch_units(model, tape)
            batch = batch.map(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
            batch_bytes: list[int] = []
            batch.map(lambda tensor: batch_bytes.append(tensor.nbytes) or tensor)  # type: ignore[func-returns-value]
            with tape:
                model(batch).backward()
            # Now, while what the pass has left is still there.
            units = list(model.units.values())
            ops, buffers = fuse(tape.ops, tape.buffers, lambda number: units[number] in compiled)
            return profile_of(ops, buffers, self.hardware, engine.dtype, stream_bytes, sum(batch_bytes))


def _give_weights(model: Model, mesh: Mesh, engine: Engine, tape: Tape) -> None:
    set_master_dtypes(model, engine)
    declared = model.declared()
    plain = [name for name, entry in declared.items() if not uses_fsdp2(entry.declaration, mesh, engine.name)]
    gathered = apply_graph(model, mesh, engine.dtype, plain, engine.graph)
    begin_step(gathered.values())
    for name in declared.keys() - plain:
        original = model.get_parameter(name)
        whole = nn.Parameter(torch.empty(original.shape, dtype=engine.dtype), original.requires_grad)
        for _, layer, attribute in declared[name].holders:
            layer.register_parameter(attribute, whole)
    give_buffers(model, dict(model.named_buffers(remove_duplicate=False)), mesh, engine.dtype)

    def land(name: str, parameter: Any) -> None:
        tape.land(name not in plain, gathered[name].gradient() if parameter.grad is None else parameter.grad)

    for name, parameter in model.named_parameters():
        held = gathered[name].of_step if name in gathered else None
        tape.buffer_of(parameter if held is None else held).is_weight = True
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(partial(land, name))


def _watch_units(model: Model, tape: Tape) -> list[int]:
    """Returns a list that gets the bytes of each unit's result."""
    sizes: list[int] = []
    for unit in dict.fromkeys(model.units.values()):
        unit.register_forward_pre_hook(lambda *_: tape.begin_unit(len(sizes)))
        unit.register_forward_hook(lambda _, __, result: sizes.append(result.nbytes))
    return sizes


@contextmanager
def _restored(model: Model) -> Iterator[None]:
    """Undoes what a trace does to the modules, since building the whole model again takes longer than the trace."""
    before = [
        (module, type(module), {key: copy.copy(v) if isinstance(v, dict) else v for key, v in vars(module).items()})
        for module in model.modules()
    ]
    try:
        yield
    finally:
        for module, kind, attributes in before:
            module.__class__, module.__dict__ = kind, attributes


class _FusedNorm(torch.autograd.Function):
    """A GPU has one kernel for this, which keeps only its input. Fake tensors would get a CPU's many ops."""

    @classmethod
    def run(cls, input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: Any = None) -> Tensor:
        return cls.apply(input, weight)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return grad * x, grad.sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
