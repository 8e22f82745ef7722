"""gpt-oss: attention with sinks, whole and windowed in turns, and experts with biases and a clamped gate."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truemesh.layers.model import Model
from truemesh.layers.moe import MoE
from truemesh.models.decoder import attention, decoder, experts, softmax_router, window
from truemesh.models.family import SMALL, TINY, Config, Family, require_at_most, require_positive, sizes
from truemesh.models.fit import Fit
from truemesh.models.forms import experts_interleaved
from truemesh.spmd import Mesh


def build(config: Config, mesh: Mesh) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        mixer = attention(config, mesh, bias=config["attention_bias"], window=window(config, index), sinks=True)
        return mixer, _moe(config, mesh)

    return decoder(config, mesh, layers_of)


def _moe(config: Config, mesh: Mesh) -> MoE:
    count, hidden = config["num_local_experts"], config["intermediate_size"]
    # A softmax over the chosen logits is the whole softmax, renormalised.
    router = softmax_router(config, mesh, count, bias=True)
    gating = partial(_clamped_gating, alpha=config["swiglu_alpha"], limit=config["swiglu_limit"])
    return MoE(mesh, router, experts(config, mesh, count, hidden, bias=True, gating=gating), router_name="router")


def _clamped_gating(gate: Tensor, up: Tensor, alpha: float, limit: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def _settle(config: dict[str, Any]) -> None:
    # An older transformers has these in its code, and not in its config.
    config.setdefault("swiglu_alpha", 1.702)
    config.setdefault("swiglu_limit", 7.0)
    require_positive(config, "num_local_experts")
    require_at_most(config, "num_experts_per_tok", config["num_local_experts"], "experts")


def _shrink(config: Config, fit: Fit) -> Config:
    return {"num_local_experts": fit.experts}


# transformers' default, which is the published models', stretches a context of 4,096 tokens.
_UNSCALED = {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0}, "sliding_window": 64}
_PUBLISHED = {"vocab_size": 201_088, "head_dim": 64, "max_position_embeddings": 131_072, "router_aux_loss_coef": 0.9}

GPT_OSS = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    build=build,
    forms=experts_interleaved,
    settle=_settle,
    # The last two are read, but an older transformers would have them reported as unknown.
    assumed=dict.fromkeys(["experts_per_token", "initial_context_length", "swiglu_alpha", "swiglu_limit"], ()),
    shrink=_shrink,
    presets={
        "gpt-oss-tiny": {
            **TINY,
            **_UNSCALED,
            "intermediate_size": 96,
            "num_local_experts": 16,
            "num_experts_per_tok": 2,
        },
        "gpt-oss-small": {
            **SMALL,
            **_UNSCALED,
            "intermediate_size": 192,
            "num_local_experts": 16,
            "num_hidden_layers": 4,
        },
        "gpt-oss-20b": {**_PUBLISHED, **sizes(24, 2880, 2880, 64, 8), "num_local_experts": 32},
        "gpt-oss-120b": {**_PUBLISHED, **sizes(36, 2880, 2880, 64, 8), "num_local_experts": 128},
    },
)
