"""The weights that `export` and `generate` are given. Each function says whose they are."""

from dataclasses import replace
from pathlib import Path

import torch

from truemesh.checkpoint.places import Place, Url, place_of
from truemesh.checkpoint.reading import Checkpoint
from truemesh.console import note, warn
from truemesh.devices import default_device_type, fastest_dtype
from truemesh.errors import InputError
from truemesh.generation import check_room
from truemesh.hf.whole_weights import WholeWeights
from truemesh.models.custom import is_function_name
from truemesh.models.folders import is_adapter
from truemesh.models.scores import is_classifier
from truemesh.models.source import find_model
from truemesh.run.finding import checkpoint_in, is_trained, merged
from truemesh.run.reports.weights import of_adapter, of_checkpoint

# With the checkpoint that they come from, if any.
Found = tuple[WholeWeights, Checkpoint | None]


def any_weights(name: str, base_name: str | None) -> Found:
    """Of a model that can write text."""
    folder = place_of(name)
    if isinstance(folder, Url) or is_trained(name) or (folder.is_dir() and not (folder / "config.json").exists()):
        weights, checkpoint = whole_weights(folder, base_name)
    else:
        if not is_function_name(name):  # before the weights are downloaded
            device_type = default_device_type()
            check_room(find_model(name), device_type, getattr(torch, fastest_dtype(device_type)))
        weights, checkpoint = WholeWeights.named(name), None
        note(f"Using the pretrained weights of {name}")
    if is_classifier(weights.config):
        raise InputError(f"{name} is a reward model, which scores text and cannot write any. Name a language model.")
    return weights, checkpoint


def whole_weights(folder: Place, base_name: str | None) -> Found:
    """Of a run, a checkpoint or an adapter. `base_name` is for a base model that has moved."""
    if isinstance(folder, Path) and is_adapter(folder):
        weights = WholeWeights.of_adapter(folder, base_name)
        note(f"Using {of_adapter(folder, weights.base_name)}")
        return weights, None
    weights = merged(checkpoint := checkpoint_in(folder), base_name)
    note(f"Using {of_checkpoint(checkpoint, base_name)}")
    return replace(weights, base_name=checkpoint.base and (base_name or checkpoint.base)), checkpoint


def adapters_alone(folder: Place, base_name: str | None) -> Found:
    if isinstance(folder, Path) and is_adapter(folder):
        raise InputError(f"{folder} is an adapter already. Leave --adapter out to merge it.")
    checkpoint = checkpoint_in(folder)
    if checkpoint.base and is_trained(checkpoint.base):
        weights = merged(checkpoint)
        if not base_name:
            warn(
                f"peft cannot open the adapter's base model, {checkpoint.base}. Export that too, and name its export "
                "with --model."
            )
    else:
        weights = WholeWeights.saved(checkpoint)
    note(f"Using {of_checkpoint(checkpoint, base_name)}")
    return replace(weights, base_name=checkpoint.base and (base_name or checkpoint.base)), checkpoint
