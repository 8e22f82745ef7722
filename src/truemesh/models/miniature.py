"""A config of a few thousand parameters that takes the same paths through the code as the original."""

import itertools
from typing import Any

from truemesh.models.family import Config


def miniature(config: Config, tp: int) -> tuple[dict[str, Any], int]:
    """The small config, and the smallest tp over which its heads fall as the original's fall over `tp`."""

    def traits(tp: int, heads: int, kv_heads: int) -> tuple[bool, ...]:
        return (
            tp == 1,
            heads >= tp,
            heads % tp == 0,
            kv_heads % tp == 0,
            kv_heads < tp,
            kv_heads == 1,
            heads == kv_heads,
        )

    original = (tp, config["num_attention_heads"], config["num_key_value_heads"])
    options = [(ranks, kv * group, kv) for ranks, kv, group in itertools.product(range(1, 5), range(1, 7), range(1, 5))]
    small_tp, heads, kv_heads = min((each for each in options if traits(*each) == traits(*original)), default=original)
    # Prime sizes, so that every split is padded.
    small = {
        **config,
        "vocab_size": 67,
        "intermediate_size": 37,
        "hidden_size": 6 * heads,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 8,
        "num_hidden_layers": 2,
        "pad_token_id": None if config["pad_token_id"] is None else 3,
    }
    if "layer_types" in config:
        kinds = list(dict.fromkeys(config["layer_types"]))
        small["layer_types"] = kinds if len(kinds) > 1 else kinds * 2
        small["num_hidden_layers"] = len(small["layer_types"])
    if config.get("sliding_window"):
        small["sliding_window"] = 5
    return small, small_tp
