"""A model's weights: each rank's shards, and one interface to the two engines that hand the layers whole ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn

from truemesh.batch import Batch
from truemesh.devices import event_here
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.parallel.graph import GraphWeights
from truemesh.parallel.options import Options
from truemesh.parallel.ordered import OrderedWeights
from truemesh.parallel.packed import PackedShard
from truemesh.parallel.shard import Shard, uses_fsdp2
from truemesh.spmd import Mesh


class Weights:
    """Gives this rank its shards, all zero."""

    def __init__(self, model: Model, mesh: Mesh, options: Options) -> None:
        self.model, self.mesh, self.options, self.takes_picks = model, mesh, options, model.takes_picks()
        buffers, declared = dict(model.named_buffers(remove_duplicate=False)), model.declared()
        for name, entry in declared.items():
            like = model.get_parameter(name)
            empty = torch.empty(like.shape, dtype=options.master_dtype(like.requires_grad), device="meta")
            entry.hold(nn.Parameter(empty, like.requires_grad))
        by_fsdp2 = [name for name, entry in declared.items() if uses_fsdp2(entry.declaration, mesh, options.weights)]
        graph = OrderedWeights if options.reproducible else GraphWeights
        self.graph = graph(model, mesh, options, [name for name in declared if name not in by_fsdp2])
        if by_fsdp2:
            self.give_to_fsdp2(by_fsdp2)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            dtype = sum_dtype(options.dtype) if buffer.is_floating_point() else buffer.dtype
            setattr(model.get_submodule(owner), attribute, buffer.to(mesh.device, dtype))
        parameters = dict(model.named_parameters())
        self.shards = {
            name: (PackedShard if declaration.packing else Shard)(declaration, parameters[name], mesh)
            for name, (declaration, _) in declared.items()
        }

    def give_to_fsdp2(self, names: list[str]) -> None:
        from truemesh.parallel.fsdp2 import apply_fsdp2  # slow to import

        others = {*self.model.parameters()} - {*map(self.model.get_parameter, names)}
        apply_fsdp2(self.model, self.mesh, self.options.dtype, others)
        self.model.to_empty(device=self.mesh.device, recurse=True)
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.zero_()

    def forward(self, batch: Batch, x: Any) -> Any:
        return self.graph.forward(self.model, batch if self.takes_picks else batch.without_picks(), x)

    @contextmanager
    def gathered(self, for_backward: bool) -> Iterator[None]:
        """Around a run of micro-batches. After it, the shards have their gradients, summed over the data ranks."""
        self.graph.gather()
        try:
            yield
            self.graph.reduce_gradients()
        finally:  # a signal may end a validation early, and the state is then saved
            self.graph.release()
            if not for_backward:  # to which FSDP2 leaves it to free some of what it gathers
                for module in self._of_fsdp2():
                    module.reshard()

    @contextmanager
    def kept_whole(self) -> Iterator[None]:
        """Within `gathered`, for forwards without gradients: no weight is freed or gathered again between them."""
        # The model itself, and any unit of a pipeline, already keep theirs.
        inner = [each for each in self._of_fsdp2() if each is not self.model]
        freeing = inner if self.mesh.pp.size == 1 else []
        self.graph.keep_whole()
        try:
            for module in freeing:
                module.set_reshard_after_forward(False, recurse=False)
            yield
        finally:
            for module in freeing:
                module.set_reshard_after_forward(True, recurse=False)

    def prepare_to_record(self) -> None:
        """Within `kept_whole`. FSDP2's streams would wait for the one that records, and so join the graph for good."""
        if hasattr(model := self.model, "set_post_optim_event"):
            cast(Any, model).set_post_optim_event(event_here())

    def announce_micro_batch(self, is_last: bool) -> None:
        """Lets FSDP2 keep its sum over dp_replicate for the last."""
        if hasattr(model := self.model, "set_requires_all_reduce"):
            cast(Any, model).set_requires_all_reduce(is_last)

    def _of_fsdp2(self) -> list[Any]:
        return [module for module in self.model.modules() if hasattr(type(module), "reshard")]
