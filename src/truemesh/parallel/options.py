"""How a model runs on a mesh. None of it changes the result, but for rounding."""

from typing import NamedTuple

import torch

from truemesh.kernels.precision import sum_dtype

# From keeping the most to keeping the least.
RECOMPUTE_MODES = ("none", "selective", "full")
# The name of each of a model's blocks, with one of those.
BlockModes = tuple[tuple[str, str], ...]


class Options(NamedTuple):
    """The first few are the recipe's keys of the same names."""

    dtype: torch.dtype = torch.float32
    weights: str = "graph"
    recompute: str = "none"
    compile: str = "none"
    compiler: str = "inductor"
    kernels: str = "auto"
    schedule: str = "1f1b"
    # By which a pipeline's stages are balanced.
    seq_len: int = 1
    # Whether documents may share a row.
    packs: bool = True
    # Gather the weights and reduce their gradients once a step, and not once a micro-batch.
    holds_weights: bool = False
    # A step usually has several micro-batches.
    accumulates: bool = False
    # Of frozen weights, if it is not `dtype`.
    frozen_dtype: torch.dtype | None = None
    # As `holds_weights`, of the bytes of packed weights. Those take the same way under either engine.
    holds_packed: bool = False
    # What recompute = "auto" stands for.
    block_modes: BlockModes = ()
    # What a rank may use, if that is less than it has.
    memory_gib: float | None = None
    # The same bits on any mesh. The data ranks must then take turns at micro-batches that no mesh changes.
    reproducible: bool = False

    @property
    def has_inductor(self) -> bool:
        return self.compile != "none" and self.compiler == "inductor"

    @property
    def builds_kernels(self) -> bool:
        """Whether a CPU may run those that are in C++."""
        return self.has_inductor and self.kernels == "auto"

    @property
    def recomputes(self) -> bool:
        """Whether any block is recomputed."""
        return (
            any(mode != "none" for _, mode in self.block_modes)
            if self.recompute == "auto"
            else self.recompute != "none"
        )

    def recompute_of(self, block: str) -> str:
        return dict(self.block_modes)[block] if self.recompute == "auto" else self.recompute

    def master_dtype(self, is_trained: bool) -> torch.dtype:
        """In which a shard is held. A frozen one takes no small updates, and so needs no wider copy."""
        return sum_dtype(self.dtype) if is_trained else self.frozen_dtype or self.dtype

    def once_a_step(self, over_replicas: bool) -> bool:
        """Whether the graph engine's traffic over dp_replicate, or else over a weight's shards, is only once a step."""
        return self.holds_weights or (over_replicas and self.accumulates)
