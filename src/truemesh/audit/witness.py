"""The real trainer, with each stage of a step written down (on one device) or compared with that (on a layout)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from truemesh.console import warn
from truemesh.data.batch import Batch
from truemesh.layers.context import whole_rows
from truemesh.layers.model import Model
from truemesh.layers.parameter import normal
from truemesh.parallel.shard import Piece
from truemesh.spmd import Mesh
from truemesh.state.initialise import draw
from truemesh.train.recipe import Recipe
from truemesh.train.step import StepResult, Trainer

# In the order in which one causes the next.
STAGES = (
    "initial weights",
    "state after resuming",
    "rows",
    "loss",
    "gradient",
    "gradient norm",
    "buffer",
    "updated weights",
)
# The layout is saved and built again after each of these steps, and one device is not.
STOPS = (2, 3, 4)
# A tensor that is zero in theory holds only rounding noise, so errors are measured against at least this share of the
# largest value in its stage.
_FLOOR = 1e-3
_DROPOUTS = [name for name in dir(torch.nn.functional) if "dropout" in name and name[0] != "_"]


class Finding(NamedTuple):
    step: int
    stage: str
    name: str
    # The largest difference, as a share of the tensor's largest value.
    error: float
    rank: int


@dataclass
class Witness:
    """Files carry the single device's tensors, so no rank of the layout holds more than its own pieces."""

    folder: Path
    is_reference: bool
    rank: int
    findings: list[Finding] = field(default_factory=list)
    # What one device had. A pipeline rank has only part of that, and some rank must have each.
    expected: set[tuple[int, str, str]] = field(default_factory=set)

    def see(self, step: int, stage: str, pieces: Mapping[str, Piece]) -> None:
        path = self.folder / f"{step}-{STAGES.index(stage)}.safetensors"
        if self.is_reference:
            tensors = {
                name: piece.values.detach().to("cpu", torch.float64, copy=True).contiguous()
                for name, piece in pieces.items()
            }
            peaks = {name: float(t.abs().max()) if t.numel() else 0.0 for name, t in tensors.items()}
            floor = _FLOOR * max(peaks.values(), default=0)
            save_file(
                tensors,
                path,
                {"format": "pt"} | {f"scale/{name}": repr(max(peak, floor) or 1.0) for name, peak in peaks.items()},
            )
            return
        file = safe_open(path, framework="pt")
        stored, scales = set(file.keys()), file.metadata()
        self.expected |= {(step, stage, name) for name in stored}
        for name, piece in pieces.items():
            error = math.inf
            if name in stored:
                expected = file.get_slice(name)[piece.box] if piece.values.ndim and piece.values.numel() else None
                error = _difference(piece.values, file.get_tensor(name) if not piece.values.ndim else expected) / float(
                    scales[f"scale/{name}"]
                )
            self.findings.append(Finding(step, stage, name, error, self.rank))


def _difference(values: Tensor, expected: Tensor | None) -> float:
    if expected is None:  # this rank holds none of it
        return 0.0
    if values.shape != expected.shape:
        return math.inf
    return float((values.detach().cpu() - expected).abs().nan_to_num(math.inf, math.inf).max())


def _unchanged(x: Tensor, *args: object, **kwargs: object) -> Tensor:
    return x


class WitnessedTrainer(Trainer):
    def __init__(self, model: Model, mesh: Mesh, recipe: Recipe, witness: Witness, roughen: bool) -> None:
        super().__init__(model, mesh, recipe)
        self.witness, self.roughen = witness, roughen

    def step(self, number: int, batches: Sequence[Batch]) -> StepResult:
        see = self.witness.see
        if number == 1:
            see(number, "initial weights", self._weights() | self._buffers())
            if self.roughen:
                self._roughen()
        elif number - 1 in STOPS:
            see(number, "state after resuming", self.state.pieces())
        rows = {
            name: whole_rows(torch.cat([batch.by_token()[name] for batch in batches]), self.mesh.cp)[
                :, : self.recipe.data.seq_len
            ]
            for name in batches[0].by_token()
        }
        first = self.mesh.dp.rank * len(rows["tokens"])
        see(number, "rows", {name: Piece(t, (first, 0, 0)[: t.ndim], ()) for name, t in rows.items()})
        before = torch.get_rng_state()
        # No two layouts draw the same masks, so dropout is left to `check`.
        with mock.patch.dict(vars(torch.nn.functional), dict.fromkeys(_DROPOUTS, _unchanged)):
            result = super().step(number, batches)
        if number == 1 and self.witness.is_reference and not torch.equal(before, torch.get_rng_state()):
            warn("The model draws random numbers, which differ between layouts. Turn that off when small=True.")
        see(number, "loss", {name: Piece.whole(t) for name, t in {"loss": result.loss, **result.balance}.items()})
        see(number, "gradient norm", {"gradient norm": Piece.whole(result.grad_norm)})
        see(number, "buffer", self._buffers())
        see(number, "updated weights", self._weights())
        return result

    def update(self, number: int, loss: Tensor) -> Tensor:
        # Last parameter first, as the backward meets them.
        grads = {
            name: shard.piece(grad) for name, shard in reversed(self.shards.items()) if (grad := shard.grad) is not None
        }
        self.witness.see(number, "gradient", grads)
        return super().update(number, loss)

    def _weights(self) -> dict[str, Piece]:
        return {name: shard.piece(shard.tensor) for name, shard in self.shards.items()}

    def _buffers(self) -> dict[str, Piece]:
        return {name: Piece.whole(buffer) for name, buffer in self.model.named_buffers()}

    def _roughen(self) -> None:
        """Zero biases and unit norms hide bugs, such as a bias that is added on every rank."""
        for name, piece in self._weights().items():
            noise = piece._replace(values=torch.empty_like(piece.values))
            draw(noise, normal(min(0.2, piece.shape[-1] ** -0.5)), f"rough {name}", seed=0)
            piece.values.add_(noise.values)
