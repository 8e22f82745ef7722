"""What a model reads in one forward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from truemesh.kernels.tiles import DOCUMENT_STRIDE

NO_TARGET = -100
# The number of the document that a row's padding makes. No row has so many documents.
PADDING_DOCUMENT = DOCUMENT_STRIDE - 1


class Batch(NamedTuple):
    """Rows of packed documents. Every field is int64, [rows, tokens]."""

    tokens: Tensor
    # What each token should predict (already shifted), or NO_TARGET.
    targets: Tensor
    # Counted from the start of the token's document, for rotary embeddings.
    positions: Tensor
    # Document and position in one number, for attention. A row's padding is a document of its own.
    places: Tensor

    @property
    def is_padding(self) -> Tensor:
        return self.places >= PADDING_DOCUMENT * DOCUMENT_STRIDE

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(field.to(device, non_blocking=True) for field in self))
