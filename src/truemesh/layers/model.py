"""A model is a list of units."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truemesh.batch import Batch
from truemesh.errors import InputError
from truemesh.kernels.wide_sums import widen_sums
from truemesh.layers.embedding import Embedding
from truemesh.layers.head import Head
from truemesh.layers.norm import RMSNorm
from truemesh.layers.parameter import Declaration, Layer, declarations_of
from truemesh.layers.reporting import also_minimise
from truemesh.layers.router import Router

# The name under which a unit hands on its auxiliary losses.
AUX_TERM = "auxiliary term"
_CONTAINERS = (nn.Module, nn.ModuleDict, nn.ModuleList, nn.Identity)


class Named(NamedTuple):
    """A unit's result, with tensors for the later units that list their names in `reads_named`."""

    x: Any
    tensors: dict[str, Tensor]


class Declared(NamedTuple):
    """One parameter: its declaration, and each (name, module, attribute) that holds it. Tied ones have several."""

    declaration: Declaration
    holders: list[tuple[str, nn.Module, str]]

    def matches(self, pattern: str) -> bool:
        """A tied parameter answers to each of its names."""
        return any(fnmatchcase(name, pattern) for name, _, _ in self.holders)

    def hold(self, parameter: nn.Parameter) -> None:
        for _, module, attribute in self.holders:
            module.register_parameter(attribute, parameter)


def reads_images(unit: nn.Module) -> bool:
    return isinstance(unit, Layer) and unit.reads_images


def reads_named(unit: nn.Module) -> Sequence[str]:
    return getattr(unit, "reads_named", ())


def flops_per_token(module: nn.Module, seq_len: int) -> int:
    """Of the forward, without that of the modules inside."""
    if isinstance(module, nn.Linear):
        return 2 * module.in_features * module.out_features
    return module.flops_per_token(seq_len) if isinstance(module, Layer) else 0


class Model(nn.Module):
    """Units run in order, each as `x = unit(x, batch)`: the first takes the tokens, the last gives the summed loss.

    A unit is the boundary for gathering weights, activation checkpointing and compilation. Its dotted name is its place
    in the module tree, so a family that names its units as transformers does has transformers' parameter names.
    """

    # The families set these two. Each of their units reads a weight once, and hands on only a residual stream.
    # Any named tensors have that stream's shape, and come from the embedding or before it.
    uses_weights_once = False
    stream_width: int | None = None
    # Of a pipeline stage: the named tensors that later stages read.
    read_later: Sequence[str] = ()
    # Under LoRA: the parameters of the base model that are trained beside the adapters.
    trained_in_full: Container[str] = ()
    # The units that are given a batch's picks. The engine sets it.
    picking: Container[str] = ()

    def __init__(self, units: Mapping[str, nn.Module], vocab_size: int) -> None:
        super().__init__()
        self.units = dict(units)
        self.vocab_size = vocab_size
        for name, unit in units.items():
            *path, leaf = name.split(".")
            if not isinstance(getattr(self, first := name.partition(".")[0], self), nn.Module):
                raise InputError(f'The unit {name} needs another name, since a Model has its own "{first}".')
            parent: nn.Module = self
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = parent.get_submodule(part)
            parent.add_module(leaf, unit)

    def forward(self, batch: Batch, x: Any = None) -> Any:
        """`x` is for a pipeline stage, which is a model of some of the units."""
        x, named = x if isinstance(x, Named) else (batch.tokens if x is None else x, {})
        terms, without_picks = [], batch.without_picks()
        for name, unit in self.units.items():
            if batch.images is None and reads_images(unit):
                continue
            if missing := [key for key in reads_named(unit) if key not in named]:
                raise InputError(f'{name} reads "{missing[0]}", and no unit before it returns that in a Named.')
            x = unit(x, batch if name in self.picking else without_picks, *[named[key] for key in reads_named(unit)])
            if isinstance(x, Named):
                x, named = x.x, {**named, **x.tensors}
                terms += [named.pop(AUX_TERM)] if AUX_TERM in named else []
        if terms:
            x = also_minimise(x, sum(terms[1:], terms[0]))
        handed_on = {key: named[key] for key in self.read_later if key in named}
        return Named(x, handed_on) if handed_on else x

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

    def has_only_known_layers(self) -> bool:
        """Each used once. Other code may read a row's earlier tokens, which a branch or a cache lacks, and a cache
        has one entry for a layer. Ask before an engine takes the model.
        """
        homes, modules = ("truemesh.layers.", "truemesh.models."), self.named_modules(remove_duplicate=False)
        layers = [each for _, each in modules if type(each) not in _CONTAINERS]
        are_ours = all(type(each).__module__.startswith(homes) for each in layers)
        return type(self) is Model and are_ours and len({*layers}) == len(layers)

    def keeps_documents_apart(self) -> bool:
        """Whether a document is known to give the same in any row. Ask before an engine takes the model."""
        return self.has_only_known_layers()

    def takes_picks(self) -> bool:
        """A forward of a user's own would hand them to every unit, or might change the targets."""
        return type(self).forward is Model.forward and "forward" not in vars(self)

    def units_that_can_pick(self) -> list[str]:
        """Those whose result for a token without a target nothing reads: the head, and a block just before its norm."""
        if not self.takes_picks():
            return []
        *_, (block, _), (_, norm), (last, head) = [("", None)] * 3 + [*self.units.items()]
        ends_plainly = block and type(norm) is RMSNorm and self.has_only_known_layers()
        return ([block] if ends_plainly and self.units[block] in self.blocks else []) + [last] * (type(head) is Head)

    def has_logits(self) -> bool:
        """Whether a head will answer a batch's `instead_of_loss`."""
        return any(isinstance(layer, Head) for unit in [*self.units.values()][-1:] for layer in unit.modules())

    def run_in(self, dtype: torch.dtype, device_type: str) -> None:
        """The engine says so before the first forward. Layers need not know: they are given their weights in it."""
        if dtype == torch.bfloat16 and device_type == "cpu":
            widen_sums(self)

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
        for name, module, attribute, parameter in self._holders():
            entry = found.setdefault(id(parameter), Declared(declarations_of(module)[attribute], []))
            entry.holders.append((name, module, attribute))
        return {entry.holders[0][0]: entry for entry in found.values()}

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """The parameters that one of these globs matches."""
        return (
            [name for name, entry in self.declared().items() if any(map(entry.matches, patterns))] if patterns else []
        )

    def training_flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, without recomputation: the numerator of MFU. Images are left out."""
        total = 0
        for module in (each for unit in self.units.values() if not reads_images(unit) for each in unit.modules()):
            # A frozen weight needs no gradient, which is one of its three matmuls.
            matmuls = 2 if isinstance(module, Layer) and module.has_frozen_weight() else 3
            total += matmuls * flops_per_token(module, seq_len)
        return total

    def _holders(self) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
        for prefix, module in self.named_modules():
            for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                yield f"{prefix}.{attribute}", module, attribute, parameter
