"""The checker of `typecheck`. It sorts each op out to the rules of this package, and leaves the rest to `Checker`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from truemesh import _torch
from truemesh._torch import interop as torch_interop
from truemesh._torch import tracing as torch_tracing
from truemesh.spmd.checker.algebra import Call
from truemesh.spmd.checker.errors import Refusal, ShardingError, no_rule, report
from truemesh.spmd.checker.interop import collectives, pieces, ranks, shims, slices, vocabulary
from truemesh.spmd.checker.interop.dtensors import DTensors
from truemesh.spmd.checker.interop.history import History
from truemesh.spmd.checker.interop.notes import Differs, Op, Untyped, listed, noted, unchecked
from truemesh.spmd.checker.interop.tables import own_value
from truemesh.spmd.checker.interop.watch import RankWatch
from truemesh.spmd.checker.interop.world import World
from truemesh.spmd.checker.mode import Checker
from truemesh.spmd.checker.ops import name_of, tensors_in
from truemesh.spmd.checker.sites import Site
from truemesh.spmd.checker.store import apart
from truemesh.spmd.checker.tensor_type import Type
from truemesh.spmd.mesh import Axis
from truemesh.spmd.types import I, R, Sharding, dual

# Ops that read no more of `self` than its shape.
_SHAPE_ONLY = ("zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_empty", "new_empty_strided")


class InteropChecker(Checker):
    def __init__(self, world: World, was_joined: bool) -> None:
        super().__init__(world.sizes)
        self._world, self._history = world, History()
        self.watch = RankWatch(world, self._store, self.locator, was_joined)
        self._dtensors = DTensors(world, self._store, self.ops)
        self._has_run_an_op = False
        # Raised at the end, unless a collective completes the maximum.
        self._extremes: dict[str, ShardingError] = {}
        # By the id of a storage: where an unfinished collective began, and whether a rank has taken its own slice.
        self._in_flight: dict[int, list[tuple[Tensor, Site]]] = {}
        self._sliced: set[int] = set()
        self._works: list[collectives.Work] = []

    @contextmanager
    def checking(self, block: FrameType) -> Iterator[None]:
        with (
            self.watch.watching(block, self._across_ranks),
            torch_interop.watching_dtensors(self._on_dtensor_change, self._on_dtensor_read),
            torch.compiler.set_stance("force_eager"),
            self.running(),
        ):
            try:
                yield
            except ShardingError as error:
                raise (self.watch.lost_rank or error) from None
            except (TypeError, RuntimeError) as error:
                if "RankNumber" not in str(error):
                    raise
                raise self._error("The code", unchecked(f"needs the rank as a plain number ({error})")) from None
            for unfinished in self._extremes.values():
                raise unfinished
            with self._reporting("The code"):
                self.watch.finish(self._has_run_an_op)

    def readings(self, tensor: Tensor) -> list[Type]:
        return (
            self._retype(tensor, "The tensor", lambda x: x) if self._store.note_of(tensor) else super().readings(tensor)
        )

    def assert_type(self, tensor: Tensor, types: Mapping[Axis, Sharding], name: str | None = None) -> None:
        if torch_interop.is_dtensor(tensor):
            return self._assert_type_of_dtensor(tensor, types)
        with self._reporting("The tensor"):
            self.watch.look_at(f"assert_type({ {axis.name: each for axis, each in types.items()} })", [tensor])
            may_differ = {atom for axis, each in types.items() if each not in (I, R) for atom in axis.atoms}
            self.watch.mark_if_seeded(tensor)
            note = self._store.note_of(tensor)
            if isinstance(note, Differs) and self._store.with_notes(tensor)[0].fresh:
                declared = {atom for axis in types for atom in axis.atoms}
                if note.is_received and (missing := self.sizes.keys() - declared):
                    raise unchecked(f"was received, and is given no type on {listed(missing)}", "Give it one.")
                if note.atoms <= may_differ:
                    self._store.set(tensor, noted(self._store.with_notes(tensor), None))
                elif not note.is_received and (same := (note.atoms - may_differ) & declared):
                    raise Refusal(
                        f"should be the same on every rank of {listed(same)}, but {note.why}", "Broadcast it."
                    )
        return super().assert_type(tensor, types, name)

    def expect(self, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        with self._reporting("The tensor"):
            self._refuse_in_flight([tensor])
        note = self._store.note_of(tensor)
        super().expect(tensor, *args, **kwargs)
        self._store.set(tensor, noted(self._store.with_notes(tensor), note))

    def collective(self, x: Tensor, axis: Axis, src: Sharding, dst: Sharding, run: Callable[[], Tensor]) -> Tensor:
        with self._reporting("redistribute"):
            self.watch.look_at(f"redistribute({axis.name}, {src}, {dst})", [x])
        return super().collective(x, axis, src, dst, run)

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        leaves, rebuild = _torch.flatten_tree((args, kwargs or {}))
        leaves = [ranks.as_table(leaf) for leaf in leaves]
        args, kwargs = rebuild([own_value(leaf) for leaf in leaves])
        if self._communicating is not None or not torch_tracing.returns_values(op):
            return super().__torch_dispatch__(op, types, args, kwargs)
        if any(hasattr(kind, "__tensor_flatten__") and kind.__name__ != "DTensor" for kind in types):
            return NotImplemented  # a wrapper, whose ops on what it holds come back here
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        has_dtensors = any(map(torch_interop.is_dtensor, tensors))
        caller = "inside" if self._dtensors.is_inside else "" if has_dtensors else shims.calling_part_of_torch()
        if self.ops.is_decomposing and not caller:
            return super().__torch_dispatch__(op, types, args, kwargs)
        with self._reporting(partial(name_of, op)):
            if caller:
                return self._run_untyped(op, args, kwargs, tensors, caller)
            self._has_run_an_op = True
            leaves, seed = self._compared(op, args, kwargs, leaves)
            if has_dtensors:
                self.locator.here()
                slices.refuse_numbers(self._op(op, rebuild(leaves)))
                return self._dtensors.run(op, args, kwargs)
            if op.namespace in torch_tracing.COLLECTIVE_NAMESPACES:
                return self._run_collective(op, args, kwargs, rebuild(leaves))
            return self._run_op(op, types, args, kwargs, rebuild(leaves), seed)

    def _run_op(self, op: Any, types: Any, args: Any, kwargs: Any, tabled: Any, seed: Any) -> Any:
        step, written = self._op(op, tabled), torch_tracing.bind_arguments(op, args, kwargs)[1]
        written = [] if torch.Tag.inplace_view in op.tags else written
        operands = list(step.operands.values())
        if not op.is_view and step.name not in _SHAPE_ONLY:
            self._refuse_in_flight(operands)
        for tensor in written:
            self._refuse_write_to_own_slice(tensor)
        is_special = slices.tables_in(tabled) or any(map(self._store.note_of, operands))
        result, results = None, None
        if is_special or step.name in ("amax", "amin", "max", "min") or self._stacks_parts(step):
            self.locator.here()
            if torch.Tag.data_dependent_output not in op.tags:
                result = op(*args, **kwargs)
                step = self._op(op, tabled, _tensors_of(result))
                results = self._by_own_rules(step)
            if results is None:
                slices.refuse_numbers(step)
        if results is None:
            result = super().__torch_dispatch__(op, types, args, kwargs)
        outputs = _tensors_of(result)
        if results is not None:
            self.locator.wrote = bool(written)
            for tensor in operands:
                self._watch_gradient(tensor)
            for output, readings in zip(outputs, results, strict=True):
                self._store.write(output, readings, step.call) if written else self._store.set(output, readings)
        for tensor in written:
            self._history.wrote(tensor)
        step = self._op(op, tabled, outputs)
        self._history.record(step, outputs)
        self.watch.follow_seed(step.call, operands, outputs, seed)
        return result

    def _by_own_rules(self, step: Op) -> list[list[Type]] | None:
        has_numbers, x = bool(slices.tables_in(step.call.args)), step["self"]
        overwrites = step.name in ("zero", "copy", "fill") and not any(map(step.note, [step["src"], step["value"]]))
        if not has_numbers and (step.name in _SHAPE_ONLY or overwrites):
            return step.by_rule()
        if has_numbers and step.name in ("slice", "select"):
            self.watch.mark_if_seeded(x)
        if has_numbers and (found := slices.own_slice(step, self._history)):
            self._sliced |= {id(x.untyped_storage())} if x is not None else set()
            return found
        if not has_numbers and (found := pieces.rearranged(step) or collectives.extreme_of_slice(step)):
            if isinstance(note := found[0][0].note, collectives.Extreme) and not step.note(x):
                self._extremes[note.site] = self._error("The code", note.refusal())
            return found
        if not has_numbers and not any(map(step.note, step.operands.values())):
            return self._stacked_parts(step) if self._stacks_parts(step) else None
        makes_input = step.name not in ("sub", "lt", "le", "gt", "ge") and all(
            step.plain(t)[0].fresh for t in step.operands.values()
        )
        by_ids = partial(vocabulary.looked_up, step, self._history)
        return (slices.made_from_rank(step) or by_ids()) if makes_input else (by_ids() or slices.made_from_rank(step))

    def _stacks_parts(self, step: Op) -> bool:
        return step.name == "cat" and step["dim"] == 0 and self._history.cut_into(step["tensors"]) is not None

    def _stacked_parts(self, step: Op) -> list[list[Type]]:
        """For a collective to send them, it does not matter that another axis splits the first dimension."""
        try:
            return step.by_rule()
        except Refusal as refusal:
            return [noted([Type.replicated(step.shape)], Untyped(f"a tensor that {refusal.problem}", refusal.fix))]

    def _run_collective(self, op: Any, args: Any, kwargs: Any, tabled: Any) -> Any:
        site, kind = self.locator.here(), collectives.kind_of(op)
        step = self._op(op, tabled)
        step.call.args.update(kwargs if "out" in kwargs else {})
        if kind is None and step.name.endswith(("wait_tensor", "wait_tensors", "_wrap_tensor_autograd")):
            result = op(*args, **kwargs)
            for arrived, sent in zip(*(_torch.flatten_tree(each)[0] for each in (result, args[0])), strict=True):
                self._store.set(arrived, self._store.with_notes(sent))
            return result
        if kind is None:
            raise no_rule("")
        is_in_place = op.namespace == "c10d"
        result = None if is_in_place else op(*args, **kwargs)
        inputs, outputs = collectives.buffers_of(step.call.args, result)
        read = _tensors_of(inputs)
        self._refuse_in_flight(read)
        with self._reporting(f"torch.distributed.{kind}", shown=read[:1]):
            typed = collectives.Collective(step, kind, self._world, self._history).results(inputs, outputs)
        for note in map(self._store.note_of, read):
            if isinstance(note, collectives.Extreme):
                self._extremes.pop(note.site, None)
        for tensor in read:
            self._watch_gradient(tensor)
        for tensor, readings in typed:
            self._refuse_write_to_own_slice(tensor)
            if isinstance(note := readings[0].note, collectives.Extreme):
                self._extremes[note.site] = self._error("The code", note.refusal())
            self._store.write(tensor, [replace(each, origin=each.origin or site) for each in readings], step.call)
            self._history.wrote(tensor)
        return self._finished(op, args, [tensor for tensor, _ in typed]) if is_in_place else result

    def _finished(self, op: Any, args: Sequence[Any], written: list[Tensor]) -> Any:
        """What an in-place collective returns. Nothing may read what it has `written` before the wait."""
        entries = [(tensor, self.locator.last) for tensor in written if shims.is_asynchronous()]

        def wait() -> None:
            for entry in entries:
                pending = self._in_flight[id(entry[0].untyped_storage())]
                pending[:] = [each for each in pending if each is not entry]

        for entry in entries:
            self._in_flight.setdefault(id(entry[0].untyped_storage()), []).append(entry)
        self._works.append(collectives.Work(wait))
        work = torch_interop.as_result_of_op(self._works[-1])
        return (None, work, (args[0], work))[len(torch_tracing.schema_of(op).returns)]

    def _run_untyped(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor], caller: str) -> Any:
        if caller == "device mesh":
            with torch_interop.with_real_tensors():
                if tensors and torch_interop.is_fake(args[0]) and self._history.counts_from_zero(args[0]):
                    args = torch.arange(args[0].numel()).view(args[0].shape), *args[1:]
                return op(*args, **kwargs)
        if caller not in ("inside", "DTensor"):
            raise no_rule(f" inside {caller}")
        for x in (self._store.with_notes(t)[0] for t in tensors if caller == "DTensor" and self._store.knows(t)):
            if not x.fresh and (x.note or not x.is_replicated):
                raise Refusal(
                    f"makes a DTensor from a whole tensor, but is given {x.describe(self.sizes)}",
                    "Use DTensor.from_local for a tensor that is a slice or a term already.",
                )
        return self._finished(op, args, []) if op.namespace == "c10d" else op(*args, **kwargs)

    def _op(self, op: Any, given: Any, outputs: Sequence[Tensor] = ()) -> Op:
        name, shapes = name_of(op).removeprefix("aten.").removesuffix("_"), [tuple(each.shape) for each in outputs]
        arguments = torch_tracing.bind_arguments(op, *given)[0]
        call = Call(name, arguments, shapes, frozenset(self.sizes), self.locator.in_backward)
        return Op(op, call, self._store, self.ops)

    def _compared(self, op: Any, args: Any, kwargs: Any, leaves: list[Any]) -> tuple[list[Any], Any]:
        """The op's arguments and its seed, with a Table for each that differs between the ranks."""
        is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name_of(op)
        seed = self.watch.seed_of(kwargs.get("generator")) if is_random else None
        at = [index for index, leaf in enumerate(leaves) if type(leaf) in (int, float, bool)]
        others = [leaf for index, leaf in enumerate(leaves) if index not in at]
        if self.watch.peers and op.namespace in torch_tracing.COLLECTIVE_NAMESPACES:
            others = collectives.details_of(self._op(op, (args, kwargs)), self._world)
        elif self.watch.peers and name_of(op) in ("aten.cat", "aten.stack"):
            # A rank may hold its own slice in the place of the gathered one.
            others = [getattr(self._store.note_of(each), "index", each) for each in others]
        *numbers, seed = self.watch.look_at(name_of(op), others, [*(leaves[index] for index in at), seed])
        found = dict(zip(at, numbers, strict=True))
        return [found.get(index, leaf) for index, leaf in enumerate(leaves)], seed

    def _across_ranks(self, number: Any) -> Any:
        with self._reporting("The code"):
            return self.watch.look_at("an index", [], [ranks.as_table(number)])[0]

    def _refuse_in_flight(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self._in_flight else ():
            for written, site in self._in_flight.get(id(tensor.untyped_storage()), ()):
                if not apart(tensor, written):
                    problem = f"reads a tensor that the collective at {site} may still be writing"
                    raise Refusal(problem, "Call wait() on the collective's handle first.")

    def _refuse_write_to_own_slice(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) in self._sliced and tensor.numel() * tensor.element_size() < storage.nbytes():
            raise unchecked("writes into a slice that was chosen by the rank", "Clone the slice, or pad it with zeros.")

    def _watch_gradient(self, tensor: Tensor) -> None:
        if not self._store.note_of(tensor):
            super()._watch_gradient(tensor)

    def _on_dtensor_change(self, name: str, stage: str, run: Callable[..., Any], ctx: Any, x: Any, *args: Any) -> Any:
        if self._dtensors.is_inside:
            return run(ctx, x, *args)
        subject = f"The input of {name}" if stage == "forward" else f"The gradient of {name}'s result"
        is_plain = isinstance(x, Tensor) and not torch_interop.is_dtensor(x)
        self.locator.here()
        with self._reporting(subject, shown=[x] * is_plain):
            is_even = is_plain and (stage == "backward" or len(args) < 4 or args[3] is None)
            self.watch.look_at(f"{name} {args[1:2]}", [x] * is_even)
            if is_plain:
                self._refuse_in_flight([x])
                self.watch.mark_if_seeded(x)
                if self._store.knows(x):
                    self._watch_gradient(x)
            return self._dtensors.change(name, stage, run, ctx, x, *args)

    def _on_dtensor_read(self, dtensor: Any, local: Tensor) -> None:
        with self._reporting("The DTensor"):
            self._dtensors.on_read(dtensor, local)

    def _assert_type_of_dtensor(self, dtensor: Any, types: Mapping[Axis, Sharding]) -> None:
        """A DTensor has the type of its local tensor. Within its device mesh, torch sees to its gradient."""
        self.expect(torch_interop.local_part(dtensor), types, "The DTensor", tell_i_from_r=False)
        layout = self._dtensors.layout(dtensor.device_mesh, dtensor.placements, dtensor.shape)
        inner = {atom for sizes, _ in layout for atom in sizes}
        duals = {axis: dual(each) for axis, each in types.items() if not inner & {*axis.atoms}}
        if duals and dtensor.is_leaf and dtensor.requires_grad:
            dtensor.register_hook(
                lambda grad: self.expect(torch_interop.local_part(grad), duals, "A leaf's gradient", False)
            )

    def _error(self, subject: str, refusal: Refusal, shown: Sequence[Tensor] = ()) -> ShardingError:
        operands = {}
        for tensor in filter(self._store.knows, shown):
            with suppress(Refusal):
                operands["type"] = self._store.readings(tensor)[0]
        return report(subject, refusal, self.locator.here(), operands, self.sizes)

    @contextmanager
    def _reporting(self, subject: str | Callable[[], str], shown: Sequence[Tensor] = ()) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            if self.ops.is_decomposing:
                raise
            raise self._error(subject if isinstance(subject, str) else subject(), refusal, shown) from None


def _tensors_of(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors_in({"": value})]
