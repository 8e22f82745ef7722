"""A model is a list of units."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from truemesh.data.batch import Batch
from truemesh.errors import InputError
from truemesh.layers.embedding import Embedding
from truemesh.layers.parameter import Declaration, Layer
from truemesh.layers.router import Router


class Declared(NamedTuple):
    """One parameter: its declaration, and each (name, layer, attribute) that holds it. Tied ones have several."""

    declaration: Declaration
    holders: list[tuple[str, Layer, str]]


def reads_images(unit: nn.Module) -> bool:
    return isinstance(unit, Layer) and unit.reads_images


def flops_per_token(unit: nn.Module, seq_len: int) -> int:
    return sum(layer.flops_per_token(seq_len) for layer in unit.modules() if isinstance(layer, Layer))


class Model(nn.Module):
    """Units run in order, each as `x = unit(x, batch)`: the first takes the tokens, the last gives the summed loss.

    A unit is the boundary for gathering weights, recomputation and compilation. Its dotted name is its place in the
    module tree, so a family that names its units as transformers does has transformers' parameter names.
    """

    # Set by the families, which are known to read each weight once in a unit.
    uses_weights_once = False

    def __init__(self, units: Mapping[str, nn.Module], vocab_size: int) -> None:
        super().__init__()
        self.units = dict(units)
        self.vocab_size = vocab_size
        for name, unit in units.items():
            *path, leaf = name.split(".")
            parent: nn.Module = self
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = parent.get_submodule(part)
            parent.add_module(leaf, unit)

    def forward(self, batch: Batch, x: Tensor | None = None) -> Tensor:
        """`x` is for a pipeline stage, which is a model of some of the units."""
        x = batch.tokens if x is None else x
        for unit in self.units.values():
            if batch.images is not None or not reads_images(unit):
                x = unit(x, batch)
        return x

    @property
    def blocks(self) -> list[nn.Module]:
        """The units that are recomputed and compiled: all but the embeddings and the loss."""
        return [unit for unit in list(self.units.values())[1:-1] if not isinstance(unit, Embedding)]

    @property
    def routers(self) -> list[Router]:
        return [module for module in self.modules() if isinstance(module, Router)]

    @property
    def expert_multiple(self) -> int:
        """What ep must divide. 0 for a model without experts."""
        return math.gcd(*(entry.shape[0] for entry, _ in self.declared().values() if entry.per_expert))

    def use_kernels(self, kernels: str) -> None:
        for layer in self.modules():
            if isinstance(layer, Layer):
                layer.kernels = kernels

    def remove_unit(self, name: str) -> None:
        parent, _, leaf = name.rpartition(".")
        delattr(self.get_submodule(parent), leaf)
        del self.units[name]

    def saved_buffers(self) -> dict[str, Tensor]:
        """The persistent buffers. Every rank holds the same whole copy of each."""
        persistent = self.state_dict(keep_vars=True).keys() if next(self.buffers(), None) is not None else ()
        return {name: buffer for name, buffer in self.named_buffers() if name in persistent}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The whole shape of each parameter and persistent buffer."""
        shapes = {name: entry.declaration.shape for name, entry in self.declared().items()}
        return shapes | {name: tuple(buffer.shape) for name, buffer in self.saved_buffers().items()}

    def declared(self) -> dict[str, Declared]:
        """Every parameter once, under the first of its names."""
        found: dict[int, Declared] = {}
        for name, layer, attribute, parameter in self._holders():
            if not isinstance(layer, Layer) or attribute not in layer.declarations:
                raise InputError(
                    f"The parameter {name} has no declaration, so nothing says how it is split. Make it with "
                    "Layer.declare, or use a layer of truemesh.layers."
                )
            entry = found.setdefault(id(parameter), Declared(layer.declarations[attribute], []))
            entry.holders.append((name, layer, attribute))
        return {entry.holders[0][0]: entry for entry in found.values()}

    def training_flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, without recomputation: the numerator of MFU. Images are left out."""
        layers = (layer for unit in self.units.values() if not reads_images(unit) for layer in unit.modules())
        # A frozen weight needs no gradient, which is one of its three matmuls.
        return sum(
            layer.flops_per_token(seq_len) * (2 if layer.has_frozen_weight() else 3)
            for layer in layers
            if isinstance(layer, Layer)
        )

    def _holders(self) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
        for prefix, module in self.named_modules():
            for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                yield f"{prefix}.{attribute}", module, attribute, parameter
