"""Agreeing on small things between all of a job's ranks, outside the mesh's axes."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from truemesh import devices
from truemesh.spmd import Mesh

T = TypeVar("T")


def gather_objects(value: Any) -> list[Any]:
    """Every rank's value, on every rank. No rank returns before all have called it."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def summed(tensor: Tensor) -> Tensor:
    """Over all ranks, in place."""
    dist.all_reduce(tensor)
    return tensor


def highest(numbers: list[int], device: torch.device) -> list[int]:
    """The highest that any rank has of each, on every rank."""
    return _reduced(numbers, device, dist.ReduceOp.MAX)


def totals(numbers: list[int], device: torch.device) -> list[int]:
    return _reduced(numbers, device, dist.ReduceOp.SUM)


def from_any_rank(value: T | None, mesh: Mesh) -> T | None:
    """That of the first rank that has one, on every rank. Unlike a gather, it costs a rank the same in any world."""
    if mesh.size == 1:
        return value
    box, first = [value], -highest([-(mesh.size if value is None else mesh.rank)], mesh.device)[0]
    if first < mesh.size:
        dist.broadcast_object_list(box, src=first)
    return box[0]


def _reduced(numbers: list[int], device: torch.device, op: Any) -> list[int]:
    if not dist.is_initialized():
        return numbers
    tensor = devices.send(torch.tensor(numbers, dtype=torch.int64), device)
    dist.all_reduce(tensor, op)
    return tensor.tolist()
