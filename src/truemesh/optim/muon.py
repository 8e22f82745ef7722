"""Muon for the parameters that are declared as matrices, and AdamW for the others."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from truemesh.layers.model import Declared
from truemesh.optim.adamw import AdamW
from truemesh.optim.dealing import Round, deal
from truemesh.optim.exchange import Held, on_owners
from truemesh.optim.newton_schulz import orthogonalised
from truemesh.optim.options import OptimOptions
from truemesh.parallel.shard import Shard
from truemesh.spmd import Mesh

_MOMENTUM = 0.95


class Muon:
    """As torch.optim.Muon with adjust_lr_fn="match_rms_adamw", but it orthogonalises in `dtype`.

    The momentum is sharded as the weights are. Each matrix is whole only for a moment, and on one rank of the job.
    """

    adamw_class = AdamW

    def __init__(
        self,
        shards: dict[str, Shard],
        declared: Mapping[str, Declared],
        options: OptimOptions,
        mesh: Mesh,
        dtype: torch.dtype,
    ) -> None:
        self.mesh, self.dtype = mesh, dtype
        trained = {name: shard for name, shard in shards.items() if shard.parameter.requires_grad}
        self.shards = {name: shard for name, shard in trained.items() if shard.declaration.rows_of_parts}
        others = {name: trained[name] for name in trained if name not in self.shards}
        self.adamw = self.adamw_class(others, declared, options)
        self.groups = {name: options.group_of(declared[name]) for name in self.shards}
        self.momentum = {name: torch.zeros_like(shard.tensor) for name, shard in self.shards.items()}
        self.sharded_state = {**self.adamw.sharded_state, "momentum": self.momentum}
        self.whole_state = self.adamw.whole_state
        # By the parameters that have a gradient. A vision tower has none in a step without images.
        self._rounds: dict[tuple[str, ...], list[Round]] = {}

    def step(self, lr_scale: float, is_sound: Tensor, excess: Tensor | None = None) -> None:
        """Changes nothing unless `is_sound`, which stays on the device. Each gradient is overwritten by its update."""
        self.adamw.step(lr_scale, is_sound, excess)
        updates = {name: grad for name, shard in self.shards.items() if (grad := shard.grad) is not None}
        if not updates:
            return
        is_unsound, applied = ~is_sound, is_sound.to(next(iter(updates.values())).dtype)
        taken_in = applied * (1 - _MOMENTUM)
        for name, grad in updates.items():
            if excess is not None:
                grad.div_(excess)
            self.lerp_(self.momentum[name], grad.masked_fill_(is_unsound, 0), taken_in)
            self.lerp_(grad, self.momentum[name], _MOMENTUM)  # Nesterov's
        self._orthogonalise(updates)
        decays = {group: 1 - applied * (group.lr * lr_scale * group.weight_decay) for group in self.groups.values()}
        for name, update in updates.items():
            group = self.groups[name]
            self.add_update_(self.shards[name].tensor.mul_(decays[group]), update, applied, group.lr * lr_scale)

    def lerp_(self, start: Tensor, end: Tensor, weight: Tensor | float) -> None:
        start.lerp_(end, weight)

    def add_update_(self, weight: Tensor, update: Tensor, applied: Tensor, lr: float) -> None:
        weight.addcmul_(update, applied, value=-lr)

    def _orthogonalise(self, updates: dict[str, Tensor]) -> None:
        if checker := self.mesh.tp.checker:
            # Types cannot follow work that differs by rank. Its signature is that it takes shards, and leaves shards.
            for name, update in updates.items():
                checker.expect(update, self.shards[name].types, f"Muon's update of {name}", tell_i_from_r=False)
            return
        if (names := tuple(updates)) not in self._rounds:
            self._rounds[names] = deal({name: self.shards[name].declaration for name in names}, self.mesh)
        for axes, parcels in self._rounds[names]:
            held = [Held(parcel, updates[parcel.name][parcel.span]) for parcel in parcels]
            on_owners(self._orthogonalise_whole, held, axes, self.dtype)

    def _orthogonalise_whole(self, owned: list[Held]) -> None:
        """Matrices of one shape share their matmuls."""
        by_shape = defaultdict(list)
        for each in owned:
            for part in self._parts(each):
                by_shape[part.shape[-3] * part.shape[-2], part.shape[-1]].append(part)
        for shape, parts in by_shape.items():
            self._orthogonalise_alike(parts, shape)

    def _orthogonalise_alike(self, parts: list[Tensor], shape: tuple[int, int]) -> None:
        results = orthogonalised(torch.cat([part.to(self.dtype).reshape(-1, *shape) for part in parts]))
        for part, result in zip(parts, results.split([part.shape[:-3].numel() for part in parts]), strict=True):
            part.copy_(result.view(part.shape))

    def _parts(self, whole: Held) -> tuple[Tensor, ...]:
        """Views without padding, as [..., heads, a head's rows, columns]. Most have all their rows in one head."""
        shard = self.shards[whole.parcel.name]
        stack = shard.piece(shard.tensor).values[whole.parcel.span].shape[:-2]
        matrices = whole.values[tuple(map(slice, (*stack, *shard.declaration.shape[-2:])))]
        sizes = list(shard.declaration.parts or shard.declaration.shape[-2:-1])
        return matrices.unflatten(-2, (-1, sum(sizes))).split(sizes, -2) if matrices.numel() else ()
