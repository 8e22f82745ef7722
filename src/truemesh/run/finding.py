"""From a model's name to its source and its weights. The name may also be a run's, a checkpoint's or an adapter's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from truemesh.checkpoint.places import Place, Url
from truemesh.checkpoint.reading import MANIFEST, Checkpoint, newest_checkpoint, open_checkpoint
from truemesh.console import console
from truemesh.data.tokenizer_files import TOKENIZER_FILES
from truemesh.errors import InputError
from truemesh.files import file_digest, read_files, user_path
from truemesh.hf.mtp import with_mtp_from
from truemesh.hf.pretrained import Pretrained, find_pretrained
from truemesh.hf.trained import Trained
from truemesh.hf.untrained import folder_of_heads, with_earlier_heads
from truemesh.hf.whole_weights import WholeWeights, as_base_of
from truemesh.layers.model import Model
from truemesh.models.custom import is_custom
from truemesh.models.folders import is_adapter, is_checkpoint, is_run
from truemesh.models.source import ModelSource, find_model
from truemesh.models.untrained import RECORD, moved_to, record_of_checkpoint
from truemesh.run.recipe import ModelTable
from truemesh.spmd import Mesh


@dataclass(frozen=True, kw_only=True)
class TrainedSource(ModelSource):
    """Its `folder` is a checkpoint's or an adapter's."""

    # Exactly one of these is given.
    checkpoint: Checkpoint | None
    adapter: WholeWeights | None


def is_trained(name: str | Path) -> bool:
    path = user_path(name)
    return is_adapter(path) or ((is_run(path) or is_checkpoint(path)) and not (path / "config.json").exists())


def find_source(table: ModelTable) -> ModelSource:
    def find(given: tuple[Path, dict[str, bytes]] | None = None) -> ModelSource:
        with _of_files(table.tokenizer) as tokenizer, _of_files(table.chat_template) as template:
            return find_model(table.name, tokenizer, template, table.new_tokens, table.pretrained, given)

    if not is_trained(table.name):
        return find()
    path = user_path(table.name).resolve()
    checkpoint, adapter = (None, WholeWeights.of_adapter(path)) if is_adapter(path) else (checkpoint_in(path), None)
    weights = WholeWeights.saved(checkpoint) if checkpoint else adapter
    assert weights
    if is_custom(weights.config):
        raise InputError(
            f"{table.name} is a run of a model of your own, and a checkpoint does not get to choose code to run. "
            "Name the model's function as model.name, and the run as --out."
        )
    folder, files = Path(str(checkpoint.folder)) if checkpoint else path, weights.files
    if weights.has_mtp:
        files = files | record_of_checkpoint(table.name, folder, file_digest(folder / MANIFEST))
    source = find((folder, files))
    return TrainedSource(**vars(source), checkpoint=checkpoint, adapter=adapter)


def weights_of(source: ModelSource, model: Model) -> Pretrained | None:
    """None if the model has none."""
    pretrained = _weights_of(source, model)
    if not (pretrained and source.mtp_depths) or (isinstance(pretrained, Trained) and pretrained.whole.has_mtp):
        return pretrained
    folder = folder_of_heads(source.config, source.files) if isinstance(pretrained, Trained) else source.fetch_weights()
    return with_mtp_from(folder, pretrained, model, source.config) if folder else pretrained


def _weights_of(source: ModelSource, model: Model) -> Pretrained | None:
    if not (isinstance(source, TrainedSource) and source.folder):
        folder = source.fetch_weights()
        return find_pretrained(folder, model, source.config) if folder else None
    if source.checkpoint:
        try:
            whole = merged(source.checkpoint)
        except InputError as error:
            raise InputError(f"{error} That is a flag of `truemesh export`, whose folder you can then name.") from None
        whole = with_earlier_heads(whole) if source.mtp_depths else whole
        return Trained.of(whole, [source.folder / MANIFEST], whole.base, model)
    assert source.adapter and source.adapter.base_name
    with console.capture():  # what there is to say of the base model was said when the adapter was opened
        base = WholeWeights.named(source.adapter.base_name).base
    return Trained.of(source.adapter, sorted(source.folder.glob("adapter_*.*")), base, model)


def merged(checkpoint: Checkpoint, base_name: str | None = None) -> WholeWeights:
    """As `WholeWeights.merged`, and also of a LoRA run that started from another run or from an adapter."""
    if base_name and checkpoint.base and is_trained(checkpoint.base) and not is_trained(base_name):
        whole = merged(checkpoint)  # the name is then that of the model with the untrained weights
        return replace(whole, files=moved_to(whole.files, base_name))
    if not (checkpoint.base and is_trained(name := base_name or checkpoint.base)):
        return WholeWeights.merged(checkpoint, base_name)
    saved = WholeWeights.saved(checkpoint)
    source = as_base_of(find_source(ModelTable(name=name)), saved.config)
    base = weights_of(source, source.build(Mesh()))
    if not base or base.by_every_byte(file_digest).fingerprint != checkpoint.identity["model"]["weights"]:
        raise InputError(
            f"{name} does not have the weights that the run started from. "
            "The checkpoint holds only LoRA adapters: say where their base model is with --model NAME."
        )
    files = saved.files | {key: source.files[key] for key in source.files.keys() & {RECORD}}
    return replace(saved, files=files).on_base(base, source)


def checkpoint_in(folder: Place) -> Checkpoint:
    """The newest sound one of a run's folder or copy, or the one whose folder it is."""
    if (folder / MANIFEST).exists() if isinstance(folder, Url) else is_checkpoint(folder):
        return open_checkpoint(folder)
    parent = folder / "checkpoints"
    if not (newest := newest_checkpoint(None, parent) if isinstance(parent, Url) else newest_checkpoint(parent)):
        raise InputError(f"{folder} holds no checkpoint. Name the --out folder of a run that has saved one.")
    return newest


@contextmanager
def _of_files(name: str) -> Iterator[str]:
    """A run keeps its tokenizer and its template in its checkpoints. That one is not deleted meanwhile."""
    folder = user_path(name)
    is_saved = name and is_trained(name) and not is_adapter(folder) and not read_files(folder, TOKENIZER_FILES)
    checkpoint = checkpoint_in(folder) if is_saved else None
    yield str(checkpoint.folder / "model") if checkpoint else name
