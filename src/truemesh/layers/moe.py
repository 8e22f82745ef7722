"""The mixture of experts. Experts are split over ep, and each one's hidden features over what ep leaves of tp."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truemesh.batch import Batch
from truemesh.kernels.grouped import grouped_bias
from truemesh.layers.parameter import Contract, Initialiser, Layer, constant
from truemesh.layers.picking import for_routed_experts, of_picks, picked, spread
from truemesh.layers.router import Router, ScaledRouter
from truemesh.layers.stacked import StackedExperts, on_routed_rows
from truemesh.spmd import I, Mesh, P, R, S, combine, dispatch, plan_route, redistribute
from truemesh.spmd.mesh import TOKENS
from truemesh.spmd.routing import dispatch_during


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class Experts(StackedExperts):
    """Gated feed-forward layers on dispatched rows. The result is P on expert_tp."""

    stacks = ("gate_up_proj", "down_proj")
    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor
    down_proj_bias: Tensor

    def __init__(
        self,
        mesh: Mesh,
        width: int,
        *,
        experts: int,
        hidden: int,
        init: Initialiser,
        bias: bool = False,
        gating: Callable[[Tensor, Tensor], Tensor] = _swiglu,
    ) -> None:
        super().__init__(mesh)
        self.width, self.hidden, self.has_bias, self.gating = width, hidden, bias, gating
        # The gate and the up projection have a dimension of their own, so that no split falls across them.
        self.declare("gate_up_proj", (experts, 2, hidden, width), init, S(2), per_expert=True, matrix=True)
        self.declare("down_proj", (experts, width, hidden), init, S(2), per_expert=True, matrix=True)
        if bias:
            self.declare("gate_up_proj_bias", (experts, 2, hidden), constant(0), S(2), per_expert=True)
            self.declare("down_proj_bias", (experts, width), constant(0), I, per_expert=True)

    def forward(self, rows: Tensor, gates: Tensor, sizes: Tensor) -> Tensor:
        h = self.product("gate_up_proj", rows, sizes)
        if self.has_bias:
            h = h + grouped_bias(torch.ones_like(gates), self.gate_up_proj_bias.flatten(1), sizes)
        # Gated here and not after the down projection, whose wider output the backward then does not need.
        y = self.product("down_proj", self.row_by_row(self._gated, h.unflatten(1, (2, -1)), gates), sizes)
        if self.has_bias:
            # As a term of the sum, so that it is added once and not by each rank.
            bias = redistribute(self.down_proj_bias, self.mesh.expert_tp, I, P)
            y = y + grouped_bias(gates, bias, sizes)
        return y

    def _gated(self, h: Tensor, gates: Tensor) -> Tensor:
        return self.gating(*h.unbind(1)) * gates


def through_experts(
    mesh: Mesh,
    router: Router | ScaledRouter,
    experts: Experts,
    x: Tensor,
    batch: Batch,
    *,
    router_input: Tensor | None = None,
    meanwhile: Callable[[], Tensor] | None = None,
) -> tuple[Tensor, Any]:
    """From the stream to the stream. Also returns the result of `meanwhile`, which runs while the rows travel."""
    own = redistribute(x, mesh.tp, mesh.stream, S(TOKENS))
    router_input = own if router_input is None else redistribute(router_input, mesh.tp, mesh.stream, S(TOKENS))
    gates, choices = router(router_input, batch)
    tokens, gates, choices = (redistribute(t, mesh.expert_tp, S(TOKENS), R) for t in (own, gates, choices))
    wanted = for_routed_experts(batch, mesh)  # only now, since the router counts every token
    tokens, gates, choices = (picked(t, wanted) for t in (tokens, gates, choices))
    route = plan_route(choices, router.experts, mesh.ep)
    row_gates = dispatch(gates.unsqueeze(-1), route)
    rows, beside = (dispatch(tokens, route), None) if meanwhile is None else dispatch_during(meanwhile, tokens, route)
    rows = on_routed_rows(experts, rows, row_gates, route)
    y = redistribute(spread(combine(rows, route), wanted), mesh.expert_tp, P, S(TOKENS))
    return redistribute(y, mesh.tp, S(TOKENS), mesh.stream), beside


class MoE(Layer):
    """Drops no token. `shared` is a layer that every token also goes through, scaled by the sigmoid of
    `shared_gate` if there is one. The names are those of the router and of `shared` among the parameters.
    """

    def __init__(
        self,
        mesh: Mesh,
        router: Router,
        experts: Experts,
        shared: nn.Module | None = None,
        *,
        shared_gate: nn.Module | None = None,
        router_name: str = "gate",
        shared_name: str = "shared_experts",
    ) -> None:
        super().__init__(mesh)
        self.contract = Contract(mesh.stream, mesh.stream)
        self.router_name, self.count, self.top_k = router_name, router.experts, router.top_k
        self.add_module(router_name, router)
        self.experts, self.shared_name = experts, shared_name
        self.add_module(shared_name, shared)
        self.shared_expert_gate = shared_gate
        self.overlaps_dispatch = shared is not None and mesh.ep.size > 1

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        shared = None if getattr(self, self.shared_name) is None else lambda: self._shared(x, batch)
        router = getattr(self, self.router_name)
        y, of_shared = through_experts(self.mesh, router, self.experts, x, batch, meanwhile=shared)
        return y if of_shared is None else y + of_shared

    def _shared(self, x: Tensor, batch: Batch) -> Tensor:
        y = getattr(self, self.shared_name)(x, *of_picks(batch))
        return y if self.shared_expert_gate is None else y * self.shared_expert_gate(x).sigmoid()

    def flops_per_token(self, seq_len: int) -> int:
        return 6 * self.top_k * self.experts.width * self.experts.hidden

    def has_frozen_weight(self) -> bool:
        return self.experts.is_frozen()
