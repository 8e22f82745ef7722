"""What a rank holds of each unit's parameters, from their declarations."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.layers.parameter import Declaration
from truemesh.layers.reporting import Metric, MtpLoss
from truemesh.optim.dealing import Round, deal
from truemesh.parallel.options import RECOMPUTE_MODES, Options
from truemesh.parallel.packed import packed_shape
from truemesh.parallel.shard import Cut, uses_fsdp2
from truemesh.parallel.stage_ranks import ranks_of_stages
from truemesh.spmd import Axis, I, Mesh, R

# The places along the last dimension of `Holdings.counts`. A stage's copy of a tied weight is trained, and not updated.
ALL, TRAINED, UPDATED = range(3)
# And along the one before it.
SPLIT_ON_TP, I_ON_TP, R_ON_TP = range(3)


class Weight(NamedTuple):
    declaration: Declaration
    is_trained: bool
    # The numbers of the units that use it.
    users: list[int]


class Inventory:
    """Of a whole model. `kind_of` gives the unit that stands for each, and only those are looked into."""

    def __init__(self, model: Model, kind_of: Mapping[str, str]) -> None:
        self.units = list(model.units)
        self.kinds = list(dict.fromkeys(kind_of.values()))
        self.kind_numbers = np.array([self.kinds.index(kind_of[name]) for name in self.units])
        # The numbers that the ranks combine for a step's metrics. The routers share one for their auxiliary loss.
        names = {layer.name for layer in model.modules() if isinstance(layer, Metric)}
        self.reported = len(names) + bool(model.routers) + sum(router.experts for router in model.routers)
        self.mtp_depths = sum(len(layer.losses) for layer in model.modules() if isinstance(layer, MtpLoss))
        self.reported += 2 * self.mtp_depths
        declarations = {model.get_parameter(name): entry.declaration for name, entry in model.declared().items()}
        weights = {parameter: Weight(each, parameter.requires_grad, []) for parameter, each in declarations.items()}
        for number, unit in enumerate(model.units.values()):
            for parameter in unit.parameters():
                weights[parameter].users.append(number)
        self.shared = [weight for weight in weights.values() if len(weight.users) > 1]
        self.own = [
            [weights[parameter] for parameter in model.units[kind].parameters() if len(weights[parameter].users) == 1]
            for kind in self.kinds
        ]


class Tie(NamedTuple):
    stage: int
    copy_stage: int
    elements: int
    is_trained: bool


class Holdings:
    """`counts` has the elements of one rank's shards: [unit, dense or per expert, type on tp, what becomes of them]."""

    def __init__(
        self, inventory: Inventory, mesh: Mesh, stages: Sequence[Sequence[str]], options: Options, optimizer: str
    ) -> None:
        self.inventory, self.mesh, self.options = inventory, mesh, options
        self.narrow, self.wide = options.dtype.itemsize, sum_dtype(options.dtype).itemsize
        # For dense parameters and for experts': the ranks that share them out, and how.
        self.axes = mesh.shard, mesh.expert_shard
        self.ranks = np.array([axis.size for axis in self.axes])
        self.by_fsdp2, self.is_cut_across = np.zeros((2, 2), bool)
        self.stage_of = np.repeat(range(len(stages)), [len(names) for names in stages])
        self.stage_ranks = ranks_of_stages(options.schedule, mesh.pp.size)

        of_kinds = np.zeros((len(inventory.kinds), 2, 3, 3), np.int64)
        packed = np.zeros((2, len(inventory.kinds), 2), np.int64)
        for kind, weights in enumerate(inventory.own):
            for weight in weights:
                if (own := weight.declaration).packing:
                    sizes = math.prod(packed_shape(own, mesh)), math.prod(own.local_shape(mesh)) * self.narrow
                    packed[:, kind, int(own.per_expert)] += sizes
                else:
                    self._count(of_kinds[kind], weight)
        self.counts = of_kinds[inventory.kind_numbers]
        # Packed weights are not among those. The bytes of their shards, and of the weights that they unpack to.
        self.packed, self.unpacked = packed[:, inventory.kind_numbers]
        self.holds_packed = options.holds_packed and all(
            packing.is_sharded for weights in inventory.own for each in weights if (packing := each.declaration.packing)
        )
        # FSDP2 gathers the other units together, for a whole micro-batch.
        self.is_apart = np.ones(len(inventory.units), bool)
        self.ties: list[Tie] = []
        for weight in inventory.shared:
            self.is_apart[weight.users] = False
            (stage, first), *later = sorted({self.stage_of[user]: user for user in reversed(weight.users)}.items())
            elements = self._count(self.counts[first], weight)
            for copy_stage, user in later:
                self._count(self.counts[user], weight, is_copy=True)
                self.ties.append(Tie(stage, copy_stage, elements, weight.is_trained))

        # For each unit: the parameters that Muon updates, and the elements of their shards.
        self.matrices: list[list[Declaration]] = [[] for _ in inventory.units]
        self.by_muon = np.zeros(len(inventory.units), np.int64)
        self._rounds: dict[tuple[int, ...], list[Round]] = {}
        if optimizer == "muon":
            self._find_matrices()

    def muon_rounds(self, stages: list[int]) -> list[Round]:
        """Of the ranks that have these stages."""
        if (key := tuple(stages)) not in self._rounds:
            own = (each for unit in np.flatnonzero(np.isin(self.stage_of, stages)) for each in self.matrices[unit])
            self._rounds[key] = deal({str(number): each for number, each in enumerate(own)}, self.mesh)
        return self._rounds[key]

    def shards(self, which: int) -> np.ndarray:
        """Elements, as [unit, dense or per expert]."""
        return self.counts[..., which].sum(2)

    def in_modes(self, modes: np.ndarray) -> "Holdings":
        """With a kind for each way of recomputing a kind. `modes` has each unit's place in RECOMPUTE_MODES."""
        holdings, inventory = copy.copy(self), copy.copy(self.inventory)
        inventory.kind_numbers = inventory.kind_numbers + modes * len(inventory.kinds)
        inventory.kinds = inventory.kinds * len(RECOMPUTE_MODES)
        holdings.inventory = inventory
        return holdings

    def stages_on(self, rank: int) -> list[int]:
        return [stage for stage, each in enumerate(self.stage_ranks) if each == rank]

    def master_bytes(self, is_trained: bool) -> int:
        return self.options.master_dtype(is_trained).itemsize

    def is_sent(self, kind: str, axis: Axis) -> bool:
        """Of a collective in a trace. A reproducible run sends `ordered_gradients` in place of the gradients' sums."""
        return not (self.options.reproducible and (kind == "reduce-scatter" or axis.name == "dp_replicate"))

    def ordered_gradients(self) -> np.ndarray:
        """For each unit, the bytes of a reproducible run's all-to-all over the data ranks in each micro-batch."""
        mesh = self.mesh
        if not self.options.reproducible or mesh.dp.size == 1:
            return np.zeros(len(self.counts))
        # Those of experts go only to the ranks that have the same ones.
        peers = mesh.dp.size // np.array([1, mesh.ep.size])
        shares = (1 - 1 / peers) / (1 - 1 / mesh.dp.size)
        return self.shards(TRAINED) @ shares * mesh.shard.size * self.narrow

    def fsdp2_groups(self) -> np.ndarray:
        """The numbers of the units that FSDP2 gathers one by one."""
        return np.flatnonzero(self.is_apart & (self.shards(ALL) @ self.by_fsdp2 > 0))

    def regathered(self) -> np.ndarray:
        """Those that it gathers for the backward too: as far as that goes, and the one that it fetches ahead."""
        groups, trained = self.fsdp2_groups(), self.shards(TRAINED).any(1)
        reached = groups[groups >= trained.argmax()]
        return groups[max(0, len(groups) - len(reached) - 1) :]

    def _find_matrices(self) -> None:
        inventory, cut_of = self.inventory, functools.cache(functools.partial(Cut.of, mesh=self.mesh))
        weights = [(unit, weight) for unit, kind in enumerate(inventory.kind_numbers) for weight in inventory.own[kind]]
        for unit, weight in [*weights, *((weight.users[0], weight) for weight in inventory.shared)]:
            if weight.is_trained and weight.declaration.rows_of_parts:
                self.matrices[unit].append(weight.declaration)
                self.by_muon[unit] += math.prod(cut_of(weight.declaration).shape)

    def _count(self, counts: np.ndarray, weight: Weight, is_copy: bool = False) -> int:
        declaration = weight.declaration
        cut, group = Cut.of(declaration, self.mesh), int(declaration.per_expert)
        self.by_fsdp2[group] = uses_fsdp2(declaration, self.mesh, self.options.weights)
        self.is_cut_across[group] |= cut.dim > 0
        on_tp = I_ON_TP if declaration.tp is I else R_ON_TP if declaration.tp is R else SPLIT_ON_TP
        last = ALL if not weight.is_trained else TRAINED if is_copy else UPDATED
        counts[group, on_tp, : last + 1] += (elements := math.prod(cut.shape))
        return elements
