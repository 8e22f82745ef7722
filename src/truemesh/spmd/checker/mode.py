"""The dispatch mode that sees every op, forward and backward, and types its results."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import truemesh.spmd.checker.rules  # noqa: F401  (registers them)
from truemesh.spmd import compat
from truemesh.spmd.checker import transitions
from truemesh.spmd.checker.algebra import Call
from truemesh.spmd.checker.decompose import find_decomposition
from truemesh.spmd.checker.errors import Refusal, no_rule, pending_sum_fix, report
from truemesh.spmd.checker.registry import OneOf, Rule, find_rule
from truemesh.spmd.checker.sites import Frame, Locator, Site
from truemesh.spmd.checker.store import Store, combinations, seen_through, survivors
from truemesh.spmd.checker.tensor_type import Type
from truemesh.spmd.mesh import Axis
from truemesh.spmd.types import I, R, S, Sharding, dual


class Collective(NamedTuple):
    kind: str
    axis: Axis
    # Of what this rank puts in.
    shape: tuple[int, ...]
    dtype: torch.dtype
    site: Site


class Checker(compat.DispatchMode):
    """Types one rank's run. `sizes` has the atoms of more than one rank."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.sizes = {atom: size for atom, size in sizes.items() if size > 1}
        self.locator = Locator()
        self.collectives: list[Collective] = []
        # The Python numbers that each line passed to each op. Types cannot see whether those depend on the rank.
        self.numbers: dict[tuple[Frame, str], list[str]] = defaultdict(list)
        self._store = Store()
        self._communicating: Axis | None = None
        self._decomposing: list[Any] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with compat.fake_tensor_mode(), self:
                yield
        except compat.value_dependent_errors():
            refusal = no_rule(" for a branch or a size that depends on a tensor's values")
            raise report("The code", refusal, self.locator.last, {}, self.sizes) from None

    def describe(self, tensor: Tensor) -> str:
        return self._store.readings(tensor)[0].describe(self.sizes)

    def assert_type(self, tensor: Tensor, types: Mapping[Axis, Sharding], name: str = "The tensor") -> None:
        if self._store.knows(tensor) and not self._retype(tensor, name, lambda x: x)[0].fresh:
            self.expect(tensor, types, name)
            return
        given = Type.replicated(tensor.shape)
        for axis, sharding in types.items():
            given = transitions.give(given, self._atoms(axis), sharding)
        self._store.set(tensor, [given])
        if tensor.requires_grad and tensor.is_leaf:
            wanted = {Axis(atom, size, 0, (atom,)): I for atom, size in self.sizes.items() if given.on(atom) == "same"}
            wanted |= {axis: dual(sharding) for axis, sharding in types.items()}  # type: ignore[misc]
            subject = f"The gradient of {name.replace('The tensor', 'a leaf tensor')}"
            tensor.register_hook(lambda grad: self.expect(grad, wanted, subject, tell_i_from_r=False))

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
                x = transitions.expect(x, self._atoms(axis), sharding, self._in_backward)
                opposite = x.said_r if sharding is I else x.said_i if sharding is R else frozenset()
                if tell_i_from_r and (atoms := opposite & {*axis.atoms}):
                    raise transitions.mismatch(x, min(atoms), sharding, self._in_backward)
            return x

        self._store.set(tensor, self._retype(tensor, name, narrowed, site))

    def collective(self, x: Tensor, axis: Axis, src: Sharding, dst: Sharding, run: Callable[[], Tensor]) -> Tensor:
        """Type a redistribution, and `run` its real code, whose ops are recorded and not typed."""
        call = f"redistribute({axis.name}, {src}, {dst})"
        self.locator.here()
        if self._in_backward:
            call = f"the backward of redistribute({axis.name}, {dual(dst)}, {dual(src)})"
        atoms = self._atoms(axis)
        readings = self._retype(
            x, f"The input of {call}", lambda t: transitions.move(t, atoms, axis.size, src, dst, self._in_backward)
        )
        return self._communicate(axis, run, readings)

    def maximum(self, x: Tensor, axis: Axis, dim: int, run: Callable[[], Tensor]) -> Tensor:
        def reduced(operand: Type) -> Type:
            gathered = transitions.move(operand, self._atoms(axis), axis.size, S(dim), I, self._in_backward)
            call = Call("amax", {"self": gathered, "dim": dim, "keepdim": True}, [shape], frozenset(self.sizes))
            return _results(find_rule(torch.ops.aten.amax.default), call)[0][0]  # type: ignore[arg-type]

        shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
        return self._communicate(axis, run, self._retype(x, f"The input of maximum({axis.name}, {dim})", reduced))

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._communicating is not None:
            if kind := compat.COLLECTIVE_KINDS.get(op):
                sent = Collective(kind, self._communicating, tuple(args[0].shape), args[0].dtype, self.locator.last)
                self.collectives.append(sent)
            return op(*args, **kwargs)
        if not compat.returns_values(op):
            return op(*args, **kwargs)

        site = self.locator.last if self._decomposing else self.locator.here()
        arguments, written = compat.bind_arguments(op, args, kwargs)
        operands = dict(_tensors_in(arguments))
        readings: dict[str, list[Type]] = {}
        try:
            for name, tensor in operands.items():
                readings[name] = self._store.readings(tensor)
            if torch.Tag.data_dependent_output in op.tags:
                _refuse_reading_values(readings)
            result = op(*args, **kwargs)
            outputs = [tensor for _, tensor in _tensors_in({"": result})] or written
            self._type_outputs(op, args, kwargs, arguments, readings, outputs, written)
        except Refusal as refusal:
            if self._decomposing:
                raise
            shown = dict(itertools.islice(((name, found[0]) for name, found in readings.items()), 6))
            if len(readings) > 6:  # a list op: show the operands that stand out
                shown = dict([(name, found[0]) for name, found in readings.items() if found[0].partial][:3]) or shown
            raise report(_name_of(op), refusal, site, shown, self.sizes) from None
        if site.frames and not self._decomposing:
            self.numbers[site.frames[0], _name_of(op)].append(repr([v for v in arguments.values() if _is_numbers(v)]))
        return result

    def _type_outputs(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        arguments: dict[str, Any],
        readings: dict[str, list[Type]],
        outputs: list[Tensor],
        written: list[Tensor],
    ) -> None:
        if op.namespace in compat.COLLECTIVE_NAMESPACES:
            raise no_rule(": only redistribute and the other collectives of truemesh.spmd are typed")
        if not outputs:
            return
        if not all(isinstance(size, int) for output in outputs for size in output.shape):
            raise no_rule(" for a result whose size depends on the values")
        name = _name_of(op).removeprefix("aten.").removesuffix("_")
        call = Call(name, {}, [tuple(t.shape) for t in outputs], frozenset(self.sizes), self._in_backward)
        try:
            if rule := find_rule(op) or _strided_rule(name, args, outputs):
                results = self._by_rule(rule, call, arguments, readings)
            else:
                results = self._by_decomposition(op, args, kwargs, readings, outputs)
        except Refusal as refusal:
            # Any deterministic op gives equal ranks equal results.
            equal = all(found[0].is_replicated for found in readings.values())
            if not (refusal.missing_rule and equal) or torch.Tag.nondeterministic_seeded in op.tags:
                raise
            results = [[Type.replicated(output.shape)] for output in outputs]
        operands = [found[0] for found in readings.values()]
        for output, found in zip(outputs, results, strict=True):
            found = [self._annotated(reading, operands) for reading in found]
            if any(output is tensor for tensor in written) and torch.Tag.inplace_view not in op.tags:
                self._store.write(output, found, call)
            else:
                self._store.set(output, found)

    def _by_rule(
        self, rule: Rule, call: Call, arguments: dict[str, Any], readings: dict[str, list[Type]]
    ) -> list[list[Type]]:
        def attempt(choice: tuple[Type, ...]) -> list[list[Type]]:
            chosen = iter(choice)
            return _results(
                rule, replace(call, args={name: _typed(value, chosen) for name, value in arguments.items()})
            )

        accepted, refusal = survivors(attempt, combinations(list(readings.values())))
        if refusal and not accepted:
            raise refusal
        return [list(itertools.chain(*per_choice)) for per_choice in zip(*accepted, strict=True)]

    def _by_decomposition(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        readings: dict[str, list[Type]],
        outputs: list[Tensor],
    ) -> list[list[Type]]:
        decomposition = find_decomposition(op)
        if decomposition is None or op in self._decomposing or not readings:
            raise no_rule(f" for {_name_of(op)}, which it is made of" if self._decomposing else "")
        self._decomposing.append(op)
        try:
            with self:
                parts = decomposition(*args, **kwargs)
        finally:
            self._decomposing.pop()
        tensors = outputs if parts is None else [tensor for _, tensor in _tensors_in({"": parts})]
        if len(tensors) != len(outputs):
            raise no_rule("")
        # Some decompositions leave out a buffer that only the fused backward reads.
        return [
            self._store.readings(part) if part.shape == output.shape else [Type.constant(output.shape)]
            for part, output in zip(tensors, outputs, strict=True)
        ]

    def _annotated(self, result: Type, operands: list[Type]) -> Type:
        """With what follows from the operands alone, whatever the rule."""
        if result.fresh and not result.partial:
            return result
        said_r = frozenset().union(*(operand.said_r for operand in operands))
        said_i = frozenset().union(*(operand.said_i for operand in operands)) - said_r
        inherited = next((x.origin for x in operands if x.partial and x.partial >= result.partial), None)
        return replace(
            result,
            said_i=said_i.difference(result.split, result.partial),
            said_r=said_r.difference(result.split, result.partial),
            fresh=bool(operands) and all(operand.fresh for operand in operands),
            origin=(inherited or self.locator.last) if result.partial else None,
        )

    def _retype(
        self, tensor: Tensor, subject: str, function: Callable[[Type], Type], site: Site | None = None
    ) -> list[Type]:
        site = site or self.locator.here()
        readings: list[Type] = []
        try:
            readings = self._store.readings(tensor)
            accepted, refusal = survivors(function, readings)
            if refusal and not accepted:
                raise refusal
        except Refusal as refusal:
            raise report(subject, refusal, site, {"type": readings[0]} if readings else {}, self.sizes) from None
        return accepted

    def _communicate(self, axis: Axis, run: Callable[[], Tensor], readings: list[Type]) -> Tensor:
        self._communicating = axis
        try:
            result = run()
        finally:
            self._communicating = None
        self._store.set(result, [replace(x, origin=x.origin or self.locator.last) for x in readings])
        return result

    def _atoms(self, axis: Axis) -> list[str]:
        return [atom for atom in axis.atoms if atom in self.sizes]

    @property
    def _in_backward(self) -> bool:
        return self.locator.last.stage == "backward"


def _results(rule: Rule, call: Call) -> list[list[Type]]:
    """The readings of each result."""
    found = rule(call)
    if isinstance(found, OneOf):
        return [found.readings]
    return [[found]] if isinstance(found, Type) else [[each] for each in found]


def _strided_rule(name: str, args: Sequence[Any], outputs: list[Tensor]) -> Rule | None:
    """as_strided is typed from the memory layout, which other rules do not see."""

    def typed(call: Call) -> OneOf:
        if readings := seen_through(call["self"], args[0], outputs[0]):
            return OneOf(readings)
        raise no_rule(" for strides that do not keep the split dimensions")

    return typed if name == "as_strided" else None


def _refuse_reading_values(readings: dict[str, list[Type]]) -> None:
    for operand, *_ in readings.values():
        if not operand.is_replicated:
            atom = min([*operand.partial, *operand.split, *operand.varies])
            raise Refusal(
                f"hands Python a value that differs between the ranks of {atom}, which may then take different paths",
                pending_sum_fix(atom, backward=False) if atom in operand.partial else "Reduce it over the axis first.",
            )


def _name_of(op: Any) -> str:
    return compat.schema_of(op).name.replace("::", ".")


def _tensors_in(arguments: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from _tensors_in({f"{name}[{index}]": item for index, item in enumerate(value)})


def _typed(value: Any, chosen: Iterator[Type]) -> Any:
    if isinstance(value, list | tuple):
        return [_typed(item, chosen) for item in value]
    return next(chosen) if isinstance(value, Tensor) else value


def _is_numbers(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, list | tuple) and all(map(_is_numbers, value)))
