"""Models as a user of release 27af201 could write them."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.promises import gated_bigram
from truemesh.layers import ColumnLinear, Embedding, Head, Layer, Model, RMSNorm, RowLinear, constant, normal
from truemesh.spmd import I, R, redistribute

INIT = normal(0.2)
VOCABULARY, WIDTH, HIDDEN = 31, 12, 20


class Branch(Layer):
    """Hands the next unit a tuple."""

    def __init__(self, mesh, dropout):
        super().__init__(mesh)
        self.dropout = dropout
        self.up = ColumnLinear(mesh, WIDTH, HIDDEN, INIT)
        self.down = RowLinear(mesh, HIDDEN, WIDTH, INIT)

    def forward(self, x, batch):
        hidden = F.gelu(self.up(redistribute(x, self.mesh.tp, self.mesh.stream, R)))
        return x, self.down(F.dropout(hidden, self.dropout, self.training))


class Join(nn.Module):
    def forward(self, pair, batch):
        x, branch = pair
        return x + branch * ~batch.is_padding().unsqueeze(-1)


class ScaledLoss(Layer):
    """A last unit that is not a `Head`."""

    def __init__(self, mesh, scale):
        super().__init__(mesh)
        self.scale = scale
        self.norm = RMSNorm(mesh, WIDTH, eps=1e-6)
        self.head = Head(mesh, VOCABULARY, WIDTH, INIT)

    def forward(self, x, batch):
        return self.scale * self.head(self.norm(x), batch)


def build(mesh, small, dropout=0.25, scale=0.5):
    units = {"embed": Embedding(mesh, VOCABULARY, WIDTH, INIT)}
    for index in range(2):
        units |= {f"branches.{index}": Branch(mesh, dropout), f"joins.{index}": Join()}
    return Model(units | {"loss": ScaledLoss(mesh, scale)}, VOCABULARY)


def not_finite(mesh, small):
    return build(mesh, small, scale=torch.inf)


def wrong_on_tp(mesh, small):
    """The bug that the manual plants."""
    model = gated_bigram.build(mesh, small)
    model.get_submodule("mixers.0").declare("sharpness", (1,), constant(1), tp=I)
    return model
