"""No two layouts draw the same masks. So dropout masks nothing, and the random numbers it would use are compared."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from truemesh import _torch
from truemesh._torch import tracing as torch_tracing
from truemesh.console import warn
from truemesh.layers.linear import Linear
from truemesh.layers.stacked import StackAdapter

_DROPOUTS = [name for name in dir(torch.nn.functional) if "dropout" in name and name[0] != "_"]
_ROUNDING = 1e-9


class Draw(NamedTuple):
    # Counts the times that the run was resumed.
    leg: int
    step: int
    # "forward", "recomputation", "evaluation", or "rehearsal" for a forward without gradients, which may be repeated.
    during: str
    value: float
    # The mean of what it is to mask, which tells one micro-batch from another. 0 in a dtype that rounds.
    masked: float = 0.0


@dataclass
class Dropout:
    """One rank's."""

    draws: list[Draw] = field(default_factory=list)
    # The leg and the step that are running. None while nothing is to be noted.
    now: tuple[int, int] | None = None
    is_evaluating: bool = False

    @contextmanager
    def replaced(self) -> Iterator[None]:
        _NOTING.append(self)
        try:
            with _torch.replacing_functions({name: _stand_in(name) for name in _DROPOUTS}):
                yield
        finally:
            _NOTING.pop()

    @contextmanager
    def counting(self, model: nn.Module, faults: list[str]) -> Iterator[None]:
        """Each use of an adapter must draw a mask of its own."""
        uses, before = list[bool](), len(self.draws)

        def count(layer: nn.Module, *_: object) -> None:
            uses.append(bool(layer.lora_scale and layer.training))

        with ExitStack() as hooks:
            for layer in model.modules():
                if isinstance(layer, Linear | StackAdapter) and layer.lora_dropout:
                    hooks.enter_context(layer.register_forward_hook(count))
            yield
        if (masks := len(self.draws) - before) < sum(uses):
            faults.append(f"Adapters are used {sum(uses)} times in a step, and dropout draws only {masks} masks")

    @contextmanager
    def apart(self, now: tuple[int, int]) -> Iterator[list[Draw]]:
        """Gives the draws that are made meanwhile, which are not among the others."""
        others, self.draws, self.now = self.draws, [], now
        try:
            yield self.draws
        finally:
            self.draws, self.now = others, None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        before, self.now, self.is_evaluating = self.now, (0, 0), True
        try:
            yield
        finally:
            self.now, self.is_evaluating = before, False

    def note(self, input: Tensor, value: Tensor, has_gradients: bool) -> None:
        if not self.now:
            return
        during = "forward" if has_gradients else "rehearsal"
        during = during if torch_tracing.running_autograd_node() is None else "recomputation"
        masked = input.mean().item() if input.dtype == torch.float64 else 0.0
        self.draws.append(Draw(*self.now, "evaluation" if self.is_evaluating else during, value.item(), masked))


_NOTING: list[Dropout] = []


@_torch.custom_op("truemesh::note_draw", mutates_args=())
def _note_in_graph(input: Tensor, value: Tensor, has_gradients: bool) -> Tensor:
    """It gives a factor of one, so that a graph keeps it, and recomputes it where it would a mask."""
    _NOTING[-1].note(input, value, has_gradients)
    return input.new_ones(())


_note_in_graph.register_fake(lambda input, *_: input.new_empty(()))


def turned_off() -> AbstractContextManager[None]:
    """In a model that stays in training mode."""
    return _torch.replacing_functions(dict.fromkeys(_DROPOUTS, lambda input, *_, **__: input))


def _draw(input: Tensor) -> tuple[Tensor, Tensor, bool]:
    return input.detach(), torch.rand((), dtype=torch.float64, device=input.device), torch.is_grad_enabled()


def _stand_in(name: str) -> Callable[..., Tensor]:
    is_on_by_default = "alpha" not in name
    # Each kind has its own, so that dropping whole rows is not taken for dropping features.
    damping = 1 / (2 + sorted(_DROPOUTS, key=len).index(name))

    def bent(input: Tensor, p: float = 0.5, training: bool = is_on_by_default, inplace: bool = False) -> Tensor:
        if not (p and training):
            return input
        # Like a mask, it may change places with a positive factor, and not with a sum or a matmul.
        result = torch.nn.functional.leaky_relu(input.clone() if inplace else input, 1 - p) * (1 - p * damping)
        if torch.compiler.is_compiling():
            result = result * _note_in_graph(*_draw(input))
        elif _NOTING[-1].now:
            _NOTING[-1].note(*_draw(input))
        return input.copy_(result) if inplace else result

    return bent


def faults_in_rehearsal(rehearsed: Sequence[Draw], then: Sequence[Draw]) -> list[str]:
    """Where a task's loss may be made of a rehearsal's results."""
    is_same = {draw.value for draw in rehearsed} == {draw.value for draw in then if draw.during != "recomputation"}
    return [] if is_same else ["Dropout has other masks in a rehearsal than in the forward that it stands for"]


def fault_in(of_ranks: Sequence[Sequence[Draw]]) -> str | None:
    """Each mask must be new, but that a recomputation and a step that is run again must have the same."""
    first_use: dict[float, tuple[int, int]] = {}
    for rank, draws in enumerate(of_ranks):
        if any(draw.during == "evaluation" for draw in draws):
            return f"Dropout is on in validation or in a teacher, on rank {rank}. Give it training=self.training."
        forward = defaultdict[int, dict[int, list[float]]](lambda: defaultdict(list))
        inputs = defaultdict[tuple[int, int, float], list[float]](list)
        for leg, step, during, value, masked in draws:
            if during == "forward":
                forward[step][leg].append(value)
            if during != "recomputation":
                inputs[leg, step, value].append(masked)
            elif all(abs(masked - each) > _ROUNDING for each in inputs[leg, step, value]):
                return f"At step {step}, on rank {rank}, recomputation gives dropout other masks than the forward had."
        for step, by_leg in forward.items():
            values, *again = by_leg.values()
            # Each leg has thresholds of its own, and may pack the step into fewer micro-batches.
            if any(Counter(each) - Counter(values) and Counter(values) - Counter(each) for each in again):
                return f"At step {step}, on rank {rank}, dropout has other masks after a resume than it had before."
            for value in values:
                if value in first_use:
                    where = "step {}, on rank {}".format(*first_use[value])
                    return f"At step {step}, on rank {rank}, dropout has a mask that it already had at {where}."
                first_use[value] = step, rank
    return None


@contextmanager
def warning_of_random_numbers(model: nn.Module) -> Iterator[None]:
    before: list[Tensor] = []

    def compare(*_: object) -> None:
        if not torch.equal(before.pop(), torch.get_rng_state()):
            warn("The model draws random numbers, which differ between layouts. Turn that off when small=True.")

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: before.append(torch.get_rng_state())))
        hooks.enter_context(model.register_forward_hook(compare))
        yield
