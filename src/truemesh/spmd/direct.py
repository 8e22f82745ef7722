"""Large gathers and sums between CPUs, as direct messages. gloo's own go through copies, and are far slower."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truemesh import _torch

# Of what a rank puts in. Below this, the time goes in waiting and not in copying.
_SMALLEST_BYTES = 1 << 17


def suits(given: Tensor, ranks: int) -> bool:
    """The checker's and the compiler's tensors keep to torch's own collectives."""
    real = not torch.compiler.is_compiling() and type(given) is Tensor
    return real and given.is_cpu and ranks > 1 and given.nbytes >= _SMALLEST_BYTES


def all_gather(whole: Tensor, own: Tensor, group: Any) -> Tensor:
    """Fills `whole`, in which `own` may lie already."""
    parts = whole.view(group.size(), -1)
    if parts[group.rank()].data_ptr() != own.data_ptr():
        parts[group.rank()].copy_(own.view(-1))
    _exchange({peer: (own, parts[peer]) for peer in _peers(group)}, group)
    return whole


def reduce_scatter(own: Tensor, whole: Tensor, group: Any) -> Tensor:
    """Fills `own`."""
    terms, peers = whole.view(group.size(), -1), _peers(group)
    received = [own, *(torch.empty_like(own) for _ in peers[1:])]
    _exchange({peer: (terms[peer], into) for peer, into in zip(peers, received, strict=True)}, group)
    for term in (*received[1:], terms[group.rank()]):
        own.add_(term.view_as(own))
    return own


@_torch.custom_op("truemesh::summed_part", mutates_args=())
def summed_part(whole: Tensor, group: str) -> Tensor:
    """`reduce_scatter` as one op, whose result selective recomputation can keep."""
    ranks = _torch.group_named(group)
    return reduce_scatter(whole.new_empty(len(whole) // ranks.size(), *whole.shape[1:]), whole.contiguous(), ranks)


def _peers(group: Any) -> list[int]:
    """Each rank starts with its neighbour, so that they do not all send to the same one."""
    return [(group.rank() + step) % group.size() for step in range(1, group.size())]


def _exchange(messages: dict[int, tuple[Tensor, Tensor]], group: Any) -> None:
    """For each peer, what to send it and where to put what it sends."""
    pending = [dist.irecv(into, group=group, group_src=peer) for peer, (_, into) in messages.items()]
    pending += [dist.isend(sent, group=group, group_dst=peer) for peer, (sent, _) in messages.items()]
    _torch.mark_wait()
    for work in filter(None, pending):
        work.wait()
    _torch.mark_wait()
