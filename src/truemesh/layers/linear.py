"""Projections: the two halves of a tensor-parallel pair, and one that is not split."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.batch import Batch
from truemesh.layers.parameter import Contract, Initialiser, Layer, constant, on_stream, uniform
from truemesh.layers.picking import spread
from truemesh.spmd import Mesh, P, R, S, redistribute
from truemesh.spmd.types import Sharding


class Linear(Layer):
    weight: Tensor
    bias: Tensor | None
    lora_A: Tensor
    lora_B: Tensor
    # 0 without an adapter.
    lora_scale = 0.0
    lora_dropout = 0.0
    # Set by a family, of a projection that LoRA must leave out.
    why_no_adapter = ""
    # False where selective recomputation keeps the product with the weight, which must then stay as it is.
    adds_in_place = True

    def add_adapter(self, rank: int, scale: float, dropout: float = 0.0) -> None:
        """Add `scale * B @ A` to the weight. The factor that has the weight's split dimension is split alike.

        The other is then R, so an adapter needs no collective of its own.
        """
        own = self.declarations["weight"]
        (outputs, inputs), whole = own.shape, R if isinstance(own.tp, S) else own.tp
        of_a, of_b = (own.tp if own.tp == S(dim) else whole for dim in (1, 0))
        # As peft draws them.
        self.declare("lora_A", (rank, inputs), uniform(inputs**-0.5), of_a, own.multiple_of, matrix=True)
        self.declare("lora_B", (outputs, rank), constant(0), of_b, own.multiple_of, matrix=True)
        self.declare_parts("lora_B", own.parts)
        self.lora_scale, self.lora_dropout = scale, dropout

    def _declare_bias(self, wanted: bool, outputs: int, tp: Sharding, multiple_of: int = 1) -> None:
        if wanted:
            self.declare("bias", (outputs,), constant(0), tp, multiple_of)
        else:
            self.bias = None

    def _product(self, x: Tensor, bias: Tensor | None = None, down: Tensor | None = None) -> Tensor:
        """`down` is the product with A, if `project` has made it."""
        if not (self.lora_scale and self.adds_in_place) or torch.compiler.is_compiling():
            return self._adapted(x, F.linear(x, self.weight, bias), down)
        y, down = F.linear(_matrix(x), self.weight, bias), self._down(x) if down is None else down
        up = self.lora_B.T.to(y.dtype)  # autocast leaves an op in place alone
        return y.addmm_(_matrix(down), up, alpha=self.lora_scale).view(*x.shape[:-1], y.shape[1])

    def _adapted(self, x: Tensor, y: Tensor, down: Tensor | None) -> Tensor:
        if not self.lora_scale:
            return y
        down = (self._down(x) if down is None else down) * self.lora_scale
        # Selective recomputation would keep the result of an mm, which is as large as `y` and cheap to make again.
        return y + torch.bmm(_matrix(down).unsqueeze(0), self.lora_B.T.unsqueeze(0)).squeeze(0).view(y.shape)

    def _down(self, x: Tensor) -> Tensor:
        """The product with A, after dropout."""
        down, tp, share = self.lora_A, self.mesh.tp, self.lora_dropout
        if not (share and self.training):
            return F.linear(x, down)
        assert self.contract is not None
        if tp.size == 1 or isinstance(whole := self.contract.takes, S):
            return F.linear(F.dropout(x, share), down)
        # Each rank would draw a mask of its own for the same value. So each takes a slice of the features instead.
        if padding := -x.shape[-1] % tp.size:
            x, down = F.pad(x, (0, padding)), F.pad(down, (0, padding))
        x, down = (redistribute(each, tp, whole, S(-1)) for each in (x, down))
        return redistribute(F.linear(F.dropout(x, share), down), tp, P, whole)

    def flops_per_token(self, seq_len: int) -> int:
        outputs, inputs = self.declarations["weight"].shape
        return 2 * outputs * inputs


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class WholeLinear(Linear):
    """From the stream to the stream, with the whole weight on every tp rank. For narrow outputs."""

    def __init__(self, mesh: Mesh, inputs: int, outputs: int, init: Initialiser, bias: bool = False) -> None:
        super().__init__(mesh)
        self.contract = Contract(mesh.stream, mesh.stream)
        self.declare("weight", (outputs, inputs), init, on_stream(mesh), matrix=True)
        self._declare_bias(bias, outputs, on_stream(mesh))

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self.bias)


class ColumnLinear(Linear):
    """Takes whole features (R on tp), and returns this rank's slice of the outputs."""

    def __init__(
        self, mesh: Mesh, inputs: int, outputs: int, init: Initialiser, bias: bool = False, multiple_of: int = 1
    ) -> None:
        super().__init__(mesh)
        self.contract = Contract(R, S(-1))
        self.declare("weight", (outputs, inputs), init, S(0), multiple_of, matrix=True)
        self._declare_bias(bias, outputs, S(0), multiple_of)

    def forward(self, x: Tensor, down: Tensor | None = None) -> Tensor:
        return self._product(x, self.bias, down)


def project(x: Tensor, *layers: ColumnLinear) -> list[Tensor]:
    """Each layer's result. Their adapters share a matmul. To join their weights costs more than it saves."""
    if not all(type(layer).forward is ColumnLinear.forward for layer in layers):
        return [layer(x) for layer in layers]
    return [layer(x, down) for layer, down in zip(layers, shared_downs(x, layers), strict=True)]


def shared_downs(x: Tensor, layers: Sequence[ColumnLinear]) -> list[Tensor | None]:
    """The products with A. Under dropout, each adapter has an input of its own."""
    shares = [bool(layer.lora_scale) and not (layer.lora_dropout and layer.training) for layer in layers]
    if sum(shares) < 2:
        return [None] * len(layers)
    factors = [layer.lora_A for layer, is_shared in zip(layers, shares, strict=True) if is_shared]
    downs = list(F.linear(x, torch.cat(factors)).split([len(factor) for factor in factors], -1))
    return [downs.pop(0) if is_shared else None for is_shared in shares]


class RowLinear(Linear):
    """Takes this rank's slice of the features, sums the products over tp, and returns to the stream."""

    def __init__(
        self, mesh: Mesh, inputs: int, outputs: int, init: Initialiser, bias: bool = False, multiple_of: int = 1
    ) -> None:
        super().__init__(mesh)
        self.contract = Contract(S(-1), mesh.stream)
        self.declare("weight", (outputs, inputs), init, S(1), multiple_of, matrix=True)
        self._declare_bias(bias, outputs, on_stream(mesh))

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """With a batch, `x` is of its picks. They go back before the sum, which is so the same for all batches."""
        y = self._product(x)
        y = redistribute(y if batch is None else spread(y, batch), self.mesh.tp, P, self.mesh.stream)
        # After the sum, or each rank would add it.
        bias = self.bias
        return y if bias is None else y + bias
