"""The checker of `typecheck`. It sorts each op out to the rules of this package, and leaves the rest to `Checker`."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from truemesh import _torch
from truemesh.spmd.checker.algebra import Call
from truemesh.spmd.checker.errors import Refusal, ShardingError, no_rule, report
from truemesh.spmd.checker.interop import collectives, pieces, ranks, shims, slices, source, vocabulary
from truemesh.spmd.checker.interop.dtensors import DTensors
from truemesh.spmd.checker.interop.history import History
from truemesh.spmd.checker.interop.notes import Differs, Op, Untyped, listed, noted, unchecked
from truemesh.spmd.checker.interop.tables import Table, index_of, own_value
from truemesh.spmd.checker.interop.world import Peers, World
from truemesh.spmd.checker.mode import Checker
from truemesh.spmd.checker.ops import name_of, tensors_in
from truemesh.spmd.checker.sites import Frame, Site
from truemesh.spmd.checker.store import apart
from truemesh.spmd.checker.tensor_type import Atoms, Type
from truemesh.spmd.mesh import Axis
from truemesh.spmd.types import I, R, Sharding, dual

# Ops that read no more of `self` than its shape.
_SHAPE_ONLY = ("zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_empty", "new_empty_strided")
# A larger seed is one that torch drew for a process that nobody seeded, whose tensors are mere stand-ins.
_LARGEST_CHOSEN_SEED = 1 << 40


class InteropChecker(Checker):
    """`was_joined` says that a process group is older than the block, so that its rank may have been read already."""

    def __init__(self, world: World, was_joined: bool) -> None:
        super().__init__(world.sizes)
        self._world, self._history = world, History()
        self._peers = Peers.meet(world)
        self._is_blind = was_joined and self._peers is None
        self._dtensors = DTensors(world, self._store, self.ops)
        self._is_running = self._has_run_an_op = False
        # Raised at the next op, or at the end.
        self._lost_rank: ShardingError | None = None
        # Raised at the end, unless a collective completes the maximum.
        self._extremes: dict[str, ShardingError] = {}
        # By the id of a storage: where an unfinished collective began, whether a rank has taken its own slice of it,
        # and the atoms whose ranks drew it from different seeds.
        self._in_flight: dict[int, list[tuple[Tensor, Site]]] = {}
        self._sliced: set[int] = set()
        self._seeded: dict[int, Atoms] = {}
        self._seed: Any = 0
        self._works: list[collectives.Work] = []
        self._serials: dict[int, tuple[Tensor, int]] = {}
        self._scanned: set[Any] = set()

    @contextmanager
    def checking(self, block: FrameType) -> Iterator[None]:
        with ExitStack() as stack:
            if self._peers:
                stack.callback(self._peers.leave)
            elif torch.distributed.is_initialized():
                stack.enter_context(ranks.followed(self._world, self._atoms_of_group, self._on_lost_rank))
            stack.enter_context(_torch.watching_dtensors(self._on_dtensor_change, self._on_dtensor_read))
            stack.enter_context(shims.installed(self._across_ranks, self._on_seed, self._on_literal))
            stack.enter_context(self.running())
            self._is_running, self._block = True, block
            stack.callback(setattr, self, "_is_running", False)
            try:
                yield
            except ShardingError as error:
                raise (self._lost_rank or error) from None
            except (TypeError, RuntimeError) as error:
                if "RankNumber" not in str(error):
                    raise
                raise self._error("The code", unchecked(f"needs the rank as a plain number ({error})")) from None
            self._finish()

    def rank_on(self, atoms: Iterable[str]) -> Any:
        if self._is_running and not self._peers:
            return ranks.rank_on(self._world, list(atoms))
        return index_of(self._world.place, self._world.sizes_of(list(atoms)))

    def readings(self, tensor: Tensor) -> list[Type]:
        return (
            self._retype(tensor, "The tensor", lambda x: x) if self._store.note_of(tensor) else super().readings(tensor)
        )

    def assert_type(self, tensor: Tensor, types: Mapping[Axis, Sharding], name: str | None = None) -> None:
        if _torch.is_dtensor(tensor):
            return self._assert_type_of_dtensor(tensor, types)
        with self._reporting("The tensor"):
            self._look_at(f"assert_type({ {axis.name: each for axis, each in types.items()} })", [tensor])
            may_differ = {atom for axis, each in types.items() if each not in (I, R) for atom in axis.atoms}
            self._mark_if_seeded(tensor)
            note = self._store.note_of(tensor)
            if isinstance(note, Differs) and self._store.with_notes(tensor)[0].fresh:
                declared = {atom for axis in types for atom in axis.atoms}
                if note.is_received and (missing := self.sizes.keys() - declared):
                    raise unchecked(f"was received, and is given no type on {listed(missing)}", "Give it one.")
                if note.atoms <= may_differ:
                    self._store.set(tensor, noted(self._store.with_notes(tensor), None))
                    self._seeded.pop(id(tensor.untyped_storage()), None)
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
            self._look_at(f"redistribute({axis.name}, {src}, {dst})", [x])
        return super().collective(x, axis, src, dst, run)

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        leaves, rebuild = _torch.flatten_tree((args, kwargs or {}))
        leaves = [ranks.as_table(leaf) for leaf in leaves]
        args, kwargs = rebuild([own_value(leaf) for leaf in leaves])
        if self._communicating is not None or not _torch.returns_values(op):
            return super().__torch_dispatch__(op, types, args, kwargs)
        if any(hasattr(kind, "__tensor_flatten__") and kind.__name__ != "DTensor" for kind in types):
            return NotImplemented  # a wrapper, whose ops on what it holds come back here
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        has_dtensors = any(map(_torch.is_dtensor, tensors))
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
            if op.namespace in _torch.COLLECTIVE_NAMESPACES:
                return self._run_collective(op, args, kwargs, rebuild(leaves))
            return self._run_op(op, types, args, kwargs, rebuild(leaves), seed)

    def _run_op(self, op: Any, types: Any, args: Any, kwargs: Any, tabled: Any, seed: Any) -> Any:
        step, written = self._op(op, tabled), _torch.bind_arguments(op, args, kwargs)[1]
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
        self._history.record(self._op(op, tabled, outputs), outputs)
        self._follow_seed(operands, outputs, seed, is_explicit=kwargs.get("generator") is not None)
        return result

    def _by_own_rules(self, step: Op) -> list[list[Type]] | None:
        has_numbers, x = bool(slices.tables_in(step.call.args)), step["self"]
        overwrites = step.name in ("zero", "copy", "fill") and not any(map(step.note, [step["src"], step["value"]]))
        if not has_numbers and (step.name in _SHAPE_ONLY or overwrites):
            return step.by_rule()
        if has_numbers and (found := slices.own_slice(step)):
            self._sliced |= {id(x.untyped_storage())} if x is not None else set()
            return found
        if not has_numbers and (found := pieces.rearranged(step) or collectives.extreme_of_slice(step)):
            if isinstance(note := found[0][0].note, collectives.Extreme) and not step.note(x):
                self._extremes[note.site] = self._error("The code", note.refusal())
            return found
        if not has_numbers and not any(map(step.note, step.operands.values())):
            return self._stacked_parts(step) if self._stacks_parts(step) else None
        makes_input = all(step.plain(t)[0].fresh for t in step.operands.values())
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
        if kind is None and step.name.endswith(("wait_tensor", "_wrap_tensor_autograd")):
            result = op(*args, **kwargs)
            self._store.set(result, self._store.with_notes(args[0]))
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
            self._seeded.pop(id(tensor.untyped_storage()), None)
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
        work = _torch.as_result_of_op(self._works[-1])
        return (None, work, (args[0], work))[len(_torch.schema_of(op).returns)]

    def _run_untyped(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor], caller: str) -> Any:
        if caller == "device mesh":
            with _torch.with_real_tensors():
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
        arguments = _torch.bind_arguments(op, *given)[0]
        call = Call(name, arguments, shapes, frozenset(self.sizes), self.locator.in_backward)
        return Op(op, call, self._store, self.ops)

    def _compared(self, op: Any, args: Any, kwargs: Any, leaves: list[Any]) -> tuple[list[Any], Any]:
        """The op's arguments and its seed, with a Table for each that differs between the ranks."""
        is_random, generator = torch.Tag.nondeterministic_seeded in op.tags, kwargs.get("generator")
        seed = self._seed if is_random and generator is None else 0
        if self._peers and is_random:
            seed = (generator or torch.default_generator).initial_seed()
            seed = seed if generator or seed < _LARGEST_CHOSEN_SEED else -1
        at = [index for index, leaf in enumerate(leaves) if type(leaf) in (int, float, bool)]
        others = [leaf for index, leaf in enumerate(leaves) if index not in at and not isinstance(leaf, Table)]
        if op.namespace in _torch.COLLECTIVE_NAMESPACES and self._peers:
            others = [*_tensors_of(others), *collectives.details_of(self._op(op, (args, kwargs)), self._world)]
        *numbers, seed = self._look_at(name_of(op), others, [*(leaves[index] for index in at), seed])
        found = dict(zip(at, numbers, strict=True))
        return [found.get(index, leaf) for index, leaf in enumerate(leaves)], seed

    def _look_at(self, doing: str, operands: list[Any], numbers: Sequence[Any] = ()) -> list[Any]:
        """Before each step of the checked code. Returns `numbers`, as Tables where real ranks have others."""
        if error := self._lost_rank:
            self._lost_rank = None
            raise error
        if self._is_blind:
            self._scan_for_plain_ranks()
        if not self._peers or source.only_reports(frame := source.user_frame()):
            return list(numbers)
        new = [t for t in operands if type(t) in (Tensor, torch.nn.Parameter) and not self._store.knows(t)]
        details = [self._serial(each) if isinstance(each, Tensor) else str(each) for each in operands]
        place = f"{frame.f_code.co_name}:{frame.f_lineno}" if frame else ""
        found = self._peers.compare(f"{doing} in {place}", details, [*numbers, *map(_digest, new)])
        for tensor, digest in zip(new, found[len(numbers) :], strict=True):
            if isinstance(digest, Table):
                why = "it was made with other values on each" if tensor.ndim else "it was made from the rank"
                self._mark_as_input(tensor, digest.atoms, why)
        return found[: len(numbers)]

    def _serial(self, tensor: Tensor) -> tuple[Any, ...]:
        serial = self._serials.setdefault(id(tensor), (tensor, len(self._serials)))[1]
        return serial, tuple(tensor.shape), str(tensor.dtype), str(getattr(tensor, "placements", ""))

    def _across_ranks(self, number: Any) -> Any:
        with self._reporting("The code"):
            return self._look_at("an index", [], [ranks.as_table(number)])[0]

    def _scan_for_plain_ranks(self) -> None:
        for frame in [*takewhile(lambda frame: frame is not self._block, source.callers()), self._block]:
            code = frame.f_code
            if code in self._scanned or source.is_library(code.co_filename):
                continue
            self._scanned.add(code)
            if found := source.plain_rank_in(frame, torch.distributed.get_world_size(), block=frame is self._block):
                refusal = unchecked(
                    f"uses {found[0]}, which seems made from a rank that was read before the block",
                    "Read the rank, and build what keeps it, inside the block. Or run the block on all real ranks.",
                )
                site = Site((Frame(code.co_filename, found[1], code.co_qualname),), "", "step")
                raise report("The code", refusal, site, {}, self.sizes)

    def _on_lost_rank(self, table: Table) -> None:
        if self._communicating or shims.is_naming_a_peer() or source.only_reports(source.user_frame(), or_asserts=True):
            return
        how = "branches on" if type(table.own) is bool else "takes the plain value of"
        refusal = unchecked(f"{how} a number that differs between the ranks of {listed(table.atoms)}")
        self._lost_rank = self._lost_rank or self._error("The code", refusal)

    def _on_seed(self, seed: Any) -> None:
        self._seed = ranks.as_table(seed)

    def _on_literal(self, tensor: Tensor, atoms: Atoms) -> None:
        self._mark_as_input(tensor, atoms, f"it was made from the rank at {self.locator.last}")

    def _mark_as_input(self, tensor: Tensor, atoms: Atoms, why: str) -> None:
        self._store.set(tensor, [replace(Type.replicated(tensor.shape), fresh=True, note=Differs(atoms, why))])

    def _follow_seed(self, operands: list[Tensor], outputs: list[Tensor], seed: Any, is_explicit: bool) -> None:
        own = seed.atoms if isinstance(seed, Table) else frozenset()
        atoms = own.union(*(self._seeded.get(id(tensor.untyped_storage()), ()) for tensor in operands))
        for output in outputs if atoms else ():
            readings = self._store.with_notes(output)
            if is_explicit:
                readings = [replace(x, varies=x.varies | own.difference(x.split)) for x in readings]
                self._store.set(output, readings)
            if readings[0].fresh and readings[0].varies:
                self._seeded[id(output.untyped_storage())] = atoms

    def _mark_if_seeded(self, tensor: Tensor) -> None:
        """Random numbers may be declared to be anything, unless the code has itself seeded the ranks apart."""
        atoms = self._seeded.get(id(tensor.untyped_storage()))
        if atoms and (x := self._store.with_notes(tensor)[0]).fresh and (atoms := atoms & x.varies):
            self._mark_as_input(tensor, atoms, "it was drawn from a seed that is made from the rank")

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
        is_plain = isinstance(x, Tensor) and not _torch.is_dtensor(x)
        self.locator.here()
        with self._reporting(subject, shown=[x] * is_plain):
            is_even = is_plain and (stage == "backward" or len(args) < 4 or args[3] is None)
            self._look_at(f"{name} {args[1:2]}", [x] * is_even)
            if is_plain:
                self._refuse_in_flight([x])
                self._mark_if_seeded(x)
                if self._store.knows(x):
                    self._watch_gradient(x)
            return self._dtensors.change(name, stage, run, ctx, x, *args)

    def _on_dtensor_read(self, dtensor: Any, local: Tensor) -> None:
        with self._reporting("The DTensor"):
            self._dtensors.on_read(dtensor, local)

    def _assert_type_of_dtensor(self, dtensor: Any, types: Mapping[Axis, Sharding]) -> None:
        """A DTensor has the type of its local tensor. Within its device mesh, torch sees to its gradient."""
        self.expect(_torch.local_part(dtensor), types, "The DTensor", tell_i_from_r=False)
        layout = self._dtensors.layout(dtensor.device_mesh, dtensor.placements, dtensor.shape)
        inner = {atom for sizes, _ in layout for atom in sizes}
        duals = {axis: dual(each) for axis, each in types.items() if not inner & {*axis.atoms}}
        if duals and dtensor.is_leaf and dtensor.requires_grad:
            dtensor.register_hook(lambda grad: self.expect(_torch.local_part(grad), duals, "A leaf's gradient", False))

    def _atoms_of_group(self, group: Any) -> list[str]:
        try:
            return self._world.atoms_of(group)
        except Refusal as refusal:
            self._lost_rank = self._lost_rank or self._error("The code", refusal)
            return []

    def _finish(self) -> None:
        if self._has_run_an_op and (error := self._lost_rank or next(iter(self._extremes.values()), None)):
            raise error
        if self._peers:
            with self._reporting("The code"):
                self._peers.compare("the block's end")
        elif self._is_blind:
            warnings.warn(
                "typecheck ran as one rank of a process group that is older than the block. What was made from the rank "
                "before the block could not be followed: numbers were looked for by name, and tensors not at all.",
                stacklevel=5,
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


def _digest(tensor: Tensor) -> str:
    if tensor.is_meta:
        return ""
    with _torch.without_modes():
        content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return hashlib.sha256(content.numpy().data).hexdigest()
