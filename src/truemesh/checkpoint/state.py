"""The tensors that make up a run's state, under the names that they have in a checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from truemesh.layers.lora import is_adapter
from truemesh.layers.model import Model
from truemesh.parallel.packed import PackedShard
from truemesh.parallel.shard import Piece, Shard
from truemesh.spmd import Mesh

# What an export holds: the parameters and the persistent buffers.
WEIGHTS = "weights/"


class OptimizerState(Protocol):
    """By kind, and then by parameter: what is cut as the parameter is, and what each of its ranks has whole."""

    sharded_state: dict[str, dict[str, Tensor]]
    whole_state: dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class State:
    model: Model
    mesh: Mesh
    shards: dict[str, Shard]
    optimizer: OptimizerState | None = None
    # On the host: the frozen weights that came with more bits than they are held in. They are saved as they came.
    unrounded: dict[str, Piece] = field(default_factory=dict)
    # Of a LoRA run: the base model's parameters that it trains. They are saved as `shards` are, but start as the base.
    in_full: dict[str, Shard] = field(default_factory=dict)

    @property
    def packed(self) -> dict[str, PackedShard]:
        """These are left out of the pieces, since they have no values that a piece could be a view of."""
        return {name: shard for name, shard in self.shards.items() if isinstance(shard, PackedShard)}

    def to_save(self, elements: int) -> tuple[dict[str, Piece], Iterator[tuple[str, Piece]]]:
        """What this rank is the first to hold. A packed model has no room for a copy of its frozen weights, so those
        come apart, in slabs of about so many elements that are made as they are asked for.
        """
        pieces, packed = self.pieces(first_copies=True), self.packed
        frozen: dict[str, Piece | PackedShard] = {
            WEIGHTS + name: packed.get(name) or pieces.pop(WEIGHTS + name)
            for name, shard in self.shards.items()
            if packed and shard.is_first_copy and not shard.parameter.requires_grad
        }
        return pieces, ((key, slab) for key, own in frozen.items() for slab in own.slabs(elements))

    def cut_tensors(self) -> dict[str, Shard]:
        """Those that are cut as a parameter is. Any other is saved whole."""
        kinds = [WEIGHTS, *(f"{kind}/" for kind in (self.optimizer.sharded_state if self.optimizer else ()))]
        return {kind + name: shard for kind in kinds for name, shard in (self.shards | self.in_full).items()}

    def keep_unrounded(self, load: Callable[[Mapping[str, Piece]], None]) -> None:
        """`load` fills pieces from where the weights came."""
        for name, shard in self.shards.items():
            if shard.parameter.dtype == torch.bfloat16 and shard.is_first_copy:
                held = shard.piece(shard.tensor)
                original = held._replace(values=torch.zeros(held.values.shape, dtype=torch.float32))
                load({name: original})
                if (original.values != original.values.bfloat16()).any():
                    self.unrounded[name] = original

    def pieces_of_weights(self, first_copies: bool = False) -> dict[str, Piece]:
        """This rank's pieces of the parameters and the persistent buffers, under the model's own names."""
        pieces = replace(self, optimizer=None).pieces(first_copies)
        return {key.removeprefix(WEIGHTS): piece for key, piece in pieces.items()}

    def of_adapters(self) -> "State":
        adapters = {name: shard for name, shard in self.shards.items() if is_adapter(name)}
        in_full = {name: shard for name, shard in self.shards.items() if name in self.model.trained_in_full}
        return replace(self, shards=adapters, in_full=in_full)

    def pieces(self, first_copies: bool = False) -> dict[str, Piece]:
        """This rank's. With `first_copies`, not those that an earlier rank has too."""
        shards = self.shards | self.in_full
        tensors = {WEIGHTS: {name: shard.tensor for name, shard in shards.items() if not shard.declaration.packing}}
        if self.optimizer is not None:
            tensors |= {f"{kind}/": named for kind, named in self.optimizer.sharded_state.items()}
        pieces = {
            prefix + name: shards[name].piece(tensor)
            for prefix, named in tensors.items()
            for name, tensor in named.items()
            if not first_copies or shards[name].is_first_copy
        }
        pieces |= {WEIGHTS + name: piece for name, piece in self.unrounded.items() if WEIGHTS + name in pieces}
        if not first_copies or self.mesh.dp_cp.rank == self.mesh.tp.rank == 0:
            pieces |= {WEIGHTS + name: Piece.whole(buffer) for name, buffer in self.model.saved_buffers().items()}
            for kind, named in self.optimizer.whole_state.items() if self.optimizer else ():
                pieces |= {f"{kind}/{name}": Piece.whole(tensor) for name, tensor in named.items()}
        return pieces
