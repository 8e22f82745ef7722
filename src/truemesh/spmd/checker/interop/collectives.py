"""The rules for torch.distributed's collectives, in place and functional. Nothing is sent."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truemesh._torch import interop as torch_interop
from truemesh._torch import tracing as torch_tracing
from truemesh.spmd.checker.dims import Factor, atoms_of, tidy, whole
from truemesh.spmd.checker.errors import Refusal, no_rule
from truemesh.spmd.checker.interop.history import Cut, History
from truemesh.spmd.checker.interop.notes import (
    KEEP_ORDER,
    Differs,
    Op,
    Results,
    as_if_whole,
    listed,
    moved,
    noted,
    unchecked,
)
from truemesh.spmd.checker.interop.pieces import Gathered
from truemesh.spmd.checker.interop.tables import Table
from truemesh.spmd.checker.interop.world import World
from truemesh.spmd.checker.store import Note, survivors
from truemesh.spmd.checker.tensor_type import Atoms, Type
from truemesh.spmd.checker.transitions import mismatch
from truemesh.spmd.types import I, P, S

# By a word in the op's name, less its underscores. The first that fits.
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "sharddim": "shard_dim_alltoall",
    "alltoall": "all_to_all",
    **{name: name for name in ("broadcast", "reduce", "recv", "send", "barrier")},
}
_INPUTS = ("input", "inputs", "input_tensor", "input_tensors", "input_list", "tensor", "tensors")
_OUTPUTS = ("out", "output", "outputs", "output_tensor", "output_tensors", "output_lists")
# A tensor, or a list with one for each rank.
Buffer = Tensor | Sequence[Tensor]


@dataclass(frozen=True)
class Extreme(Note):
    """The maximum or minimum of a slice, which is still to be taken over the ranks."""

    kind: str
    atoms: Atoms
    site: str

    def refusal(self) -> Refusal:
        return Refusal(
            f"reads the {self.kind} of one rank's slice, from {self.site}, which needs all of a dimension that is "
            f"split over {listed(self.atoms)}",
            f"All-reduce it with ReduceOp.{self.kind.upper()} first; for a maximum, use truemesh.spmd.maximum.",
        )


@dataclass(frozen=True)
class _AtRoot(Note):
    """The result of `reduce`, which one rank has."""

    atoms: Atoms
    root: int

    def refusal(self) -> Refusal:
        problem = f"reads the result of reduce, which only rank {self.root} of {listed(self.atoms)} has"
        return Refusal(problem, "Broadcast it from that rank, or use all_reduce.")


def extreme_of_slice(op: Op) -> Results:
    note = op.note(op["self"])
    if isinstance(note, Extreme) and op.name in KEEP_ORDER:
        return [noted(op.by_rule()[0], note)]
    if op.name not in ("amax", "amin", "max", "min") or "other" in op.call.args:
        return None
    readings = op.store.readings(op["self"])
    dims = [op["dim"]] if isinstance(op["dim"], int) else op["dim"] or range(op["self"].ndim)
    split = [frozenset(atom for dim in dims if x.ndim for atom in atoms_of(x.dims[dim])) for x in readings]
    if not all(split):
        return None
    values, *indices = op.by_rule({"self": [as_if_whole(readings[0], split[0])]})
    site = str(op.typer.locator.last)
    return [
        noted(values, Extreme(op.name[-3:], split[0], site)),
        *(noted(each, Extreme(f"arg{op.name}", split[0], site)) for each in indices),
    ]


class Work(dist.Work):
    def __init__(self, on_wait: Callable[[], None]) -> None:
        super().__init__()
        self._on_wait = on_wait

    def wait(self, timeout: Any = None) -> bool:
        self._on_wait()
        return True

    def get_future(self) -> Any:
        self._on_wait()
        future: Any = torch.futures.Future()
        future.set_result([])
        return future


def kind_of(op: Any) -> str | None:
    name = torch_tracing.schema_of(op).name.partition("::")[2].replace("_", "")
    return next((kind for word, kind in _KINDS.items() if word in name), None)


def details_of(op: Op, world: World) -> list[Any]:
    """What all ranks must agree on, though each names its group in its own way."""
    group, reduction = _group_of(op), op["reduce_op"]
    inputs = [tensor for each in buffers_of(op.call.args, None)[0] for tensor in _tensors(each)]
    return [
        *inputs,
        group and world.atoms_of(group),
        reduction is not None and torch_interop.reduction_given_to_op(reduction),
    ]


def _group_of(op: Op) -> Any:
    return torch_interop.group_given_to_op(op["process_group"] if op["group_name"] is None else op["group_name"])


def buffers_of(args: dict[str, Any], result: Any) -> tuple[list[Buffer], list[Buffer]]:
    """What a collective reads, and what it writes or returns for each."""
    inputs, outputs = (next((args[name] for name in names if name in args), None) for names in (_INPUTS, _OUTPUTS))
    if outputs is None:
        outputs = inputs if result is None else result
    as_lists: Any = [[each] if isinstance(each, Tensor) else list(each or ()) for each in (inputs, outputs)]
    return as_lists[0], as_lists[1]


class Collective:
    """Each rule takes one input and its output, and gives the readings of each tensor of the output."""

    def __init__(self, op: Op, kind: str, world: World, history: History) -> None:
        self.op, self.kind, self.world, self.history = op, kind, world, history
        self.sizes = world.sizes_of(world.atoms_of(_group_of(op)))
        self.atoms, self.ranks, self.backward = frozenset(self.sizes), math.prod(self.sizes.values()), op.call.backward

    def results(self, inputs: list[Buffer], outputs: list[Buffer]) -> list[tuple[Tensor, list[Type]]]:
        if self.kind in ("send", "barrier"):
            return []
        if self.kind != "recv" and (table := next((v for v in self.op.call.args.values() if type(v) is Table), None)):
            raise unchecked(f"is given a number that differs between the ranks of {listed(table.atoms)}")
        found: list[tuple[Tensor, list[Type]]] = []
        pairs = [(inputs, outputs)] if "input_tensors" in self.op.call.args and self.kind == "all_to_all" else None
        if "output_lists" in self.op.call.args:  # a list for each rank, with a tensor for each input
            outputs = list(zip(*outputs, strict=True))
        for x, out in pairs or zip(inputs, outputs, strict=True):
            tensors = _tensors(out)  # type: ignore[arg-type]
            if self.op.op.namespace == "c10d" and not all(map(torch_interop.is_dense, tensors)):
                self._rule(x, out)  # type: ignore[arg-type]  # an error of types says more
                raise Refusal("writes into a view with gaps, and so to the wrong elements", "Make it contiguous first.")
            found += zip(tensors, self._rule(x, out), strict=True)  # type: ignore[arg-type]
        return found

    def _rule(self, x: Buffer, out: Buffer) -> list[list[Type]]:
        if self.ranks > 1:
            return getattr(self, f"_{self.kind}")(x, out)
        return [self.op.store.with_notes(_tensors(x)[0])]

    def _all_reduce(self, x: Tensor, out: Tensor) -> list[list[Type]]:
        how, note = torch_interop.reduction_given_to_op(self.op["reduce_op"]), self.op.note(x)
        if self._is_input(x):
            return [self._same_on_all(x, x.shape)]
        if isinstance(note, Extreme) and note.kind == how:
            rest = note.atoms - self.atoms
            return [noted(self._moved(self.op.plain(x), I, I), replace(note, atoms=rest) if rest else None)]
        readings = self.op.store.readings(x)
        if how in ("sum", "premul_sum"):
            return [self._moved(readings, P, I)]
        if how == "avg":  # of terms, or of copies
            terms = {atom: size for atom, size in self.sizes.items() if atom in readings[0].partial}
            return [self._moved(moved(readings, terms, P, I, self.backward), I, I)]
        readings = self._moved(readings, I, I)
        if how in ("product", "bxor"):
            raise Refusal(f"takes the {how} of copies of one value, once for each rank", "Drop this collective.")
        return [readings]

    def _reduce(self, x: Tensor, out: Tensor) -> list[list[Type]]:
        (readings,) = self._all_reduce(x, out)
        return [noted(readings, readings[0].note or _AtRoot(self.atoms, self.op["root_rank"]))]

    def _broadcast(self, x: Tensor, out: Tensor) -> list[list[Type]]:
        if self.op.note(x) == _AtRoot(self.atoms, self.op["src"] or self.op["root_rank"] or 0):
            return [self.op.plain(x)]
        if self._is_input(x) or (isinstance(note := self.op.note(x), Differs) and not note.is_received):
            return [self._same_on_all(x, x.shape)]
        readings = [replace(each, varies=each.varies - self.atoms) for each in self.op.store.readings(x)]
        return [self._moved(readings, I, I)]

    def _recv(self, x: Tensor, out: Tensor) -> list[list[Type]]:
        note = Differs(self.atoms, f"it was received at {self.op.typer.locator.last}", is_received=True)
        return [noted([replace(Type.replicated(x.shape), fresh=True)], note)]

    def _all_gather(self, x: Tensor, out: Buffer) -> list[list[Type]]:
        if self._is_input(x):
            return [self._same_on_all(x, tensor.shape) for tensor in _tensors(out)]
        readings = self.op.store.readings(x)
        if self.atoms <= readings[0].partial:
            raise unchecked(
                f"gathers the terms of a pending sum over {listed(self.atoms)}", "Sum them with all_reduce."
            )
        results = self._received(*self._joined(readings), x.shape, out)
        # Where the list holds the input itself, that is still this rank's slice.
        pairs = zip(_tensors(out), results, strict=True)
        return [noted(readings, replace(r[0].note, is_own=True)) if t is x else r for t, r in pairs]

    def _reduce_scatter(self, x: Buffer, out: Tensor) -> list[list[Type]]:
        if (how := torch_interop.reduction_given_to_op(self.op["reduce_op"])) not in ("sum", "premul_sum", "avg"):
            raise no_rule(f" for {how}")
        if isinstance(x, Tensor) and self._is_input(x):
            cut = Cut(self._moved(self._same_on_all(x, x.shape), I, P), 0, self.ranks)
        else:
            cut = self._sent(x)
        return [self._shaped(self._moved(cut.whole, P, S(cut.dim)), out)]

    def _all_to_all(self, x: Buffer, out: Buffer) -> list[list[Type]]:
        if any(len(set(self.op[name] or ())) > 1 for name in ("input_split_sizes", "output_split_sizes")):
            raise unchecked("sends parts of unequal sizes", "Route tokens with plan_route, dispatch and combine.")
        cut = self._sent(x)
        src, shape = self._split_dim(cut.whole[0]), list(cut.whole[0].shape)
        if src == cut.dim == 0 and isinstance(out, Tensor):
            return [self._shaped(survivors(self._transposed, cut.whole), out)]
        if src == cut.dim or (shape[cut.dim] == self.ranks and isinstance(x, Tensor) and not self._cut_in(x)):
            raise unchecked(
                "does not show which dimension it splits",
                "Cut the input with chunk(ranks, dim), and send the parts as a list or joined along dimension 0.",
            )
        shape[cut.dim] //= self.ranks
        return self._received(self._moved(cut.whole, S(src), S(cut.dim)), src, shape, out)

    def _shard_dim_alltoall(self, x: Tensor, out: Tensor) -> list[list[Type]]:
        return [self._moved(self.op.store.readings(x), S(self.op["gather_dim"]), S(self.op["shard_dim"]))]

    def _transposed(self, x: Type) -> Type:
        """Each rank's slice is cut into a part for each rank, and the two change places."""
        self._moved([x], S(0), I)
        atoms, part = [Factor(1, atom) for atom in self.sizes], whole(x.shape[0] // self.ranks)
        if atoms_of(x.dims[0]) != (*self.sizes,):
            raise no_rule(" for a dimension that another axis splits too")
        return replace(x, dims=(tidy([*atoms, Factor(self.ranks), *part]), *x.dims[1:]))

    def _is_input(self, x: Tensor) -> bool:
        """Values that the code has just made, such as a count. They are whatever the collective takes them for."""
        is_made = self.op.plain(x)[0].fresh and not self.op.note(x) and not x.requires_grad and not self.backward
        return is_made or (isinstance(note := self.op.note(x), Differs) and not note.is_received)

    def _same_on_all(self, x: Tensor, shape: Sequence[int]) -> list[Type]:
        note, varies = self.op.note(x), self.op.plain(x)[0].varies - self.atoms
        rest = replace(note, atoms=note.atoms - self.atoms) if note and note.atoms - self.atoms else None
        return [replace(Type.replicated(shape), varies=varies, note=rest)]

    def _moved(self, readings: list[Type], src: Any, dst: Any) -> list[Type]:
        return moved(readings, self.sizes, src, dst, self.backward)

    def _split_dim(self, x: Type) -> int:
        atom = next(iter(self.sizes))
        if atom not in x.split:
            if atom in x.partial or atom in x.varies:
                raise mismatch(x, atom, S(0), self.backward)
            raise Refusal(
                f"is given the same values on every rank of {atom}, where it joins different slices",
                "Drop this collective: the tensor has been gathered already, or was never split.",
            )
        return x.split[atom]

    def _joined(self, readings: list[Type]) -> tuple[list[Type], int]:
        dims = survivors(self._split_dim, readings) if not _is_constant_gradient(readings[0], self.backward) else [0]
        return self._moved(readings, S(dims[0]), I), dims[0]

    def _received(self, joined: list[Type], dim: int, shape: Sequence[int], out: Buffer) -> list[list[Type]]:
        gathered = Gathered(joined, tuple(shape), dim, self.ranks)
        if sum(tensor.numel() for tensor in _tensors(out)) != self.ranks * math.prod(shape):
            raise Refusal(f"has no room for exactly {self.ranks} times {list(shape)}", "Check the output's size.")
        if isinstance(out, Tensor):
            return [gathered.laid(gathered.order(0), out.shape)]
        return [gathered.piece(index, tensor.shape) for index, tensor in enumerate(out)]

    def _cut_in(self, x: Buffer) -> Cut | None:
        cut = self.history.cut_stacked_in(x) if isinstance(x, Tensor) else self.history.cut_into(x)
        return cut if cut and cut.parts == self.ranks else None

    def _sent(self, x: Buffer) -> Cut:
        if cut := self._cut_in(x):
            return cut
        if not isinstance(x, Tensor):
            raise unchecked("is given a list that is not the parts of one tensor in order", "Make it with chunk.")
        if not x.ndim or len(x) % self.ranks:
            raise Refusal(f"cannot cut {list(x.shape)} into {self.ranks} parts", "Check the input's first dimension.")
        return Cut(self.op.store.readings(x), 0, self.ranks)

    def _shaped(self, readings: list[Type], out: Tensor) -> list[Type]:
        if math.prod(readings[0].shape) != out.numel():
            raise Refusal(f"puts {list(readings[0].shape)} into {list(out.shape)}", "Check the output's size.")
        same = Gathered(readings, (), 0, 1)
        return same.laid(same.order(0), out.shape)


def _is_constant_gradient(x: Type, backward: bool) -> bool:
    """It fits any split."""
    return backward and x.fresh


def _tensors(buffer: Buffer) -> list[Tensor]:
    return [buffer] if isinstance(buffer, Tensor) else list(buffer)
