"""AdamW on each rank's shards."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from truemesh.layers.model import Declared
from truemesh.optim.options import OptimOptions
from truemesh.parallel.shard import Shard


class AdamW:
    """torch's fused AdamW. It names its own state, which exists from the start so that a checkpoint can fill it."""

    def __init__(self, shards: dict[str, Shard], declared: Mapping[str, Declared], options: OptimOptions) -> None:
        self.shards = {name: shard for name, shard in shards.items() if shard.parameter.requires_grad}
        self.groups = {name: options.group_of(declared[name]) for name in self.shards}
        self.betas, self.eps = options.betas, options.eps
        self.exp_avg = {name: torch.zeros_like(shard.tensor) for name, shard in self.shards.items()}
        self.exp_avg_sq = {name: torch.zeros_like(shard.tensor) for name, shard in self.shards.items()}
        # As in torch, a parameter without a gradient sits the step out, so each counts its own updates.
        self.updates = {name: shard.tensor.new_zeros(1, dtype=torch.float32) for name, shard in self.shards.items()}
        self.sharded_state = {"exp_avg": self.exp_avg, "exp_avg_sq": self.exp_avg_sq}
        self.whole_state = {"updates": self.updates}

    def step(self, lr_scale: float, is_sound: Tensor, excess: Tensor | None = None) -> None:
        """Changes nothing unless `is_sound`, which stays on the device so that the host need not wait for it.

        The gradients are divided by `excess`, which clips them without a pass of its own.
        """
        grads = {name: grad for name, shard in self.shards.items() if (grad := shard.grad) is not None}
        for name in [name for name, grad in grads.items() if not grad.numel()]:
            self.updates[name] += is_sound
            del grads[name]
        # The kernel takes it only in float32.
        if excess is not None and any(grad.dtype == torch.float64 for grad in grads.values()):
            grads, excess = {name: grad.div_(excess) for name, grad in grads.items()}, None
        for group in dict.fromkeys(self.groups[name] for name in grads):
            names = [name for name in grads if self.groups[name] == group]
            self.update(
                [
                    [self.shards[name].tensor for name in names],
                    [grads[name].contiguous() for name in names],
                    [self.exp_avg[name] for name in names],
                    [self.exp_avg_sq[name] for name in names],
                ],
                [self.updates[name] for name in names],
                fused=True,
                grad_scale=None if excess is None else excess.float(),
                found_inf=(~is_sound).float(),
                amsgrad=False,
                beta1=self.betas[0],
                beta2=self.betas[1],
                lr=group.lr * lr_scale,
                weight_decay=group.weight_decay,
                eps=self.eps,
                maximize=False,
            )

    def update(self, tensors: list[list[Tensor]], updates: list[Tensor], **settings: Any) -> None:
        """`tensors` are the weights, their gradients and the two moments."""
        weights, grads, exp_avg, exp_avg_sq = tensors
        adamw(weights, grads, exp_avg, exp_avg_sq, [], updates, **settings)
