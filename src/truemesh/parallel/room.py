"""Refusing at once what cannot fit in memory, by a lower bound from the parameters' shapes. `plan` has the estimate."""

import math

import psutil
import torch
from torch import nn

from truemesh import devices
from truemesh.errors import InputError
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model, reads_images


def weight_bytes(model: Model, frozen: torch.dtype, trained: torch.dtype, copies: int = 1) -> float:
    """Of a model on one device. A trained weight has so many `copies`, with its gradient and its optimizer's state."""
    total = 0.0
    for name, (declaration, _) in model.declared().items():
        size = copies * sum_dtype(trained).itemsize if model.get_parameter(name).requires_grad else frozen.itemsize
        total += math.prod(declaration.shape) * (0.5 if declaration.packing else size)
    return total


def features_of_a_token(model: Model, trains: bool, stages: int) -> float:
    """That a rank holds at once, whatever is recomputed: one block's projections, and in training each one's input."""
    declared = {model.get_parameter(name): entry.declaration for name, entry in model.declared().items()}

    def matrices(block: nn.Module) -> list[tuple[int, ...]]:
        return [declared[each].shape[-2:] for each in block.parameters() if each in declared and declared[each].matrix]

    blocks = [block for block in model.blocks if not reads_images(block) and matrices(block)]
    trained = [matrices(block) for block in blocks if trains and any(each.requires_grad for each in block.parameters())]
    forward = max((sum(shape) for block in blocks for shape in matrices(block)), default=0)
    backward = min((sum(shape[0] for shape in block) for block in trained), default=0)
    return max(forward, backward + sum(block[0][1] for block in trained) / stages)


def require_room(needs: dict[str, float], device_type: str, ranks: int, advice: str) -> None:
    """`needs` has a rank's bytes, by what they are for."""
    room = devices.memory_of_a_rank(device_type, ranks)
    if sum(needs.values()) > room + (psutil.swap_memory().total / ranks if device_type == "cpu" else 0):
        parts = " and ".join(f"{size_of(size)} for {purpose}" for purpose, size in needs.items() if size)
        who = "it needs" if ranks == 1 else f"each of its {ranks:,} ranks needs"
        has = "a GPU has" if device_type != "cpu" else "this machine allows" + " each" * (ranks > 1)
        raise InputError(f"This does not fit in memory: {who} at least {parts}, and {has} {size_of(room)}. {advice}")


def size_of(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**32 else f"{size / 2**20:,.1f} MiB"
