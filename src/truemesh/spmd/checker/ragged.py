"""The types of the rows that `dispatch` returns.

Their first dimension has an element for each choice of each token. It is split over the route's axis by expert, over
the other axes as the tokens were, and over a *tag* that stands for the route's order. Rules take the tag for one more
atom, so they refuse what they refuse of any split dimension, and never pair up the rows of two routes. A route's
`sizes` carry the same tag.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from truemesh.spmd.checker.algebra import Call, Letters, Operand, contract, letters
from truemesh.spmd.checker.dims import Dim, Factor, atoms_of, is_tag, leading_atoms, size_of, tidy, unify, whole
from truemesh.spmd.checker.errors import Refusal, pending_sum_fix
from truemesh.spmd.checker.tensor_type import Type

# The letter of the ranks that hold different experts. It is no identifier, so no signature has it.
_RANKS = "e*"


def sizes_of(choices: Type, atoms: Sequence[str], tag: str, experts: int) -> Type:
    """`atoms` are those of the route's axis, and `experts` is one rank's number."""
    for atom in sorted(choices.partial | choices.varies):
        raise Refusal(f"differs between the ranks of {atom}, and is no slice", pending_sum_fix(atom, backward=False))
    for atom in atoms:
        if atom not in choices.split:
            raise Refusal(
                f"is the same on every rank of {atom}, so an expert would get each token once from each of them",
                f"Give each rank its own tokens first: redistribute(x, mesh.{atom}, I, S(dim)).",
            )
    dim = tidy([*(Factor(1, atom) for atom in (*atoms, tag)), Factor(experts)])
    return Type((dim,), frozenset(choices.split).difference(atoms))


def tag_of(sizes: Type) -> str:
    tags = [atom for atom in sizes.split if is_tag(atom)]
    if not tags:
        raise Refusal("is not given the sizes of a route", "Pass route.sizes as plan_route returned it.")
    return tags[0]


def dispatched(call: Call, x: Type, choices: Type, sizes: Type) -> Type:
    own = letters(choices.ndim, [-1])
    each = [*own[: x.ndim - 1], "f"]
    joined = contract(call, [(x, each), (choices, own)], [*own, "f"], (*choices.shape, x.shape[-1]), [(0,)])
    for atom in joined.split.keys() - choices.split.keys() - {*atoms_of(joined.dims[-1])}:
        raise Refusal(f"has its tokens split over {atom}, and the route does not", "Plan the route for these tokens.")
    return replace(joined, dims=(_rows(sizes, call.shapes[0][0]), joined.dims[-1]), origin=x.origin)


def combined(rows: Type, choices: Type, sizes: Type, summed: bool) -> Type:
    wanted = _rows(sizes, rows.shape[0])
    if rows.ndim != 2 or unify(rows.dims[0], wanted) != wanted or rows.varies:
        raise Refusal(
            f"does not hold the rows of {tag_of(sizes)}, so its results would go to the wrong tokens",
            "Combine rows with the route that dispatched them, and keep them in its order.",
        )
    return Type((*(choices.dims[:-1] if summed else choices.dims), rows.dims[1]), rows.partial, origin=rows.origin)


def by_expert(operands: Sequence[Operand], result: Letters, shape: Sequence[int], typed: Callable[..., Type]) -> Type:
    """The result of a kernel with an operand `n:e`, the sizes that give each expert `e` its rows `n`.

    A rank has the rows of its own experts alone. So the ranks are a batch dimension that `n` and `e` share, and
    `typed(operands, result, shape)` is an ordinary contraction.
    """
    sizes, (term,) = next(operand for operand in operands if ":" in "".join(operand[1]))
    rows, experts = term.split(":")
    ranks = sizes.dims[0][: atoms_of(sizes.dims[0]).index(tag_of(sizes))]

    def opened(x: Type, own: Letters) -> Operand:
        if own == [term]:
            count = next(t.shape[names.index(rows)] for t, names in operands if rows in names)
            dims: tuple[Dim, ...] = (ranks, _rows(sizes, count)[len(ranks) :], whole(size_of(sizes.dims[0])))
            return Type(dims), [_RANKS, rows, experts]
        for index in (index for index, letter in enumerate(own) if letter in (rows, experts)):
            if own[index] == experts and leading_atoms(x.dims[index]) != atoms_of(ranks):
                raise Refusal(
                    f"is given experts that are split over {_listed(x.dims[index])}, and rows that were sent to "
                    f"experts split over {_listed(ranks)}",
                    "Split the experts over the axis of the route.",
                )
            if x.dims[index][: len(ranks)] == ranks:
                dims = (ranks, *x.dims[:index], x.dims[index][len(ranks) :], *x.dims[index + 1 :])
                return replace(x, dims=dims), [_RANKS, *own]
        return x, own

    parts = [opened(*operand) for operand in operands]
    at = next((index for index, letter in enumerate(result) if letter in (rows, experts)), None)
    if at is None:
        return typed(parts, result, shape)
    found = typed(parts, [_RANKS, *result], (1, *shape))
    return replace(found, dims=tuple(ranks + dim if i == at else dim for i, dim in enumerate(found.dims[1:])))


def _rows(sizes: Type, count: int) -> Dim:
    *ranks, tag = atoms_of(sizes.dims[0])
    return tidy([*(Factor(1, atom) for atom in (*ranks, *sorted(sizes.partial), tag)), Factor(count)])


def _listed(dim: Dim) -> str:
    return " and ".join(atoms_of(dim)) or "no axis"
