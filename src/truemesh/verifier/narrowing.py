"""Work in a dtype that is too narrow for it. One device may do that too, and in bfloat16 it hides among the rounding.

So each op is held to rules, in kernels and in their backward too.
"""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from truemesh._torch import tracing
from truemesh.console import warn
from truemesh.verifier.comparison import TOLERANCES
from truemesh.verifier.lost_writes import LostWrites

_OURS = Path(__file__).parents[1]
# These only hand on the ops that other code asks for.
_PASSING_ON = (
    *(__file__, *torch.__path__),
    *(str(_OURS / name) for name in ("_torch", "kernels/wide_sums.py", "verifier/lost_writes.py")),
)
_COUNTING = (torch.int32, torch.int64)
_WHOLE = (torch.bool, *_COUNTING)
_HALF = (torch.float16, torch.bfloat16)
_NARROW = (torch.int8, torch.uint8, torch.int16, *_HALF)
_CASTS = {"_to_copy", "copy"}
_ARITHMETIC = {"add", "sub", "mul", "div"}
_GUARDS, _EPSILON = {"add", "clamp", "clamp_min"}, torch.finfo(torch.bfloat16).eps
_COUNTS = {"sum", "cumsum", "arange"}
# They turn a small error into a large one, sum many terms, or choose between close values.
_DELICATE = {
    *("exp", "expm1", "log", "log1p", "logsumexp", "logaddexp", "_softmax", "_log_softmax", "softplus", "rsqrt"),
    *("sqrt", "cos", "sin", "cumsum", "cumprod", "mean", "topk", "sort", "linalg_solve_triangular"),
    "embedding_dense_backward",
}
# Those that are more than an op or two. Rounding moves their results by under 2%.
_KERNELS = {"attention", "convolve", "delta_rule", "selective_scan"}
_ROUNDED = TOLERANCES["bfloat16"]
_PRODUCTS = {"mm", "addmm", "bmm", "matmul", "linear"}
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
_ADDS = {"add", "addmm", "addcmul", "baddbmm", "index_add", "scatter_add"}
# Their derivatives add one term after another, in the dtype of their input. A token has fewer experts than so many.
_PICKS, _MOST_COPIES = {"index", "index_select"}, 32
# A layer adds a few terms to its output, such as a bias and an adapter's. More are a running sum.
_MOST_TERMS = 3
# These take products in the run's dtype, and do all other arithmetic in float32.
_WORKS_WIDE = {
    *("layers/head.py", "layers/router.py", "layers/reporting.py", "kernels/convolution.py", "kernels/tiled.py"),
    *("kernels/delta_chunks.py", "kernels/mamba_chunks.py"),
}
_OF_ACTIVATIONS = ("layers/", "kernels/")
_HARMLESS = {"mul", "neg", "clone", "where", "masked_fill"}
# These handle losses, metrics, samples and the optimizer's state, and no activation. Muon works in the run's dtype.
_NEVER_ROUNDS = (
    "sampling/sampler.py",
    "run/",
    "engine.py",
    "parallel/metrics.py",
    "optim/adamw.py",
    "optim/gradients.py",
    "optim/balance.py",
)


class Narrowing(tracing.DispatchMode):
    """The first in truemesh's code is added to `faults`. Other code may mean it: it is warned, of whole numbers."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__()
        self.faults, self.has_found, self.has_warned = faults, False, False
        # How many terms have been added at each offset.
        self.terms = WeakKeyDictionary[torch.UntypedStorage, Counter[int]]()
        # Where the last sum was made, and its result. A loop that adds to that is at the same place again.
        self.last_sum: tuple[object, Tensor | None] = None, None
        # What starts at zero is there to be summed in.
        self.totals = WeakSet[torch.UntypedStorage]()
        # Which file has rounded what, and whether it has been summed over ranks since.
        self.rounded_in = WeakKeyDictionary[torch.UntypedStorage, tuple[str, bool]]()
        self.lost_writes = LostWrites()

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.lost_writes.see(op, args, kwargs, self._lost_write)
        if op.namespace == "truemesh":
            with self:
                result = tracing.run_cpu_kernel(op, args, kwargs)
            if op.overloadpacket.__name__.removesuffix("_backward") in _KERNELS and not self.has_found:
                self._compare_with_float32(op, args, kwargs, result)
            return result
        result = op(*args, **kwargs)
        if op is torch.ops.aten.native_layer_norm.default and result[0].dtype in _HALF and not self.has_found:
            self._report(f"A norm's gradient is summed over the tokens in {result[0].dtype}", warns=False)
        if not self.has_found and any(getattr(each, "dtype", None) == torch.int16 for each in (result, *args)):
            self._report("Whole numbers are held in torch.int16, which a long row outgrows", warns=False)
        if self.has_found or type(result) is not Tensor or op.is_view or result.is_meta:
            return result
        name = op.overloadpacket.__name__.rstrip("_")
        if name in _GUARDS and any(type(each) is float and each == _EPSILON for each in args):
            self._report("bfloat16's epsilon, which is no small number, guards a value", warns=False)
        if name == "_to_copy" or op.namespace in tracing.COLLECTIVE_NAMESPACES:
            self._follow_rounding(args[0], result, is_summed="reduce" in name)
        if result.dtype not in _NARROW:
            return result
        if lost := _lost_number(name, op, args, kwargs, result):
            self._report(f"{lost} does not fit in {result.dtype}", warns=True)
        elif result.dtype in _HALF and (what := self._imprecise(name, op, args, result)):
            self._report(f"{what} in {result.dtype}", warns=False)
        return result

    def _compare_with_float32(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """A cast is a copy only in a narrow dtype, so a kernel may lose there what it writes into one."""
        wide = [each.float() if getattr(each, "dtype", None) in _HALF else each for each in args]
        if all(map(operator.is_, wide, args)):
            return
        results = [[each] if isinstance(each, Tensor) else each for each in (result, op(*wide, **kwargs))]
        pairs = [(own, exact) for own, exact in zip(*results, strict=True) if own.numel()]
        sizes = [float(exact.abs().max()) for _, exact in pairs]
        for (own, exact), size in zip(pairs, sizes, strict=True):
            if (own - exact).abs().max() > _ROUNDED.limit * max(size, _ROUNDED.floor * max(sizes)):
                self._report(f"The kernel {op.overloadpacket.__name__} is far from its result in float32", warns=False)

    def _follow_rounding(self, given: Tensor, result: Tensor, is_summed: bool) -> None:
        """A value that is rounded only to be sent and widened again has lost its bits for nothing."""
        if given.dtype not in _HALF:
            if result.dtype in _HALF and (file := _in_truemesh(_caller())).startswith(_OF_ACTIVATIONS):
                self.rounded_in[result.untyped_storage()] = file, False
            return
        origin, was_summed = self.rounded_in.get(given.untyped_storage(), ("", False))
        if result.dtype in _HALF:
            self.rounded_in[result.untyped_storage()] = origin, was_summed or is_summed
            return
        file = _in_truemesh(_caller())
        if file.startswith(_OF_ACTIVATIONS):
            self.lost_writes.follow(result)
        if origin and origin == file and (was_summed or file in _WORKS_WIDE):
            self._report(f"A value is rounded to {given.dtype} and widened again", warns=False)

    def _lost_write(self) -> Callable[[], None]:
        return partial(self.faults.append, f"A widened copy is written and never read, at {_line_of(_caller())}")

    def _imprecise(self, name: str, op: Any, args: Sequence[Any], result: Tensor) -> str | None:
        file = _in_truemesh(caller := _caller())
        is_arithmetic = name == "sum" or (torch.Tag.pointwise in op.tags and name not in _HARMLESS)
        if name in _DELICATE or (is_arithmetic and file in _WORKS_WIDE):
            return f"{name.lstrip('_')} is worked out"
        if name == "mul" and file == "kernels/four_bit.py":
            return "A packed weight is scaled"
        if name in _PRODUCTS and file == "layers/router.py":
            return "A router's scores are worked out"
        if name in _PRODUCTS and file == "layers/score.py":
            return "A reward model's scores are worked out"
        if name == "scatter_add" and file == "kernels/vocabulary.py":  # it cancels for a token that is predicted well
            return "The target's share of the softmax's gradient is taken off"
        if not result.ndim and file.startswith("optim/"):
            return "A factor of the optimizer's is worked out"
        if name == "embedding" and args[0].requires_grad and torch.is_grad_enabled():
            return "An embedding's gradient is summed"
        is_picked = name in _PICKS and args[0].requires_grad and torch.is_grad_enabled()
        if is_picked and result.numel() > _MOST_COPIES * args[0].numel():
            return "The gradients of a row's many copies are summed"
        if name in _CASTS and args[name == "copy"].dtype not in _HALF and file.startswith(_NEVER_ROUNDS):
            return "A sample, a loss, a metric or the optimizer's state is held"
        # Even if they fit here: the run's are larger, and so are the products that are made of them.
        if name in _CASTS | _ARITHMETIC and any(getattr(each, "dtype", None) in _COUNTING for each in args[:2]):
            return "Whole numbers are held"
        if name in ("add", "sub", "rsub") and result.ndim == 1 and any(type(each) in (int, float) for each in args[:2]):
            return "A constant is added to a weight"
        if name in _ADDS and result.ndim > 1 and isinstance(args[0], nn.Parameter) and args[0].shape == result.shape:
            return "An update is added to a weight"
        if name in ("zero", "fill", "copy"):
            self.terms.pop(result.untyped_storage(), None)
        if name in _ZEROS:
            self.totals.add(result.untyped_storage())
        if name == "add" and result is not args[0] and caller:
            place, total = self.last_sum
            self.last_sum = (caller, caller.f_lasti), result
            if place == self.last_sum[0] and any(each is total for each in args):
                return "A running sum is kept"
        if name in _ADDS and result is args[0]:
            terms = self.terms.setdefault(result.untyped_storage(), Counter())
            terms[int(result.storage_offset())] += 1
            most = 1 if result.untyped_storage() in self.totals else _MOST_TERMS
            return "A running sum is kept" if terms[int(result.storage_offset())] > most else None
        return None

    def _report(self, what: str, warns: bool) -> None:
        if not (caller := _caller()) or _in_truemesh(caller).startswith("verifier/"):
            return
        text = f"{what}, at {_line_of(caller)}"
        if _in_truemesh(caller):
            self.faults.append(text)
            self.has_found = True
        elif warns and not self.has_warned:
            warn(f"{text}.")
            self.has_warned = True


def _lost_number(name: str, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> int | None:
    """A whole number that the result's dtype has changed."""
    wholes = [each for each in args[:2] if isinstance(each, Tensor) and each.dtype in _WHOLE]
    if name in _COUNTS and "dtype" in kwargs and (wholes or all(type(each) is int for each in args)):
        wholes = [op(*args, **kwargs | {"dtype": torch.int64})]
    elif name not in _CASTS | _ARITHMETIC:
        return None
    changed = (each[each.double() != each.to(result.dtype).double()] for each in wholes)
    return next((int(each[0]) for each in changed if len(each)), None)


def _caller() -> FrameType | None:
    """The innermost frame that asks for an op. None for the ops of torch's own derivatives."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_PASSING_ON):
        if frame.f_code.co_name == tracing.AUTOGRAD_ENGINE_FRAME:
            return None
        frame = frame.f_back
    return frame


def _line_of(frame: FrameType | None) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "a derivative of torch's"


def _in_truemesh(frame: FrameType | None) -> str:
    """Its file's path within the package, or else nothing."""
    path = Path(frame.f_code.co_filename if frame else "")
    return path.relative_to(_OURS).as_posix() if path.is_relative_to(_OURS) else ""
