"""The one rule behind most rules: operands and results whose dimensions carry letters, as in einsum.

A capital letter must be whole. A small letter may be split, alike in every operand that has it, and a result that
lacks it is a sum over it.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from truemesh.spmd.checker.dims import (
    Dim,
    Factor,
    atoms_of,
    fixed,
    is_constant,
    is_tag,
    leading_atoms,
    size_of,
    tidy,
    unify,
    whole,
)
from truemesh.spmd.checker.errors import Refusal, pending_sum_fix
from truemesh.spmd.checker.tensor_type import Atoms, Type

Letters = Sequence[str]
Operand = tuple[Type, Letters]
# Sets of operands, by index, in which the op is linear. A sum: [(0, 1)]. A product: [(0,), (1,)].
Linear = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Call:
    """One op as a rule sees it."""

    name: str
    # By the schema's names, with defaults filled in, and a Type for each tensor.
    args: dict[str, Any]
    # One rank's shape of each result.
    shapes: list[tuple[int, ...]]
    atoms: Atoms
    backward: bool = False

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    def tensors(self) -> dict[str, Type]:
        return {name: value for name, value in self.args.items() if isinstance(value, Type)}


def letters(ndim: int, capitals: Iterable[int] = ()) -> list[str]:
    """Counted from the last dimension, as broadcasting does."""
    wanted = {dim % max(ndim, 1) for dim in capitals}
    return [f"{'D' if dim in wanted else 'd'}{ndim - dim}" for dim in range(ndim)]


def elementwise(call: Call, operands: Sequence[Type], shape: Sequence[int], linear: Linear = ()) -> Type:
    return contract(call, [(t, letters(t.ndim)) for t in operands], letters(len(shape)), shape, linear)


def add(call: Call, first: Type, second: Type) -> Type:
    return elementwise(call, [first, second], call.shapes[0], [(0, 1)])


def contract(
    call: Call,
    operands: Sequence[Operand],
    result: Letters,
    shape: Sequence[int],
    linear: Linear = (),
    grouped: Collection[str] = (),
) -> Type:
    """The type of one result. A `grouped` letter may have several sizes, like query heads and their KV heads."""
    bound = _bind(operands, grouped)
    owner = _owners(bound)
    dims = tuple(_result_dim(letter, size, bound, operands) for letter, size in zip(result, shape, strict=True))
    summed = {atom for atom in owner if not is_tag(atom)} - {atom for dim in dims for atom in atoms_of(dim)}
    types = [operand for operand, _ in operands]
    pending = frozenset().union(*(operand.partial for operand in types))
    for atom in sorted(pending):
        _check_pending(atom, types, linear, atom in owner, call.backward)
    # A gradient given as plain ones may stand for a split one, and its sum is then a term.
    counts = call.backward and any(factor.constant for letter in bound.keys() - set(result) for factor in bound[letter])
    any_sum = counts or any(all(types[index].any_sum for index in group) for group in linear)
    varies = _still_random(operands, owner, bound)
    if varies:  # one draw that is broadcast along a dimension is not a draw for each element of a slice
        drawn = {letter for x, own in operands if x.varies for letter, dim in zip(own, x.dims, strict=True) if dim}
        dims = tuple(dim if letter in drawn else fixed(dim) for letter, dim in zip(result, dims, strict=True))
    return Type(dims, pending | summed, varies, any_sum)


def _bind(operands: Sequence[Operand], grouped: Collection[str]) -> dict[str, Dim]:
    bound: dict[str, Dim] = {}
    for operand, own in operands:
        for index, (dim, letter) in enumerate(zip(operand.dims, own, strict=True)):
            if letter[0].isupper():
                if atoms := atoms_of(dim):
                    raise Refusal(
                        f"needs all of dimension {index}, which is split over {atoms[-1]}",
                        f"Gather it first: redistribute(x, mesh.{atoms[-1]}, S({index}), R). For a mean or a norm, sum "
                        "each slice and redistribute that from P; for a maximum, use truemesh.spmd.maximum.",
                    )
                continue
            known = bound.get(letter, dim)
            if not dim or not known or size_of(dim) == size_of(known):
                joined = unify(known, dim)
            else:
                joined = _unify_groups(known, dim) if letter in grouped else None
            if joined is None:
                raise _mismatch(index, known, dim)
            bound[letter] = joined
    return bound


def _unify_groups(first: Dim, second: Dim) -> Dim | None:
    if is_constant(first) or is_constant(second):
        return second if is_constant(first) else first
    same_slices = atoms_of(first) == leading_atoms(first) == atoms_of(second) == leading_atoms(second)
    return first if same_slices else None


def _mismatch(index: int, first: Dim, second: Dim) -> Refusal:
    def state(dim: Dim) -> str:
        return f"split over {' then '.join(atoms_of(dim))}" if atoms_of(dim) else "whole"

    differing = sorted(set(atoms_of(first)) ^ set(atoms_of(second)), key=lambda atom: (not is_tag(atom), atom))
    if not differing:
        return Refusal(
            f"pairs up two dimensions that are split over {' and '.join(atoms_of(first))} in different patterns",
            "Split both in the same order, and merge dimensions in the same order.",
        )
    return Refusal(
        f"pairs up different elements on {differing[0]}: dimension {index} is {state(second)} in one operand, and "
        f"{state(first)} in another",
        f"Make the whole one at its full size and take this rank's slice, with redistribute(x, mesh.{differing[0]}, R, "
        "S(dim)), or gather the split one. Positions and ids from arange need their offset in the same way; to pick "
        "one element of each row, use gather.",
    )


def _owners(bound: dict[str, Dim]) -> dict[str, str]:
    owner: dict[str, str] = {}
    for letter, dim in bound.items():
        for atom in atoms_of(dim):
            if owner.setdefault(atom, letter) != letter:
                raise Refusal(
                    f"has two different dimensions split over {atom}, so each rank computes only a diagonal block",
                    f"Gather one operand first: redistribute(x, mesh.{atom}, S(dim), R).",
                )
    return owner


def _result_dim(letter: str, size: int, bound: dict[str, Dim], operands: Sequence[Operand]) -> Dim:
    if letter not in bound:
        return whole(size)
    dim = bound[letter]
    if size_of(dim) == size:
        return dim
    if not dim:
        return whole(size, constant=True)
    own = [
        other for operand, names in operands for other, name in zip(operand.dims, names, strict=True) if name == letter
    ]
    if size == 1 and () in own:  # the gradient of an operand that all the groups shared
        return ()
    return tidy([*(Factor(1, atom) for atom in atoms_of(dim)), Factor(size)])


def _check_pending(atom: str, types: Sequence[Type], linear: Linear, also_split: bool, backward: bool) -> None:
    terms = {index for index, operand in enumerate(types) if atom in operand.partial}
    groups = [group for group in linear if terms <= set(group)]
    if also_split:
        problem = f"mixes a pending sum over {atom} with a tensor that is split over it"
    elif not groups:
        problem = f"is not linear in its operand, which is a pending sum over {atom}"
    elif not any(all(index in terms or types[index].any_sum for index in group) for group in groups):
        problem = f"joins a pending sum over {atom} with a complete value, which would be counted once for each rank"
    else:
        return
    raise Refusal(problem, pending_sum_fix(atom, backward))


def _still_random(operands: Sequence[Operand], owner: dict[str, str], bound: dict[str, Dim]) -> Atoms:
    """Noise that differs between ranks is right for slices, since each element still gets one draw."""
    varies: Atoms = frozenset()
    for operand, own in operands:
        full = {
            letter for letter, size in zip(own, operand.shape, strict=True) if size == size_of(bound.get(letter, ()))
        }
        varies |= {atom for atom in operand.varies if owner.get(atom) not in full}
    if varies and not all(operand.fresh for operand, _ in operands):
        atom = min(varies)
        raise Refusal(
            f"uses random numbers that differ between the ranks of {atom}, on a value that is not split over {atom}",
            f"Apply dropout or noise where the value is split over {atom}, or draw from a torch.Generator that those "
            "ranks seed alike. If this is a weight or an input, give it a type with assert_type.",
        )
    return varies
