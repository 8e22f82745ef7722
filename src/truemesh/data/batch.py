"""What a model reads in one forward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

NO_TARGET = -100


class Batch(NamedTuple):
    """Rows of packed documents. Every field is int64, [rows, tokens]."""

    tokens: Tensor
    # What each token should predict (already shifted), or NO_TARGET.
    targets: Tensor
    # Counted from the start of the token's document, for rotary embeddings.
    positions: Tensor
    # Document and position in one number, for attention. A row's padding is a document of its own.
    places: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(field.to(device, non_blocking=True) for field in self))
