"""Once two runs are known to differ: the first module, and the pass, in which they part."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from truemesh._torch import tracing as torch_tracing
from truemesh.batch import zigzag
from truemesh.layers.model import Named
from truemesh.spmd import I, P, R, S
from truemesh.spmd.types import Sharding
from truemesh.verifier.comparison import TOLERANCES

_TOLERANCE = TOLERANCES["float64"].limit


@dataclass
class Recording:
    """What one rank's modules took and gave in one step, with an array for each micro-batch."""

    arrays: dict[tuple[str, str], list[np.ndarray]] = field(default_factory=dict)
    # Modules in the order in which their forward began, and ended.
    begun: list[str] = field(default_factory=list)
    ended: list[str] = field(default_factory=list)
    classes: dict[str, str] = field(default_factory=dict)
    # On tp, of the arrays whose layer has a contract.
    types: dict[tuple[str, str], Sharding] = field(default_factory=dict)

    def watch(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if name:
                self.classes[name] = type(module).__name__
                for side, sharding in zip(("input", "output"), getattr(module, "contract", None) or (), strict=False):
                    self.types[name, side], self.types[name, f"{side} gradient"] = sharding, _of_gradient(sharding)
                module.register_forward_pre_hook(partial(self._before, name))
                module.register_forward_hook(partial(self._after, name))

    def _before(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not args or not isinstance(args[0], Tensor):
            return args
        # A view of its own, so that its gradient is this module's share alone.
        own = args[0].view_as(args[0])
        self._note(name, "input", own, self.begun)
        for index, other in enumerate(args[1:]):
            if isinstance(other, Tensor) and torch_tracing.running_autograd_node() is None:
                self._keep(name, f"other input {index}", other)
        return own, *args[1:]

    def _after(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(output := output.x if isinstance(output, Named) else output, Tensor):
            self._note(name, "output", output, self.ended)

    def _note(self, name: str, side: str, tensor: Tensor, order: list[str]) -> None:
        if torch_tracing.running_autograd_node() is not None:  # a recomputation
            return
        order.extend([] if name in order else [name])
        self._keep(name, side, tensor)
        if tensor.requires_grad:
            tensor.register_hook(partial(self._keep, name, f"{side} gradient"))

    def _keep(self, name: str, what: str, tensor: Tensor) -> None:
        self.arrays.setdefault((name, what), []).append(tensor.detach().cpu().numpy().copy())


def _of_gradient(sharding: Sharding) -> Sharding:
    return P if sharding is R else R if sharding is P else sharding


def first_parting(
    reference: Recording, ranks: Sequence[Recording], cp: int, tp: int, wrong_grads: Collection[str]
) -> str | None:
    """The first module that is known to be given what one device gives it, and answers otherwise.

    Where that cannot be known of a module, as of the experts' rows, the one around it is named.
    """

    @cache
    def agrees(name: str, what: str) -> bool | None:
        having = [rank for rank in ranks if (name, what) in rank.arrays]
        if what == "output gradient" and (whole := reference.arrays.get((name, what))) and not whole[0].ndim:
            # Each term of a sum has the sum's gradient.
            return all(np.allclose(rank.arrays[name, what], whole[0], _TOLERANCE, 0) for rank in having)
        sharding = having[0].types.get((name, what)) if having else None
        return _agrees(
            reference.arrays.get((name, what)), [rank.arrays[name, what] for rank in having], cp, tp, sharding
        )

    for name in reference.ended:
        inputs = [what for module, what in reference.arrays if module == name and re.fullmatch(r"input|other.*", what)]
        if agrees(name, "output") is False and all(agrees(name, what) for what in inputs):
            return f"the forward of {name}, which is given the same input and returns another result"
    for name in reversed(reference.begun):
        if agrees(name, "output gradient") and agrees(name, "input gradient") is False:
            return f"the backward of {name}, which is given the same gradient and gets the gradient of its input wrong"
    last = reference.ended[-1]
    if any(agrees(name, "output") is False for name in reference.ended):
        return None
    if not wrong_grads or agrees(last, "output gradient") is False:
        return "the step itself, outside the modules"
    owners = {name: name.rpartition(".")[0] for name in wrong_grads}
    if len({reference.classes.get(owner) for owner in owners.values()}) > 1:
        if any(agrees(name, "output gradient") is False for name in reference.ended):
            return None
        return "the sums of the weights' gradients, in modules of several kinds. The activations' gradients agree"
    name, owner = next(iter(owners.items()))
    if not agrees(owner, "output gradient"):
        return None
    return f"the backward of {owner}, which is given the same gradient, or in the ranks' sum for {name}"


def _agrees(expected: Any, of_ranks: list[Any], cp: int, tp: int, sharding: Sharding | None) -> bool | None:
    """Whether the ranks' arrays, put together, have the whole's values. None if they do not have its shape."""
    if not expected or not of_ranks or len(of_ranks) % (cp * tp):
        return None
    try:
        whole = _rows_joined(expected)
        ranks = range(cp * tp)
        grid = np.stack([_rows_joined([array for arrays in of_ranks[r :: cp * tp] for array in arrays]) for r in ranks])
    except ValueError:
        return None
    # Each way to put tp's parts together, for all ranks of cp at once.
    grid = grid.reshape(cp, tp, *grid.shape[1:]).swapaxes(0, 1)
    dims = (
        range(1, grid.ndim - 2) if sharding is None else [sharding.dim % whole.ndim] if isinstance(sharding, S) else []
    )
    ways = [[np.concatenate(grid, dim + 1)] for dim in dims]
    ways += [[*grid]] * (sharding in (None, I, R)) + [[grid.sum(0)]] * (sharding in (None, P))
    verdicts = []
    for copies in ways:
        joined = [_without_padding(_tokens_joined(copy), whole.shape, cp * tp) for copy in copies]
        if all(each is not None for each in joined):
            limit = _TOLERANCE * np.abs(whole).max(initial=0)
            verdicts.append(all(np.abs(each - whole).max(initial=0) <= limit for each in joined))
    return any(verdicts) if verdicts else None


def _without_padding(array: np.ndarray | None, shape: tuple[int, ...], ranks: int) -> np.ndarray | None:
    """None unless that leaves this shape."""
    if array is None or array.ndim != len(shape):
        return None
    extra = [size - wanted for size, wanted in zip(array.shape, shape, strict=True)]
    is_padded = all(0 <= each < min(2 * ranks, wanted) or not each for each, wanted in zip(extra, shape, strict=True))
    return array[tuple(map(slice, shape))] if is_padded and not any(extra[:1]) else None


def _tokens_joined(of_cp: np.ndarray) -> np.ndarray | None:
    if len(of_cp) == 1 or of_cp.ndim < 3:
        return of_cp.sum(0)
    if of_cp.shape[2] % 2:
        return None
    chunks = [half for own in of_cp for half in np.split(own, 2, 1)]
    return np.concatenate([chunks[index] for index in np.argsort(zigzag(len(of_cp)))], 1)


def _rows_joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Over micro-batches and data ranks. A loss is a sum over them."""
    return np.concatenate(arrays) if arrays[0].ndim else np.sum(arrays, axis=0)
