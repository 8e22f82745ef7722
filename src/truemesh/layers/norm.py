"""Root-mean-square normalisation."""

import torch.nn.functional as F
from torch import Tensor

from truemesh.data.batch import Batch
from truemesh.layers.parameter import Contract, Layer, constant
from truemesh.spmd import I, Mesh, R
from truemesh.spmd.types import Sharding


class RMSNorm(Layer):
    """Over the last dimension, which must be whole. `on` is the input's type on tp, if it is not the stream."""

    weight: Tensor

    def __init__(self, mesh: Mesh, width: int, eps: float, on: Sharding | None = None) -> None:
        super().__init__(mesh)
        self.eps = eps
        on = on or mesh.stream
        self.contract = Contract(on, on)
        # R when each rank applies the one weight to tokens or heads of its own.
        self.declare("weight", (width,), constant(1), I if on is I else R)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """Takes a batch so that a norm can be a unit by itself."""
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)
