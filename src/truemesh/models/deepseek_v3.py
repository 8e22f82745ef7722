"""DeepSeek-V3: latent attention, and after a few dense layers, routed experts in groups beside shared ones."""

from collections.abc import Callable
from typing import Any

from torch import nn

from truemesh.layers.block import Block
from truemesh.layers.latent_attention import LatentAttention
from truemesh.layers.model import Model
from truemesh.layers.moe import MoE
from truemesh.layers.parameter import normal
from truemesh.layers.rope import Rope, yarn_gain
from truemesh.layers.router import Balancing, Router
from truemesh.models.decoder import decoder, experts, mlp
from truemesh.models.family import (
    SMALL,
    TINY,
    Config,
    Family,
    drop_published_code,
    require_at_most,
    require_positive,
    sizes,
)
from truemesh.models.fit import Fit
from truemesh.models.forms import experts_apart_or_stacked
from truemesh.models.mtp import Mtp
from truemesh.models.untrained import prediction_heads
from truemesh.spmd import Mesh

# transformers gives the latents' norms this, and not rms_norm_eps.
_LATENT_EPS = 1e-6
_HEAD_SIZES = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def build(config: Config, mesh: Mesh) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        return _attention(config, mesh), feed_forward(config, mesh, index)

    return decoder(config, mesh, layers_of)


def _attention(config: Config, mesh: Mesh) -> LatentAttention:
    rope, (plain_dim, rope_dim, value_dim) = config["rope_parameters"], (config[key] for key in _HEAD_SIZES)
    scale = (plain_dim + rope_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_gain(rope["factor"], rope["mscale_all_dim"]) ** 2
    return LatentAttention(
        mesh,
        config["hidden_size"],
        heads=config["num_attention_heads"],
        q_rank=config["q_lora_rank"],
        kv_rank=config["kv_lora_rank"],
        plain_dim=plain_dim,
        rope_dim=rope_dim,
        value_dim=value_dim,
        rope=Rope(rope_dim, rope, mesh.device, interleaved=bool(config["rope_interleave"])),
        scale=scale,
        eps=_LATENT_EPS,
        init=normal(config["initializer_range"]),
        bias=config["attention_bias"],
    )


def feed_forward(config: Config, mesh: Mesh, index: int) -> nn.Module:
    if index < config["first_k_dense_replace"]:
        return mlp(config, mesh)
    router = Router(
        mesh,
        config["hidden_size"],
        experts=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        init=normal(config["initializer_range"]),
        scoring="sigmoid",
        renormalise=bool(config["norm_topk_prob"]),
        scale=config["routed_scaling_factor"],
        groups=config["n_group"],
        top_groups=config["topk_group"],
        balancing=Balancing(bias_rate=0.001),
    )
    hidden = config["moe_intermediate_size"] * config["n_shared_experts"]
    shared = mlp(config, mesh, hidden=hidden) if hidden else None
    return MoE(mesh, router, experts(config, mesh, router.experts, config["moe_intermediate_size"]), shared)


def mtp_after_the_layers(attention: Callable[[Config, Mesh], nn.Module]) -> Mtp:
    """Each depth is one block with experts, and is numbered on from the model's last."""

    def blocks(config: Config, mesh: Mesh) -> list[nn.Module]:
        layers = attention(config, mesh), feed_forward(config, mesh, config["first_k_dense_replace"])
        return [Block(mesh, config["hidden_size"], config["rms_norm_eps"], *layers)]

    def keys(index: int, config: Config) -> dict[str, str]:
        layer = f"model.layers.{config['num_hidden_layers'] + index}"
        own = {name: f"{layer}.{name}" for name in ("enorm", "hnorm", "eh_proj")}
        return {**own, "blocks.0": layer, "norm": f"{layer}.shared_head.norm"}

    def copies(index: int, config: Config) -> tuple[str, str]:
        layer = keys(index, config)["blocks.0"]
        return f"{layer}.embed_tokens.weight", f"{layer}.shared_head.head.weight"

    return Mtp(blocks, keys, copies)


def _settle(config: dict[str, Any]) -> None:
    drop_published_code(config, "modeling_deepseek.DeepseekV3ForCausalLM")
    config["num_key_value_heads"] = config["num_attention_heads"]  # every head has keys of its own
    require_positive(config, *_HEAD_SIZES, "kv_lora_rank", *["q_lora_rank"] * (config["q_lora_rank"] is not None))
    settle_experts(config)


def settle_experts(config: dict[str, Any]) -> None:
    config["first_k_dense_replace"] = config["first_k_dense_replace"] or 0
    require_positive(config, "moe_intermediate_size", "n_routed_experts", "n_group")
    require_at_most(config, "topk_group", config["n_group"], "groups")
    group, rest = divmod(config["n_routed_experts"], config["n_group"])
    if rest or group < 2:
        raise ValueError("n_group must divide n_routed_experts into groups of two or more")
    require_at_most(config, "num_experts_per_tok", group * config["topk_group"], "experts in the topk_group groups")
    if config["n_shared_experts"] < 0:
        raise ValueError("n_shared_experts must not be negative")


def _shrink(config: Config, fit: Fit) -> Config:
    q_rank = config["q_lora_rank"] and fit.width(config["q_lora_rank"], 11)
    return {**shrink_experts(config, fit), **_latent(q_rank, fit.width(config["kv_lora_rank"], 7), 6, 8, 5)}


def shrink_experts(config: Config, fit: Fit) -> Config:
    is_dense = [index < config["first_k_dense_replace"] for index in range(config["num_hidden_layers"])]
    return {
        "n_routed_experts": fit.experts,
        "moe_intermediate_size": fit.width(config["moe_intermediate_size"], 13),
        "first_k_dense_replace": sum(fit.kept(is_dense)),
        **fit.expert_groups(config["n_group"], config["topk_group"]),
    }


def _latent(q_rank: int | None, kv_rank: int, *head_sizes: int) -> dict[str, Any]:
    return {"q_lora_rank": q_rank, "kv_lora_rank": kv_rank, **dict(zip(_HEAD_SIZES, head_sizes, strict=True))}


def sparse(count: int, top_k: int, hidden: int, groups: int, dense: int) -> dict[str, Any]:
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": hidden,
        "n_group": groups,
        "topk_group": max(1, groups // 2),
        "first_k_dense_replace": dense,
    }


def _without_head_dim(preset: Config) -> dict[str, Any]:
    return {key: value for key, value in preset.items() if key != "head_dim"}


_PUBLISHED = {
    "vocab_size": 129_280,
    "max_position_embeddings": 163_840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10_000.0,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}

_MTP = mtp_after_the_layers(_attention)

DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    build=build,
    forms=_MTP.forms(experts_apart_or_stacked),
    settle=_settle,
    assumed={
        "auto_map": (),
        "aux_loss_alpha": (),
        "ep_size": (),
        "moe_layer_freq": (1,),
        "scoring_func": ("sigmoid",),
        "seq_aux": (),
        "topk_method": ("noaux_tc",),
    },
    shrink=_shrink,
    untrained=prediction_heads,
    mtp=_MTP,
    has_routing_bias=True,
    presets={
        "deepseek-v3-tiny": {**_without_head_dim(TINY), **_latent(64, 32, 16, 16, 32), **sparse(16, 2, 64, 4, 1)},
        "deepseek-v3-small": {
            **_without_head_dim(SMALL),
            **_latent(192, 128, 32, 32, 64),
            **sparse(16, 4, 192, 4, 1),
            "num_hidden_layers": 4,
        },
        "deepseek-v3-671b": {
            **_PUBLISHED,
            **sizes(61, 7168, 18_432, 128, 128),
            **_latent(1536, 512, 128, 64, 128),
            **sparse(256, 8, 2048, 8, 3),
        },
    },
)
