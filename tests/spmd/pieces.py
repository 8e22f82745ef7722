"""Holding a rule to numbers: split the inputs, run the op on each piece, reassemble by the inferred type."""

import itertools
import random
from dataclasses import dataclass, replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from truemesh._torch import tracing as torch_tracing
from truemesh.spmd import I, P, S, ShardingError, assert_type, typecheck
from truemesh.spmd.checker.algebra import Call
from truemesh.spmd.checker.errors import Refusal
from truemesh.spmd.checker.registry import find_rule, readings_of_results
from truemesh.spmd.checker.tensor_type import Type
from truemesh.spmd.checker.transitions import give

SIZES = {"tp": 2}


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@dataclass
class OpCall:
    op: object
    args: tuple
    kwargs: dict

    @property
    def operands(self):
        return tensors_of((self.args, self.kwargs))

    def given(self, operands):
        leaves, spec = tree_flatten((self.args, self.kwargs))
        supply = iter(operands)
        return OpCall(
            self.op, *tree_unflatten([next(supply) if isinstance(x, torch.Tensor) else x for x in leaves], spec)
        )

    def with_arguments(self, **changes):
        names = [argument.name for argument in self.op._schema.arguments]
        args = tuple(changes.get(name, value) for name, value in zip(names, self.args, strict=False))
        return OpCall(self.op, args, {name: changes.get(name, value) for name, value in self.kwargs.items()})

    def run(self, copy=True):
        call = self.given([t.clone() for t in self.operands]) if copy else self
        results = tensors_of(call.op(*call.args, **call.kwargs))
        return results or torch_tracing.bind_arguments(call.op, call.args, call.kwargs)[1]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append(OpCall(op, *tree_map_only(torch.Tensor, lambda t: t.detach().clone(), (args, kwargs or {}))))
        return op(*args, **(kwargs or {}))


def calls_made_by(function, *args, **kwargs):
    """The ops of a forward, and of its backward if it has one."""
    with Recorder() as recorder:
        outputs = [t for t in tensors_of(function(*args, **kwargs)) if t.requires_grad]
        inputs = [t for t in tensors_of((args, kwargs)) if t.requires_grad]
        if outputs and inputs:
            torch.autograd.grad(outputs, inputs, [torch.randn_like(t) for t in outputs], allow_unused=True)
    return recorder.calls


def shardings_to_try(call, limit):
    options = [
        [I, *[P] * t.is_floating_point(), *(S(d) for d, n in enumerate(t.shape) if n > 1)] for t in call.operands
    ]
    draw = random.Random(0)
    if torch.tensor([len(each) for each in options], dtype=torch.float64).prod() <= limit:
        return list(itertools.product(*options))[1:]
    # Random ones are nearly all refused, so favour those in which the operands agree.
    tries = []
    for _ in range(limit):
        favoured = draw.choice(draw.choice(options))
        tries.append(
            tuple(favoured if favoured in each and draw.random() < 0.8 else draw.choice([I, *each]) for each in options)
        )
    return [each for each in dict.fromkeys(tries) if set(each) != {I}]


def type_of(tensor, sharding):
    return replace(give(Type.replicated(tensor.shape), ["tp"], sharding), dtype=tensor.dtype)


def by_rule(call, shardings, shapes):
    """The readings of each result, or None if the rule refuses."""
    typed = call.given(map(type_of, call.operands, shardings))
    arguments = {
        argument.name: typed.args[i] if i < len(typed.args) else typed.kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(call.op._schema.arguments)
    }
    name = call.op._schema.name.removeprefix("aten::").removesuffix("_")
    try:
        return readings_of_results(find_rule(call.op), Call(name, arguments, shapes, frozenset(SIZES)))
    except Refusal:
        return None


def by_checker(call, shardings, shapes=None):
    try:
        with typecheck(**SIZES) as mesh:
            fakes = [torch.empty(t.shape, dtype=t.dtype) for t in call.operands]
            typed = call.given([assert_type(t, {mesh.tp: s}) for t, s in zip(fakes, shardings, strict=True)])
            return [mesh.tp.checker.readings(result) for result in typed.run(copy=False)]
    except ShardingError:
        return None


def spread(tensor, sharding, is_whole):
    """Two ranks' pieces and their whole, where `tensor` is either the first rank's piece or the whole."""
    other = (
        tensor.flip(list(range(tensor.ndim))) * 0.9
        if tensor.is_floating_point()
        else tensor.flatten().roll(1).view(tensor.shape)
    )
    if sharding is P:
        return [other + 0.25, tensor - other - 0.25], tensor
    if sharding is I:
        return [tensor, tensor], tensor
    pieces = list(tensor.chunk(2, sharding.dim)) if is_whole else [tensor, other]
    return pieces, torch.cat(pieces, sharding.dim)


def assemble(pieces, reading, sizes=SIZES):
    """The whole that `reading` says these are, from a piece for each rank in row-major order."""
    factors = [factor for dim in reading.dims for factor in dim]
    local = [factor.size for factor in factors if not factor.atom]
    grid = torch.stack(pieces).reshape(*sizes.values(), *local)
    for index, atom in enumerate(sizes):
        if atom in reading.partial:
            grid = grid.sum(index, keepdim=True)
        elif atom not in reading.split:
            torch.testing.assert_close(grid, grid.narrow(index, 0, 1).expand_as(grid), equal_nan=True)
            grid = grid.narrow(index, 0, 1)
    inner = itertools.count(len(sizes))
    order = [list(sizes).index(factor.atom) if factor.atom else next(inner) for factor in factors]
    grid = grid.permute([*order, *(index for index in range(len(sizes)) if index not in order)])
    for index, factor in enumerate(factors):
        if factor.constant and factor.size:
            torch.testing.assert_close(grid, grid.narrow(index, 0, 1).expand_as(grid), equal_nan=True)
    return grid.reshape(reading.global_shape(sizes))


def on_the_whole(call, wholes, first_result):
    """The same call for one device: arguments that give a size count the whole."""
    shape, whole = first_result.global_shape(SIZES), call.given(wholes)
    bound = torch_tracing.bind_arguments(call.op, call.args, call.kwargs)[0]
    changes = {"size": shape, "input_sizes": shape} if call.op._schema.name != "aten::unfold" else {}
    if "groups" in bound:
        weight = torch_tracing.bind_arguments(whole.op, whole.args, whole.kwargs)[0]["weight"]
        changes["groups"] = bound["groups"] * (len(weight) // len(bound["weight"]) if bound["groups"] > 1 else 1)
    if "HxW" in bound:
        changes["N"] = len(wholes[0])
    return whole.with_arguments(**changes)


def hold_to_numbers(call, infer, limit, is_whole=False):
    """`limit` is how many shardings to try, or the list of them. Returns the accepted ones with their readings."""
    accepted, shapes = [], [tuple(t.shape) for t in call.run()]
    for shardings in shardings_to_try(call, limit) if isinstance(limit, int) else limit:
        pieces, wholes = zip(
            *(spread(t, s, is_whole) for t, s in zip(call.operands, shardings, strict=True)), strict=True
        )
        ranks = [call.given(own) for own in zip(*pieces, strict=True)]
        shapes = [tuple(t.shape) for t in ranks[0].run()] if is_whole else shapes
        results = infer(ranks[0], shardings, shapes)
        if results is None:
            continue
        outputs = list(zip(*(rank.run() for rank in ranks), strict=True))
        try:
            _compare(call, wholes, outputs, results, f"{call.op} of {shardings}, {[t.shape for t in call.operands]}")
        except RuntimeError:
            # A backward may read an operand only for its shape, and then leaves it to the forward to refuse a misfit.
            if "backward" not in call.op._schema.name:
                raise
            continue
        accepted.append((shardings, results))
    return accepted


def _compare(call, wholes, outputs, results, described):
    cuts = call.op._schema.name in ("aten::slice", "aten::split", "aten::unsafe_split", "aten::split_with_sizes")
    keeps_all = cuts and [ranks[0].shape for ranks in outputs] == [call.operands[0].shape]
    for index, readings in enumerate(results):
        for reading in readings:
            expected = wholes[0] if keeps_all else on_the_whole(call, wholes, reading).run()[index]
            claim = f"{described}: result {index} is not {reading.describe(SIZES)}"
            got = assemble(list(outputs[index]), reading)
            if got.shape != expected.shape:
                raise RuntimeError(claim)
            torch.testing.assert_close(
                got, expected, equal_nan=True, check_dtype=False, msg=lambda text, c=claim: f"{c}\n{text}"
            )
