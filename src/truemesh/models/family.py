"""What a model family gives: its assembly and its presets."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from truemesh.data.tokenizer_files import BYTE_END_OF_TEXT
from truemesh.layers.model import Model
from truemesh.layers.rope import SCALINGS
from truemesh.models.fit import Fit
from truemesh.models.forms import Form, Shape, as_it_is
from truemesh.models.mtp import Mtp
from truemesh.spmd import Mesh

# A config.json, as transformers reads it: every default filled in, and RoPE under `rope_parameters`.
Config = Mapping[str, Any]
# A key of ours in the config of a model that runs as transformers wrote it. Checkpoints keep it, since their tensors
# would not fit a family that is added later. Exports do not.
FALLBACK = "truemesh_fallback"


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    build: Callable[[Config, Mesh], Model]
    presets: Mapping[str, Config]
    # Each form in which a tensor is read. The first is the one that is exported.
    forms: Callable[[str, Shape, Config], list[Form]] = as_it_is
    # Derives in place what transformers derives, and raises ValueError for what makes no model.
    settle: Callable[[dict[str, Any]], None] = lambda config: None
    # Keys that `build` does not read, each with the values that it computes. Others are refused. () allows any.
    assumed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # The family's own sizes in a miniature of the config.
    shrink: Callable[[Config, Fit], Config] = lambda config, fit: {}
    # Whether transformers' model of the family has a routing bias.
    has_routing_bias: bool = False
    is_in_transformers_4: bool = True
    # Of a multimodal model: the family of its `text_config`.
    text: "Family | None" = None
    rope_types: tuple[str, ...] = tuple(SCALINGS)
    # Whether `rope_parameters` has a table for each of the `layer_types`.
    has_rope_by_layer_type: bool = False
    # Of the keys in a folder, those that the model has no use for and that an export keeps as they are.
    untrained: Callable[[Collection[str]], list[str]] | None = None
    # Its layers for multi-token prediction, which `model.mtp_weight` adds to what `build` gives.
    mtp: Mtp | None = None
    # How the names of the embedding and of the head end.
    token_tables: tuple[str, str] = ("embed_tokens", "lm_head")


def parse_config(text: str) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return json.loads(text, object_hook=lambda table: float(table["__float__"]) if "__float__" in table else table)


def text_of(config: Config) -> Config:
    """The language model's keys."""
    return config.get("text_config") or config


def is_fallback(config: Config) -> bool:
    return FALLBACK in config


def with_room_for(text: Config, tokens: int) -> dict[str, int]:
    """The keys that give the rows of the tables that cover the whole vocabulary, each with at least so many."""
    keys = [key for key in ("vocab_size", "vocab_size_per_layer_input") if (text.get(key) or 0) >= text["vocab_size"]]
    return {key: max(text[key], tokens) for key in keys}


def has_tower(config: Config) -> bool:
    """Whether truemesh runs one. It prepares images only for those that merge patches, as Qwen2-VL's does."""
    return "spatial_merge_size" in (config.get("vision_config") or ()) and not is_fallback(config)


def sizes(layers: int, width: int, hidden: int, heads: int, kv_heads: int, tied: bool = False) -> dict[str, Any]:
    """The keys in which the presets of one family differ."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
    }


def plain_rope(theta: float, **settings: Any) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": theta, **settings}


def require_positive(config: Config, *keys: str) -> None:
    for key in keys:
        if type(config[key]) is not int or config[key] < 1:
            raise ValueError(f"{key} must be a positive whole number, not {config[key]}")


def require_above_zero(config: Config, *keys: str) -> None:
    for key in keys:
        if type(config[key]) not in (int, float) or not 0 < config[key] < math.inf:
            raise ValueError(f"{key} must be a positive number, not {config[key]}")


def settle_window(config: dict[str, Any]) -> None:
    """Of a family with one window for all layers, or none."""
    if config["sliding_window"] is not None:
        require_positive(config, "sliding_window")


def drop_published_code(config: dict[str, Any], name: str) -> None:
    """Published folders may name their own copy of the model, in whose place transformers runs its built-in one."""
    if (code := config.pop("auto_map", None)) and name not in str(code):
        raise ValueError("auto_map names custom code, which is not supported")


def require_at_most(config: Config, key: str, limit: int, what: str) -> None:
    require_positive(config, key)
    if config[key] > limit:
        raise ValueError(f"{key} is {config[key]}, but there are only {limit} {what}")


# Sized for the byte tokenizer and a laptop.
_BYTES = {"vocab_size": BYTE_END_OF_TEXT + 1, "max_position_embeddings": 2048}
TINY = {**_BYTES, **sizes(4, 128, 384, 4, 2), "head_dim": 32}
SMALL = {**_BYTES, **sizes(8, 512, 1536, 8, 4), "head_dim": 64}
# For a family whose default ids are past the end of that vocabulary.
BYTE_IDS = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": BYTE_END_OF_TEXT}
