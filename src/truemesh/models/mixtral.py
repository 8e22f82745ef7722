"""Mixtral: Llama's attention with one window for all layers, and experts."""

from typing import Any

from torch import nn

from truemesh.layers.model import Model
from truemesh.layers.moe import MoE
from truemesh.models.decoder import attention, decoder, experts, softmax_router
from truemesh.models.family import SMALL, TINY, Config, Family, require_at_most, require_positive, settle_window, sizes
from truemesh.models.forms import Form, Shape, experts_apart_or_stacked, renamed
from truemesh.models.mistral import PUBLISHED
from truemesh.spmd import Mesh

_PUBLISHED_NAMES = {".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."}


def build(config: Config, mesh: Mesh) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        count, hidden = config["num_local_experts"], config["intermediate_size"]
        moe = MoE(mesh, softmax_router(config, mesh, count), experts(config, mesh, count, hidden))
        return attention(config, mesh, window=config["sliding_window"]), moe

    return decoder(config, mesh, layers_of)


def _forms(name: str, shape: Shape, config: Config) -> list[Form]:
    forms = experts_apart_or_stacked(name, shape, config)
    return [*renamed(forms[:1], _PUBLISHED_NAMES), forms[-1]] if ".mlp." in name else forms


def _settle(config: dict[str, Any]) -> None:
    settle_window(config)
    require_positive(config, "num_local_experts")
    require_at_most(config, "num_experts_per_tok", config["num_local_experts"], "experts")


MIXTRAL = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    build=build,
    forms=_forms,
    settle=_settle,
    assumed={"router_jitter_noise": (0,)},
    shrink=lambda config, fit: {"num_local_experts": fit.experts},
    presets={
        "mixtral-tiny": {**TINY, "intermediate_size": 96, "num_local_experts": 16},
        "mixtral-small": {**SMALL, "intermediate_size": 384, "num_hidden_layers": 4},
        "mixtral-8x7b": {
            **PUBLISHED,
            **sizes(32, 4096, 14_336, 32, 8),
            "vocab_size": 32_000,
            "max_position_embeddings": 32_768,
        },
        "mixtral-8x22b": {**PUBLISHED, **sizes(56, 6144, 16_384, 48, 8), "max_position_embeddings": 65_536},
    },
)
