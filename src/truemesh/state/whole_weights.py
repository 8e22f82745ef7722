"""A whole model's weights, read by one process: a checkpoint's, a named model's, or for LoRA the two merged."""

import functools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truemesh.errors import InputError
from truemesh.files import file_digest
from truemesh.layers.lora import FACTORS, Lora, is_adapter
from truemesh.models.custom import is_function_name
from truemesh.models.source import find_model
from truemesh.parallel.shard import Piece
from truemesh.spmd import Mesh
from truemesh.state.checkpoint import Checkpoint
from truemesh.state.contents import WEIGHTS
from truemesh.state.pieces import PieceReader
from truemesh.state.pretrained import find_pretrained


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class SavedWeights:
    """The tensors that are in the checkpoint itself, by the model's names."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.files = checkpoint, checkpoint.model_files()
        self.config = json.loads(self.files["config.json"])
        self.lora = (settings := checkpoint.identity["model"]["lora"]) and Lora(**settings)
        self._reader = PieceReader(str(checkpoint.folder))
        metadata: dict[str, Any] = self._reader.read_metadata().state_dict_metadata
        self.entries = {
            key.removeprefix(WEIGHTS): Entry(tuple(entry.size), entry.properties.dtype)
            for key, entry in sorted(metadata.items())
            if key.startswith(WEIGHTS)
        }
        dtypes = {entry.dtype for entry in self.entries.values() if entry.dtype.is_floating_point}
        self.dtype = functools.reduce(torch.promote_types, dtypes)

    def fill(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        self._reader.fill((WEIGHTS + name, piece) for name, piece in pieces)

    def factors(self) -> dict[str, list[Tensor]]:
        """A and B of each adapted weight."""
        held = {
            name: torch.empty(each.shape, dtype=each.dtype) for name, each in self.entries.items() if is_adapter(name)
        }
        self._reader.fill((WEIGHTS + name, Piece.whole(tensor)) for name, tensor in held.items())
        layers = dict.fromkeys(name.rpartition(".")[0] for name in held)
        return {f"{layer}.weight": [held[f"{layer}.{factor}"] for factor in FACTORS] for layer in layers}


class NamedWeights:
    """Those of a Hugging Face folder or of a model on the hub."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        if is_function_name(name):  # the name may come from a checkpoint, which does not get to choose code to run
            raise InputError(f"{name} is no folder.")
        source = find_model(name)
        if not (folder := source.fetch_weights()):
            raise InputError(f"{name} has no weights.")
        self.config, self.files, model = source.config, source.files, source.build(Mesh())
        self.pretrained = find_pretrained(folder, model, source.config)
        shapes = model.shapes()
        self.entries = {name: Entry(shapes[name], dtype) for name in self.pretrained.locations}

    def fill(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        for name, piece in pieces:
            self.pretrained.load_weights({name: piece})


class MergedWeights(SavedWeights):
    """A whole model, with no adapters. `base` names a LoRA run's base model, if that has moved."""

    def __init__(self, checkpoint: Checkpoint, base: str | None = None) -> None:
        super().__init__(checkpoint)
        self._factors = self.factors() if self.lora else {}
        self._own = {name: entry for name, entry in self.entries.items() if not is_adapter(name)}
        self._base = self._find_base(base or checkpoint.base) if checkpoint.base else None
        self.entries = dict(sorted(((self._base.entries if self._base else {}) | self._own).items()))

    def fill(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        pieces = list(pieces)
        self._fill_unmerged([(name, piece) for name, piece in pieces if name not in self._factors])
        for name, piece in pieces:
            if name in self._factors:
                # Added in the checkpoint's precision, and rounded once.
                (down, up), weight = self._factors[name], torch.empty(piece.shape, dtype=self.dtype)
                self._fill_unmerged([(name, Piece.whole(weight))])
                piece.values.copy_(weight.addmm_(up, down, alpha=self.lora.alpha / self.lora.rank)[piece.box])

    def _fill_unmerged(self, pieces: list[tuple[str, Piece]]) -> None:
        if self._base:
            self._base.fill((name, piece) for name, piece in pieces if name not in self._own)
        super().fill((name, piece) for name, piece in pieces if name in self._own)

    def _find_base(self, name: str) -> NamedWeights:
        try:
            base = NamedWeights(name, self.dtype)
            if base.pretrained.by_every_byte(file_digest).fingerprint != self.checkpoint.identity["model"]["weights"]:
                raise InputError(f"{name} does not have the weights that the run started from.")
        except InputError as error:
            raise InputError(
                f"{error} The checkpoint holds only LoRA adapters: say where their base model is with --model NAME."
            ) from None
        return base
