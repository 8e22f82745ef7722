"""Small meshes that together have the traits of a large one."""

import itertools
import math
from collections.abc import Callable, Iterator

from truemesh.models.fit import traits
from truemesh.run.recipe import MeshTable
from truemesh.spmd.mesh import covered_by_ep

# So many answer in about a minute on two cores.
USUAL_RANKS = 8
_LONGEST_AXIS = 6
_MOST_MESHES = 4


def small_meshes(mesh: MeshTable, ranks: int, fits: Callable[[MeshTable], bool]) -> tuple[list[MeshTable], list[str]]:
    """The mesh itself if it has at most so many ranks. Also returns the traits that none of them has.

    The first has every axis that is on, with more ranks if that takes more. There is none if the model `fits` none.
    """
    if mesh.ranks <= ranks and fits(mesh):
        return [mesh], []
    left, options = _traits(mesh), sorted(_smaller(mesh), key=lambda each: each.ranks)

    def best(among: list[MeshTable]) -> MeshTable | None:
        return next(filter(fits, sorted(among, key=lambda each: -len(_traits(each) & left))), None)

    whole = [each for each in options if _wide_parts(each) == _wide_parts(mesh)]
    following = best([each for each in whole if each.ranks <= ranks]) or next(filter(fits, [*whole, mesh]), None)
    chosen: list[MeshTable] = []
    while following and len(chosen) < _MOST_MESHES:
        chosen.append(following)
        left -= _traits(following)
        following = best([each for each in options if each.ranks <= ranks and _traits(each) & left])
    return chosen, sorted(left)


def _smaller(mesh: MeshTable) -> Iterator[MeshTable]:
    """With no part that is off in the original."""
    lengths = (range(1, min(size, _LONGEST_AXIS) + 1) for size in mesh.sizes.values())
    for sizes in itertools.product(*lengths):
        small = mesh.model_copy(update=dict(zip(mesh.sizes, sizes, strict=True)))
        under_ep = math.prod(sizes[2:])
        for ep in (ep for ep in range(1, min(under_ep, mesh.ep) + 1) if under_ep % ep == 0):
            option = small.model_copy(update={"ep": ep})
            if mesh.ep == 1 or all(map(bool.__le__, _wide_parts(option), _wide_parts(mesh))):
                yield option


def _parts(mesh: MeshTable) -> list[tuple[int, int]]:
    """Of dp_shard, cp and tp: what ep covers, and what it leaves."""
    pairs = zip((mesh.dp_shard, mesh.cp, mesh.tp), covered_by_ep(mesh.cp, mesh.tp, mesh.ep), strict=True)
    return [(in_ep, size // in_ep) for size, in_ep in pairs]


def _wide_parts(mesh: MeshTable) -> list[bool]:
    return [size > 1 for size in (mesh.pp, mesh.dp_replicate, *itertools.chain(*_parts(mesh)))]


def _traits(mesh: MeshTable) -> set[str]:
    (_, of_shard), (_, of_cp), _ = _parts(mesh)
    of_experts = traits({"ep": mesh.ep, "the ranks that share an expert": of_shard * of_cp}) if mesh.ep > 1 else set()
    return traits(mesh.sizes) | of_experts
