"""The checker: a dispatch mode that sees every op, forward and backward, and hears every stated type."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from truemesh._torch import tracing as torch_tracing
from truemesh.spmd.checker import ragged, transitions
from truemesh.spmd.checker.algebra import Call
from truemesh.spmd.checker.dims import TAG
from truemesh.spmd.checker.einsum import einsum_by_broadcasting
from truemesh.spmd.checker.errors import Refusal, no_rule, report
from truemesh.spmd.checker.ops import OpTyper, tensors_in
from truemesh.spmd.checker.registry import find_rule, readings_of_results
from truemesh.spmd.checker.sites import Locator, Site
from truemesh.spmd.checker.store import Store, survivors
from truemesh.spmd.checker.tensor_type import Type
from truemesh.spmd.mesh import Axis
from truemesh.spmd.routing import Route
from truemesh.spmd.types import I, R, S, Sharding, dual

T = TypeVar("T")


class Collective(NamedTuple):
    kind: str
    axis: Axis
    # Of what this rank puts in.
    shape: tuple[int, ...]
    dtype: torch.dtype
    site: Site


class Checker(torch_tracing.DispatchMode):
    """Types one rank's run. `sizes` has the atoms to type. If `starved`, no other rank sends this one a token."""

    def __init__(self, sizes: Mapping[str, int], starved: bool = False) -> None:
        super().__init__()
        self.starved = starved
        self.sizes = {atom: size for atom, size in sizes.items() if size > 1}
        self.locator = Locator()
        self.collectives: list[Collective] = []
        self._store = Store()
        self._given: dict[int, tuple[Mapping[Axis, Sharding], Type | None]] = {}
        self._names: dict[int, str] = {}
        self._watched: set[int] = set()
        self._communicating: Axis | None = None
        # Held, or torch 2.9's garbage collection may wipe the attributes of a fake tensor that autograd has saved.
        self._untyped: list[Any] = []
        # The readings of each route's choices, by its tag; and the tags that each line made, for its recomputation.
        self._routes: dict[str, list[Type]] = {}
        self._tags_at: dict[object, list[str]] = defaultdict(list)
        self.ops = OpTyper(self, self._store, self.locator, self.sizes)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with torch_tracing.replacing_einsum(self._einsum), torch_tracing.fake_tensor_mode(), self:
                yield
        except torch_tracing.value_dependent_errors():
            refusal = no_rule(" for a branch or a size that depends on a tensor's values")
            raise report("The code", refusal, self.locator.last, {}, self.sizes) from None

    def readings(self, tensor: Tensor) -> list[Type]:
        return self._store.readings(tensor)

    def describe(self, tensor: Tensor) -> str:
        return self._store.readings(tensor)[0].describe(self.sizes)

    def assert_type(self, tensor: Tensor, types: Mapping[Axis, Sharding], name: str | None = None) -> None:
        earlier, before = self._given.get(id(tensor), ({}, None))
        if self._store.knows(tensor):
            now = self._retype(tensor, "The tensor", lambda x: x)
            adds_axes = now == [before] and not earlier.keys() & types.keys()
            if not now[0].fresh and not adds_axes:
                self.expect(tensor, types, name or "The tensor")
                return
        types, given = {**earlier, **types}, Type.replicated(tensor.shape)
        for axis, sharding in types.items():
            given = transitions.give(given, self._atoms(axis), sharding)
        self._store.set(tensor, [given])
        self._given[id(tensor)] = types, given
        self._names[id(tensor)] = name or "a leaf tensor"
        self._watch_gradient(tensor)

    def expect(
        self,
        tensor: Tensor,
        types: Mapping[Axis, Sharding],
        name: str,
        tell_i_from_r: bool = True,
        site: Site | None = None,
    ) -> None:
        def narrowed(x: Type) -> Type:
            for axis, sharding in types.items():
                x = transitions.expect(x, self._atoms(axis), sharding, self.locator.in_backward)
                opposite = x.said_r if sharding is I else x.said_i if sharding is R else frozenset()
                if tell_i_from_r and (atoms := opposite & {*axis.atoms}):
                    raise transitions.mismatch(x, min(atoms), sharding, self.locator.in_backward)
            return x

        self._store.set(tensor, self._retype(tensor, name, narrowed, site))

    def retype(self, tensor: Tensor, axis: Axis, src: Sharding, dst: Sharding) -> None:
        """For what happens between pipeline stages, which one run plays all of. S(0) is then what one stage holds."""
        atoms = self._atoms(axis)

        def moved(x: Type) -> Type:
            x = replace(transitions.expect(x, atoms, src, backward=False), partial=x.partial - {*atoms}, any_sum=False)
            return transitions.give(x, atoms, dst)

        readings = self._retype(tensor, "What passes between the stages", moved)
        self._store.write(tensor, readings, Call("retype", {}, [tuple(tensor.shape)], frozenset(self.sizes)))

    def collective(self, x: Tensor, axis: Axis, src: Sharding, dst: Sharding, run: Callable[[], Tensor]) -> Tensor:
        """Type a redistribution, and `run` its real code, whose ops are recorded and not typed."""
        call = f"redistribute({axis.name}, {src}, {dst})"
        self._watch_gradient(x)
        by_hand = any(frame.function.endswith("backward") for frame in self.locator.here().frames[:1])
        if self.locator.in_backward and not by_hand:
            call = f"the backward of redistribute({axis.name}, {dual(dst)}, {dual(src)})"
        atoms = self._atoms(axis)
        readings = self._retype(
            x,
            f"The input of {call}",
            lambda t: transitions.move(t, atoms, axis.size, src, dst, self.locator.in_backward),
        )
        return self._communicate(axis, run, readings)

    def maximum(self, x: Tensor, axis: Axis, dim: int, run: Callable[[], Tensor]) -> Tensor:
        def reduced(operand: Type) -> Type:
            gathered = transitions.move(operand, self._atoms(axis), axis.size, S(dim), I, self.locator.in_backward)
            call = Call("amax", {"self": gathered, "dim": dim, "keepdim": True}, [shape], frozenset(self.sizes))
            return readings_of_results(find_rule(torch.ops.aten.amax.default), call)[0][0]  # type: ignore[arg-type]

        shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
        return self._communicate(axis, run, self._retype(x, f"The input of maximum({axis.name}, {dim})", reduced))

    def untyped(self, x: Tensor, axis: Axis, run: Callable[[], Tensor]) -> Tensor:
        """For maxima over all ranks, which are right for any `x` that holds no pending sum."""
        if all(reading.partial for reading in self.readings(x)):
            self.ops.run(torch.ops.aten.abs.default, (x,), {})  # refused as any op that is not linear
        with self._recording(axis):
            result = run()
        self._store.set(result, [Type.replicated(result.shape)])
        return result

    def plan_route(self, choices: Tensor, axis: Axis, run: Callable[[], Route]) -> Route:
        site, tag = self.locator.here(), f"{TAG}{len(self._routes) + 1}"
        earlier = self._tags_at[site.module, site.frames[:1]]
        if site.stage != "recomputation":
            earlier.append(tag)
        elif earlier:
            tag = earlier.pop()
        with self._recording(axis):
            route = run()
        sizes_of = partial(ragged.sizes_of, atoms=self._atoms(axis), tag=tag, experts=len(route.sizes))
        self._store.set(route.sizes, self._retype(choices, f"The input of plan_route({axis.name})", sizes_of)[:1])
        self._routes[tag] = self._store.readings(choices)
        return route

    def dispatch(self, x: Tensor, route: Route, run: Callable[[], Tensor]) -> Tensor:
        rows = sum(route.received) if route.axis.size > 1 else math.prod(route.shape)
        call = Call("dispatch", {}, [(rows, x.shape[-1])], frozenset(self.sizes))
        name = "the backward of combine" if self.locator.here().stage == "backward" else "dispatch"
        return self._along(route, x, name, partial(ragged.dispatched, call), run)

    def combine(self, rows: Tensor, route: Route, summed: bool, run: Callable[[], Tensor]) -> Tensor:
        name = "the backward of dispatch" if self.locator.here().stage == "backward" else "combine"
        return self._along(route, rows, name, partial(ragged.combined, summed=summed), run)

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._communicating is not None:
            if kind := torch_tracing.COLLECTIVE_KINDS.get(op):
                sent = Collective(kind, self._communicating, tuple(args[0].shape), args[0].dtype, self.locator.last)
                self.collectives.append(sent)
            self._untyped.append(result := op(*args, **kwargs))
            return result
        if not torch_tracing.returns_values(op):
            return op(*args, **kwargs)
        for _, tensor in tensors_in({"": [*args, *kwargs.values()]}):
            self._watch_gradient(tensor)
        return self.ops.run(op, args, kwargs)

    def _retype(self, tensor: Tensor, subject: str, function: Callable[[Type], T], site: Site | None = None) -> list[T]:
        site = site or self.locator.here()
        readings: list[Type] = []
        try:
            readings = self._store.readings(tensor)
            return survivors(function, readings)
        except Refusal as refusal:
            raise report(subject, refusal, site, {"type": readings[0]} if readings else {}, self.sizes) from None

    def _along(
        self, route: Route, x: Tensor, name: str, rule: Callable[..., Type], run: Callable[[], Tensor]
    ) -> Tensor:
        self._watch_gradient(x)
        sizes = self._store.readings(route.sizes)[0]

        def typed(operand: Type) -> list[Type]:
            return survivors(lambda each: rule(operand, each, sizes), self._routes[ragged.tag_of(sizes)])

        readings = self._retype(x, f"The input of {name}", typed)
        return self._communicate(route.axis, run, [reading for each in readings for reading in each])

    @contextmanager
    def _recording(self, axis: Axis) -> Iterator[None]:
        self._communicating = axis
        try:
            yield
        finally:
            self._communicating = None

    def _communicate(self, axis: Axis, run: Callable[[], Tensor], readings: list[Type]) -> Tensor:
        with self._recording(axis):
            result = run()
        self._store.set(result, [replace(x, origin=x.origin or self.locator.last) for x in readings])
        return result

    def _watch_gradient(self, tensor: Tensor) -> None:
        """Hold a leaf's gradient to the dual of its type, on the axes for which it has one."""
        if not (tensor.requires_grad and tensor.is_leaf) or id(tensor) in self._watched:
            return
        if self._store.readings(tensor)[0].fresh:
            return
        self._watched.add(id(tensor))

        def check(grad: Tensor) -> None:
            own, found = self._store.readings(tensor), self._store.readings(grad)[0]
            subject = f"The gradient of {self._names.get(id(tensor), 'a leaf tensor')}"
            site = found.origin if found.partial - own[0].said_r else None

            def fitted(x: Type) -> Type:
                """A view with a dimension of size 1, which a pipeline stage may be sent, has several readings."""
                return survivors(partial(transitions.expect_gradient, x), own)[0]

            self._store.set(grad, self._retype(grad, subject, fitted, site))

        tensor.register_hook(check)

    def _einsum(self, equation: str, operands: Sequence[Tensor]) -> Tensor | None:
        known = [reading for operand in operands if self._store.knows(operand) for reading in self.readings(operand)]
        at_risk = any(reading.shape[dim] == 1 for reading in known for dim in reading.split.values())
        return einsum_by_broadcasting(equation, operands) if at_risk else None

    def _atoms(self, axis: Axis) -> list[str]:
        return [atom for atom in axis.atoms if atom in self.sizes]
