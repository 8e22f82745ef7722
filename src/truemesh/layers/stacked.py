"""Projections with a matrix for each expert, and their LoRA adapters."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truemesh.kernels.grouped import grouped_linear
from truemesh.layers.parameter import Declaration, Layer, constant, uniform
from truemesh.spmd import Mesh, P, R, S, redistribute
from truemesh.spmd.routing import Route, by_sender

# After a stack's name, that of its adapter.
ADAPTER = "_adapter"
# A multiple of every CPU's vector. What is left over at a tensor's end is rounded otherwise.
_VECTOR = 64


class StackedExperts(Layer):
    """A layer on dispatched rows. Each of its `stacks` is a parameter [experts, ..., outputs, inputs]."""

    # In the order in which transformers registers them, which is how peft nests their adapters.
    stacks: tuple[str, ...]
    # In a reproducible run each rank's rows go through apart, and the weight engine is told here whose are next.
    announce_sender: Callable[[int], None] | None = None

    def row_by_row(self, work: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """In a reproducible run, a row's result must not depend on how many rows ep has left beside it."""
        if self.announce_sender is None or torch.compiler.is_compiling():
            return work(*tensors)
        rows = len(tensors[0])
        if rows >= _VECTOR and tensors[0].shape[-1] % _VECTOR == 0:
            return work(*tensors)
        return work(*(F.pad(each, (0, 0) * (each.ndim - 1) + (0, -rows % _VECTOR)) for each in tensors))[:rows]

    def product(self, stack: str, x: Tensor, sizes: Tensor) -> Tensor:
        """Each row times its expert's matrix: [rows, all outputs]."""
        y = grouped_linear(x, getattr(self, stack).flatten(1, -2), sizes)
        adapter = getattr(self, stack + ADAPTER, None)
        return y + adapter(x, sizes) if adapter is not None and adapter.lora_scale else y

    def add_adapter(self, stack: str, rank: int, scale: float, dropout: float = 0.0) -> None:
        self.add_module(stack + ADAPTER, StackAdapter(self.mesh, self.declarations[stack], rank, scale, dropout))

    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters(recurse=False))


def on_routed_rows(experts: nn.Module, rows: Tensor, gates: Tensor, route: Route) -> Tensor:
    announce = getattr(experts, "announce_sender", None)
    if announce is None or route.axis.size == 1:
        return experts(rows, gates, route.sizes)

    def of_sender(sender: int, *own: Tensor) -> Tensor:
        announce(sender)
        return experts(*own)

    return by_sender(of_sender, route, rows, gates)


class StackAdapter(Layer):
    """An A and a B for each expert, split as those of a `Linear` are. A fused gate and up projection share their A."""

    lora_A: Tensor
    lora_B: Tensor

    def __init__(self, mesh: Mesh, stack: Declaration, rank: int, scale: float, dropout: float) -> None:
        super().__init__(mesh)
        experts, *outputs, inputs = stack.shape
        self.lora_scale, self.lora_dropout = scale, dropout
        self.splits_inputs = stack.tp == S(len(stack.shape) - 1)
        of_a, of_b = (S(2), R) if self.splits_inputs else (R, stack.tp)
        # As peft draws them.
        self.declare("lora_A", (experts, rank, inputs), uniform(inputs**-0.5), of_a, per_expert=True, matrix=True)
        self.declare("lora_B", (experts, *outputs, rank), constant(0), of_b, per_expert=True, matrix=True)

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        return grouped_linear(self._down(x, sizes) * self.lora_scale, self.lora_B.flatten(1, -2), sizes)

    def _down(self, x: Tensor, sizes: Tensor) -> Tensor:
        """The product with A, after dropout."""
        down, tp, share = self.lora_A, self.mesh.expert_tp, self.lora_dropout
        if not (share and self.training):
            return grouped_linear(x, down, sizes)
        if tp.size == 1 or self.splits_inputs:
            return grouped_linear(F.dropout(x, share), down, sizes)
        # Each rank would draw a mask of its own for the same value. So each takes a slice of the features instead.
        if padding := -x.shape[-1] % tp.size:
            x, down = F.pad(x, (0, padding)), F.pad(down, (0, padding))
        x, down = (redistribute(each, tp, R, S(-1)) for each in (x, down))
        return redistribute(grouped_linear(F.dropout(x, share), down, sizes), tp, P, R)
