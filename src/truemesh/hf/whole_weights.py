"""A whole model's weights, read by one process: a named model's, a run's, or for LoRA the two merged."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truemesh.checkpoint.reading import Checkpoint
from truemesh.checkpoint.state import WEIGHTS, State
from truemesh.console import console
from truemesh.errors import InputError
from truemesh.files import file_digest
from truemesh.hf.adapted import Adapted
from truemesh.hf.adapter_reading import base_of, is_of_classifier
from truemesh.hf.pretrained import Pretrained, find_pretrained
from truemesh.kernels.four_bit import NF4
from truemesh.layers.embedding import TOKEN_ROWS
from truemesh.layers.lora import FACTORS, Lora, adapted_by, is_adapter
from truemesh.layers.mtp import is_mtp
from truemesh.layers.parameter import Declaration
from truemesh.models.custom import is_custom, is_function_name
from truemesh.models.family import Config, text_of
from truemesh.models.packing import has_mxfp4_experts
from truemesh.models.registry import family_of
from truemesh.models.scores import is_classifier
from truemesh.models.source import ModelSource, find_model
from truemesh.models.untrained import moved_to
from truemesh.parallel.packed import fill_rounded
from truemesh.parallel.shard import Piece
from truemesh.spmd import Mesh


@dataclass(frozen=True)
class WholeWeights:
    # All that an export holds beside the weights.
    files: dict[str, bytes]
    # The tensors that `read` fills pieces from, by the model's names. Here they have no memory.
    own: Mapping[str, Tensor]
    read: Callable[[list[tuple[str, Piece]]], None]
    lora: Lora | None = None
    # Of a LoRA run on a pretrained model: that model's name, and its weights once they are found.
    base_name: str | None = None
    base: Pretrained | None = None
    base_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # By which the base model is known again.
    base_fingerprint: str | None = None
    # The base model's weights that the run held in nf4.
    rounded: Mapping[str, Declaration] = field(default_factory=dict)
    # Whether the base model's experts are MXFP4.
    mxfp4: bool = False

    @classmethod
    def saved(cls, checkpoint: Checkpoint) -> "WholeWeights":
        reader = checkpoint.reader
        own = {key.removeprefix(WEIGHTS): each for key, each in reader.outlines().items() if key.startswith(WEIGHTS)}
        identity = checkpoint.identity["model"]
        lora = identity["lora"] and Lora(**identity["lora"])

        def read(pieces: list[tuple[str, Piece]]) -> None:
            reader.fill((WEIGHTS + name, piece) for name, piece in pieces)

        return cls(checkpoint.model_files(), own, read, lora, checkpoint.base, base_fingerprint=identity["weights"])

    @classmethod
    def merged(cls, checkpoint: Checkpoint, base_name: str | None) -> "WholeWeights":
        """With a LoRA run's base model. `base_name` is for one that has moved, which may hold untrained weights too."""
        saved = cls.saved(checkpoint)
        return replace(saved, files=moved_to(saved.files, base_name)).with_base(base_name)

    def with_base(self, base_name: str | None = None) -> "WholeWeights":
        if self.base or not self.base_name:
            return self
        try:
            with console.capture() if self.has_mtp else nullcontext():  # it would say that the base's heads are copied
                source, base = _find(name := base_name or self.base_name, self.config)
            if base.by_every_byte(file_digest).fingerprint != self.base_fingerprint:
                raise InputError(f"{name} does not have the weights that the run started from.")
        except InputError as error:
            raise InputError(
                f"{error} The checkpoint holds only LoRA adapters: say where their base model is with --model NAME."
            ) from None
        return self.on_base(base, source)

    def on_base(self, base: Pretrained | None, source: ModelSource) -> "WholeWeights":
        """`base` has the weights of `source`. Those that the run held in nf4 are rounded as it rounded them."""
        model = source.build(Mesh())
        packed = source.packed_declarations(model, nf4=True) if self.lora and self.lora.nf4 else {}
        rounded = {name: each for name, each in packed.items() if each.packing and each.packing.format == NF4}
        return replace(self, base=base, base_shapes=model.shapes(), rounded=rounded, mxfp4=source.mxfp4)

    @classmethod
    def named(cls, name: str) -> "WholeWeights":
        """Those of a Hugging Face folder or of a model on the hub."""
        source, pretrained = _find(name)
        return cls(source.files, {}, lambda pieces: None).on_base(pretrained, source)

    @classmethod
    def of_adapter(cls, folder: Path, base_name: str | None = None) -> "WholeWeights":
        """A peft adapter, merged into the model that it names, or into `base_name`. The result can be pickled."""
        name = base_name or base_of(folder)
        try:
            source, pretrained = _find(name, scores=is_of_classifier(folder))
        except InputError as error:
            raise InputError(f"{folder} is an adapter, whose base model does not open: {error}") from None
        adapted = Adapted(folder, source, pretrained)
        own = {key: torch.empty(shape, dtype=adapted.dtype, device="meta") for key, shape in adapted.shapes.items()}
        return cls(adapted.files, own, adapted.read, base_name=name)

    @property
    def has_mtp(self) -> bool:
        return any(map(is_mtp, self.own)) and not is_custom(self.config) and bool(family_of(self.config).mtp)

    def without_mtp(self) -> "WholeWeights":
        """For transformers and peft, whose models have no such layers."""
        own = {name: entry for name, entry in self.own.items() if not is_mtp(name)}
        return replace(self, own=own) if self.has_mtp else self

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return json.loads(self.files["config.json"])

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        dtypes = {entry.dtype for entry in self.own.values() if entry.dtype.is_floating_point}
        return functools.reduce(torch.promote_types, dtypes or {torch.float32})

    @functools.cached_property
    def entries(self) -> dict[str, Tensor]:
        """Of the model with its adapters merged."""
        names = self.base.locations if self.base else ()
        of_base = {name: torch.empty(self.base_shapes[name], dtype=self.dtype, device="meta") for name in names}
        return {name: entry for name, entry in sorted({**of_base, **self.own}.items()) if not is_adapter(name)}

    @functools.cached_property
    def factors(self) -> dict[str, list[Tensor]]:
        """A and B of each adapted weight."""
        downs, ups = map(self._beside_weights, FACTORS)
        return {name: [down, ups[name]] for name, down in downs.items()}

    @functools.cached_property
    def added_rows(self) -> dict[str, Tensor]:
        """Of the embedding and the head: what is added to the rows of the trained tokens."""
        return self._beside_weights(TOKEN_ROWS)

    def fill(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        pieces, adapted = list(pieces), self.factors.keys() | self.added_rows.keys()
        self._fill_unmerged([(name, piece) for name, piece in pieces if name not in adapted])
        for name, piece in pieces:
            if name in adapted:
                for at in itertools.product(*(range(span.start, span.stop) for span in piece.box[:-2])):
                    piece.copy_from(self._merged_matrix(name, piece.shape, at))

    def fill_apart(self, state: State) -> None:
        """Of a model that has the run's adapters beside its weights, some of which are packed."""
        self._fill_unmerged([*state.pieces_of_weights().items()])
        of_base = self.base and self.base.reader_of_slabs()
        for name, shard in state.packed.items():
            shard.load(name, of_base if of_base and name not in self.own else lambda own: self.read([*own.items()]))

    def _merged_matrix(self, name: str, shape: tuple[int, ...], at: tuple[int, ...]) -> Piece:
        """A weight, or the one `at` a place in a stack of experts. Added in the run's precision, and rounded once."""
        assert self.lora
        weight = torch.empty(shape[-2:], dtype=self.dtype)
        self._fill_unmerged([(name, matrix := Piece(weight[(None,) * len(at)], (*at, 0, 0), shape))])
        if name in self.factors:
            down, up = self.factors[name]
            weight.addmm_(up[at], down[at[:1]], alpha=self.lora.scale)
        else:
            weight[list(self.lora.tokens)] += self.added_rows[name]
        return matrix

    def _beside_weights(self, attribute: str) -> dict[str, Tensor]:
        """The values of this parameter of each layer that has it, by the name of the layer's weight."""
        names = sorted(name for name in self.own if name.endswith(f".{attribute}"))
        held = {name: torch.empty(self.own[name].shape, dtype=self.own[name].dtype) for name in names}
        self._fill_unmerged([(name, Piece.whole(tensor)) for name, tensor in held.items()])
        return {adapted_by(name, tensor.shape): tensor for name, tensor in held.items()}

    def _fill_unmerged(self, pieces: list[tuple[str, Piece]]) -> None:
        for name, piece in pieces:
            if self.base and name not in self.own:
                if name in self.rounded:
                    fill_rounded(name, self.rounded[name], piece, self.base.reader_of_slabs())
                else:
                    self.base.load_weights({name: piece})
        if own := [(name, piece) for name, piece in pieces if name in self.own]:
            self.read(own)


def as_base_of(source: ModelSource, trained: Config | None = None) -> ModelSource:
    """With the tokens and the kind of head that a model has which was trained from it, or else its own."""
    source = source.with_vocabulary(text_of(trained or source.config)["vocab_size"])
    return source.with_scores() if is_classifier(trained or source.config) else source


def _find(name: str, trained: Config | None = None, scores: bool = False) -> tuple[ModelSource, Pretrained]:
    if is_function_name(name):  # the name may come from a file, which does not get to choose code to run
        raise InputError(f"{name} is no folder.")
    source = find_model(name)
    source = as_base_of(source.with_scores() if scores else source, trained)
    if not (folder := source.fetch_weights()):
        raise InputError(f"{name} has no weights.")
    source = replace(source, mxfp4=source.mxfp4 and has_mxfp4_experts(folder))  # now that the weights are here
    return source, find_pretrained(folder, source.build(Mesh()), source.config)
