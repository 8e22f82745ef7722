"""Recording a micro-batch on fake tensors: each op, and the life of each block of memory."""

import bisect
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from truemesh._torch import tracing as torch_tracing
from truemesh.plan.kernel_costs import Cost, cost_of
from truemesh.spmd.checker.ops import tensors_in

NEVER = 1 << 62


@dataclass(eq=False)
class Buffer:
    """A storage. It is there during the ops from number `born` up to `freed`."""

    size: int
    # -1 for one from before the micro-batch.
    born: int = -1
    freed: int = NEVER
    # It is a weight, or was made from weights alone.
    is_weight: bool = False
    # If it is a parameter's gradient: the op before which it became that, and whether FSDP2 would take it.
    landed: int | None = None
    for_fsdp2: bool = False
    readers: list[int] = field(default_factory=list)


class Op(NamedTuple):
    cost: Cost
    # The bytes that it touches of each.
    reads: dict[Buffer, int]
    writes: dict[Buffer, int]
    # The number of its unit, and whether it is of the backward.
    phase: tuple[int, bool]
    # Of a collective.
    axis: str = ""


class Tape(torch_tracing.DispatchMode):
    """It also stands where the checker does in a mesh, and lets each collective run untyped."""

    starved = False

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.buffers: list[Buffer] = []
        # What a stage would hand on if it ended with each unit.
        self.result_bytes: list[int] = []
        self._live: dict[int, Buffer] = {}
        self._phase = (0, False)
        # The newest autograd node at the start of each unit but the first.
        self._starts: list[int] = []

    def begin_unit(self, number: int) -> None:
        self._starts += [torch_tracing.newest_autograd_node()] * (number - len(self._starts))
        self._phase = (number, False)

    def buffer_of(self, tensor: Tensor, born: int = -1) -> Buffer:
        storage = tensor.untyped_storage()
        if (buffer := self._live.get(id(storage))) is None:
            self._live[id(storage)] = buffer = Buffer(int(storage.nbytes()), born)
            self.buffers.append(buffer)
            weakref.finalize(storage, self._free, id(storage)).atexit = False
        return buffer

    def land(self, for_fsdp2: bool, grad: Any) -> None:
        buffer = self.buffer_of(grad)
        buffer.landed, buffer.for_fsdp2 = len(self.ops), for_fsdp2

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op is torch_tracing.WAIT:  # a real one returns what it is given
            return args[0]
        if op is torch_tracing.ITEM and args[0].is_floating_point():
            return 0.5
        result = op(*args, **(kwargs or {}))
        if not op.is_view and torch_tracing.returns_values(op):
            self._record(op, args, kwargs or {}, result)
        return result

    def _record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        arguments, written = torch_tracing.bind_arguments(op, args, kwargs)
        number, name = len(self.ops), torch_tracing.schema_of(op).name
        reads = {self.buffer_of(tensor): _touched(tensor) for _, tensor in tensors_in(arguments)}
        outputs = {self.buffer_of(tensor, number): _touched(tensor) for _, tensor in tensors_in({"": result})}
        writes = {buffer: size for buffer, size in outputs.items() if buffer.born == number}
        writes |= {self.buffer_of(tensor): _touched(tensor) for tensor in written}
        if not writes:
            return
        if name.endswith("_like") or name.startswith("aten::new_"):
            reads = {}
        cost = cost_of(op, arguments, args, kwargs, result)
        if cost.is_sparse:
            largest = max(reads, key=lambda buffer: buffer.size)
            reads[largest] = 0
            writes |= {largest: 0} if largest in writes else {}
        for buffer in reads:
            buffer.readers.append(number)
        is_weight = bool(reads) and all(buffer.is_weight for buffer in reads)
        for buffer in writes:
            buffer.is_weight = is_weight
        if (node := torch_tracing.running_autograd_node()) is not None and node < NEVER:  # a leaf's node has no number
            self._phase = (bisect.bisect_left(self._starts, node), True)
        self.ops.append(Op(cost, reads, writes, self._phase, args[-1] if op in torch_tracing.COLLECTIVE_KINDS else ""))

    def _free(self, key: int) -> None:
        self._live.pop(key).freed = len(self.ops)

    def _run(self, *arguments: Any) -> Any:
        return arguments[-1]()

    def _pass_over(self, *arguments: Any, **options: Any) -> None:
        pass

    collective = maximum = untyped = plan_route = dispatch = combine = _run
    expect = assert_type = _pass_over


def _touched(tensor: Tensor) -> int:
    """An expanded tensor has fewer bytes than elements."""
    return min(int(tensor.numel()) * tensor.element_size(), int(tensor.untyped_storage().nbytes()))
