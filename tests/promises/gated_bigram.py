"""A model of one's own, with a custom layer. From the project's root:

truemesh check  --model.name examples.gated_bigram:build --mesh.dp-shard 2 --mesh.tp 2
truemesh verify --model.name examples.gated_bigram:build --mesh.dp-shard 2 --mesh.tp 2
truemesh train  --model.name examples.gated_bigram:build --mesh.tp 2 --data.seq-len 128 --train.steps 100
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.layers import (
    Batch,
    ColumnLinear,
    Contract,
    Embedding,
    Head,
    Layer,
    Model,
    RMSNorm,
    RowLinear,
    constant,
    normal,
    own_tokens,
    whole_rows,
)
from truemesh.spmd import Mesh, R, S, redistribute

INIT = normal(0.02)


class BigramMixer(Layer):
    """Gates each token's features by those of the token before it. The hidden features are split over tp."""

    def __init__(self, mesh: Mesh, width: int, hidden: int) -> None:
        super().__init__(mesh)
        self.contract = Contract(takes=mesh.stream, returns=mesh.stream)
        self.norm = RMSNorm(mesh, width, eps=1e-6)
        self.value = ColumnLinear(mesh, width, hidden, INIT)
        self.gate = ColumnLinear(mesh, width, hidden, INIT)
        self.out = RowLinear(mesh, hidden, width, INIT)
        self.declare("gate_bias", (hidden,), constant(0), tp=S(0))
        # R: every rank has the one number, and uses it on features of its own.
        self.declare("sharpness", (1,), constant(1), tp=R)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        h = redistribute(self.norm(x), self.mesh.tp, self.mesh.stream, R)  # all tokens, for this rank's features
        previous = own_tokens(F.pad(whole_rows(self.gate(h), self.mesh.cp), (0, 0, 1, -1)), self.mesh.cp)
        previous = previous * (batch.positions > 0).unsqueeze(-1)  # a document does not see the one before it
        gate = torch.sigmoid(self.sharpness * previous + self.gate_bias)
        return x + self.out(F.gelu(self.value(h)) * gate)


def build(mesh: Mesh, small: bool) -> Model:
    """`small` asks for a miniature of the same structure, for `truemesh verify`."""
    vocab_size, width, hidden, depth = (31, 12, 21, 2) if small else (257, 128, 512, 4)
    units = {
        "embed": Embedding(mesh, vocab_size, width, INIT),
        **{f"mixers.{index}": BigramMixer(mesh, width, hidden) for index in range(depth)},
        "norm": RMSNorm(mesh, width, eps=1e-6),
        "head": Head(mesh, vocab_size, width, INIT),
    }
    return Model(units, vocab_size)
