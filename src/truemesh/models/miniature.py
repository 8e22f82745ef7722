"""A config of a few thousand parameters a layer that takes the same paths through the code as the original."""

import itertools
import re
from dataclasses import replace
from typing import Any

from truemesh.layers.parameter import share
from truemesh.models.decoder import layer_config
from truemesh.models.family import Config, Family
from truemesh.models.fit import Fit, closest, traits
from truemesh.models.registry import FAMILIES

_HEAD_DIM = 8
# A norm over a few features meets values near 0, and with a smaller one would blow their rounding up.
_NORM_EPS = 1e-2
# The keys that stay small beside true sizes.
_OF_DEPTH_OR_TOKENS = "layer|first_k_dense|sparse_step|pattern|vocab|token_id|_eps"
# A recurrent head's state is as large as a matrix.
_OF_WIDTH = "hidden_size|intermediate|_rank|latent|linear_num|mamba_num|n_groups"
_STILL_SMALL = {"widths": _OF_DEPTH_OR_TOKENS, "heads": f"{_OF_DEPTH_OR_TOKENS}|{_OF_WIDTH}"}


def miniature(config: Config, fit: Fit) -> dict[str, Any] | None:
    """None if no heads fall over the small mesh as the original's fall over theirs."""
    return _of_family(FAMILIES[config["model_type"]], config, fit)


def _of_family(family: Family, config: Config, fit: Fit) -> dict[str, Any] | None:
    if family.text:
        text = _of_family(family.text, config["text_config"], fit)
        outer = {**config, "text_config": text}
        return text and {**outer, **(family.shrink(outer, fit) if fit.true_sizes != "all" else {})}
    calmer = {key: max(config[key], _NORM_EPS) for key in config.keys() & {"rms_norm_eps", "layer_norm_epsilon"}}
    if fit.true_sizes == "all":
        return {**config, **calmer}
    layers = [layer_config(config, index) for index in range(len(config.get("layer_types", ())))]
    if not (found := _heads(config["num_attention_heads"], [config, *layers], fit)):
        return None
    heads, kv_heads = found
    # A square projection hides a transposition, in the run too.
    is_square = config["hidden_size"] == config["num_attention_heads"] * config["head_dim"]
    step = 1 if config["hidden_size"] % config["num_attention_heads"] else heads
    small = {
        **config,
        "vocab_size": fit.vocabulary(config["vocab_size"]),
        "hidden_size": fit.width(config["hidden_size"], heads * (_HEAD_DIM if is_square else 5), step),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads[config["num_key_value_heads"]],
        "head_dim": _HEAD_DIM,
        "pad_token_id": None if config["pad_token_id"] is None else 3,
        **_partly_rotary(config),
    }
    for key in config.keys() & {"bos_token_id", "eos_token_id"}:  # transformers warns of those past the vocabulary
        small[key] = None if config[key] is None else 2
    small |= calmer
    if config.get("intermediate_size"):
        small["intermediate_size"] = fit.width(config["intermediate_size"], 37)
    small |= (own := family.shrink(config, fit))
    small["num_hidden_layers"] = depth = _depth(config, own, fit)
    if "num_experts_per_tok" in config:
        small["num_experts_per_tok"] = fit.top_k(config["num_experts_per_tok"])
    if "layer_types" in config:
        small["layer_types"] = own.get("layer_types") or replace(fit, layers=depth).kept(config["layer_types"])
    if config.get("per_layer_config"):
        of_kinds = {
            kind: {
                "head_dim": _HEAD_DIM if layer["head_dim"] == config["head_dim"] else 12,
                "num_key_value_heads": kv_heads[layer["num_key_value_heads"]],
            }
            for kind, layer in zip(config["layer_types"], layers, strict=True)
        }
        small["per_layer_config"] = {str(index): of_kinds[kind] for index, kind in enumerate(small["layer_types"])}
    if config.get("sliding_window"):
        small["sliding_window"] = min(config["sliding_window"], fit.window)
    return small if fit.true_sizes == "none" else _with_true_sizes(small, config, layers, fit)


def _with_true_sizes(small: dict[str, Any], config: Config, layers: list[Config], fit: Fit) -> dict[str, Any]:
    small |= {key: value for key, value in config.items() if not re.search(_STILL_SMALL[fit.true_sizes], key)}
    if not config["hidden_size"] % (heads := config["num_attention_heads"]):  # which transformers may insist on
        small["hidden_size"] = share(small["hidden_size"], heads) * heads
    for index, own in (small.get("per_layer_config") or {}).items():
        true = layers[config["layer_types"].index(small["layer_types"][int(index)])]
        own |= {key: true[key] for key in own}
    return small


def _depth(config: Config, own: Config, fit: Fit) -> int:
    """A family that shortens a list with an entry for each layer has chosen it."""
    depth = config["num_hidden_layers"]
    chosen = [len(own[key]) for key in own if isinstance(config.get(key), list) and len(config[key]) == depth]
    return own.get("num_hidden_layers") or min([depth, fit.layers, *chosen])


def _heads(heads: int, layers: list[Config], fit: Fit) -> tuple[int, dict[int, int]] | None:
    """The query heads, and the KV heads that stand for each number of those."""

    def paths(tp: int, heads: int, kv_heads: int) -> tuple[bool, ...]:
        return heads >= tp, heads % tp == 0, kv_heads % tp == 0, kv_heads < tp, kv_heads == 1, heads == kv_heads

    def traits_of(tp: int, heads: int, kv_heads: dict[int, int]) -> set[str]:
        sizes = ({"own": share(heads, tp), "kv": kv, "group": heads // kv, "tp": tp} for kv in kv_heads.values())
        return {f"{original}: {each}" for original, own in zip(kv_heads, sizes, strict=True) for each in traits(own)}

    def alike(count: int, kv_heads: int) -> list[int]:
        # Without tp, what the original's tp does to the heads is for another mesh to show.
        wanted = paths(fit.tp if fit.small_tp > 1 else 1, heads, kv_heads)
        return [kv for kv in range(1, count + 1) if count % kv == 0 and paths(fit.small_tp, count, kv) == wanted]

    originals = sorted({layer["num_key_value_heads"] for layer in layers})
    for counts in (range(1, min(heads, max(12, 4 * fit.small_tp)) + 1), range(1, heads + 1)):
        options = [
            (count, dict(zip(originals, each, strict=True)))
            for count in counts
            for each in itertools.product(*(alike(count, kv_heads) for kv_heads in originals))
        ]
        if options:
            wanted = traits_of(fit.tp, heads, {kv_heads: kv_heads for kv_heads in originals})
            return closest(wanted, options, lambda option: traits_of(fit.small_tp, *option))
    return None


def _partly_rotary(config: Config) -> Config:
    """A share of the small head that is whole pairs."""
    rope = config.get("rope_parameters", {})
    is_partial = (rope.get("partial_rotary_factor") or 1) < 1
    return {"rope_parameters": {**rope, "partial_rotary_factor": 0.75}} if is_partial else {}
