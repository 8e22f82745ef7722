"""Qwen3-MoE: Qwen3 with experts in place of some or all of its feed-forward layers."""

from typing import Any

from torch import nn

from truemesh.layers.model import Model
from truemesh.layers.moe import MoE
from truemesh.models.decoder import decoder, experts, mlp, softmax_router
from truemesh.models.family import (
    SMALL,
    TINY,
    Config,
    Family,
    require_at_most,
    require_positive,
    settle_window,
    sizes,
)
from truemesh.models.fit import Fit
from truemesh.models.forms import experts_apart_or_stacked
from truemesh.models.qwen3 import PUBLISHED, qwen3_attention
from truemesh.spmd import Mesh


def build(config: Config, mesh: Mesh) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        mixer = qwen3_attention(config, mesh, window=config["sliding_window"])
        return mixer, moe(config, mesh, config["norm_topk_prob"]) if is_sparse(config, index) else mlp(config, mesh)

    return decoder(config, mesh, layers_of)


def is_sparse(config: Config, index: int) -> bool:
    in_step = (index + 1) % config["decoder_sparse_step"] == 0
    return in_step and index not in config["mlp_only_layers"] and config["num_experts"] > 0


def moe(config: Config, mesh: Mesh, renormalise: bool) -> MoE:
    router = softmax_router(config, mesh, config["num_experts"], renormalise=renormalise)
    return MoE(mesh, router, experts(config, mesh, config["num_experts"], config["moe_intermediate_size"]))


def settle(config: dict[str, Any]) -> None:
    # transformers 5 writes the first name and reads both. transformers 4 reads only the second.
    config["num_experts"] = config.pop("num_local_experts", config.get("num_experts"))
    settle_window(config)
    settle_experts(config)


def settle_experts(config: Config) -> None:
    require_positive(config, "decoder_sparse_step", "moe_intermediate_size")
    if config["num_experts"]:
        require_at_most(config, "num_experts_per_tok", config["num_experts"], "experts")


def shrink_experts(config: Config, fit: Fit) -> Config:
    kinds = fit.kept([is_sparse(config, index) for index in range(config["num_hidden_layers"])])
    return {
        "num_experts": fit.experts,
        "moe_intermediate_size": fit.width(config["moe_intermediate_size"], 13),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [index for index, has_experts in enumerate(kinds) if not has_experts],
    }


def sparse(count: int, top_k: int, hidden: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": hidden, "norm_topk_prob": True}


QWEN3_MOE = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    build=build,
    forms=experts_apart_or_stacked,
    settle=settle,
    assumed={"max_window_layers": (), "num_experts": ()},
    shrink=shrink_experts,
    presets={
        "qwen3-moe-tiny": {**TINY, **sparse(16, 2, 96), "mlp_only_layers": [0]},
        "qwen3-moe-small": {**SMALL, **sparse(16, 4, 192), "num_hidden_layers": 4},
        "qwen3-30b-a3b": {**PUBLISHED, **sizes(48, 2048, 6144, 32, 4), **sparse(128, 8, 768)},
        "qwen3-235b-a22b": {**PUBLISHED, **sizes(94, 4096, 12_288, 64, 4), **sparse(128, 8, 1536)},
    },
)
