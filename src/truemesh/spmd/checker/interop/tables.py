"""A Python number that differs between the ranks, as the table of its values."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Place = Mapping[str, int]


@dataclass(frozen=True)
class Table:
    # The atoms that it depends on, with their sizes, and its values in row-major order.
    sizes: tuple[tuple[str, int], ...]
    values: tuple[Any, ...]
    # On the rank that runs.
    own: Any

    @cached_property
    def atoms(self) -> frozenset[str]:
        return frozenset(atom for atom, _ in self.sizes)

    def __str__(self) -> str:
        return ", ".join(map(str, self.values[:4])) + (", ..." if len(self.values) > 4 else "")


def places(sizes: Mapping[str, int]) -> Iterator[Place]:
    return (dict(zip(sizes, each, strict=True)) for each in itertools.product(*map(range, sizes.values())))


def index_of(place: Place, sizes: Mapping[str, int]) -> int:
    index = 0
    for atom, size in sizes.items():
        index = index * size + place.get(atom, 0)
    return index


def value_at(number: Any, place: Place) -> Any:
    return number.values[index_of(place, dict(number.sizes))] if isinstance(number, Table) else number


def own_value(number: Any) -> Any:
    return number.own if isinstance(number, Table) else number


def tabulate(sizes: Mapping[str, int], values: Sequence[Any], own: Any) -> Any:
    """A Table over just the atoms that the values depend on. If there is none, the plain value."""

    def matters(atom: str) -> bool:
        pairs = zip(places(sizes), values, strict=True)
        return any(value != values[index_of({**place, atom: 0}, sizes)] for place, value in pairs)

    kept = {atom: sizes[atom] for atom in sorted(sizes) if matters(atom)}
    if not kept:
        return own
    return Table(tuple(kept.items()), tuple(values[index_of(place, sizes)] for place in places(kept)), own)


def combine(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function` on each rank, of Tables and plain numbers."""
    sizes = {atom: size for number in numbers if isinstance(number, Table) for atom, size in number.sizes}
    values = [function(*(value_at(number, place) for number in numbers)) for place in places(sizes)]
    return tabulate(sizes, values, function(*map(own_value, numbers)))


def slices_at(start: Any, length: Any) -> dict[str, int] | None:
    """The atoms, outermost first, whose ranks' slices of `length` these are. None unless they lie end to end from 0."""
    if not isinstance(start, Table) or not isinstance(length, int) or length < 1:
        return None
    sizes = dict(sorted(start.sizes, key=lambda item: -value_at(start, {item[0]: 1})))
    in_order = all(value_at(start, place) == index * length for index, place in enumerate(places(sizes)))
    return sizes if in_order else None
