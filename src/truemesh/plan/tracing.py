"""Running the engine's forward and backward onto a tape, with one unit of each kind."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truemesh import _torch
from truemesh._torch import tracing as torch_tracing
from truemesh.check.holdings import Inventory
from truemesh.check.kinds import keep_one_of_each
from truemesh.check.trace import Case, sample_batch
from truemesh.engine import RankEngine
from truemesh.layers.head import Head, chunk_tokens
from truemesh.layers.model import Model, Named, reads_images, reads_named
from truemesh.layers.parameter import Layer
from truemesh.models.source import ModelSource
from truemesh.parallel.blocks import compiled_units
from truemesh.parallel.options import Options
from truemesh.parallel.pipeline import Pipeline, untie
from truemesh.parallel.weights import Weights
from truemesh.plan.fusion import drop_scratch_of_mixers, fuse
from truemesh.plan.hardware import Hardware
from truemesh.plan.profile import Profile, profile_of
from truemesh.plan.tape import Tape
from truemesh.plan.workload import Shape
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import task_class
from truemesh.spmd import Mesh


class Tracer:
    """For the meshes that have the same tp, cp and ep as that of `settings`, and so the same layers."""

    def __init__(self, settings: Settings, source: ModelSource, hardware: Hardware, kind_of: dict[str, str]) -> None:
        self.source, self.hardware = source, hardware
        self.mesh = Mesh(**settings.mesh.layout)
        self.mesh.report_to(Tape())
        self.model = source.build(self.mesh)
        self.inventory = Inventory(self.model, kind_of)
        keep_one_of_each(self.model, kind_of)
        # For each unit, the numbers that sampling keeps for a token and for a sequence.
        self.cache_sizes = np.array([*map(_cache_sizes, self.model.units.values())])[self.inventory.kind_numbers]
        self.trains = any(parameter.requires_grad for parameter in self.model.parameters())
        for layer in self.model.modules():
            if isinstance(layer, Head):
                layer.chunk = chunk_tokens(hardware.device)

    def profile(self, settings: Settings, shape: Shape) -> Profile:
        """Of one micro-batch. A frozen model runs only its forward, and with no targets only up to its head."""
        model, mesh, tape, options = self.model, Mesh(**settings.mesh.layout), Tape(), settings.options
        mesh.report_to(tape)
        sized = settings.changed("train", micro_batch=shape.rows).changed("data", seq_len=shape.length)
        batch = sample_batch(sized, self.source, mesh, Case.FULL if shape.has_images else Case.NO_IMAGES, shape.targets)
        compiled = compiled_units(model, options.compile, self.hardware.device)
        is_compiled = [unit in compiled for unit in model.units.values()]
        profiles, task = [], task_class(settings)(settings)

        def read_tape() -> None:
            fuse(tape, is_compiled)
            if self.hardware.device == "cpu" and options.builds_kernels and options.dtype.itemsize >= 4:
                drop_scratch_of_mixers(tape)
            profiles.append(profile_of(tape, self.hardware, options.dtype, _bytes_in(batch)))

        has_fused_norm = options.compile == "none" and (self.hardware.device != "cpu" or options.dtype.itemsize >= 4)
        replaced = {"rms_norm": _FusedNorm.run} if has_fused_norm else {}
        with _restored(model), torch_tracing.fake_tensor_mode(), _torch.replacing_functions(replaced):
            if mesh.pp.size > 1:
                untie(model, [[name] for name in model.units], [0] * len(model.units))
            _watch_units(model, tape)
            on_tape = partial(_OnTape, tape, read_tape)
            optim = settings.optim_options if self.trains else None
            # A reproducible run's sums are worked out from the parameters' sizes.
            plain = options._replace(compile="none", reproducible=False)
            engine = RankEngine(model, mesh, plain, optim, make_pipeline=on_tape)
            fake = batch.map(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
            if not shape.targets:
                fake = fake._replace(instead_of_loss=lambda head, x: x)
            if self.trains:
                task.rehearse(engine, fake, lambda size, dtype, _: torch.empty(size, dtype=dtype))
            else:
                engine.logprobs([fake])
        return profiles[0]


class _WholeForFsdp2(Weights):
    """What FSDP2 does around a unit is worked out from the parameters' sizes."""

    by_fsdp2: frozenset[str] = frozenset()

    def give_to_fsdp2(self, names: list[str]) -> None:
        self.by_fsdp2, declared = frozenset(names), self.model.declared()
        for name in names:
            like = self.model.get_parameter(name)
            declared[name].hold(nn.Parameter(torch.empty(like.shape, dtype=self.options.dtype), like.requires_grad))


class _OnTape(Pipeline):
    """One stage, whatever the mesh. The tape has what is done for each micro-batch, and not what is done once."""

    def __init__(self, tape: Tape, read_tape: Callable[[], None], model: Model, mesh: Mesh, options: Options) -> None:
        self.tape, self.read_tape = tape, read_tape
        super().__init__(model, mesh, options, [list(model.units)])

    def shard(self, model: Model) -> Weights:
        self.weights = _WholeForFsdp2(model, self.mesh, self.options)
        return self.weights

    @contextmanager
    def gathered(self, for_backward: bool) -> Iterator[None]:
        with super().gathered(for_backward):
            for name, parameter in self.model.named_parameters():
                gathered = self.weights.graph.gathered.get(name) or self.weights.graph.packed.get(name)
                weight = parameter if not gathered or gathered.held is None else gathered.held
                self.tape.buffer_of(weight).is_weight = True
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(partial(self._land, name))
            with self.tape:
                yield
            self.read_tape()  # now, while what the micro-batch has left is still there

    def _land(self, name: str, parameter: Any) -> None:
        grad = self.weights.graph.gathered[name].gradient() if parameter.grad is None else parameter.grad
        self.tape.land(name in self.weights.by_fsdp2, grad)


def _cache_sizes(unit: nn.Module) -> np.ndarray:
    return np.sum([(0, 0), *(layer.cache_sizes() for layer in unit.modules() if isinstance(layer, Layer))], 0)


def _bytes_in(tree: Any) -> int:
    return sum(each.nbytes for each in _torch.flatten_tree(tree)[0] if isinstance(each, Tensor))


def _watch_units(model: Model, tape: Tape) -> None:
    sizes, named, units = tape.result_bytes, dict[str, int](), list(model.units.values())

    def begin(unit: nn.Module, args: Any) -> None:
        while units[len(sizes)] is not unit and reads_images(units[len(sizes)]):  # which has had none to read
            sizes.append(sizes[-1] if sizes else 0)
        tape.begin_unit(len(sizes))

    def note(unit: nn.Module, args: Any, result: Any) -> None:
        x, tensors = result if isinstance(result, Named) else (result, {})
        named.update({name: tensor.nbytes for name, tensor in tensors.items()})
        later = {name for each in units[len(sizes) + 1 :] for name in reads_named(each)}
        sizes.append(_bytes_in(x) + sum(named.get(name, 0) for name in later))

    for unit in dict.fromkeys(units):
        unit.register_forward_pre_hook(begin)
        unit.register_forward_hook(note)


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
    """As a GPU's kernel and ours for a CPU, it keeps only its input. Fake tensors would get torch's many ops."""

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
