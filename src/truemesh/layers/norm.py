"""Root-mean-square normalisation."""

import torch.nn.functional as F
from torch import Tensor

from truemesh.data.batch import Batch
from truemesh.layers.parameter import Layer, constant, on_stream
from truemesh.spmd import Mesh
from truemesh.spmd.types import Sharding


class RMSNorm(Layer):
    """Over the last dimension, which must be whole. `tp` is the weight's type, if it is not applied to the stream."""

    weight: Tensor

    def __init__(self, mesh: Mesh, width: int, eps: float, tp: Sharding | None = None) -> None:
        super().__init__(mesh)
        self.eps = eps
        self.declare("weight", (width,), constant(1), tp or on_stream(mesh))

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """Takes a batch so that a norm can be a unit by itself."""
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)
