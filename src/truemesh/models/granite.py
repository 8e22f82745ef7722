"""Granite: Llama, with multipliers on the embedding, the attention scores, the branches and the logits."""

from typing import Any

from torch import nn

from truemesh.layers.model import Model
from truemesh.models.decoder import attention, decoder, mlp
from truemesh.models.family import TINY, Config, Family, plain_rope, require_above_zero, sizes
from truemesh.spmd import Mesh

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def build(config: Config, mesh: Mesh) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        mixer = attention(config, mesh, bias=config["attention_bias"], scale=config["attention_multiplier"])
        return mixer, mlp(config, mesh, config["mlp_bias"])

    return decoder(
        config,
        mesh,
        layers_of,
        embedding_scale=config["embedding_multiplier"],
        logit_scale=1 / config["logits_scaling"],
        residual_scale=config["residual_multiplier"],
    )


def _multipliers(*values: float) -> dict[str, Any]:
    return dict(zip(_MULTIPLIERS, values, strict=True))


GRANITE = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    build=build,
    settle=lambda config: require_above_zero(config, *_MULTIPLIERS),
    presets={
        "granite-tiny": {**TINY, **_multipliers(12.0, 1 / 32, 0.22, 2.0)},
        "granite-3.3-8b": {
            **sizes(40, 4096, 12_800, 32, 8, tied=True),
            **_multipliers(12.0, 1 / 128, 0.22, 16.0),
            "vocab_size": 49_159,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_parameters": plain_rope(1e7),
        },
    },
)
