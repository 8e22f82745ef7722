"""What a model family gives: its assembly and its presets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from truemesh.data.tokenizer import BYTE_END_OF_TEXT
from truemesh.layers.model import Model
from truemesh.spmd import Mesh

# A config.json, as transformers reads it: every default filled in, and RoPE under `rope_parameters`.
Config = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    build: Callable[[Config, Mesh], Model]
    presets: Mapping[str, Config]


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


# Sized for the byte tokenizer and a laptop.
_BYTES = {"vocab_size": BYTE_END_OF_TEXT + 1, "max_position_embeddings": 2048}
TINY = {**_BYTES, **sizes(4, 128, 384, 4, 2), "head_dim": 32}
SMALL = {**_BYTES, **sizes(8, 512, 1536, 8, 4), "head_dim": 64}
