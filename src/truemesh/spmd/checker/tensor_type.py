"""What the checker knows of one tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from truemesh.spmd.checker.dims import Dim, atoms_of, is_tag, leading_atoms, size_of, whole
from truemesh.spmd.checker.sites import Site

Atoms = frozenset[str]


@dataclass(frozen=True)
class Type:
    """On an atom that appears nowhere here, all ranks hold the same value."""

    dims: tuple[Dim, ...]
    partial: Atoms = frozenset()
    # Random numbers that each rank drew for itself.
    varies: Atoms = frozenset()
    # Also a valid P on any atom: zeros, or a sum along a constant dimension that may stand for a split one.
    any_sum: bool = False
    # A `store.Note`, where the rest is not the whole truth. Rules never see one.
    note: Any = None

    # The checker fills in the rest; rules neither read nor set it, except for the dtype.
    dtype: torch.dtype = field(default=torch.float32, compare=False)
    # I and R hold the same values, so they matter only to `assert_type`. A mix-up shows in the gradient's type.
    said_i: Atoms = field(default=frozenset(), compare=False)
    said_r: Atoms = field(default=frozenset(), compare=False)
    # Made by factories alone, so `assert_type` may still say what it is.
    fresh: bool = field(default=False, compare=False)
    # Where the sum became pending.
    origin: Site | None = field(default=None, compare=False)

    @classmethod
    def replicated(cls, shape: Sequence[int]) -> "Type":
        return cls(tuple(whole(size) for size in shape))

    @classmethod
    def constant(cls, shape: Sequence[int], zero: bool = False) -> "Type":
        return cls(tuple(whole(size, constant=True) for size in shape), any_sum=zero, fresh=True)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """One rank's."""
        return tuple(map(size_of, self.dims))

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @cached_property
    def split(self) -> dict[str, int]:
        """The dimension that each atom splits."""
        return {atom: index for index, dim in enumerate(self.dims) for atom in atoms_of(dim)}

    @property
    def is_replicated(self) -> bool:
        return not (self.split or self.partial or self.varies)

    def on(self, atom: str) -> str:
        if atom in self.split:
            dim = self.split[atom]
            return f"S({dim})" if atom in leading_atoms(self.dims[dim]) else f"S({dim}, interleaved)"
        for name, atoms in (("P", self.partial), ("random", self.varies), ("R", self.said_r), ("I", self.said_i)):
            if atom in atoms:
                return name
        return "same"

    def global_shape(self, sizes: Mapping[str, int]) -> list[int]:
        return [size_of(dim) * math.prod(sizes.get(atom, 1) for atom in atoms_of(dim)) for dim in self.dims]

    def describe(self, sizes: Mapping[str, int]) -> str:
        axes = ", ".join(f"{atom}: {self.on(atom)}" for atom in sizes)
        ragged = "".join(f", ragged in dimension {dim} by {atom}" for atom, dim in self.split.items() if is_tag(atom))
        return f"{str(self.dtype).removeprefix('torch.')}{self.global_shape(sizes)} {{{axes}}}{ragged}"
