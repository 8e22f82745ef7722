"""SmolLM3: Llama's block, with some layers that see no positions (NoPE)."""

from typing import Any

from torch import nn

from truemesh.layers.model import Model
from truemesh.models.decoder import attention, decoder, mlp, window
from truemesh.models.family import BYTE_IDS, TINY, Config, Family, plain_rope, sizes
from truemesh.models.fit import Fit
from truemesh.spmd import Mesh


def build(config: Config, mesh: Mesh) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        rotary = bool(config["no_rope_layers"][index])  # in spite of its name, it has a 1 for a layer with RoPE
        mixer = attention(config, mesh, rotary=rotary, bias=config["attention_bias"], window=window(config, index))
        return mixer, mlp(config, mesh, config["mlp_bias"])

    return decoder(config, mesh, layers_of)


def _settle(config: dict[str, Any]) -> None:
    if len(config["no_rope_layers"]) < config["num_hidden_layers"]:
        raise ValueError("no_rope_layers must have an entry for each layer")


def _shrink(config: Config, fit: Fit) -> Config:
    return {"no_rope_layers": fit.kept(config["no_rope_layers"][: config["num_hidden_layers"]])}


SMOLLM3 = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    build=build,
    settle=_settle,
    assumed={"max_window_layers": (), "no_rope_layer_interval": (), "pretraining_tp": ()},
    shrink=_shrink,
    presets={
        "smollm3-tiny": {**TINY, **BYTE_IDS},
        "smollm3-3b": {
            **sizes(36, 2048, 11_008, 16, 4, tied=True),
            "max_position_embeddings": 65_536,
            "rope_parameters": plain_rope(5e6),
        },
    },
)
