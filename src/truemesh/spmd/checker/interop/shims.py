"""What happens in Python, before torch makes an op of it."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from truemesh import _torch
from truemesh._torch import interop as torch_interop
from truemesh._torch import tracing as torch_tracing
from truemesh.spmd.checker.interop.ranks import as_number, as_table
from truemesh.spmd.checker.interop.source import callers, is_library
from truemesh.spmd.checker.interop.tables import Table, combine, own_value
from truemesh.spmd.checker.tensor_type import Atoms

_TORCH = f"{Path(torch.__file__).parent}/"
# By the start of a file's path. The first that fits.
_PARTS = {
    "distributed/device_mesh.py": "device mesh",
    "distributed/_mesh_layout.py": "device mesh",
    "distributed/tensor/experimental/": "",
    "distributed/tensor/parallel/": "",
    "distributed/tensor/": "DTensor",
    "distributed/fsdp/": "FSDP",
    "nn/parallel/": "DistributedDataParallel",
}


def calling_part_of_torch() -> str:
    """The part of torch.distributed that is running an op for its own ends, if any is."""
    for frame in _library_frames():
        file = frame.f_code.co_filename.removeprefix(_TORCH)
        if (part := next((part for start, part in _PARTS.items() if file.startswith(start)), None)) is not None:
            return part
    return ""


def is_naming_a_peer() -> bool:
    names = ("send", "recv", "isend", "irecv", "P2POp.__init__", "P2POp.__new__", "batch_isend_irecv")
    return any(frame.f_code.co_qualname in names for frame in _library_frames())


def is_asynchronous() -> bool:
    """Whether the collective that is running hands its caller something to wait for."""
    frames = list(_library_frames())
    return any(frame.f_locals.get("async_op") is True or frame.f_code.co_name == "irecv" for frame in frames)


def _library_frames() -> Iterator[FrameType]:
    def is_inner(frame: FrameType) -> bool:
        return is_library(frame.f_code.co_filename) and frame.f_code.co_name != torch_tracing.AUTOGRAD_ENGINE_FRAME

    return takewhile(is_inner, callers())


@contextmanager
def installed(
    across_ranks: Callable[[Any], Any], on_seed: Callable[[Any], None], on_literal: Callable[[Tensor, Atoms], None]
) -> Iterator[None]:
    """`across_ranks` makes a Table of a number that differs between the ranks."""
    manual_seed, tensor = torch.manual_seed, torch.tensor

    class Parts(tuple):
        """Equal parts of a tensor. Picking one by the rank is slicing by the rank."""

        whole: Tensor
        dim: int

        def __getitem__(self, index: Any) -> Any:
            is_ours = not is_library(next(callers()).f_code.co_filename) and isinstance(index, int)
            if not is_ours or not isinstance(table := across_ranks(index), Table):
                return super().__getitem__(index)
            length = super().__getitem__(0).shape[self.dim]
            return self.whole.narrow(self.dim, as_number(combine(operator.mul, table, length)), length)

    def cutting(function: Callable[..., Any]) -> Callable[..., Any]:
        def cut(*args: Any, **kwargs: Any) -> Any:
            parts = function(*args, **kwargs)
            if not args or len({part.shape for part in parts}) != 1:
                return parts
            parts = Parts(parts)
            parts.whole, parts.dim = args[0], args[2] if len(args) > 2 else kwargs.get("dim", 0)
            return parts

        return cut

    def seeding(seed: Any) -> torch.Generator:
        on_seed(seed)
        return manual_seed(own_value(as_table(seed)))

    def literal(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        leaves, rebuild = _torch.flatten_tree(data)
        tables = [table for table in map(as_table, leaves) if isinstance(table, Table)]
        result = tensor(rebuild([own_value(as_table(leaf)) for leaf in leaves]) if tables else data, *args, **kwargs)
        if tables:
            on_literal(result, frozenset().union(*(table.atoms for table in tables)))
        return result

    with ExitStack() as stack:
        for owner in (torch, Tensor):
            for name in ("chunk", "split", "tensor_split"):
                stack.enter_context(patch.object(owner, name, cutting(getattr(owner, name))))
        stack.enter_context(torch_interop.gathering_with_a_plain_backward())
        stack.enter_context(torch_interop.noting_reductions())
        stack.enter_context(patch.object(torch, "manual_seed", seeding))
        stack.enter_context(patch.object(torch, "tensor", literal))
        yield
