"""A dimension is a list of factors, outermost first, each held by one rank or spread over a mesh atom.

Slices over `tp` of length 8 are `(tp, 8)`. Merged with 4 rows in front they are `(4, tp, 8)`, which is why a view can
split them again and find the type that they had.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Factor(NamedTuple):
    # What one rank holds: 1 for an atom.
    size: int
    atom: str | None = None
    # The values repeat along this factor, so they would be the same under any split of it.
    constant: bool = False


Dim = tuple[Factor, ...]
# Where an atom sits: the product of the factors in front of it.
Cut = tuple[int, str]
TAG = "route "


def tidy(factors: Iterable[Factor]) -> Dim:
    """The one spelling of a dimension. One of size 1 that is not split has no factors."""
    merged: list[Factor] = []
    for factor in factors:
        if factor.atom is None and merged and merged[-1].atom is None and merged[-1].constant == factor.constant:
            merged[-1] = factor._replace(size=merged[-1].size * factor.size)
        elif factor.atom is not None or factor.size != 1:
            merged.append(factor)
    return tuple(merged)


def whole(size: int, constant: bool = False) -> Dim:
    return tidy([Factor(size, None, constant or size == 0)])


def fixed(dim: Dim) -> Dim:
    """No longer free to be taken as a slice."""
    return tidy(factor._replace(constant=False) for factor in dim)


def size_of(dim: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in dim)


def atoms_of(dim: Dim) -> tuple[str, ...]:
    return tuple(factor.atom for factor in dim if factor.atom)


def is_tag(atom: str) -> bool:
    """Whether it stands for a route's order (see `ragged`), and not for ranks."""
    return atom.startswith(TAG)


def leading_atoms(dim: Dim) -> tuple[str, ...]:
    """Those over which the dimension is cut into plain slices, and not interleaved."""
    return atoms_of(tuple(itertools.takewhile(lambda factor: factor.atom, dim)))


def is_constant(dim: Dim) -> bool:
    return all(factor.constant for factor in dim)


def unify(first: Dim, second: Dim) -> Dim | None:
    """The dimension that both can be taken as, if element i is the same element of the whole in both."""
    if first == second or is_constant(second):
        return first or second
    if is_constant(first):
        return second
    for wide, narrow in ((first, second), (second, first)):
        own, other = _cuts(wide), _cuts(narrow)
        spans = _constant_spans(narrow)
        missing = [position for position, atom in own if (position, atom) not in other]
        in_order = [cut for cut in own if cut in other] == other
        if in_order and all(any(start <= position < stop for start, stop in spans) for position in missing):
            return fixed(wide)
    return None


def reshapes(dims: Sequence[Dim], shape: Sequence[int], may_vanish: bool) -> Iterator[tuple[tuple[Dim, ...], set[str]]]:
    """Every way to read `dims` as `shape`.

    There are several when a rank's size is 1: `(tp, 64)` viewed as [1, 64] is one head a rank, or a slice with a
    dimension in front. With `may_vanish`, an atom may also go with its dimension of size 1; it is then in the set.
    """
    if 0 in shape:
        yield tuple(whole(size, constant=True) for size in shape), set()
        return
    bounds = list(itertools.accumulate(shape, lambda a, b: a * b, initial=1))
    old_bounds = list(itertools.accumulate(map(size_of, dims), lambda a, b: a * b, initial=1))
    flat = tuple(itertools.chain(*dims))
    cuts, spans = _cuts(flat), _constant_spans(flat)
    options: list[list[int | None]] = []
    for dim in dims:
        for index, factor in enumerate(dim):
            if factor.atom:
                position = cuts[len(options)][0]
                homes = _homes(position, bounds, size_of(dim[index:]) == 1, may_vanish and size_of(dim) == 1)
                # A view that drops dimensions of size 1 may have merged this one into the next.
                if size_of(dim) == 1 and bounds.count(position) < old_bounds.count(position):
                    homes = list(dict.fromkeys([*homes, *_homes(position, bounds, False, False)]))
                options.append(homes)
    for chosen in itertools.product(*options):
        placed = [home for home in chosen if home is not None]
        if placed == sorted(placed):
            at = [[cut for cut, home in zip(cuts, chosen, strict=True) if home == index] for index in range(len(shape))]
            vanished = {atom for (_, atom), home in zip(cuts, chosen, strict=True) if home is None}
            yield tuple(_build(bounds[i], bounds[i + 1], at[i], spans) for i in range(len(shape))), vanished


def _homes(position: int, bounds: list[int], is_last: bool, may_vanish: bool) -> list[int | None]:
    """The new dimensions that can hold an atom. One that was last in its dimension may stay behind its factors."""
    spans = list(enumerate(itertools.pairwise(bounds)))
    units: list[int | None] = [index for index, (start, stop) in spans if start == stop == position]
    inside = [i for i, (start, stop) in spans if start <= position < stop and position % start == stop % position == 0]
    if not is_last:
        return [*inside, *units]
    behind = [index for index, (start, stop) in spans if start < stop == position]
    return units or [*behind, *inside, *([None] if may_vanish else [])]


def _build(start: int, stop: int, cuts: list[Cut], constant_spans: list[tuple[int, int]]) -> Dim:
    edges = {start, stop, *(position for position, _ in cuts)}
    for edge in itertools.chain(*constant_spans):
        if start < edge < stop and all(max(edge, other) % min(edge, other) == 0 for other in edges):
            edges.add(edge)
    factors = []
    for low, high in itertools.pairwise([*sorted(edges), stop]):
        factors += [Factor(1, atom) for position, atom in cuts if position == low]
        factors.append(Factor(high // low, None, any(low % a == b % high == 0 for a, b in constant_spans)))
    return tidy(factors)


def _cuts(factors: Dim) -> list[Cut]:
    return [(size_of(factors[:index]), factor.atom) for index, factor in enumerate(factors) if factor.atom]


def _constant_spans(factors: Dim) -> list[tuple[int, int]]:
    factors = tidy(factors)
    return [(size_of(factors[:i]), size_of(factors[: i + 1])) for i, factor in enumerate(factors) if factor.constant]
