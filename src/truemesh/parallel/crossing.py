"""What one pipeline stage hands to the next: any nesting of tensors, sent as one."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truemesh import _torch
from truemesh.errors import RunError


@dataclass(frozen=True, repr=False)
class TensorSpec:
    shape: torch.Size
    dtype: torch.dtype

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True)
class Crossing:
    # The value, with a TensorSpec for each of its tensors.
    outline: Any

    @classmethod
    def of(cls, value: Any) -> "Crossing":
        leaves, rebuild = _torch.flatten_tree(value)
        return cls(rebuild([TensorSpec(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]))

    @functools.cached_property
    def specs(self) -> list[TensorSpec]:
        return [leaf for leaf in _torch.flatten_tree(self.outline)[0] if isinstance(leaf, TensorSpec)]

    @property
    def message(self) -> TensorSpec:
        """In a dtype that holds every tensor exactly. One message has one gradient, whichever of its parts is used."""
        dtypes = [torch.float64 if _is_integer(spec.dtype) else spec.dtype for spec in self.specs]
        size = sum(spec.shape.numel() for spec in self.specs)
        return TensorSpec(torch.Size([size]), functools.reduce(torch.promote_types, dtypes))

    def empty_message(self, device: torch.device) -> Tensor:
        return torch.empty(self.message.shape, dtype=self.message.dtype, device=device)

    def pack(self, value: Any) -> Tensor:
        """Always a tensor of its own: a split backward detaches it in place."""
        if (found := Crossing.of(value)) != self:
            raise RunError(
                f"A pipeline stage hands on {found.outline}, and the next expects {self.outline}. "
                "What crosses stages may depend on the micro-batch's shape, and on nothing else."
            )
        leaves = _torch.flatten_tree(value)[0]
        return torch.cat([x.flatten().to(self.message.dtype) for x in leaves if isinstance(x, Tensor)])

    def unpack(self, message: Tensor) -> Any:
        """Copies, since a unit may change its input in place."""
        parts = iter(message.split([spec.shape.numel() for spec in self.specs]) if self.specs[1:] else [message])
        leaves, rebuild = _torch.flatten_tree(self.outline)
        return rebuild(
            [next(parts).view(x.shape).to(x.dtype, copy=True) if isinstance(x, TensorSpec) else x for x in leaves]
        )


def _is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool
