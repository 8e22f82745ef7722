"""One op as the rules of this package see it, and the notes that several of them share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from truemesh.spmd.checker.algebra import Call
from truemesh.spmd.checker.dims import tidy
from truemesh.spmd.checker.errors import Refusal, no_rule
from truemesh.spmd.checker.ops import OpTyper, tensors_in
from truemesh.spmd.checker.registry import find_rule
from truemesh.spmd.checker.store import Note, Store, survivors
from truemesh.spmd.checker.tensor_type import Atoms, Type
from truemesh.spmd.checker.transitions import move
from truemesh.spmd.types import Sharding

# The readings of each result of an op. None from a rule that does not know the op.
Results = list[list[Type]] | None
# Ops that keep each element's value and its place in row-major order.
KEEP_ORDER = ("view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "detach", "alias", "_to_copy", "lift_fresh")
BY_SLICING = (
    "Make the whole tensor on every rank and take this rank's slice, as x[rank * n : (rank + 1) * n] or with "
    "redistribute(x, axis, R, S(dim)). An input that differs by rank is given S or P with assert_type."
)


def unchecked(problem: str, fix: str = BY_SLICING) -> Refusal:
    return Refusal(f"{problem}. Types cannot follow that, so nothing is known either way", fix, missing_rule=True)


def listed(atoms: Iterable[str]) -> str:
    return " and ".join(sorted(atoms))


@dataclass(frozen=True)
class Untyped(Note):
    what: str
    fix: str = BY_SLICING

    def refusal(self) -> Refusal:
        return unchecked(f"reads {self.what}", self.fix)


@dataclass(frozen=True)
class Differs(Note):
    """An input whose values differ between ranks. It may still be declared S or P, or be sent."""

    atoms: Atoms
    why: str
    # From another rank, whose type for it is not known here on any axis.
    is_received: bool = False

    def refusal(self) -> Refusal:
        return unchecked(f"has values that differ between the ranks of {listed(self.atoms)}: {self.why}")


@dataclass
class Op:
    op: Any
    # Its `args` hold the tensors themselves, and a Table for each number that differs between ranks.
    call: Call
    store: Store
    typer: OpTyper

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.call.shapes[0]

    @property
    def operands(self) -> dict[str, Tensor]:
        return dict(tensors_in(self.call.args))

    def __getitem__(self, name: str) -> Any:
        return self.call.args.get(name)

    def note(self, value: Any) -> Any:
        return self.store.note_of(value) if isinstance(value, Tensor) else None

    def plain(self, tensor: Tensor) -> list[Type]:
        return noted(self.store.with_notes(tensor), None)

    def by_rule(self, instead: Mapping[str, list[Type]] | None = None) -> list[list[Type]]:
        """As if no operand had a note, and some had other types."""
        if (rule := find_rule(self.op)) is None:
            raise no_rule("")
        readings = {name: self.plain(tensor) for name, tensor in self.operands.items()} | dict(instead or {})
        results = self.typer.by_rule(rule, self.call, self.call.args, readings)
        operands = [found[0] for found in readings.values()]
        return [[self.typer.annotated(each, operands) for each in found] for found in results]


def noted(readings: Sequence[Type], note: Note | None) -> list[Type]:
    return [replace(reading, note=note) for reading in readings]


def moved(
    readings: Sequence[Type], sizes: Mapping[str, int], src: Sharding, dst: Sharding, backward: bool
) -> list[Type]:
    """As `redistribute` would, but torch's collectives do not say whether their result is I or R."""

    def typed(x: Type) -> Type:
        x = move(x, list(sizes), math.prod(sizes.values()), src, dst, backward)
        return replace(x, said_i=x.said_i - sizes.keys(), said_r=x.said_r - sizes.keys())

    return survivors(typed, readings) if sizes else list(readings)


def as_if_whole(x: Type, atoms: Iterable[str]) -> Type:
    """One rank's slice, taken for a tensor of its own."""
    gone = set(atoms)
    return replace(x, dims=tuple(tidy(factor for factor in dim if factor.atom not in gone) for dim in x.dims))
