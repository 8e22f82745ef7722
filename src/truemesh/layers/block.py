"""The pre-norm decoder block."""

from torch import Tensor, nn

from truemesh.batch import Batch
from truemesh.layers.norm import RMSNorm
from truemesh.layers.parameter import Contract, Layer
from truemesh.spmd import Mesh


class Block(Layer):
    def __init__(
        self, mesh: Mesh, width: int, eps: float, self_attn: nn.Module, mlp: nn.Module, *, zero_centred: bool = False
    ) -> None:
        super().__init__(mesh)
        self.contract = Contract(mesh.stream, mesh.stream)
        self.input_layernorm = RMSNorm(mesh, width, eps, zero_centred=zero_centred)
        self.mixer_name = getattr(self_attn, "name_in_block", "self_attn")
        self.add_module(self.mixer_name, self_attn)
        self.post_attention_layernorm = RMSNorm(mesh, width, eps, zero_centred=zero_centred)
        self.mlp = mlp

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + getattr(self, self.mixer_name)(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x), batch)
