"""Keeping the experts' loads even, from what the routers count in a whole step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from truemesh.layers.reporting import LOAD_METRICS
from truemesh.layers.router import Router


def balance(routers: Sequence[Router], counts: Sequence[Tensor], rate: float, is_sound: Tensor) -> dict[str, Tensor]:
    """Move the routing biases by `rate` if the step `is_sound`, and return the metrics of the experts' load."""
    if not routers:
        return {}
    loads = []
    for router, own in zip(routers, counts, strict=True):
        # Whole numbers, so that an expert with exactly its share is seen to have it.
        surplus = own * router.experts - own.sum()
        bias = router.e_score_correction_bias
        # Another pipeline stage's router was left on the host.
        if rate and not router.has_frozen_bias and bias.device == own.device:
            bias -= rate * surplus.sign().to(bias.dtype) * is_sound
        loads.append(own * router.experts / own.sum().clamp(min=1))
    load = torch.cat(loads)
    return dict(zip(LOAD_METRICS, (load.max(), load.min(), (load == 0).double().mean()), strict=True))
