"""Once two runs are known to differ: the first module, and the pass, in which they part."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from truemesh import _torch
from truemesh.batch import zigzag
from truemesh.layers.model import Named

TOLERANCE = 1e-9


@dataclass
class Recording:
    """What one rank's modules took and gave in one step, with an array for each micro-batch."""

    arrays: dict[tuple[str, str], list[np.ndarray]] = field(default_factory=dict)
    # Modules in the order in which their forward began, and ended.
    begun: list[str] = field(default_factory=list)
    ended: list[str] = field(default_factory=list)

    def watch(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if name:
                module.register_forward_pre_hook(partial(self._before, name))
                module.register_forward_hook(partial(self._after, name))

    def _before(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not args or not isinstance(args[0], Tensor):
            return args
        # A view of its own, so that its gradient is this module's share alone.
        own = args[0].view_as(args[0])
        self._note(name, "input", own, self.begun)
        return own, *args[1:]

    def _after(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(output := output.x if isinstance(output, Named) else output, Tensor):
            self._note(name, "output", output, self.ended)

    def _note(self, name: str, side: str, tensor: Tensor, order: list[str]) -> None:
        if _torch.running_autograd_node() is not None:  # a recomputation
            return
        order.extend([] if name in order else [name])
        self._keep(name, side, tensor)
        if tensor.requires_grad:
            tensor.register_hook(partial(self._keep, name, f"{side} gradient"))

    def _keep(self, name: str, what: str, tensor: Tensor) -> None:
        self.arrays.setdefault((name, what), []).append(tensor.detach().cpu().numpy().copy())


def first_parting(
    reference: Recording, ranks: Sequence[Recording], cp: int, tp: int, wrong_grads: Collection[str]
) -> str | None:
    """The first module that is given what one device gives it, and answers otherwise."""

    def differs(name: str, what: str) -> bool:
        of_stage = [arrays for rank in ranks if (arrays := rank.arrays.get((name, what)))]
        return _differs(reference.arrays.get((name, what)), of_stage, cp, tp)

    for name in reference.ended:
        if differs(name, "output") and not differs(name, "input"):
            return f"the forward of {name}, which is given the same input and returns another result"
    for name in reversed(reference.begun):
        if not differs(name, "output gradient"):
            own = [parameter for parameter in wrong_grads if parameter.rpartition(".")[0] == name]
            if own or differs(name, "input gradient"):
                wrong = f"the gradient of {own[0]}" if own else "the gradient of its input"
                return f"the backward of {name}, which is given the same gradient and gets {wrong} wrong"
    return None


def _differs(expected: Any, of_ranks: list[Any], cp: int, tp: int) -> bool:
    """Whether the ranks' arrays can be put together to the whole's shape, and no way of doing so gives its values."""
    if not expected or not of_ranks or len(of_ranks) % (cp * tp):
        return False
    try:
        whole = _rows_joined(expected)
        ranks = range(cp * tp)
        grid = np.stack([_rows_joined([array for arrays in of_ranks[r :: cp * tp] for array in arrays]) for r in ranks])
    except ValueError:
        return False
    # Each way to put tp's parts together, for all ranks of cp at once.
    grid = grid.reshape(cp, tp, *grid.shape[1:]).swapaxes(0, 1)
    ways = [*grid, grid.sum(0), *(np.concatenate(grid, dim) for dim in range(1, grid.ndim - 1))]
    joined = [_tokens_joined(way) for way in ways]
    fitting = [each is not None and each.shape == whole.shape for each in joined]
    readings = [np.stack(joined[:tp])] * fitting[0]  # type: ignore[arg-type]
    readings += [each for each, fits in zip(joined[tp:], fitting[tp:], strict=True) if fits and each is not None]
    limit = TOLERANCE * np.abs(whole).max(initial=0)
    return bool(readings) and not any(np.abs(reading - whole).max(initial=0) <= limit for reading in readings)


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
