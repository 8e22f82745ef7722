"""Phi-3 and Phi-4: Mistral's block with fused projections, and LongRoPE."""

from typing import Any

from torch import nn

from truemesh.layers.model import Model
from truemesh.models.decoder import attention, decoder, mlp
from truemesh.models.family import (
    BYTE_IDS,
    TINY,
    Config,
    Family,
    drop_published_code,
    plain_rope,
    require_positive,
    settle_window,
    sizes,
)
from truemesh.models.fit import Fit
from truemesh.models.forms import Form, Shape, as_it_is, rows_of_fused
from truemesh.spmd import Mesh


def build(config: Config, mesh: Mesh) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        return attention(config, mesh, window=config["sliding_window"], fused=True), mlp(config, mesh, fused=True)

    return decoder(config, mesh, layers_of)


def _forms(name: str, shape: Shape, config: Config) -> list[Form]:
    if ".qkv_proj." in name:
        queries, keys = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
        return rows_of_fused(name, shape, {"q": queries, "k": keys, "v": keys})
    if ".gate_up_proj." in name:
        return rows_of_fused(name, shape, {"gate": shape[0], "up": shape[0]})
    return as_it_is(name, shape, config)


def _settle(config: dict[str, Any]) -> None:
    drop_published_code(config, "modeling_phi3.Phi3ForCausalLM")
    settle_window(config)
    require_positive(config, "original_max_position_embeddings")


def _shrink(config: Config, fit: Fit) -> Config:
    """With a context that some of `verify`'s documents outgrow."""
    if (rope := config["rope_parameters"])["rope_type"] != "longrope":
        return {}
    pairs = 4 if rope["partial_rotary_factor"] == 1 else 3
    factors = {key: rope[key][-pairs:] + [1.0] * (pairs - len(rope[key])) for key in ("short_factor", "long_factor")}
    context = {"original_max_position_embeddings": 12}
    return {**context, "rope_parameters": {**rope, **factors, **context, "partial_rotary_factor": pairs / 4}}


PHI3 = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    build=build,
    forms=_forms,
    settle=_settle,
    assumed={
        "auto_map": (),
        "embd_pdrop": (0,),
        "resid_pdrop": (0,),
        "partial_rotary_factor": (),
        # In published configs, and read by nothing.
        "full_attn_mod": (1,),
        "interpolate_factor": (1,),
    },
    shrink=_shrink,
    rope_types=("default", "longrope"),
    presets={
        "phi3-tiny": {**TINY, **BYTE_IDS},
        "phi-3-mini-3.8b": {**sizes(32, 3072, 8192, 32, 32), "sliding_window": 2047},
        "phi-4-14b": {
            **sizes(40, 5120, 17_920, 40, 10),
            "vocab_size": 100_352,
            "max_position_embeddings": 16_384,
            "original_max_position_embeddings": 16_384,
            "pad_token_id": None,
            "rope_parameters": plain_rope(250_000.0),
        },
    },
)
