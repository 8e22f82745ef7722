"""A model's own files, read by truemesh and by transformers. A miniature's are written as truemesh reads them."""

import importlib.util
import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from truemesh.console import console
from truemesh.data.collate import collate
from truemesh.data.documents import Document
from truemesh.engine import RankEngine
from truemesh.errors import InputError, first_line
from truemesh.files import read_json_object
from truemesh.hf.adapter_reading import ADAPTER_CONFIG
from truemesh.models.fallback.float64 import in_float64
from truemesh.models.family import text_of
from truemesh.models.registry import family_of
from truemesh.models.source import ModelSource, find_model
from truemesh.parallel.options import Options
from truemesh.run.finding import TrainedSource, find_source, weights_of
from truemesh.run.recipe import ModelTable
from truemesh.spmd import Mesh
from truemesh.verifier import against_transformers
from truemesh.verifier.comparison import TOLERANCES
from truemesh.verifier.gaps import NotCovered
from truemesh.verifier.trials import Trial

# In float64, so many take about 3 GiB and a few seconds.
_MOST_PARAMETERS = 150_000_000
_TOKENS = 24
_LIMIT = TOLERANCES["float64"].limit


def fault_in_reading(source: ModelSource) -> str | None:
    """By the loss of one short text. Raises NotCovered."""
    with _or_not_covered(f"whether the files of {source.name} are read as transformers reads them"):
        ours, theirs = _losses(source)
    if math.isclose(ours, theirs, rel_tol=_LIMIT):
        return None
    return (
        f"The files of {source.name} are not read as transformers reads them. "
        f"A text has the loss {ours:.10g} here, and {theirs:.10g} there.{against_transformers.doubt_about_version()}"
    )


def fault_in_exported_adapter(trial: Trial) -> str | None:
    """Once the layout has run. truemesh may read an adapter just as wrongly as it writes it. Raises NotCovered."""
    folder = trial.folder / "layout" / "adapter"
    if not (folder.exists() and against_transformers.has_counterpart(trial.job.source)):
        return None
    with _or_not_covered("an exported adapter in peft"), console.capture():
        ours, theirs = _losses(find_source(ModelTable(name=str(folder))))
    if math.isclose(ours, theirs, rel_tol=_LIMIT):
        return None
    return f"With an exported adapter, a text has the loss {ours:.10g} here, and {theirs:.10g} in peft."


@contextmanager
def _or_not_covered(what: str) -> Iterator[None]:
    try:
        yield
    except (InputError, NotCovered) as error:
        raise NotCovered(f"{what}: {first_line(error).rstrip('.')}") from None


def _losses(source: ModelSource) -> tuple[float, float]:
    if isinstance(source, TrainedSource) and source.checkpoint:
        raise NotCovered("they are a run's")
    if not against_transformers.has_counterpart(source):
        raise NotCovered("they are those of a reward model, or of a model without a family")
    with console.capture():  # the run says what there is to say of them
        plain = find_source(ModelTable(name=str(source.folder)))
        base = _base_of(plain)
        assert base.folder
        if "quantization_config" in read_json_object(base.folder / "config.json"):
            raise NotCovered("they are quantised")
        if sum(map(math.prod, plain.build(Mesh()).shapes().values())) > _MOST_PARAMETERS:
            raise NotCovered(f"they have more than {_MOST_PARAMETERS // 10**6} million parameters")
        form = plain.image_format(None)
        text = np.setdiff1d(np.arange(text_of(plain.config)["vocab_size"]), [form.token] if form else [])
        document = Document(*np.random.default_rng(0).choice(text, (2, _TOKENS)))
        trained = np.intersect1d(text, _trained_tokens(plain))[: _TOKENS // 2]
        document.tokens[: len(trained)] = trained
        return _own_loss(plain, document), _loss_in_transformers(plain, base, document)


def _base_of(source: ModelSource) -> ModelSource:
    """Of an adapter. Any other model is its own."""
    if isinstance(source, TrainedSource) and source.adapter and source.adapter.base_name:
        return find_model(source.adapter.base_name)
    return source


def _trained_tokens(source: ModelSource) -> list[int]:
    """Of an adapter. Their rows of the embedding count only in a text that has them."""
    if not (isinstance(source, TrainedSource) and source.folder):
        return []
    ids = read_json_object(source.folder / ADAPTER_CONFIG).get("trainable_token_indices") or []
    return [*itertools.chain(*ids.values())] if isinstance(ids, dict) else ids


def _own_loss(source: ModelSource, document: Document) -> float:
    with in_float64():
        model = source.build(Mesh()).requires_grad_(False)
    pretrained = weights_of(source, model)
    assert pretrained
    engine = RankEngine(model, Mesh(), Options(dtype=torch.float64))
    pretrained.load_weights(engine.state.pieces_of_weights())
    against_transformers.drop_own_routing_biases(model, family_of(source.config))
    with in_float64():
        return engine.evaluate([collate([[document]], _TOKENS, Mesh(), source.image_format(None))]).loss / _TOKENS


def _loss_in_transformers(source: ModelSource, base: ModelSource, document: Document) -> float:
    folder = base.fetch_weights()
    assert folder and source.folder
    if base is not source and not importlib.util.find_spec("peft"):
        raise NotCovered("it takes peft to open an adapter, and that is not installed")
    try:
        with against_transformers.silently(), torch.no_grad():
            with in_float64():
                model, lacking = against_transformers.load(folder, has_images=bool(source.image_format(None)))
            if base is not source:
                model = _with_adapter(model, source.folder, text_of(source.config)["vocab_size"])
            with in_float64(), against_transformers.without_gpu_kernels(model):
                logits = model(input_ids=torch.from_numpy(document.tokens)[None], use_cache=False).logits[0]
    except Exception as error:  # it may be too old for the model, or want kernels that need a GPU
        raise NotCovered(f"it fails with {type(error).__name__}: {first_line(error)}") from None
    if lacking:
        raise NotCovered(f"it finds no {min(lacking)}")
    return float(F.cross_entropy(logits, torch.from_numpy(document.targets)))


def _with_adapter(model: Any, folder: Path, vocab_size: int) -> Any:
    import peft

    if vocab_size != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # An adapter of a multimodal model's language model alone has other names, and peft would go on without it.
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(model, folder, torch_device="cpu").eval()
