"""Feed-forward layers without a gate: a dense one, and a mixture of experts that may work in a narrower space."""

from torch import Tensor, nn

from truemesh.batch import Batch
from truemesh.layers.linear import ColumnLinear, RowLinear, WholeLinear
from truemesh.layers.mlp import ACTIVATIONS
from truemesh.layers.moe import MoE
from truemesh.layers.parameter import Contract, Initialiser, Layer
from truemesh.layers.picking import for_routed_experts, of_picks, picked, spread
from truemesh.layers.router import Router
from truemesh.layers.stacked import StackedExperts, on_routed_rows
from truemesh.spmd import Mesh, P, R, S, combine, dispatch, plan_route, redistribute
from truemesh.spmd.mesh import TOKENS
from truemesh.spmd.routing import dispatch_during


class MLP(Layer):
    def __init__(
        self, mesh: Mesh, width: int, hidden: int, init: Initialiser, bias: bool = False, activation: str = "relu2"
    ) -> None:
        super().__init__(mesh)
        self.contract = Contract(mesh.stream, mesh.stream)
        self.activation = ACTIVATIONS[activation]
        self.up_proj = ColumnLinear(mesh, width, hidden, init, bias)
        self.down_proj = RowLinear(mesh, hidden, width, init, bias)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        x = picked(redistribute(x, self.mesh.tp, self.mesh.stream, R), batch)
        return self.down_proj(self.activation(self.up_proj(x)), *of_picks(batch))


class UngatedExperts(StackedExperts):
    """On dispatched rows. The result is P on expert_tp."""

    stacks = ("up_proj", "down_proj")
    up_proj: Tensor
    down_proj: Tensor

    def __init__(
        self, mesh: Mesh, width: int, *, experts: int, hidden: int, init: Initialiser, activation: str = "relu2"
    ) -> None:
        super().__init__(mesh)
        self.width, self.hidden, self.activation = width, hidden, ACTIVATIONS[activation]
        self.declare("up_proj", (experts, hidden, width), init, S(1), per_expert=True, matrix=True)
        self.declare("down_proj", (experts, width, hidden), init, S(2), per_expert=True, matrix=True)

    def forward(self, rows: Tensor, gates: Tensor, sizes: Tensor) -> Tensor:
        h = self.row_by_row(self._gated, self.product("up_proj", rows, sizes), gates)
        return self.product("down_proj", h, sizes)

    def _gated(self, h: Tensor, gates: Tensor) -> Tensor:
        return self.activation(h) * gates


class LatentMoE(MoE):
    """`latent` projects to the width of the experts, and back. The router and `shared` read the stream itself."""

    fc1_latent_proj: nn.Module
    fc2_latent_proj: nn.Module

    def __init__(
        self,
        mesh: Mesh,
        router: Router,
        experts: UngatedExperts,
        shared: nn.Module,
        latent: tuple[WholeLinear, WholeLinear] | None = None,
    ) -> None:
        super().__init__(mesh, router, experts, shared)  # type: ignore[arg-type]
        self.fc1_latent_proj, self.fc2_latent_proj = latent or (nn.Identity(), nn.Identity())

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        mesh = self.mesh
        own, latent = (redistribute(t, mesh.tp, mesh.stream, S(TOKENS)) for t in (x, self.fc1_latent_proj(x)))
        gates, choices = getattr(self, self.router_name)(own, batch)
        latent, gates, choices = (redistribute(t, mesh.expert_tp, S(TOKENS), R) for t in (latent, gates, choices))
        wanted = for_routed_experts(batch, mesh)
        latent, gates, choices = (picked(t, wanted) for t in (latent, gates, choices))
        route = plan_route(choices, self.count, mesh.ep)
        row_gates = dispatch(gates.unsqueeze(-1), route)
        rows, of_shared = dispatch_during(lambda: self._shared(x, batch), latent, route)
        y = spread(combine(on_routed_rows(self.experts, rows, row_gates, route), route), wanted)
        y = redistribute(y, mesh.expert_tp, P, S(TOKENS))
        return self.fc2_latent_proj(redistribute(y, mesh.tp, S(TOKENS), mesh.stream)) + of_shared

    def flops_per_token(self, seq_len: int) -> int:
        return 4 * self.top_k * self.experts.width * self.experts.hidden
