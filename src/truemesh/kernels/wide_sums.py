"""torch's own norms and embeddings on a CPU, whose kernels sum a weight's gradient over the tokens in bfloat16."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from truemesh.kernels.norm import layer_norm


def widen_sums(model: nn.Module) -> None:
    """To float32, in subclasses too."""
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.Embedding):
            vars(module)["forward"] = partial(_widened, module.forward)


def _widened(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # inductor makes its own kernels, which sum in float32
        return forward(*args, **kwargs)
    with _Widening():
        return forward(*args, **kwargs)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.layer_norm:
            return layer_norm(*args, **kwargs)
        # max_norm changes the weight in place, which a copy would lose.
        if function is F.embedding and kwargs.get("max_norm") is None:
            ids, weight = args
            if weight.is_cpu and weight.dtype == torch.bfloat16 and weight.requires_grad and torch.is_grad_enabled():
                return function(ids, weight.float(), **kwargs).to(weight.dtype)
        return function(*args, **kwargs)
