"""Small sizes that stand for large ones: which are above 2, which differ, and which divide which stays as it was."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from truemesh.layers.parameter import share
from truemesh.spmd import Mesh

T = TypeVar("T")
# The name of the eleventh sorts before the third's.
DEEP = 12
# Room for each kind of layer that a family has.
SHALLOW = 4
_MOST_KEPT_EXPERTS = 16
# More than a byte can count.
_MANY_EXPERTS = 288
# Which of its sizes a miniature has as the original does. Each takes in the one before: the "heads" are all of a
# layer's sizes but for the widths of its matrices.
TrueSizes = Literal["none", "heads", "widths", "all"]


def traits(sizes: Mapping[str, int]) -> set[str]:
    """In words, what code may come to rely on, of sizes that are above 1."""
    wide = {name: size for name, size in sizes.items() if size > 1}
    found = {f"{name} > {least}" for name, size in wide.items() for least in (1, 2) if size > least}
    for (name, size), (other, theirs) in itertools.combinations(wide.items(), 2):
        if size == theirs:
            found.add(f"{name} = {other}")
            continue
        (fewer, of_fewer), (more, of_more) = sorted([(size, name), (theirs, other)])
        found |= {f"{of_fewer} < {of_more}", f"{of_fewer} {'does not divide' if more % fewer else 'divides'} {of_more}"}
    return found


def closest(wanted: set[str], options: Iterable[T], traits_of: Callable[[T], set[str]]) -> T:
    """The first of those that lack the fewest of these traits, and that then have the fewest others."""
    return min(options, key=lambda option: (len(wanted - (own := traits_of(option))), len(own - wanted)))


@dataclass(frozen=True)
class Fit:
    """What a miniature is made for."""

    mesh: Mesh
    small_mesh: Mesh
    # Of the original. 0 if it has none.
    all_experts: int = 0
    # The most that it keeps.
    layers: int = DEEP
    # Widths that are multiples of this stay so.
    block: int = 1
    # The most tokens in a sliding window.
    window: int = 5
    least_vocabulary: int = 67
    keeps_experts: bool = False
    true_sizes: TrueSizes = "none"

    @property
    def tp(self) -> int:
        return self.mesh.tp.size

    @property
    def small_tp(self) -> int:
        return self.small_mesh.tp.size

    @property
    def experts(self) -> int:
        """They fall over ep, and over the ranks that share them, as the original's do."""

        def traits_of(count: int, mesh: Mesh) -> set[str]:
            own, sharers = count // mesh.ep.size, mesh.expert_shard.size
            found = traits({"own": own, "ep": mesh.ep.size, "sharers": sharers})
            return found | {f"one each: {own == 1}", f"over ten: {count > 10}", f"even: {own % sharers == 0}"}

        original, ep = self.all_experts or 12 * self.mesh.ep.size, self.small_mesh.ep.size
        if self.keeps_experts and min(original, _MANY_EXPERTS) % ep == 0:
            return min(original, _MANY_EXPERTS)
        counts = [original] * (original <= _MOST_KEPT_EXPERTS) + [*range(12, 49), *range(4, 12), 4 * ep]
        options = (count for count in counts if count % ep == 0)
        return closest(traits_of(original, self.mesh), options, lambda count: traits_of(count, self.small_mesh))

    def vocabulary(self, original: int) -> int:
        return min(original, self.width(original, self.least_vocabulary))

    def top_k(self, original: int) -> int:
        """Of the experts that a token chooses."""
        return min(original, 3)

    def expert_groups(self, groups: int, top_groups: int) -> dict[str, int]:
        """If the original limits a token to some groups of its experts, so does this."""
        count = self.experts
        fitting = [n for n in (3, 4, 2) if count % n == 0 and count // n >= 2 and count - count // n >= 3]
        small = fitting[0] if fitting and top_groups < groups else 1
        return {"n_group": small, "topk_group": max(1, small - 1)}

    def heads(self, original: int) -> int:
        """A few, which fall over tp, and then over cp, as the original's do."""

        def traits_of(count: int, mesh: Mesh) -> set[str]:
            own = share(count, mesh.tp.size)
            found = traits({"heads": count, "tp": mesh.tp.size, "own": own, "cp": mesh.cp.size})
            return found | {f"traded: {own % mesh.cp.size == 0}"}

        counts = range(1, 2 * self.small_tp * max(2, self.small_mesh.cp.size) + 1)
        options = [count for count in counts if (count % self.small_tp == 0) == (original % self.tp == 0)] or counts
        return closest(traits_of(original, self.mesh), options, lambda count: traits_of(count, self.small_mesh))

    def width(self, original: int, least: int, step: int = 1) -> int:
        """A multiple of `step`, whose splits are padded where the original's are."""

        def even_splits(size: int, mesh: Mesh) -> set[str]:
            pairs = (mesh.tp.size, mesh.shard.size), (mesh.expert_tp.size, mesh.expert_shard.size)
            divisors = [n for tp, shard in pairs for n in (tp, shard, tp * shard, self.block, self.block * tp)]
            # The data ranks cut a slice with its padding.
            are_even = [size % n == 0 for n in divisors] + [share(size, tp) % shard == 0 for tp, shard in pairs]
            return {f"{index}: {is_even}" for index, is_even in enumerate(are_even)}

        first, period = share(least, step) * step, math.lcm(self.block, self.small_mesh.shard.size) * self.small_tp
        options = range(first, first + step * (period + 1), step)
        return closest(even_splits(original, self.mesh), options, lambda size: even_splits(size, self.small_mesh))

    def kept(self, kinds: Sequence[T]) -> list[T]:
        """Of what tells the layers apart, in their order: one of each kind, the last, and then the first ones."""
        wanted = dict.fromkeys([*map(kinds.index, kinds), len(kinds) - 1, *range(len(kinds))])
        return [kinds[index] for index in sorted([*wanted][: self.layers])]
