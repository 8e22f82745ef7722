"""Another tokenizer, or more tokens, with the ids in the model's other files that must agree with them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken

from truemesh.console import warn
from truemesh.data.tokenizer_files import (
    BYTE_END_OF_TEXT,
    VISION_TOKENS,
    VOCABULARY_FILES,
    byte_tokenizer_files,
    has_tokenizer,
    open_tokenizer,
    open_tokenizer_files,
    with_tokenizer,
)
from truemesh.errors import InputError
from truemesh.files import read_json_object
from truemesh.models.folders import find_folder

GENERATION_CONFIG = "generation_config.json"
# Generation settings that list tokens by their ids, beside those of the special tokens.
_LISTS_OF_IDS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "decoder_start_token_id",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "sequence_bias",
    "suppress_tokens",
)


class OtherTokenizer(NamedTuple):
    files: dict[str, bytes]
    # The config keys that must agree with it: for generation to stop, and for images to be found.
    special_tokens: dict[str, int | None]
    vision_tokens: dict[str, int]
    size: int
    # Those at which the model that it comes from stops.
    ends: Sequence[int] = ()


def other_tokenizer(name: str, vision: bool) -> OtherTokenizer:
    if name == "bytes":
        ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": BYTE_END_OF_TEXT}
        images = {key: BYTE_END_OF_TEXT + 1 + i for i, key in enumerate(VISION_TOKENS)}
        return OtherTokenizer(byte_tokenizer_files(vision), ids, images, BYTE_END_OF_TEXT + 1)
    source = find_folder(name)
    if not any((source / file).exists() for file in VOCABULARY_FILES):
        raise InputError(f"model.tokenizer is {name}, which has none of {', '.join(VOCABULARY_FILES)}.")
    opened = open_tokenizer(source)
    # The old pad_token_id would now name an ordinary token, and freeze its embedding.
    ids = {"bos_token_id": opened.bos_token_id, "pad_token_id": None, "eos_token_id": opened.eos_token_id}
    added = opened.get_added_vocab()
    images = {key: added[token] for key, token in VISION_TOKENS.items() if token in added}
    ends = _ends(read_json_object(source / GENERATION_CONFIG)) if (source / GENERATION_CONFIG).exists() else []
    # Saved anew, because the original files may lean on their own model's config.json to name their class.
    return OtherTokenizer(with_tokenizer({}, opened), ids, images, len(opened), ends)


def generation_files(own: Mapping[str, bytes], other: OtherTokenizer) -> dict[str, bytes]:
    """The model's own generation settings, in the ids of the other tokenizer."""
    if GENERATION_CONFIG not in own and not other.ends:
        return {}
    settings, opened = json.loads(own.get(GENERATION_CONFIG, b"{}")), open_tokenizer_files(other.files)
    try:
        old = open_tokenizer_files(own).get_vocab() if has_tokenizer(own) else {}
    except InputError:  # which may be why it is replaced
        old = {}
    new, old_ends = opened.get_vocab(), _ends(settings)
    keeps_ids = old and old.items() <= new.items()
    if not keeps_ids and (dropped := [key for key in _LISTS_OF_IDS if settings.pop(key, None) is not None]):
        warn(f"{GENERATION_CONFIG} loses {', '.join(dropped)}: model.tokenizer gives those ids to other tokens.")
    ends = [opened.eos_token_id, *other.ends, *(new.get(token) for token, at in old.items() if at in old_ends)]
    ends = [token for token in dict.fromkeys(ends) if token is not None]
    settings |= {
        "bos_token_id": opened.bos_token_id,
        "pad_token_id": opened.pad_token_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "_from_model_config": None,  # or transformers may make the settings anew from config.json
    }
    kept = {key: value for key, value in settings.items() if value is not None}
    return {GENERATION_CONFIG: json.dumps(kept, indent=2).encode()}


def with_new_tokens(files: dict[str, bytes], tokens: Sequence[str]) -> tuple[dict[str, bytes], int]:
    """Also the number of rows that the embedding then needs. A token that is there already keeps its id."""
    if not has_tokenizer(files):
        raise InputError("model.new_tokens is set, but the model has no tokenizer. Name one as model.tokenizer.")
    opened = open_tokenizer_files(files)
    if new := [token for token in dict.fromkeys(tokens) if token not in opened.get_added_vocab()]:
        opened.add_tokens([AddedToken(token, special=True, normalized=False) for token in new], special_tokens=True)
        files = with_tokenizer(files, opened)
    return files, max(opened.get_vocab().values()) + 1


def _ends(settings: Mapping[str, Any]) -> list[int]:
    given = settings.get("eos_token_id")
    return [token for token in (given if isinstance(given, list) else [given]) if type(token) is int]
