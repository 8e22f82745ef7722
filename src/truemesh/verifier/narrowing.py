"""Whole numbers that pass through a dtype that cannot hold them, such as positions above 256 in bfloat16.

One device may do that too, and in bfloat16 it hides among the rounding. It does not look into kernels or the backward.
"""

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truemesh.console import warn

_WHOLE = (torch.bool, torch.int32, torch.int64)
_NARROW = (torch.int8, torch.uint8, torch.int16, torch.float16, torch.bfloat16)
_CASTS = {Tensor.to, Tensor.type, Tensor.type_as, Tensor.char, Tensor.byte, Tensor.short, Tensor.half, Tensor.bfloat16}
_SUMS = {Tensor.sum, torch.sum, Tensor.cumsum, torch.cumsum}


class Narrowing(TorchFunctionMode):
    """The first in truemesh's code is added to `faults`. Other code may mean it, so that gets only a warning."""

    def __init__(self, faults: list[str], speaks: bool) -> None:
        super().__init__()
        self.faults, self.speaks, self.has_found = faults, speaks, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if self.has_found or not (args and (func in _CASTS or func in _SUMS)):
            return result
        if getattr(result, "dtype", None) in _NARROW and args[0].dtype in _WHOLE and not result.is_meta:
            true = func(*args, **kwargs | {"dtype": torch.int64}) if func in _SUMS else args[0]
            if len(changed := true[true.double() != result.double()]):
                self._report(f"{int(changed[0])} does not fit in {result.dtype}", traceback.extract_stack()[-2])
        return result

    def _report(self, what: str, caller: traceback.FrameSummary) -> None:
        text = f"{what}, at {caller.filename}:{caller.lineno}"
        if Path(caller.filename).is_relative_to(Path(__file__).parents[1]):
            self.faults.append(text)
            self.has_found = True
        elif self.speaks:
            warn(f"{text}.")
            self.speaks = False
