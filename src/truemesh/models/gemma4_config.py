"""Gemma 4's config: what is derived from it, which values make no model, and its miniature."""

import json
from typing import Any

from truemesh.console import warn
from truemesh.models.decoder import layer_config
from truemesh.models.family import Config, require_at_most, require_positive
from truemesh.models.fit import Fit
from truemesh.models.gemma3 import settle_activation_and_softcap

PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
# The sizes that a type of layer may have for itself, each with its published name for the layers with full attention.
_OWN_SIZES = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


def layers_with_kv(config: Config) -> int:
    """How many of the first layers make keys and values."""
    return config["num_hidden_layers"] - config["num_kv_shared_layers"]


def settle(config: dict[str, Any]) -> None:
    settle_activation_and_softcap(config)
    require_positive(config, "num_hidden_layers", "num_attention_heads", "sliding_window")
    if config["enable_moe_block"]:
        require_positive(config, "num_experts", "moe_intermediate_size")
        require_at_most(config, "top_k_experts", config["num_experts"], "experts")
    if config["hidden_size_per_layer_input"]:
        require_positive(config, "hidden_size_per_layer_input")
        if config["vocab_size_per_layer_input"] < config["vocab_size"]:
            raise ValueError("vocab_size_per_layer_input is below vocab_size, so some tokens have no per-layer inputs")
    kinds, with_kv = config["layer_types"], layers_with_kv(config)
    if not 0 < with_kv <= len(kinds) or {*kinds[:with_kv]} != {*kinds}:
        raise ValueError(
            f"num_kv_shared_layers is {config['num_kv_shared_layers']}, but it must be zero or more, and leave a layer "
            "of each of the layer_types to make keys and values"
        )
    _settle_own_sizes(config)
    _check_rope(config)


def _settle_own_sizes(config: dict[str, Any]) -> None:
    """The published spelling names those of the layers with full attention. Newer transformers list each layer's."""
    kinds = config["layer_types"]
    if "per_layer_config" not in config:
        sizes = _of_published_spelling(config)
        config["per_layer_config"] = {str(i): sizes for i, kind in enumerate(kinds) if kind == "full_attention"}
    for keys in config["per_layer_config"].values():
        if others := keys.keys() - _OWN_SIZES.keys():
            raise ValueError(f"per_layer_config sets {min(others)}, and only {' and '.join(_OWN_SIZES)} are supported")
    of_kinds: dict[str, dict[str, Any]] = {}
    for index, kind in enumerate(kinds):
        own = {key: layer_config(config, index)[key] for key in _OWN_SIZES}
        if of_kinds.setdefault(kind, own) != own:
            raise ValueError(f"per_layer_config must give all layers with {kind} the same sizes")
    for kind, own in of_kinds.items():
        is_whole = all(type(size) is int and size > 0 for size in own.values())
        if not is_whole or own["head_dim"] % 2 or config["num_attention_heads"] % own["num_key_value_heads"]:
            raise ValueError(
                f"the layers with {kind} have {json.dumps(own)}, but need an even head_dim (or global_head_dim), and "
                "num_key_value_heads (or num_global_key_value_heads) that divide num_attention_heads"
            )
    # An export has both spellings.
    full = of_kinds["full_attention"]
    config |= {published: full[key] for key, published in _OWN_SIZES.items()}
    if not config["attention_k_eq_v"]:
        config["num_global_key_value_heads"] = None


def _of_published_spelling(config: Config) -> dict[str, Any]:
    kv_heads = config["attention_k_eq_v"] and config.get("num_global_key_value_heads")
    return {
        "head_dim": config.get("global_head_dim", config["head_dim"]),
        "num_key_value_heads": kv_heads or config["num_key_value_heads"],
    }


def _check_rope(config: Config) -> None:
    """Elsewhere than in a proportional RoPE's table, transformers passes over `partial_rotary_factor` or fails."""
    tables = [table for table in config["rope_parameters"].values() if isinstance(table, dict)]
    for table in (config, *tables):
        if table.get("rope_type") != "proportional" and table.get("partial_rotary_factor") not in (None, 1):
            raise ValueError("partial_rotary_factor is supported only beside a rope_type of proportional")


def settle_multimodal(config: dict[str, Any]) -> None:
    text = config["text_config"]
    text["tie_word_embeddings"] = config["tie_word_embeddings"]  # the outer decides
    if text["pad_token_id"] is None:  # as with another tokenizer
        # A placeholder's own row is never looked up, so no token loses its gradient.
        unused = (config[key] for key in PLACEHOLDERS if 0 <= (config[key] or -1) < text["vocab_size"])
        text["pad_token_id"] = next(unused, 0)
        warn(
            f"transformers runs a multimodal Gemma 4 only with a pad_token_id, so it is set to {text['pad_token_id']}."
        )


def shrink(config: Config, fit: Fit) -> Config:
    """It has a layer of each type that makes keys, and one of each type that reads them."""
    layers = fit.kept([(kind, index >= layers_with_kv(config)) for index, kind in enumerate(config["layer_types"])])
    small = {"layer_types": [kind for kind, _ in layers], "num_kv_shared_layers": sum(reads for _, reads in layers)}
    if width := config["hidden_size_per_layer_input"]:
        rows = fit.vocabulary(config["vocab_size"])
        small |= {"hidden_size_per_layer_input": fit.width(width, 5), "vocab_size_per_layer_input": rows}
    if config["enable_moe_block"]:
        small |= {
            "num_experts": fit.experts,
            "top_k_experts": fit.top_k(config["top_k_experts"]),
            "moe_intermediate_size": fit.width(config["moe_intermediate_size"], 13),
        }
    return small
