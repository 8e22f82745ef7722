"""Grouped-query attention, with its heads split over tp."""

import math
from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from truemesh.batch import Batch
from truemesh.errors import InputError
from truemesh.layers.context import attend_across
from truemesh.layers.linear import ColumnLinear, RowLinear, project
from truemesh.layers.norm import RMSNorm, SplitRMSNorm
from truemesh.layers.parameter import Contract, Initialiser, Layer, share
from truemesh.layers.rope import Rope
from truemesh.spmd import Mesh, R, S, redistribute

HEADS = 2


def mean_keys_seen(length: int, window: int | None = None) -> float:
    """By a query in a document of this length, under a causal mask."""
    most = min(length, window or length)
    return most - most * (most - 1) / (2 * max(1, length))


class Attention(Layer):
    """Query heads that do not divide over tp are padded with zero heads. KV heads that do not divide are shared.

    `fused` only names the projections, as the parts of a `qkv_proj`. Each is still split by its own heads.
    """

    sinks: Tensor | None

    def __init__(
        self,
        mesh: Mesh,
        width: int,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rope: Rope | None,
        init: Initialiser,
        bias: bool = False,
        output_bias: bool | None = None,
        qk_norm_eps: float | None = None,
        window: int | None = None,
        sinks: bool = False,
        gated: bool = False,
        zero_centred: bool = False,
        scale: float | None = None,
        norm_across_heads: bool = False,
        fused: bool = False,
    ) -> None:
        super().__init__(mesh)
        if window is not None and window < 1:
            raise InputError(f"A sliding window must hold at least one token, not {window}.")
        if norm_across_heads and (qk_norm_eps is None or gated or zero_centred):
            raise InputError("norm_across_heads needs qk_norm_eps, and goes with neither gated nor zero_centred.")
        output_bias = bias if output_bias is None else output_bias
        self.contract = Contract(mesh.stream, mesh.stream)
        self.heads, self.kv_heads, self.head_dim, self.rope, self.window = heads, kv_heads, head_dim, rope, window
        self.scale, self.norm_across_heads, self.fused = scale, norm_across_heads, fused
        # Each head's gate follows its query.
        self.gated, q_dim = gated, head_dim * (2 if gated else 1)
        q = ColumnLinear(mesh, width, heads * q_dim, init, bias, multiple_of=q_dim)
        k, v = (ColumnLinear(mesh, width, kv_heads * head_dim, init, bias) for _ in range(2))
        if fused:
            self.qkv_proj = nn.ModuleDict({"q": q, "k": k, "v": v})
        else:
            self.q_proj, self.k_proj, self.v_proj = q, k, v
        self.o_proj = RowLinear(mesh, heads * head_dim, width, init, output_bias, multiple_of=head_dim)
        norms: list[nn.Module]
        if qk_norm_eps is None:
            norms = [nn.Identity(), nn.Identity()]
        elif norm_across_heads:
            norms = [
                SplitRMSNorm(mesh, heads * head_dim, qk_norm_eps, multiple_of=head_dim),
                SplitRMSNorm(mesh, kv_heads * head_dim, qk_norm_eps),
            ]
        else:
            norms = [RMSNorm(mesh, head_dim, qk_norm_eps, S(HEADS), zero_centred=zero_centred) for _ in range(2)]
        self.q_norm, self.k_norm = norms
        if sinks:
            self.declare("sinks", (heads,), init, S(0))
        else:
            self.sinks = None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = redistribute(x, self.mesh.tp, self.mesh.stream, R)
        projections: Iterable[Any] = self.qkv_proj.values() if self.fused else (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = project(x, *projections)
        if self.norm_across_heads:
            q, k = self.q_norm(q), self.k_norm(k)
        q, gate = q.unflatten(-1, (-1, self.head_dim * (2 if self.gated else 1))), None
        if self.gated:
            q, gate = q.chunk(2, -1)
        k, v = self._own_kv_heads(k), self._own_kv_heads(v)
        if not self.norm_across_heads:
            k, q = self.k_norm(k), self.q_norm(q)
        if self.rope is not None:
            q, k = self.rope(q, k, batch.rope_positions())
        y = attend_across(q, k, v, batch.places, self.mesh.cp, window=self.window, sinks=self.sinks, scale=self.scale)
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
