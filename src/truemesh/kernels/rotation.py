"""The cosines and sines of rotary embeddings."""

import torch
from torch import Tensor

from truemesh import _torch
from truemesh.devices import is_gpu


def cos_and_sin(angles: Tensor) -> tuple[Tensor, Tensor]:
    """For a GPU the compiler must not see into them, or it would work them out again for each head."""
    if torch.compiler.is_compiling() and is_gpu(angles.device) and not angles.requires_grad:
        return _cos_and_sin(angles)
    return angles.cos(), angles.sin()


@_torch.custom_op("truemesh::cos_and_sin", mutates_args=())
def _cos_and_sin(angles: Tensor) -> tuple[Tensor, Tensor]:
    return angles.cos().contiguous(), angles.sin().contiguous()


_cos_and_sin.register_fake(lambda angles: (angles.new_empty(angles.shape), angles.new_empty(angles.shape)))
