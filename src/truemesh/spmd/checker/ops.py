"""Typing one op: by its rule, else by its decomposition, else because every rank gives it the same."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import truemesh.spmd.checker.rules  # noqa: F401  (registers them)
from truemesh._torch import tracing as torch_tracing
from truemesh.spmd.checker.algebra import Call, elementwise
from truemesh.spmd.checker.decompose import find_decomposition
from truemesh.spmd.checker.errors import Refusal, no_rule, pending_sum_fix, report
from truemesh.spmd.checker.registry import OneOf, Rule, find_rule, readings_of_results
from truemesh.spmd.checker.sites import Frame, Locator
from truemesh.spmd.checker.store import Store, combinations, seen_through, survivors
from truemesh.spmd.checker.tensor_type import Type

# torch's code for reduction="mean".
_MEAN = 1
# Of each tensor argument, by its name.
Readings = dict[str, list[Type]]


class OpTyper:
    def __init__(
        self, mode: torch_tracing.DispatchMode, store: Store, locator: Locator, sizes: Mapping[str, int]
    ) -> None:
        self._mode, self._store, self.locator, self.sizes = mode, store, locator, sizes
        # The Python numbers that each line passed to each op. Types cannot see whether those depend on the rank.
        self.numbers: dict[tuple[Frame, str], list[str]] = defaultdict(list)
        # What each sum or mean read, by its autograd node.
        self._reduced: dict[int | None, list[Type]] = {}
        self._decomposing: list[Any] = []

    @property
    def is_decomposing(self) -> bool:
        return bool(self._decomposing)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        site = self.locator.last if self._decomposing else self.locator.here()
        arguments, written = torch_tracing.bind_arguments(op, args, kwargs)
        operands, self.locator.wrote = dict(tensors_in(arguments)), bool(written)
        readings: Readings = {}
        try:
            for name, tensor in operands.items():
                readings[name] = self._store.readings(tensor)
            if torch.Tag.data_dependent_output in op.tags:
                _refuse_reading_values(readings)
                if op is torch_tracing.ITEM and args[0].is_floating_point():
                    return 0.5  # any number will do to print or to scale by, short of one that divides by zero
            result = op(*args, **kwargs)
            outputs = [tensor for _, tensor in tensors_in({"": result})]
            outputs += written if not outputs or op.namespace != "aten" else []
            self._type_outputs(op, args, kwargs, arguments, readings, outputs, written)
        except Refusal as refusal:
            if self._decomposing:
                raise
            shown = dict(itertools.islice(((name, found[0]) for name, found in readings.items()), 6))
            if len(readings) > 6:  # a list op: show the operands that stand out
                shown = dict([(name, found[0]) for name, found in readings.items() if found[0].partial][:3]) or shown
            raise report(name_of(op), refusal, site, shown, self.sizes) from None
        numbers = [value for value in arguments.values() if _is_numbers(value)]
        if op is torch.ops.aten.lift_fresh.default:
            numbers = torch_tracing.literal_values(args[0]) or []
            if len(set(numbers)) == 1:
                self._store.set(result, [Type.constant(result.shape, zero=numbers[0] == 0)])
        if site.frames and not self._decomposing:
            self.numbers[site.frames[0], name_of(op)].append(repr(numbers))
        return result

    def _type_outputs(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        arguments: dict[str, Any],
        readings: Readings,
        outputs: list[Tensor],
        written: list[Tensor],
    ) -> None:
        if op.namespace in torch_tracing.COLLECTIVE_NAMESPACES:
            raise no_rule(": in a layer, only the collectives of truemesh.spmd are typed")
        if not outputs:
            return
        if not all(isinstance(size, int) for output in outputs for size in output.shape):
            raise no_rule(" for a result whose size depends on the values")
        name = name_of(op).removeprefix("aten.").removesuffix("_")
        call = Call(name, {}, [tuple(t.shape) for t in outputs], frozenset(self.sizes), self.locator.in_backward)
        try:
            if rule := find_rule(op) or _strided_rule(name, args, outputs):
                results = self.by_rule(rule, call, arguments, readings)
            else:
                _refuse_local_mean(arguments, readings)
                results = self._by_decomposition(op, args, kwargs, readings, outputs)
        except Refusal as refusal:
            # Any deterministic op gives equal ranks equal results.
            equal = all(found[0].is_replicated for found in readings.values())
            if not (refusal.missing_rule and equal) or torch.Tag.nondeterministic_seeded in op.tags:
                raise
            results = [[Type.replicated(output.shape)] for output in outputs]
        if name in ("sum", "mean") and not call.backward:
            self._reduced.setdefault(torch_tracing.newest_autograd_node(), readings["self"])
        elif name == "expand" and (read := self._reduced.get(torch_tracing.running_autograd_node())) and call.backward:
            # The gradient of a sum is constant, but it is known which elements it stands for.
            pairs = itertools.product(results[0], (Type(each.dims) for each in read))
            narrowed = survivors(lambda pair: elementwise(call, pair, call.shapes[0], [(0,)]), pairs, required=False)
            results = [narrowed or results[0]]
        operands = [found[0] for found in readings.values()]
        for output, found in zip(outputs, results, strict=True):
            found = [self.annotated(reading, operands) for reading in found]
            if any(output is tensor for tensor in written) and torch.Tag.inplace_view not in op.tags:
                self._store.write(output, found, call)
            else:
                self._store.set(output, found)

    def by_rule(self, rule: Rule, call: Call, arguments: dict[str, Any], readings: Readings) -> list[list[Type]]:
        def attempt(choice: tuple[Type, ...]) -> list[list[Type]]:
            chosen = iter(choice)
            args = {name: _typed(value, chosen) for name, value in arguments.items()}
            return readings_of_results(rule, replace(call, args=args))

        accepted = survivors(attempt, combinations(list(readings.values())))
        return [list(itertools.chain(*per_choice)) for per_choice in zip(*accepted, strict=True)]

    def _by_decomposition(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], readings: Readings, outputs: list[Tensor]
    ) -> list[list[Type]]:
        decomposition = find_decomposition(op)
        if decomposition is None or op in self._decomposing or not readings:
            raise no_rule(f" for {name_of(op)}, which it is made of" if self._decomposing else "")
        self._decomposing.append(op)
        try:
            with self._mode:
                parts = decomposition(*args, **kwargs)
        except Refusal as refusal:
            if len(self._decomposing) == 1 and not refusal.missing_rule:
                refusal.fix += (
                    " This was found in the op's decomposition; if the op itself is sound here, give it a rule."
                )
            raise
        finally:
            self._decomposing.pop()
        tensors = outputs if parts is None else [tensor for _, tensor in tensors_in({"": parts})]
        if len(tensors) != len(outputs):
            raise no_rule("")
        # Some decompositions leave out a buffer that only the fused backward reads.
        return [
            self._store.readings(part) if part.shape == output.shape else [Type.constant(output.shape)]
            for part, output in zip(tensors, outputs, strict=True)
        ]

    def annotated(self, result: Type, operands: list[Type]) -> Type:
        """With what follows from the operands alone, whatever the rule."""
        is_placed = bool(result.split or result.partial)
        if result.fresh and not is_placed:
            return result
        said_r = frozenset().union(*(operand.said_r for operand in operands))
        said_i = frozenset().union(*(operand.said_i for operand in operands)) - said_r
        inherited = next((x.origin for x in operands if x.partial and x.partial >= result.partial), None)
        return replace(
            result,
            said_i=said_i.difference(result.split, result.partial),
            said_r=said_r.difference(result.split, result.partial),
            fresh=bool(operands) and not is_placed and all(operand.fresh for operand in operands),
            origin=(inherited or self.locator.last) if result.partial else None,
        )


def _strided_rule(name: str, args: Sequence[Any], outputs: list[Tensor]) -> Rule | None:
    """as_strided is typed from the memory layout, which other rules do not see."""

    def typed(call: Call) -> OneOf:
        if readings := seen_through(call["self"], args[0], outputs[0]):
            return OneOf(readings)
        raise no_rule(" for strides that do not keep the split dimensions")

    return typed if name == "as_strided" else None


def _refuse_local_mean(arguments: dict[str, Any], readings: Readings) -> None:
    """A loss's decomposition may divide by this rank's count, as a Python number that types cannot see."""
    split = [atom for found in readings.values() for atom in found[0].split]
    if arguments.get("reduction") == _MEAN and split:
        raise Refusal(
            f"takes a mean over elements that are split over {split[0]}, and so divides by one rank's count",
            f'Use reduction="sum", redistribute that from P on {split[0]}, and divide by the whole count.',
        )


def _refuse_reading_values(readings: Readings) -> None:
    for operand, *_ in readings.values():
        if not operand.is_replicated:
            atom = min([*operand.partial, *operand.split, *operand.varies])
            raise Refusal(
                f"hands Python a value that differs between the ranks of {atom}, which may then take different paths",
                pending_sum_fix(atom, backward=False) if atom in operand.partial else "Reduce it over the axis first.",
            )


def name_of(op: Any) -> str:
    return torch_tracing.schema_of(op).name.replace("::", ".")


def tensors_in(arguments: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from tensors_in({f"{name}[{index}]": item for index, item in enumerate(value)})


def _typed(value: Any, chosen: Iterator[Type]) -> Any:
    if isinstance(value, list | tuple):
        return [_typed(item, chosen) for item in value]
    return next(chosen) if isinstance(value, Tensor) else value


def _is_numbers(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, list | tuple) and all(map(_is_numbers, value)))
