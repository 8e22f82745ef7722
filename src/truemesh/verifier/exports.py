"""What is read from a run's last checkpoint by one process, and what that should be."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from truemesh.checkpoint.reading import Checkpoint
from truemesh.console import console
from truemesh.engine import RankEngine
from truemesh.hf.export import export
from truemesh.hf.whole_weights import WholeWeights
from truemesh.layers.embedding import TOKEN_ROWS
from truemesh.layers.lora import Lora, adapted_by, is_adapter
from truemesh.layers.model import Model
from truemesh.layers.router import ROUTING_BIAS
from truemesh.models.custom import is_custom
from truemesh.models.family import text_of
from truemesh.models.registry import family_of
from truemesh.models.source import ModelSource
from truemesh.models.untrained import RECORD, record_of
from truemesh.models.weight_files import list_tensors
from truemesh.parallel.shard import Piece
from truemesh.run.finding import TrainedSource, find_source, merged, weights_of
from truemesh.run.recipe import ModelTable
from truemesh.spmd import Mesh
from truemesh.verifier.random_weights import read_from

# So that an export has several files.
_FILES = 3


def merged_weights(engine: RankEngine, lora: Lora | None) -> dict[str, Piece]:
    """Of an engine on one device."""
    own = {name: shard.piece(shard.tensor).values for name, shard in engine.shards.items()}
    weights = with_adapters_merged(own, lora) | engine.model.saved_buffers()
    return {name: Piece.whole(values) for name, values in weights.items()}


def with_adapters_merged(own: Mapping[str, Tensor], lora: Lora | None) -> dict[str, Tensor]:
    weights = {name: values.to(torch.float64, copy=True) for name, values in own.items() if not is_adapter(name)}
    for name, values in own.items():
        if lora and name.endswith(".lora_B"):
            down = own[name.removesuffix("B") + "A"]
            down = down.unsqueeze(1) if values.ndim > down.ndim else down  # the gate and the up projection share it
            weights[adapted_by(name, down.shape)] += lora.scale * values @ down
        elif lora and name.endswith(TOKEN_ROWS):
            weights[adapted_by(name, values.shape)][list(lora.tokens)] += values
    return weights


def whole_state(checkpoint: Checkpoint) -> dict[str, Piece]:
    reader = checkpoint.reader
    pieces = {key: Piece.whole(torch.zeros_like(each, device="cpu")) for key, each in reader.outlines().items()}
    reader.fill(pieces.items())
    return pieces


def bytes_of_a_file(source: ModelSource) -> int:
    return sum(map(math.prod, _plain(source).shapes().values())) * torch.float64.itemsize // _FILES


def exported_weights(
    checkpoint: Checkpoint, source: ModelSource, folder: Path, dtype: torch.dtype | None = None
) -> dict[str, Piece]:
    """As a run that starts from the export would have them."""
    with console.capture():  # what there is to say of the export is for `truemesh export` to say
        export(merged(checkpoint), folder, dtype, bytes_of_a_file(source))
    return weights_in(folder, source)


def faults_in_rounding(exact: Mapping[str, Piece], rounded: Mapping[str, Piece]) -> list[str]:
    """Of an export in bfloat16. Each weight is rounded once, and a routing bias stays in float32."""
    return [
        f"An export in bfloat16 loses more of {name} than one rounding does"
        for name, piece in exact.items()
        if not torch.allclose(
            rounded[name].values.double(), piece.values.double(), 2**-22 if name.endswith(ROUTING_BIAS) else 2**-7, 1e-9
        )
    ][:1]


def faults_in_copies(folder: Path, exact: Mapping[str, Piece]) -> list[str]:
    """Of the embedding and the head, which an export may have for multi-token prediction and nothing here reads."""
    if not (embedding := exact.get("model.embed_tokens.weight")):
        return []
    tables = {".embed_tokens.weight": embedding, ".shared_head.head.weight": exact.get("lm_head.weight", embedding)}
    return [
        f"The export's {key} is no copy of the model's own"
        for key, values in _tensors_in(folder).items()
        for ending, table in tables.items()
        if key.endswith(ending) and not torch.equal(values.double(), table.values)
    ][:1]


def fault_in_untrained(checkpoint: Checkpoint, source: ModelSource, folder: Path) -> str | None:
    """A miniature's export, with small stand-ins for what an export copies from the true `source`'s files."""
    if isinstance(source, TrainedSource) or source.mtp_depths or source.scores or not source.folder:
        return None
    if is_custom(source.config) or not (family := family_of(source.config)).untrained:
        return None
    keys = family.untrained(list_tensors(source.folder, lambda warning: None).keys())
    if not (stand_ins := {key: torch.full((2, 2), float(number)) for number, key in enumerate(keys)}):
        return None
    folder.mkdir()
    save_file(stand_ins, folder / "model.safetensors")
    with console.capture():
        whole, record = merged(checkpoint), record_of(str(folder), folder, family) if RECORD in source.files else {}
        export(replace(whole, files=whole.files | record), folder / "export", None, shard_bytes=1 << 30)
    found = _tensors_in(folder / "export")
    lost = [key for key, values in stand_ins.items() if key not in found or found[key].tolist() != values.tolist()]
    return f"An export does not have {lost[0]} as the files of {source.name} do." if lost else None


def weights_in(folder: Path, source: ModelSource) -> dict[str, Piece]:
    """Of a Hugging Face folder."""
    if is_custom(source.config):
        return {name: Piece.whole(each) for name, each in _tensors_in(folder).items()}
    return _loaded(read_from(folder, source), _plain(source))


def inherited_weights(checkpoint: Checkpoint, source: ModelSource) -> dict[str, Piece]:
    """As a run that names the checkpoint as its model would have them."""
    with console.capture():
        return _loaded(find_source(ModelTable(name=str(checkpoint.folder))), _plain(source))


def faults_in_growing(checkpoint: Checkpoint, source: ModelSource, exact: Mapping[str, Piece]) -> list[str]:
    """A run that names the checkpoint and adds a token has the `exact` rows, and then their mean."""
    grown = source.with_vocabulary(text_of(source.config)["vocab_size"] + 1)
    for name, piece in inherited_weights(checkpoint, grown).items():
        old = exact[name].values
        wanted = old if old.shape == piece.shape else torch.cat([old, old.mean(0, keepdim=True)])
        if not torch.allclose(piece.values, wanted, 1e-5, 1e-7):
            return [f"A later run with a new token does not start from this one's {name}"]
    return []


def adapted_weights(checkpoint: Checkpoint, source: ModelSource, folder: Path) -> dict[str, Piece]:
    """The base model's, with an export of the adapters alone merged in."""
    pieces = _zeros(replace(source, lora=None).build(Mesh()))
    with console.capture():
        export(WholeWeights.saved(checkpoint), folder, None, shard_bytes=1 << 30, adapter=True)
        adapted = WholeWeights.of_adapter(folder, source.name)
    # Such as a head that is no longer tied.
    pieces |= {
        name: Piece.whole(torch.zeros(each.shape)) for name, each in adapted.entries.items() if name not in pieces
    }
    adapted.fill((name, piece) for name, piece in pieces.items() if name in adapted.entries)
    return pieces


def _tensors_in(folder: Path) -> dict[str, Tensor]:
    return {key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


def _loaded(source: ModelSource, model: Model) -> dict[str, Piece]:
    with console.capture():
        pretrained = weights_of(source, model)
    assert pretrained
    pretrained.load_weights(pieces := _zeros(model))
    return pieces


def _plain(source: ModelSource) -> Model:
    return replace(source, lora=None, mxfp4=False).build(Mesh())


def _zeros(model: Model) -> dict[str, Piece]:
    return {name: Piece.whole(torch.zeros(shape, dtype=torch.float64)) for name, shape in model.shapes().items()}
