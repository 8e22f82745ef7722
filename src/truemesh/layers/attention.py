"""Grouped-query attention, with its heads split over tp."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from truemesh.batch import Batch
from truemesh.errors import InputError
from truemesh.layers.context import attend_across
from truemesh.layers.linear import ColumnLinear, RowLinear, project
from truemesh.layers.norm import RMSNorm
from truemesh.layers.parameter import Contract, Initialiser, Layer, share
from truemesh.layers.rope import Rope
from truemesh.spmd import Mesh, R, S, redistribute

HEADS = 2


def mean_keys_seen(length: int, window: int | None = None) -> float:
    """By a query in a document of this length, under a causal mask."""
    most = min(length, window or length)
    return most - most * (most - 1) / (2 * max(1, length))


class Attention(Layer):
    """Query heads that do not divide over tp are padded with zero heads. KV heads that do not divide are shared."""

    sinks: Tensor | None

    def __init__(
        self,
        mesh: Mesh,
        width: int,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rope: Rope,
        init: Initialiser,
        bias: bool = False,
        output_bias: bool | None = None,
        qk_norm_eps: float | None = None,
        window: int | None = None,
        sinks: bool = False,
        gated: bool = False,
        zero_centred: bool = False,
    ) -> None:
        super().__init__(mesh)
        if window is not None and window < 1:
            raise InputError(f"A sliding window must hold at least one token, not {window}.")
        output_bias = bias if output_bias is None else output_bias
        self.contract = Contract(mesh.stream, mesh.stream)
        self.heads, self.kv_heads, self.head_dim, self.rope, self.window = heads, kv_heads, head_dim, rope, window
        # Each head's gate follows its query.
        self.gated, q_dim = gated, head_dim * (2 if gated else 1)
        self.q_proj = ColumnLinear(mesh, width, heads * q_dim, init, bias, multiple_of=q_dim)
        self.k_proj = ColumnLinear(mesh, width, kv_heads * head_dim, init, bias)
        self.v_proj = ColumnLinear(mesh, width, kv_heads * head_dim, init, bias)
        self.o_proj = RowLinear(mesh, heads * head_dim, width, init, output_bias, multiple_of=head_dim)
        self.q_norm, self.k_norm = (
            nn.Identity()
            if qk_norm_eps is None
            else RMSNorm(mesh, head_dim, qk_norm_eps, S(HEADS), zero_centred=zero_centred)
            for _ in range(2)
        )
        if sinks:
            self.declare("sinks", (heads,), init, S(0))
        else:
            self.sinks = None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = redistribute(x, self.mesh.tp, self.mesh.stream, R)
        q, k, v = project(x, self.q_proj, self.k_proj, self.v_proj)
        q, gate = q.unflatten(-1, (-1, self.head_dim * (2 if self.gated else 1))), None
        if self.gated:
            q, gate = q.chunk(2, -1)
        k, v = self.k_norm(self._own_kv_heads(k)), self._own_kv_heads(v)
        q, k = self.rope(self.q_norm(q), k, batch.rope_positions())
        y = attend_across(q, k, v, batch.places, self.mesh.cp, window=self.window, sinks=self.sinks)
        return self.o_proj((y if gate is None else y * gate.sigmoid()).flatten(HEADS))

    def _own_kv_heads(self, x: Tensor) -> Tensor:
        """From this rank's slice of the key or value features, the heads that its query heads read."""
        tp = self.mesh.tp
        if self.kv_heads % tp.size == 0:
            return x.unflatten(-1, (-1, self.head_dim))
        # Sharing the activations, and not the weights, leaves every weight with one owner and one gradient.
        x = redistribute(x, tp, S(-1), R)[..., : self.kv_heads * self.head_dim].unflatten(-1, (-1, self.head_dim))
        group, local_heads = self.heads // self.kv_heads, share(self.heads, tp.size)
        readers = math.gcd(group, local_heads)  # so many adjacent query heads always have one rank and one KV head
        x = x.repeat_interleave(group // readers, dim=HEADS)
        x = F.pad(x, (0, 0, 0, (local_heads * tp.size - self.heads) // readers))
        return redistribute(x, tp, R, S(HEADS))

    def flops_per_token(self, seq_len: int) -> int:
        return round(4 * self.heads * self.head_dim * mean_keys_seen(seq_len, self.window))
