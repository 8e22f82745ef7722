"""Between the checker's types and the four that users write: giving one, expecting one, and moving to one."""

from collections.abc import Sequence
from dataclasses import replace

from truemesh.spmd.checker.dims import Dim, Factor, fixed, leading_atoms, tidy, unify
from truemesh.spmd.checker.errors import Refusal, pending_sum_fix
from truemesh.spmd.checker.tensor_type import Type
from truemesh.spmd.types import I, P, R, S, Sharding


def _with_dim(x: Type, index: int, dim: Dim) -> Type:
    return replace(x, dims=(*x.dims[:index], dim, *x.dims[index + 1 :]))


def give(x: Type, atoms: Sequence[str], sharding: Sharding) -> Type:
    """`x`, which has no type on `atoms`, as one rank's part under `sharding`. Its local shape stays."""
    x = replace(x, varies=x.varies - {*atoms}, said_i=x.said_i - {*atoms}, said_r=x.said_r - {*atoms})
    if isinstance(sharding, S):
        dim = x.dims[sharding.dim]
        outer = len(leading_atoms(dim))
        return _with_dim(x, sharding.dim, (*dim[:outer], *(Factor(1, atom) for atom in atoms), *dim[outer:]))
    if sharding is P:
        return replace(x, partial=x.partial | {*atoms})
    return replace(x, said_i=x.said_i | {*atoms}) if sharding is I else replace(x, said_r=x.said_r | {*atoms})


def expect(x: Type, atoms: Sequence[str], sharding: Sharding, backward: bool) -> Type:
    """`x` narrowed to `sharding`, if its values allow that. I and R are not told apart here."""
    for atom in atoms:
        unplaced = atom not in x.split and atom not in x.partial
        if isinstance(sharding, S):
            dim = x.dims[sharding.dim]
            inner = dim[len(leading_atoms(dim)) :]
            if unplaced and (not inner or inner[0].constant):
                x = give(x, [atom], sharding)
            fits = atom in leading_atoms(x.dims[sharding.dim])
        elif sharding is P:
            if backward and atom in x.split and x.shape[x.split[atom]] == 1:
                # Autograd skips the sum over a broadcast dimension whose local size is 1.
                dims = tuple(tidy(factor for factor in dim if factor.atom != atom) for dim in x.dims)
                x, unplaced = replace(x, dims=dims, partial=x.partial | {atom}), False
            if unplaced and x.any_sum and atom not in x.varies:
                x = give(x, [atom], P)
            fits = atom in x.partial
        else:
            fits = unplaced and atom not in x.varies
        if not fits:
            raise mismatch(x, atom, sharding, backward)
    return x


def expect_gradient(grad: Type, of: Type) -> Type:
    pairs = ((of.said_i, I), (of.partial, R), (of.said_r, P))
    duals: dict[str, Sharding] = {atom: sharding for atoms, sharding in pairs for atom in sorted(atoms)}
    duals |= {atom: S(dim) for atom, dim in of.split.items()}
    for atom, sharding in duals.items():
        if not isinstance(sharding, S) or atom in leading_atoms(of.dims[sharding.dim]):
            grad = expect(grad, [atom], sharding, backward=True)
    for dim in set(of.split.values()):
        if unify(grad.dims[dim], of.dims[dim]) is None:
            raise Refusal(
                f"is split along dimension {dim} in another order than the tensor", "Gather and split in one order."
            )
    return grad


def move(x: Type, atoms: Sequence[str], ranks: int, src: Sharding, dst: Sharding, backward: bool) -> Type:
    x = expect(x, atoms, src, backward)
    if isinstance(src, S):
        dim = x.dims[src.dim]
        outer = leading_atoms(dim)
        if outer[-len(atoms) :] != tuple(atoms):
            raise Refusal(
                f"would put dimension {src.dim} together in the wrong order: it is split over {' then '.join(outer)}",
                f"Gather over {outer[-1]} first.",
            )
        x = _with_dim(x, src.dim, tidy((*dim[: len(outer) - len(atoms)], Factor(ranks), *dim[len(outer) :])))
    x = replace(x, partial=x.partial - {*atoms}, any_sum=False, fresh=False)
    if isinstance(dst, S):
        x = _with_dim(x, dst.dim, _one_slice(x.dims[dst.dim], ranks))
    return give(x, atoms, dst)


def mismatch(x: Type, atom: str, sharding: Sharding, backward: bool) -> Refusal:
    actual = x.on(atom)
    problem = f"should be {sharding} on {atom}, but is {'the same on every rank' if actual == 'same' else actual}"
    if atom in x.partial:
        return Refusal(f"{problem}: its sum has not been taken", pending_sum_fix(atom, backward))
    if atom in x.varies:
        return Refusal(f"{problem}: each rank drew its own numbers", "Draw them from a generator that is seeded alike.")
    if sharding is P and atom not in x.split:
        fix = (
            f"In the forward a value is R on {atom}, but every rank then does the same work with it. Make it I."
            if backward
            else "Drop this sum: it has been taken already, or there was none to take."
        )
        return Refusal(f"{problem}: a sum would count the value once for each rank", fix)
    if {actual, str(sharding)} == {str(I), str(R)}:
        return Refusal(problem, f"Convert it with redistribute(x, mesh.{atom}, {actual}, {sharding}).")
    return Refusal(problem, f"Check the axis and the dimension, or bring it to {sharding} with redistribute.")


def _one_slice(dim: Dim, ranks: int) -> Dim:
    outer = len(leading_atoms(dim))
    inner = fixed(dim[outer:])
    if inner[0].size % ranks:
        raise Refusal(
            "cannot be typed: the new slices fall across those of another axis. This is a limit of the checker, not a "
            "bug found",
            "Split before merging the dimensions.",
            missing_rule=True,
        )
    return tidy((*dim[:outer], Factor(inner[0].size // ranks), *inner[1:]))
