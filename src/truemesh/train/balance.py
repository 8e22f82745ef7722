"""Keeping the experts' loads even, from what the routers count in a whole step."""

import torch
from torch import Tensor

from truemesh.layers.model import Model
from truemesh.spmd import I, Mesh, P, redistribute
from truemesh.train.recipe import Recipe


class Balancer:
    """Of the whole model: a router on another stage counts nothing here. Does nothing without routers."""

    def __init__(self, model: Model, mesh: Mesh, recipe: Recipe) -> None:
        self.mesh, self.routers, self.moe = mesh, model.routers, recipe.moe
        # The auxiliary loss is a mean over the step's rows and the model's routers.
        self.terms = recipe.train.batch * len(self.routers)
        self.tallies = [
            torch.zeros(router.experts + 1, dtype=torch.float64, device=mesh.device, requires_grad=True)
            for router in self.routers
        ]
        for router, tally in zip(self.routers, self.tallies, strict=True):
            router.tally, router.aux_weight = tally, (self.moe.aux_loss or 0) / self.terms

    def finish_step(self, is_sound: Tensor) -> dict[str, Tensor]:
        """Move the routing biases if the step `is_sound`, and return the step's metrics."""
        if not self.routers:
            return {}
        totals = torch.cat([torch.zeros_like(tally) if tally.grad is None else tally.grad for tally in self.tallies])
        totals = redistribute(redistribute(totals, self.mesh.tp, P, I), self.mesh.dp_cp, P, I)
        totals = redistribute(totals, self.mesh.pp, P, I)
        loads, aux_losses = [], []
        for router, tally, total in zip(
            self.routers, self.tallies, totals.split([len(tally) for tally in self.tallies]), strict=True
        ):
            tally.grad, counts = None, total[:-1]
            # Whole numbers, so that an expert with exactly its share is seen to have it.
            surplus = counts * router.experts - counts.sum()
            if self.moe.bias_rate:
                bias = router.e_score_correction_bias
                bias -= self.moe.bias_rate * surplus.sign().to(bias.dtype) * is_sound
            loads.append(counts * router.experts / counts.sum().clamp(min=1))
            aux_losses.append(total[-1])
        load = torch.cat(loads)
        metrics = {"aux_loss": torch.stack(aux_losses).sum() / self.terms} if self.moe.aux_loss else {}
        return metrics | {
            "expert_load_max": load.max(),
            "expert_load_min": load.min(),
            "experts_idle": (load == 0).double().mean(),
        }
