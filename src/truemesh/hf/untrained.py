"""Finding a model's untrained weights again, for its export."""

import json
from collections.abc import Mapping
from pathlib import Path

from truemesh.console import warn
from truemesh.errors import InputError
from truemesh.hf.tensors import Stored, stored_tensors
from truemesh.models.custom import is_custom
from truemesh.models.family import Config, Family, has_tower, text_of
from truemesh.models.folders import find_folder
from truemesh.models.registry import family_of
from truemesh.models.untrained import RECORD, digest_of
from truemesh.models.weight_files import fetch_weights, is_by_token, list_tensors


def untrained_tensors(config: Config, files: Mapping[str, bytes]) -> dict[str, Stored]:
    """By their keys. A model runs without its prediction heads, but it does not open whole without its tower."""
    if is_custom(config) or not (family := family_of(config)).untrained:
        return {}
    needs_them = family.text and not has_tower(config)
    if RECORD not in files:
        if needs_them:
            warn("The run began without a vision tower's weights, so the export has none, and cannot read images.")
        return {}
    record = json.loads(files[RECORD])
    try:
        stored = stored_tensors(_folder(record, family))
    except InputError as error:
        what = "its vision tower" if needs_them else "its heads for multi-token prediction"
        advice = "Say where the model that the run began with is, with --model NAME."
        if needs_them or not record["folder"]:
            raise InputError(f"{error} The export takes {what} from there. {advice}") from None
        warn(f"{error} So the export lacks {what}. {advice}")
        return {}
    found, rows = {key: stored[key] for key in family.untrained(stored.keys())}, text_of(config)["vocab_size"]
    if stale := [key for key, tensor in found.items() if is_by_token(key) and tensor.shape[0] < rows]:
        warn(f"{stale[0]} is copied as it was, so it has no rows for the new tokens.")
    return found


def _folder(record: Mapping[str, str | None], family: Family) -> Path:
    name = str(record["folder"] or record["model"])
    folder = Path(name) if record["folder"] else fetch_weights(name, find_folder(name))
    if not folder or not (tensors := list_tensors(folder, lambda warning: None)):
        raise InputError(f"{name} is gone, or has no weights.")
    if record["digest"] and record["digest"] != digest_of(tensors, family):
        raise InputError(f"{name} does not have the weights that the run started from.")
    return folder
