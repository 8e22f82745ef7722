"""What the ranks of one mesh axis hold of a tensor."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass


class Unsplit(enum.Enum):
    """The types under which every rank holds a tensor of the whole shape."""

    I = "the same value, and the ranks do the same work with it"
    R = "the same value, and the ranks do different work with it"
    P = "terms of a sum that is still to be taken"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


I, R, P = Unsplit.I, Unsplit.R, Unsplit.P


@dataclass(frozen=True)
class S:
    """Equal slices along dimension `dim`, in rank order."""

    dim: int

    def __repr__(self) -> str:
        return f"S({self.dim})"


Sharding = Unsplit | S


def dual(sharding: Sharding) -> Sharding:
    """The type of a tensor's gradient."""
    if sharding is R:
        return P
    if sharding is P:
        return R
    return sharding


def normalised(sharding: Sharding, shape: Sequence[int]) -> Sharding:
    """With its dimension counted from the front."""
    if isinstance(sharding, Unsplit):
        return sharding
    if not isinstance(sharding, S):
        raise TypeError(f"a sharding type is I, R, P or S(dim), not {sharding!r}")
    if not -len(shape) <= sharding.dim < len(shape):
        raise ValueError(f"{sharding} names no dimension of a tensor of shape {tuple(shape)}")
    return sharding if sharding.dim >= 0 else S(sharding.dim + len(shape))
