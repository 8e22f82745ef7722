"""DTensors. torch's propagation is trusted, and the types are checked where plain tensors go in and come out.

A DTensor's type is kept on its local tensor. On the axes outside its device mesh, an op on DTensors is the same op on
their whole values, and is typed as that.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from truemesh import _torch
from truemesh._torch import interop as torch_interop
from truemesh._torch import tracing as torch_tracing
from truemesh.spmd.checker.algebra import Call
from truemesh.spmd.checker.errors import Refusal
from truemesh.spmd.checker.interop.notes import Differs, moved, noted, unchecked
from truemesh.spmd.checker.interop.world import World
from truemesh.spmd.checker.ops import OpTyper
from truemesh.spmd.checker.store import Note, Store
from truemesh.spmd.checker.tensor_type import Type
from truemesh.spmd.types import I, P, S, Sharding

# For each dimension of a device mesh, its atoms' sizes and its placement. That is None where no type says the same.
Layout = list[tuple[dict[str, int], Sharding | None]]
_FIXES = {
    ("from_local", "forward"): "Give from_local the placements that the tensor has.",
    ("to_local", "backward"): "Give to_local the grad_placements that the gradient has: Partial() for a replicated "
    "tensor with which the ranks do different work.",
}


@dataclass(frozen=True, eq=False)
class _NoType(Note):
    whole: list[Type]
    placements: str

    def refusal(self) -> Refusal:
        problem = (
            f"reads the local tensor of a DTensor that is {self.placements}, which is no equal slice or plain term"
        )
        return unchecked(problem, "Redistribute the DTensor first.")


class DTensors:
    def __init__(self, world: World, store: Store, typer: OpTyper) -> None:
        self._world, self._store, self._typer = world, store, typer
        # While torch's own code works on local tensors.
        self.is_inside = False
        self._atoms: dict[Any, list[dict[str, int]]] = {}

    @contextmanager
    def inside(self) -> Iterator[None]:
        before, self.is_inside = self.is_inside, True
        try:
            yield
        finally:
            self.is_inside = before

    def on_read(self, dtensor: Any, local: Tensor) -> None:
        if not self.is_inside and not self._store.knows(local):
            with self.inside():
                self._place(local, dtensor, [Type.replicated(dtensor.shape)])

    def layout(self, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Layout:
        if mesh not in self._atoms:
            self._atoms[mesh] = [self._world.sizes_of(self._world.atoms_of(each)) for each in mesh.get_all_groups()]
        found: Layout = []
        left = list(shape)
        for index, (sizes, placement) in enumerate(zip(self._atoms[mesh], placements, strict=True)):
            kind, sharding = type(placement).__name__, None
            if kind == "Shard" and left[placement.dim] % mesh.size(index) == 0:
                left[placement.dim] //= mesh.size(index)
                sharding = S(placement.dim % len(left))
            elif kind == "Replicate" or (kind == "Partial" and placement.reduce_op in ("sum", "avg")):
                sharding = I if kind == "Replicate" else P  # type: ignore[assignment]
            found += [(sizes, sharding)] if sizes else []
        return found

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves, rebuild = _torch.flatten_tree((args, kwargs))
        operands = [leaf for leaf in leaves if torch_interop.is_dtensor(leaf)]
        layout = self._layout_of(operands[0])
        outer = {a: size for a, size in self._world.sizes.items() if all(a not in sizes for sizes, _ in layout)}
        with self.inside():
            wholes = {id(leaf): self._whole(leaf, layout) for leaf in leaves if isinstance(leaf, Tensor)}
            written = torch_tracing.bind_arguments(op, args, kwargs)[1]
        outputs: list[Any] = []
        if outer or op is torch_tracing.ITEM:
            stand_ins = {id(leaf): self._stand_in(leaf, wholes[id(leaf)]) for leaf in leaves if id(leaf) in wholes}
            sizes, self._typer.sizes = self._typer.sizes, outer
            try:
                result = self._typer.run(op, *rebuild([stand_ins.get(id(leaf), leaf) for leaf in leaves]))
            finally:
                self._typer.sizes = sizes
            if op is torch_tracing.ITEM:
                return result
            outputs = [*_torch.flatten_tree(result)[0], *(stand_ins[id(each)] for each in written)]
        with self.inside():
            result = op(*args, **kwargs)
            for index, output in enumerate([*_torch.flatten_tree(result)[0], *written]):
                if torch_interop.is_dtensor(output):
                    is_typed = outputs and isinstance(outputs[index], Tensor)
                    whole = self._store.readings(outputs[index]) if is_typed else [Type.replicated(output.shape)]
                    self._place(
                        torch_interop.local_part(output), output, whole, any(output is each for each in written)
                    )
        return result

    def change(self, name: str, stage: str, run: Callable[..., Any], ctx: Any, x: Any, *args: Any) -> Any:
        """from_local, to_local or redistribute, or the backward of one."""
        with self.inside():
            results = run(ctx, x, *args)
            result = results if stage == "forward" else results[0]
            if x is None:
                return results
            if not torch_interop.is_dtensor(x):
                is_broadcast = stage == "forward" and args[2]
                whole = self._entering(x, result, _FIXES[name, stage], is_broadcast)
            else:
                whole = self._whole(x, [])
            if torch_interop.is_dtensor(result):
                self._place(torch_interop.local_part(result), result, whole)
            elif stage == "forward" or result.untyped_storage() is torch_interop.local_part(x).untyped_storage():
                self._place(result, x, whole)
            else:
                mesh, placements = torch_interop.placements_of_gradient(ctx)
                self._store.set(result, self._local(whole, self.layout(mesh, placements, x.shape), result, placements))
        return results

    def _entering(self, x: Tensor, dtensor: Any, fix: str, is_broadcast: bool) -> list[Type]:
        layout, note = self._layout_of(dtensor), self._store.note_of(x)
        if isinstance(note, _NoType) and note.placements == str(dtensor.placements):
            return note.whole
        backward = self._typer.locator.in_backward
        if not backward and (not self._store.knows(x) or self._store.with_notes(x)[0].fresh):
            may_differ = {a for sizes, sharding in layout if sharding is not I or is_broadcast for a in sizes}
            if note is None and self._store.knows(x):  # random numbers that are declared to be the same
                same = {atom for sizes, sharding in layout if sharding is I for atom in sizes}
                self._store.set(x, [replace(t, varies=t.varies - same) for t in self._store.readings(x)])
            if note is None or (isinstance(note, Differs) and note.atoms <= may_differ):
                return [Type.replicated(dtensor.shape)]
        readings = self._store.readings(x)
        try:
            return self._gathered(readings, layout, str(dtensor.placements))
        except Refusal as refusal:
            refusal.fix = refusal.fix if refusal.missing_rule else fix
            raise

    def _layout_of(self, dtensor: Any) -> Layout:
        return self.layout(dtensor.device_mesh, dtensor.placements, dtensor.shape)

    def _whole(self, tensor: Any, beside: Layout) -> list[Type]:
        if not torch_interop.is_dtensor(tensor):  # which torch takes to be replicated
            return self._gathered(self._store.readings(tensor), [(sizes, I) for sizes, _ in beside], "")
        local = torch_interop.local_part(tensor)
        if not self._store.knows(local):
            return [Type.replicated(tensor.shape)]
        if isinstance(note := self._store.note_of(local), _NoType):
            return note.whole
        return self._gathered(self._store.readings(local), self._layout_of(tensor), str(tensor.placements))

    def _gathered(self, readings: list[Type], layout: Layout, placements: str) -> list[Type]:
        any_sum = readings[0].any_sum
        for sizes, sharding in reversed(layout):
            if sharding is None:
                raise unchecked(f"becomes a DTensor that is {placements}", "Use Replicate, Partial or equal shards.")
            readings = moved(readings, sizes, sharding, I, self._typer.locator.in_backward)
        return [replace(each, any_sum=any_sum) for each in readings]

    def _local(self, whole: list[Type], layout: Layout, local: Tensor, placements: Sequence[Any]) -> list[Type]:
        readings = [replace(each, fresh=False) for each in whole]
        try:
            for sizes, sharding in layout:
                if sharding is None:
                    raise unchecked("")
                readings = moved(readings, sizes, I, sharding, False)
        except Refusal:
            return noted([Type.replicated(local.shape)], _NoType(whole, str(placements)))
        origin = self._typer.locator.last
        return [replace(each, origin=each.origin or origin, any_sum=whole[0].any_sum) for each in readings]

    def _place(self, local: Tensor, dtensor: Any, whole: list[Type], is_written: bool = False) -> None:
        readings = self._local(whole, self._layout_of(dtensor), local, dtensor.placements)
        if is_written:
            self._store.write(local, readings, Call("write", {}, [tuple(local.shape)], frozenset(self._world.sizes)))
        else:
            self._store.set(local, readings)

    def _stand_in(self, tensor: Tensor, whole: list[Type]) -> Tensor:
        with self.inside():
            stand_in = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        self._store.set(stand_in, whole)
        return stand_in
