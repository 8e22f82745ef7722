"""The gated feed-forward layer, with its hidden features split over tp."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from truemesh.batch import Batch
from truemesh.layers.linear import ColumnLinear, RowLinear, project
from truemesh.layers.parameter import Contract, Initialiser, Layer
from truemesh.spmd import Mesh, R, redistribute

# Under transformers' names.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class GatedMLP(Layer):
    def __init__(
        self, mesh: Mesh, width: int, hidden: int, init: Initialiser, bias: bool = False, activation: str = "silu"
    ) -> None:
        super().__init__(mesh)
        self.contract = Contract(mesh.stream, mesh.stream)
        self.activation = ACTIVATIONS[activation]
        self.gate_proj = ColumnLinear(mesh, width, hidden, init, bias)
        self.up_proj = ColumnLinear(mesh, width, hidden, init, bias)
        self.down_proj = RowLinear(mesh, hidden, width, init, bias)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        x = redistribute(x, self.mesh.tp, self.mesh.stream, R)
        gate, up = project(x, self.gate_proj, self.up_proj)
        return self.down_proj(self.activation(gate) * up)
