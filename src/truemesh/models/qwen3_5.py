"""Qwen3.5's language model, dense and with experts: Gated DeltaNet layers among gated full attention."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from truemesh.layers.block import Block
from truemesh.layers.delta_net import GatedDeltaNet
from truemesh.layers.linear import WholeLinear
from truemesh.layers.model import Model
from truemesh.layers.moe import MoE
from truemesh.layers.parameter import normal
from truemesh.models.decoder import decoder, experts, mlp, softmax_router
from truemesh.models.family import SMALL, TINY, Config, Family, require_at_most, require_positive
from truemesh.models.fit import Fit
from truemesh.models.forms import Form, Shape, experts_apart_or_stacked, renamed, rows_of_fused
from truemesh.models.mtp import Mtp
from truemesh.models.qwen3 import mrope, qwen3_attention, settle_mrope
from truemesh.models.untrained import prediction_heads
from truemesh.spmd import Mesh

_Maker = Callable[[Config, Mesh], nn.Module]
_LINEAR_SIZES = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
_MTP_KEYS = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "blocks.0": "mtp.layers.0",
    "norm": "mtp.norm",
}


def build(config: Config, mesh: Mesh, tower: Mapping[str, nn.Module] | None = None) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        mixer = delta_net if config["layer_types"][index] == "linear_attention" else _attention
        return mixer(config, mesh), _feed_forward(config, mesh)

    return decoder(config, mesh, layers_of, zero_centred=True, tower=tower)


def _has_experts(config: Config) -> bool:
    return config["model_type"] == "qwen3_5_moe_text"


def _feed_forward(config: Config, mesh: Mesh) -> nn.Module:
    return (moe if _has_experts(config) else mlp)(config, mesh)


def _attention(config: Config, mesh: Mesh) -> nn.Module:
    return qwen3_attention(config, mesh, rope=mrope(config, mesh, [11, 11, 10]), gated=True, zero_centred=True)


def delta_net(config: Config, mesh: Mesh, **options: Any) -> nn.Module:
    key_heads, value_heads, key_dim, value_dim = (config[key] for key in _LINEAR_SIZES)
    return GatedDeltaNet(
        mesh,
        config["hidden_size"],
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        taps=config["linear_conv_kernel_dim"],
        eps=config["rms_norm_eps"],
        init=normal(config["initializer_range"]),
        activation=config["hidden_act"],
        **options,
    )


def moe(config: Config, mesh: Mesh, renormalise: bool = True) -> nn.Module:
    return MoE(
        mesh,
        softmax_router(config, mesh, config["num_experts"], renormalise=renormalise),
        experts(config, mesh, config["num_experts"], config["moe_intermediate_size"]),
        mlp(config, mesh, hidden=config["shared_expert_intermediate_size"]),
        shared_gate=WholeLinear(mesh, config["hidden_size"], 1, normal(config["initializer_range"])),
        shared_name="shared_expert",
    )


def mtp_of(attention: _Maker, feed_forward: _Maker, depths_key: str) -> Mtp:
    """One block with full attention. The files have keys for only one depth."""

    def blocks(config: Config, mesh: Mesh) -> list[nn.Module]:
        layers = attention(config, mesh), feed_forward(config, mesh)
        return [Block(mesh, config["hidden_size"], config["rms_norm_eps"], *layers, zero_centred=True)]

    def settle(config: dict[str, Any]) -> None:
        if (config.get(depths_key) or 1) > 1:
            raise ValueError(f"{depths_key} is {config[depths_key]}, and only one depth of this family can be trained")
        if config.get("mtp_use_dedicated_embeddings"):
            raise ValueError("mtp_use_dedicated_embeddings is set, and only shared embeddings can be trained")

    return Mtp(blocks, lambda index, config: _MTP_KEYS, settle=settle, depths_key=depths_key, zero_centred=True)


def _forms(name: str, shape: Shape, config: Config) -> list[Form]:
    if ".in_proj_qkv." not in name and ".conv1d." not in name:
        return experts_apart_or_stacked(name, shape, config)[::-1]  # published stacked
    key_heads, value_heads, key_dim, value_dim = (config[key] for key in _LINEAR_SIZES)
    return rows_of_fused(
        name, shape, {"q": key_heads * key_dim, "k": key_heads * key_dim, "v": value_heads * value_dim}
    )


MTP = mtp_of(_attention, _feed_forward, "mtp_num_hidden_layers")
# Unlike the model's experts, those for multi-token prediction are published apart.
forms = MTP.forms(_forms, experts_apart_or_stacked)


def _forms_without_a_tower(name: str, shape: Shape, config: Config) -> list[Form]:
    """Also under the names of the multimodal model that the weights may have been taken from."""
    own = forms(name, shape, config)
    return own + renamed(own, {"model.": "model.language_model."}) if name.startswith("model.") else own


def settle_mixers(config: Config) -> None:
    require_positive(config, *_LINEAR_SIZES, "linear_conv_kernel_dim")
    if config["linear_num_value_heads"] % config["linear_num_key_heads"]:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    if others := set(config["layer_types"]) - {"linear_attention", "full_attention"}:
        raise ValueError(f"layer_types has {min(others)}, and the model has only linear_attention and full_attention")


def _settle(config: dict[str, Any]) -> None:
    settle_mixers(config)
    settle_mrope(config)
    if _has_experts(config):
        require_positive(config, "num_experts", "moe_intermediate_size", "shared_expert_intermediate_size")
        require_at_most(config, "num_experts_per_tok", config["num_experts"], "experts")


def shrink_mixers(config: Config, fit: Fit) -> Config:
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    heads = fit.heads(key_heads)
    return linear(heads, heads * min(3, value_heads // key_heads), 12, 10)


def _shrink(config: Config, fit: Fit) -> Config:
    small = {
        **shrink_mixers(config, fit),
        "rope_parameters": {**config["rope_parameters"], "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]},
    }
    if not _has_experts(config):
        return small
    return small | sparse(fit.experts, config["num_experts_per_tok"], fit.width(config["moe_intermediate_size"], 13))


def linear(*sizes: int) -> dict[str, int]:
    return dict(zip(_LINEAR_SIZES, sizes, strict=True))


def sparse(count: int, top_k: int, hidden: int) -> dict[str, int]:
    widths = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], hidden)
    return {"num_experts": count, "num_experts_per_tok": top_k, **widths}


def _laptop(sizes: Config, head_dim: int, sections: list[int], **experts: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": 0.5, "mrope_section": sections}
    heads = sizes["num_attention_heads"]
    kept = {key: value for key, value in sizes.items() if not (experts and key == "intermediate_size")}
    return {**kept, **linear(heads // 2, heads, head_dim, head_dim), "rope_parameters": rope, **experts}


QWEN3_5_TEXT = Family(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    build=build,
    forms=_forms_without_a_tower,
    settle=_settle,
    assumed={
        "attn_output_gate": (True,),
        "full_attention_interval": (),
        "mamba_ssm_dtype": (),
        "mlp_only_layers": ([],),
        "mrope_interleaved": (True,),
        "mrope_section": (),
        "mtp_num_hidden_layers": (),
        "mtp_use_dedicated_embeddings": (),
        "partial_rotary_factor": (),
    },
    shrink=_shrink,
    untrained=prediction_heads,
    mtp=MTP,
    is_in_transformers_4=False,
    presets={
        "qwen3.5-text-tiny": _laptop(TINY, 32, [3, 3, 2]),
        "qwen3.5-text-small": _laptop(SMALL, 64, [6, 5, 5]),
    },
)
QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    presets={
        "qwen3.5-moe-text-tiny": _laptop(TINY, 32, [3, 3, 2], **sparse(16, 2, 64)),
        "qwen3.5-moe-text-small": _laptop({**SMALL, "num_hidden_layers": 4}, 64, [6, 5, 5], **sparse(16, 4, 192)),
    },
)
