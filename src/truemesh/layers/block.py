"""The pre-norm decoder block."""

from torch import Tensor, nn

from truemesh.data.batch import Batch
from truemesh.layers.norm import RMSNorm
from truemesh.layers.parameter import Contract, Layer
from truemesh.spmd import Mesh


class Block(Layer):
    def __init__(self, mesh: Mesh, width: int, eps: float, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__(mesh)
        self.contract = Contract(mesh.stream, mesh.stream)
        self.input_layernorm = RMSNorm(mesh, width, eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(mesh, width, eps)
        self.mlp = mlp

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x), batch)
