"""Projections: the two halves of a tensor-parallel pair, and one that is not split."""

import torch.nn.functional as F
from torch import Tensor

from truemesh.layers.parameter import Contract, Initialiser, Layer, constant, on_stream
from truemesh.spmd import Mesh, P, R, S, redistribute


class _Linear(Layer):
    weight: Tensor
    bias: Tensor | None

    def flops_per_token(self, seq_len: int) -> int:
        outputs, inputs = self.declarations["weight"].shape
        return 2 * outputs * inputs


class WholeLinear(_Linear):
    """From the stream to the stream, with the whole weight on every tp rank. For narrow outputs."""

    def __init__(self, mesh: Mesh, inputs: int, outputs: int, init: Initialiser, bias: bool = False) -> None:
        super().__init__(mesh)
        self.contract = Contract(mesh.stream, mesh.stream)
        self.declare("weight", (outputs, inputs), init, on_stream(mesh))
        if bias:
            self.declare("bias", (outputs,), constant(0), on_stream(mesh))
        else:
            self.bias = None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class ColumnLinear(_Linear):
    """Takes whole features (R on tp), and returns this rank's slice of the outputs."""

    def __init__(
        self, mesh: Mesh, inputs: int, outputs: int, init: Initialiser, bias: bool = False, multiple_of: int = 1
    ) -> None:
        super().__init__(mesh)
        self.contract = Contract(R, S(-1))
        self.declare("weight", (outputs, inputs), init, S(0), multiple_of)
        if bias:
            self.declare("bias", (outputs,), constant(0), S(0), multiple_of)
        else:
            self.bias = None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class RowLinear(_Linear):
    """Takes this rank's slice of the features, sums the products over tp, and returns to the stream."""

    def __init__(
        self, mesh: Mesh, inputs: int, outputs: int, init: Initialiser, bias: bool = False, multiple_of: int = 1
    ) -> None:
        super().__init__(mesh)
        self.contract = Contract(S(-1), mesh.stream)
        self.declare("weight", (outputs, inputs), init, S(1), multiple_of)
        if bias:
            self.declare("bias", (outputs,), constant(0), on_stream(mesh))
        else:
            self.bias = None

    def forward(self, x: Tensor) -> Tensor:
        y = redistribute(F.linear(x, self.weight), self.mesh.tp, P, self.mesh.stream)
        # After the sum, or each rank would add it.
        bias = self.bias
        return y if bias is None else y + bias
