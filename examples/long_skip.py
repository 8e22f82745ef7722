"""A skip connection across pipeline stages, with a z-loss and a metric of its own. From the project's root:

truemesh check  --model.name examples.long_skip:build --mesh.pp 2 --mesh.tp 2
truemesh verify --model.name examples.long_skip:build --mesh.pp 2 --mesh.tp 2
truemesh train  --model.name examples.long_skip:build --mesh.pp 2 --data.seq-len 128 --train.steps 100
"""

from torch import Tensor, nn

from truemesh.layers import (
    Attention,
    AuxLoss,
    Batch,
    Block,
    Embedding,
    GatedMLP,
    Head,
    Layer,
    Metric,
    Model,
    Named,
    RMSNorm,
    Rope,
    normal,
)
from truemesh.spmd import Mesh

INIT = normal(0.02)


class Fork(Layer):
    def forward(self, x: Tensor, batch: Batch) -> Named:
        return Named(x, {"early": x})


class Join(Layer):
    """Each token chooses its own mix of the residual stream and of what that was at the fork."""

    reads_named = ("early",)

    def __init__(self, mesh: Mesh, width: int) -> None:
        super().__init__(mesh)
        self.norm, self.chooser = nn.LayerNorm(width), nn.Linear(width, 2)
        self.z_loss = AuxLoss(mesh, "z_loss", weight=1e-2)
        self.largest_logit = Metric(mesh, "largest_logit", "max")

    def forward(self, x: Tensor, batch: Batch, early: Tensor) -> Tensor:
        logits = self.chooser(self.norm(x))
        self.z_loss(logits.logsumexp(-1).square(), batch)
        self.largest_logit(logits, batch)
        of_stream, of_skip = logits.softmax(-1).split(1, -1)
        return of_stream * x + of_skip * early


def build(mesh: Mesh, small: bool) -> Model:
    vocab_size, width, depth = (31, 16, 2) if small else (257, 128, 4)
    rope = Rope(width // 4, {"rope_type": "default", "rope_theta": 1e4}, mesh.device)

    def block() -> Block:
        attention = Attention(mesh, width, heads=4, kv_heads=2, head_dim=width // 4, rope=rope, init=INIT)
        return Block(mesh, width, 1e-6, attention, GatedMLP(mesh, width, 3 * width, INIT))

    units = {
        "embed": Embedding(mesh, vocab_size, width, INIT),
        "fork": Fork(mesh),
        **{f"layers.{index}": block() for index in range(depth)},
        "join": Join(mesh, width),
        "norm": RMSNorm(mesh, width, eps=1e-6),
        "head": Head(mesh, vocab_size, width, INIT),
    }
    return Model(units, vocab_size)
