"""A token's *place* is `document * DOCUMENT_STRIDE + position`.

Kernels plan their work from the places, on the host. A batch leaves a copy there, so that layers need not wait
for the device. Places that are gathered over cp have no such copy.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

DOCUMENT_STRIDE = 1 << 24
_ROW_STRIDE = 1 << 48


class HostPlaces(NamedTuple):
    """Hashable, so that all layers share one plan."""

    values: bytes
    shape: tuple[int, ...]

    def flattened(self) -> np.ndarray:
        """In one run, in which no two rows have the same document."""
        rows = np.frombuffer(self.values, np.int64).reshape(self.shape)
        return (rows + np.arange(len(rows))[:, None] * _ROW_STRIDE).ravel()


# By the memory that the places have on the device.
_COPIES: weakref.WeakKeyDictionary[Any, HostPlaces] = weakref.WeakKeyDictionary()


def on_host(places: Tensor) -> HostPlaces:
    copy = _COPIES.get(places.untyped_storage())
    if copy is not None and copy.shape == places.shape and places.is_contiguous():
        return copy
    return HostPlaces(places.long().cpu().numpy().tobytes(), tuple(places.shape))


def leave_on_host(places: Tensor, sent: Tensor) -> None:
    """`sent` is a copy of `places` that has just gone to a device, where nothing changes it."""
    if sent.device != places.device and sent.is_contiguous():
        _COPIES[sent.untyped_storage()] = on_host(places)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device, which takes pinned memory."""
    return (tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor).to(device, non_blocking=True)


def is_first(places: Tensor) -> Tensor:
    """Whether each token starts its document."""
    return places % DOCUMENT_STRIDE == 0
