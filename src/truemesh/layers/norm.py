"""Normalisation over the last dimension."""

import torch
from torch import Tensor

from truemesh.batch import Batch
from truemesh.kernels.norm import layer_norm, rms_norm
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.parameter import Contract, Layer, constant, on_stream
from truemesh.spmd import I, Mesh, P, R, S, redistribute
from truemesh.spmd.types import Sharding


class RMSNorm(Layer):
    """`on` is the input's type on tp, if it is not the stream. A `zero_centred` norm scales by 1 + weight."""

    weight: Tensor

    def __init__(
        self,
        mesh: Mesh,
        width: int,
        eps: float,
        on: Sharding | None = None,
        *,
        zero_centred: bool = False,
        initial: float = 1.0,
    ) -> None:
        super().__init__(mesh)
        self.eps, self.zero_centred = eps, zero_centred
        on = on or mesh.stream
        self.contract = Contract(on, on)
        # R when each rank applies the one weight to tokens or heads of its own.
        self.declare("weight", (width,), constant(initial - 1 if zero_centred else initial), I if on is I else R)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """Takes a batch so that a norm can be a unit by itself."""
        if not self.zero_centred:
            # Through a view, the gradient is rounded to the weight's dtype by both engines. A newer FSDP2 would not.
            return rms_norm(x, self.weight.view(-1), self.eps)
        wide = sum_dtype(x.dtype)  # in bfloat16, adding 1 would round a small weight away
        return rms_norm(x.to(wide), 1 + self.weight.to(wide), self.eps).to(x.dtype)


class SplitRMSNorm(Layer):
    """One norm over all the outputs of a ColumnLinear. The ranks of tp exchange only their sums of squares."""

    weight: Tensor

    def __init__(self, mesh: Mesh, width: int, eps: float, multiple_of: int = 1) -> None:
        super().__init__(mesh)
        self.width, self.eps, self.contract = width, eps, Contract(S(-1), S(-1))
        self.declare("weight", (width,), constant(1), S(0), multiple_of)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(sum_dtype(x.dtype))
        squares = redistribute(wide.square().sum(-1, keepdim=True), self.mesh.tp, P, R)
        return (wide * torch.rsqrt(squares / self.width + self.eps) * self.weight).to(x.dtype)


class LayerNorm(Layer):
    weight: Tensor
    bias: Tensor

    def __init__(self, mesh: Mesh, width: int, eps: float) -> None:
        super().__init__(mesh)
        self.eps, self.contract = eps, Contract(mesh.stream, mesh.stream)
        self.declare("weight", (width,), constant(1), on_stream(mesh))
        self.declare("bias", (width,), constant(0), on_stream(mesh))

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
