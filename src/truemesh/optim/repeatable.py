"""The optimizers of a reproducible run. An element's update has the same bits in a shard of any size.

A CPU's kernels work in vectors, and take what is left over one by one, with other roundings.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.optim.adamw import AdamW
from truemesh.optim.muon import Muon
from truemesh.optim.newton_schulz import orthogonalised

# A multiple of every CPU's vector.
_VECTOR = 64


class RepeatableAdamW(AdamW):
    def update(self, tensors: list[list[Tensor]], updates: list[Tensor], **settings: Any) -> None:
        """The end of each shard goes through a copy that is a whole vector."""
        uneven = [at for at, weight in enumerate(tensors[0]) if weight.is_cpu and weight.numel() % _VECTOR]
        bodies, ends = [[*each] for each in tensors], [list[Tensor]() for _ in tensors]
        for own_bodies, own_ends in zip(bodies, ends, strict=True):
            for at in uneven:
                flat = own_bodies[at].view(-1)
                own_bodies[at], end = flat.tensor_split([len(flat) // _VECTOR * _VECTOR])
                own_ends.append(end)
        with _in_whole_vectors(ends) as padded:
            both = [[*each, *more] for each, more in zip(bodies, padded, strict=True)]
            super().update(both, [*updates, *(updates[at].clone() for at in uneven)], **settings)


@contextmanager
def _in_whole_vectors(ends: list[list[Tensor]]) -> Iterator[list[list[Tensor]]]:
    padded = [[F.pad(end, (0, _VECTOR - len(end))) for end in own] for own in ends]
    yield padded
    for own, copies in zip(ends, padded, strict=True):
        for end, copy in zip(own, copies, strict=True):
            end.copy_(copy[: len(end)])


class RepeatableMuon(Muon):
    """Each op rounds once, so no kernel can fuse a product with a sum in some of the elements."""

    adamw_class = RepeatableAdamW

    def lerp_(self, start: Tensor, end: Tensor, weight: Tensor | float) -> None:
        start.add_((end - start).mul_(weight))

    def add_update_(self, weight: Tensor, update: Tensor, applied: Tensor, lr: float) -> None:
        weight.sub_(update.mul_(applied * lr))

    def _orthogonalise_alike(self, parts: list[Tensor], shape: tuple[int, int]) -> None:
        """One at a time, since the mesh decides which matrices a rank has."""
        for part in parts:
            matrices = part.reshape(-1, 1, *shape)
            results = [
                orthogonalised(each.to(self.dtype, copy=True, memory_format=torch.contiguous_format))
                for each in matrices
            ]
            part.copy_(torch.cat(results).view(part.shape))
