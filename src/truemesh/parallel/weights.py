"""A model's weights: each rank's shards, and the engines that hand the layers whole ones in the compute dtype."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.parallel.fsdp2 import apply_fsdp2, uses_fsdp2
from truemesh.parallel.graph import GraphOptions, apply_graph, begin_step, end_step
from truemesh.parallel.shard import Shard
from truemesh.spmd import Mesh


class Engine(NamedTuple):
    name: str
    dtype: torch.dtype
    graph: GraphOptions = GraphOptions()
    # The recipe's `lora.base`.
    base: torch.dtype | None = None

    def master_dtype(self, is_trained: bool) -> torch.dtype:
        """In which a shard is held. A frozen one takes no small updates, and so needs no wider copy."""
        return sum_dtype(self.dtype) if is_trained else self.base or self.dtype


def set_master_dtypes(model: Model, engine: Engine) -> None:
    """While the parameters take no memory."""
    for name, (_, holders) in model.declared().items():
        declared = model.get_parameter(name)
        empty = torch.empty(declared.shape, dtype=engine.master_dtype(declared.requires_grad), device="meta")
        parameter = nn.Parameter(empty, declared.requires_grad)
        for _, layer, attribute in holders:
            layer.register_parameter(attribute, parameter)


def give_buffers(model: Model, buffers: Mapping[str, Tensor], mesh: Mesh, dtype: torch.dtype) -> None:
    """On the mesh's device, and in the precision of sums."""
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        kept = sum_dtype(dtype) if buffer.is_floating_point() else buffer.dtype
        setattr(model.get_submodule(owner), attribute, buffer.to(mesh.device, kept))


class Weights:
    """Gives this rank its shards, all zero."""

    def __init__(self, model: Model, mesh: Mesh, engine: Engine) -> None:
        self.model = model
        set_master_dtypes(model, engine)
        buffers = dict(model.named_buffers(remove_duplicate=False))
        declared = model.declared()
        plain = [name for name, entry in declared.items() if not uses_fsdp2(entry.declaration, mesh, engine.name)]
        self.gathered = apply_graph(model, mesh, engine.dtype, plain, engine.graph)
        if len(plain) < len(declared):
            apply_fsdp2(model, mesh, engine.dtype, {each for each in model.parameters() if not each.is_meta})
            model.to_empty(device=mesh.device, recurse=True)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.zero_()
        give_buffers(model, buffers, mesh, engine.dtype)
        parameters = dict(model.named_parameters())
        self.shards = {name: Shard(entry.declaration, parameters[name], mesh) for name, entry in declared.items()}

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around all of a step's passes. After it, the shards' gradients are summed over the data ranks."""
        begin_step(self.gathered.values())
        yield
        end_step(self.gathered.values())

    @contextmanager
    def without_backward(self) -> Iterator[None]:
        """Around passes between two steps. FSDP2 leaves it to the backward to free some of what it gathers."""
        begin_step(self.gathered.values())
        try:
            yield
        finally:  # a signal may end them early, and the state is then saved
            end_step(self.gathered.values())
            for module in self.model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def announce_pass(self, is_last: bool) -> None:
        """Lets FSDP2 keep its sum over dp_replicate for a step's last micro-batch."""
        if isinstance(self.model, FSDPModule):
            self.model.set_requires_all_reduce(is_last)
