"""Qwen3-Next: the layers that Qwen3.5 took over, with the delta net's projections fused."""

from typing import Any

from torch import nn

from truemesh.layers.model import Model
from truemesh.models import qwen3_5
from truemesh.models.decoder import decoder, mlp
from truemesh.models.family import TINY, Config, Family, plain_rope, require_positive, sizes
from truemesh.models.fit import Fit
from truemesh.models.forms import Form, Shape, experts_apart_or_stacked
from truemesh.models.qwen3 import qwen3_attention
from truemesh.models.qwen3_moe import is_sparse, settle_experts, shrink_experts
from truemesh.models.untrained import prediction_heads
from truemesh.spmd import Mesh


def build(config: Config, mesh: Mesh) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        if config["layer_types"][index] == "linear_attention":
            return qwen3_5.delta_net(config, mesh, fused=True), _feed_forward(config, mesh, index)
        return _attention(config, mesh), _feed_forward(config, mesh, index)

    return decoder(config, mesh, layers_of, zero_centred=True)


def _attention(config: Config, mesh: Mesh) -> nn.Module:
    return qwen3_attention(config, mesh, gated=True, zero_centred=True)


def _feed_forward(config: Config, mesh: Mesh, index: int = 0) -> nn.Module:
    if is_sparse(config, index):
        return qwen3_5.moe(config, mesh, renormalise=config["norm_topk_prob"])
    return mlp(config, mesh)


def _forms(name: str, shape: Shape, config: Config) -> list[Form]:
    return (qwen3_5.forms if ".conv1d." in name else experts_apart_or_stacked)(name, shape, config)


def _settle(config: dict[str, Any]) -> None:
    qwen3_5.settle_mixers(config)
    settle_experts(config)
    require_positive(config, "shared_expert_intermediate_size")


def _shrink(config: Config, fit: Fit) -> Config:
    shared = {"shared_expert_intermediate_size": fit.width(config["shared_expert_intermediate_size"], 11)}
    return {**qwen3_5.shrink_mixers(config, fit), **shrink_experts(config, fit), **shared}


_MTP = qwen3_5.mtp_of(_attention, _feed_forward, "num_nextn_predict_layers")

QWEN3_NEXT = Family(
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    build=build,
    forms=_MTP.forms(_forms),
    settle=_settle,
    assumed={
        "full_attention_interval": (),
        "num_nextn_predict_layers": (),
        "partial_rotary_factor": (),
        "use_sliding_window": (False,),
    },
    shrink=_shrink,
    untrained=prediction_heads,
    mtp=_MTP,
    presets={
        "qwen3-next-tiny": {**TINY, **qwen3_5.linear(2, 4, 32, 32), **qwen3_5.sparse(16, 2, 64)},
        "qwen3-next-80b-a3b": {
            **sizes(48, 2048, 5120, 16, 2),
            **qwen3_5.linear(16, 32, 128, 128),
            **qwen3_5.sparse(512, 10, 512),
            "max_position_embeddings": 262_144,
            "rope_parameters": plain_rope(1e7, partial_rotary_factor=0.25),
        },
    },
)
