"""Auxiliary losses and metrics: the way out of a layer for what is not the residual stream."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from truemesh import _torch
from truemesh.batch import Batch, Reports
from truemesh.errors import InputError
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.parameter import Layer
from truemesh.spmd import I, Mesh, P, R, S, redistribute
from truemesh.spmd.collectives import own_maximum
from truemesh.spmd.mesh import TOKENS
from truemesh.spmd.types import Sharding, normalised

LOAD_METRICS = ("expert_load_max", "expert_load_min", "experts_idle")
# A step's own metrics.
_TAKEN = ("step", "loss", "validation_loss", "grad_norm", "lr", "tokens", "seconds", "aux_loss", *LOAD_METRICS)


class Metric(Layer):
    """Logs the mean or the maximum, over a step's tokens, of the [rows, tokens, ...] that it is called with.

    A mean first sums each token's other dimensions. `on` is the values' type on tp, if it is not the stream's.
    """

    def __init__(
        self, mesh: Mesh, name: str, reduce: Literal["mean", "max"] = "mean", on: Sharding | None = None
    ) -> None:
        super().__init__(mesh)
        if name in _TAKEN:
            raise InputError(f"A step already has a metric called {name}. Choose another name.")
        if reduce not in ("mean", "max") or (reduce == "max" and on is P):
            raise InputError(f'The metric {name} must be a "mean", or the "max" of values that are not Partial.')
        self.name, self.reduce, self.on = name, reduce, on or mesh.stream

    def forward(self, values: Tensor, batch: Batch) -> None:
        if batch.reports is None:
            return
        tp, on, is_real = self.mesh.tp, normalised(self.on, values.shape), ~batch.is_padding()
        if on == S(TOKENS):
            is_real = redistribute(is_real, tp, R, on)
        if values.shape[:2] != is_real.shape:
            raise InputError(
                f"{self.name} takes a value for each token: {list(is_real.shape)} on this rank, since it is {on} on "
                f"tp, and then any other dimensions. It was given {list(values.shape)}."
            )
        values, is_real = values.to(sum_dtype(values.dtype)), is_real[(..., *[None] * (values.ndim - 2))]
        if self.reduce == "max":
            batch.reports.add_maximum(self.name, own_maximum(values.where(is_real, -torch.inf), tp))
        else:
            total = values.where(is_real, 0).sum()
            self._report(redistribute(total, tp, P if isinstance(on, S) else on, P), batch.reports)

    def _report(self, term: Tensor, reports: Reports) -> None:
        reports.add_sum(self.name, term)


class AuxLoss(Metric):
    """Adds `weight` times the mean to what training minimises. It is logged apart from `loss`, without the weight."""

    def __init__(self, mesh: Mesh, name: str, weight: float, on: Sharding | None = None) -> None:
        super().__init__(mesh, name, "mean", on)
        self.loss_weight = weight

    def _report(self, term: Tensor, reports: Reports) -> None:
        super()._report(term, reports)
        reports.add_loss("tokens", self.loss_weight * term)


class MtpLoss(Layer):
    """Adds `weight` times the mean over the depths of multi-token prediction, each a mean over its own targets."""

    def __init__(self, mesh: Mesh, depths: int, weight: float) -> None:
        super().__init__(mesh)
        self.loss_weight = weight / depths
        # What each depth's two sums are reported as.
        self.losses, self.counts = ([f"{what} of mtp.{i}" for i in range(depths)] for what in ("loss", "targets"))

    def report(self, totals: Sequence[Tensor], batch: Batch) -> None:
        """`totals` are the depths' summed cross-entropies."""
        assert batch.reports is not None
        for index, count in enumerate(batch.counts_ahead()):
            term = redistribute(totals[index], self.mesh.tp, I, P)
            batch.reports.add_sum(self.losses[index], term)
            batch.reports.add_sum(self.counts[index], redistribute(count, self.mesh.tp, I, P))
            batch.reports.add_loss(self.counts[index], self.loss_weight * term)

    def mean(self, sums: Mapping[str, Tensor]) -> Tensor:
        """Of a whole step."""
        pairs = zip(self.losses, self.counts, strict=True)
        return torch.cat([sums[loss] / sums[count].clamp(min=1) for loss, count in pairs]).mean()


def also_minimise(y: Any, term: Tensor) -> Any:
    """The term rides on a stage's result, since its backward starts from nothing else."""
    leaves, rebuild = _torch.flatten_tree(y)
    first = next(index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.is_floating_point())
    leaves[first] = _AlsoMinimise.apply(leaves[first], term)
    return rebuild(leaves)


class _AlsoMinimise(torch.autograd.Function):
    """Returns `x`, and gives `term` the gradient that it would get if it were added to the loss."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, term: Tensor) -> Tensor:
        ctx.dtype = term.dtype
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=ctx.dtype)
