"""Checking any PyTorch code: the two calls that users write."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from truemesh.spmd.checker.interop.axes import CheckedMesh
from truemesh.spmd.checker.interop.mode import InteropChecker
from truemesh.spmd.checker.interop.world import World, pretended
from truemesh.spmd.mesh import Axis, Mesh
from truemesh.spmd.types import Sharding, normalised

T = TypeVar("T", bound=Tensor)


@contextmanager
def typecheck(*, sequence_parallel: bool = True, **sizes: int) -> Iterator[Mesh]:
    """Run the block on fake tensors as one rank of a mesh, and raise ShardingError at the first ill-typed op.

    Each keyword is an axis and its size, such as `tp=8`. Any name will do; the mesh has an attribute for each.
    `ep` is laid over `dp_shard`, `cp` and `tp` if any is given. The mesh is laid over torch.distributed's ranks, and if
    there is no process group, the block has a pretended one.
    """
    if "dp" in sizes and sizes.keys() & {"dp_replicate", "dp_shard"}:
        raise ValueError("dp is dp_replicate and dp_shard together: give either it or them")
    single = Mesh()
    for name, size in sizes.items():
        if type(size) is not int or size < 1 or (hasattr(single, name) and not isinstance(getattr(single, name), Axis)):
            raise ValueError(f"{name}={size!r} is not an axis and its number of ranks")
    laid_out = [*single.sizes, *(["ep"] if sizes.keys() & {"dp_shard", "cp", "tp"} else [])]
    others = {name: size for name, size in sizes.items() if name not in laid_out}
    mesh = CheckedMesh(**{name: sizes.get(name, 1) for name in laid_out}, sequence_parallel=sequence_parallel)  # type: ignore[arg-type]
    # As in Megatron and torchtitan, data axes lie between the pipeline and the rest.
    atoms = {"pp": mesh.pp.size} | others | mesh.atoms
    was_joined = dist.is_initialized()
    with ExitStack() as stack:
        if not was_joined:
            stack.enter_context(pretended(math.prod(atoms.values())))
        world = stack.enter_context(closing(World(atoms)))
        checker = InteropChecker(world, was_joined and dist.get_world_size() > 1)
        mesh.lay_over(others, world, checker)
        with checker.checking(block=sys._getframe(2)):
            yield mesh


def assert_type(tensor: T, types: Mapping[Axis, Sharding]) -> T:
    """Give `types` to a tensor straight from `torch.empty` or the like, or check them of any other. Returns the tensor.

    Axes that split one dimension are listed outermost first. Outside the checker this does nothing.
    """
    for axis in types:
        if axis.checker is not None:
            axis.checker.assert_type(tensor, {each: normalised(types[each], tensor.shape) for each in types})
            break
    return tensor
