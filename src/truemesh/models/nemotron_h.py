"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. A block has one layer: Mamba-2, attention, an MLP or experts."""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from truemesh.batch import Batch
from truemesh.console import warn
from truemesh.layers.embedding import Embedding
from truemesh.layers.head import Head
from truemesh.layers.linear import WholeLinear
from truemesh.layers.mamba import Mamba2, log_uniform_steps
from truemesh.layers.mlp import ACTIVATIONS
from truemesh.layers.model import Model
from truemesh.layers.norm import RMSNorm
from truemesh.layers.parameter import Contract, Layer, normal, uniform
from truemesh.layers.router import Balancing, Router
from truemesh.layers.ungated import MLP, LatentMoE, UngatedExperts
from truemesh.models.decoder import attention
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
from truemesh.models.forms import Form, Part, Shape, as_it_is, renamed, rows_of_fused
from truemesh.models.mtp import Mtp
from truemesh.models.untrained import prediction_heads
from truemesh.spmd import Mesh

_MAMBA_SIZES = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups")
_EXPERT_SIZES = ("n_routed_experts", "moe_intermediate_size", "moe_shared_expert_intermediate_size")
_LETTERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
_MTP_KINDS = "mtp_layers_block_type"
# transformers takes these keys, and computes as if they had these values.
_WITHOUT_EFFECT = {
    **dict.fromkeys(["attention_bias", "mamba_proj_bias", "residual_in_fp32", "tie_word_embeddings"], False),
    "hidden_dropout": 0.0,
    "n_shared_experts": 1,
    "sliding_window": None,
}
# Of speed, of generation, of the heads for further tokens, or in published files and read by no one.
_UNREAD = (
    *("chunk_size", "expand", "use_mamba_kernels", "moe_shared_expert_overlap", "mamba_ssm_cache_dtype"),
    *("num_logits_to_keep", "num_nextn_predict_layers", "mtp_layers_block_type", "attention_head_dim", "norm_eps"),
    *("rms_norm_eps", "rope_theta", "mamba_num_groups", "mamba_state_dim", "num_query_groups", "time_step_rank"),
    "pad_token_id",  # its row is trained like any other
)


class _Block(Layer):
    def __init__(self, mesh: Mesh, width: int, eps: float, mixer: nn.Module) -> None:
        super().__init__(mesh)
        self.contract = Contract(mesh.stream, mesh.stream)
        self.norm, self.mixer = RMSNorm(mesh, width, eps), mixer

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return x + self.mixer(self.norm(x), batch)


def build(config: Config, mesh: Mesh) -> Model:
    vocab_size, width, eps = config["vocab_size"], config["hidden_size"], config["layer_norm_epsilon"]
    init = normal(config["initializer_range"])
    units = {
        "model.embeddings": Embedding(mesh, vocab_size, width, init),
        **{f"model.layers.{index}": block for index, block in enumerate(_blocks(config, mesh))},
        "model.norm_f": RMSNorm(mesh, width, eps),
        "lm_head": Head(mesh, vocab_size, width, init),
    }
    model = Model(units, vocab_size)
    model.uses_weights_once, model.stream_width = True, width
    return model


def _blocks(config: Config, mesh: Mesh, kinds: str = "layers_block_type") -> list[nn.Module]:
    makers = {"linear_attention": _mamba, "full_attention": _attention, "mlp": _mlp, "moe": _moe}
    width, eps = config["hidden_size"], config["layer_norm_epsilon"]
    return [_Block(mesh, width, eps, makers[kind](config, mesh)) for kind in config[kinds]]


def _mamba(config: Config, mesh: Mesh) -> nn.Module:
    heads, head_dim, state_size, groups = (config[key] for key in _MAMBA_SIZES)
    rescaled = uniform((heads * head_dim * config["num_hidden_layers"]) ** -0.5)
    mixer = Mamba2(
        mesh,
        config["hidden_size"],
        heads=heads,
        head_dim=head_dim,
        state_size=state_size,
        groups=groups,
        taps=config["conv_kernel"],
        eps=config["layer_norm_epsilon"],
        init=normal(config["initializer_range"]),
        output_init=rescaled if config["rescale_prenorm_residual"] else None,
        step_init=log_uniform_steps(config["time_step_min"], config["time_step_max"], config["time_step_floor"]),
        step_limits=tuple(config["time_step_limit"]),
        bias=config["use_bias"],
        conv_bias=config["use_conv_bias"],
        activation=config["mamba_hidden_act"],
    )
    mixer.out_proj.why_no_adapter = "peft opens no adapter of a Mamba layer's out_proj"
    return mixer


def _attention(config: Config, mesh: Mesh) -> nn.Module:
    return attention(config, mesh, rotary=False)


def _mlp(config: Config, mesh: Mesh, size: str = "intermediate_size") -> nn.Module:
    init = normal(config["initializer_range"])
    return MLP(mesh, config["hidden_size"], config[size], init, config["mlp_bias"], config["mlp_hidden_act"])


def _moe(config: Config, mesh: Mesh) -> nn.Module:
    width, narrow, init = config["hidden_size"], config["moe_latent_size"], normal(config["initializer_range"])
    router = Router(
        mesh,
        width,
        experts=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        init=init,
        scoring="sigmoid",
        renormalise=config["norm_topk_prob"],
        scale=config["routed_scaling_factor"],
        groups=config["n_group"],
        top_groups=config["topk_group"],
        balancing=Balancing(bias_rate=0.001),
    )
    hidden, activation, bias = config["moe_intermediate_size"], config["mlp_hidden_act"], config["mlp_bias"]
    experts = UngatedExperts(
        mesh, narrow or width, experts=router.experts, hidden=hidden, init=init, activation=activation
    )
    latent = narrow and (WholeLinear(mesh, width, narrow, init, bias), WholeLinear(mesh, narrow, width, init, bias))
    return LatentMoE(mesh, router, experts, _mlp(config, mesh, "moe_shared_expert_intermediate_size"), latent)


def _forms(name: str, shape: Shape, config: Config) -> list[Form]:
    """As published, and then as transformers holds them."""
    heads, head_dim, state_size, groups = (config[key] for key in _MAMBA_SIZES)
    convolved = {"x": heads * head_dim, "B": groups * state_size, "C": groups * state_size}
    owner, _, leaf = name.rpartition(".")
    if ".in_proj." in name:
        forms = rows_of_fused(name, shape, {"z": heads * head_dim, **convolved, "dt": heads})
    elif ".conv1d." in name:
        forms = rows_of_fused(name, shape, convolved)
    elif owner.endswith(".experts"):
        experts = range(shape[0])
        apart = [Part(f"{owner}.{e}.{leaf}.weight", shape[1:], (e,)) for e in experts]
        forms = [apart, [Part(name, shape, (e,), (e,)) for e in experts]]
    else:
        forms = as_it_is(name, shape, config)
    return renamed(forms, {"model.": "backbone."}) + forms if name.startswith("model.") else forms


def _mtp_keys(index: int, config: Config) -> dict[str, str]:
    """The blocks of all depths are numbered in one list. A depth's first and last also hold what is around them."""
    count = len(config[_MTP_KINDS])
    layers = [f"mtp.layers.{index * count + number}" for number in range(count)]
    keys = {name: f"{layers[0]}.{name}" for name in ("enorm", "hnorm", "eh_proj")}
    keys |= {f"blocks.{number}": layer for number, layer in enumerate(layers)}
    return keys | {"norm": f"{layers[-1]}.final_layernorm"}


def _settle_mtp(config: dict[str, Any]) -> None:
    if not config["num_nextn_predict_layers"] and "moe" not in config["layers_block_type"]:
        # transformers' default has experts, of sizes that this model never chose.
        config[_MTP_KINDS] = ["mlp" if kind == "moe" else kind for kind in config[_MTP_KINDS]]
    if not config[_MTP_KINDS] or {*config[_MTP_KINDS]} - _LETTERS.keys():
        raise ValueError(f"{_MTP_KINDS} must name at least one layer, and only {', '.join(_LETTERS)}")
    _check_layers(config, config[_MTP_KINDS])
    config["mtp_hybrid_override_pattern"] = _pattern(config[_MTP_KINDS])


def _settle(config: dict[str, Any]) -> None:
    drop_published_code(config, "modeling_nemotron_h.NemotronHForCausalLM")
    if ignored := [key for key, value in _WITHOUT_EFFECT.items() if config[key] != value]:
        warn(f"config.json: transformers ignores {', '.join(ignored)} in a nemotron_h model, and so does truemesh.")
    config |= _WITHOUT_EFFECT
    config.pop("rope_parameters", None)  # no layer rotates, whatever the file says
    if not (kinds := config["layers_block_type"]):
        raise ValueError("layers_block_type, or hybrid_override_pattern, must name at least one layer")
    config |= _layers(kinds)
    for key in ("mamba_hidden_act", "mlp_hidden_act"):
        if config[key] not in ACTIVATIONS:
            raise ValueError(f"{key} {config[key]} is not supported, only {', '.join(ACTIVATIONS)}")
    if config["num_nextn_predict_layers"] > 0:  # transformers drops the key that other programs read
        config["mtp_hybrid_override_pattern"] = _pattern(config[_MTP_KINDS])
    _check_layers(config, kinds)


def _check_layers(config: Config, kinds: list[str]) -> None:
    if "linear_attention" in kinds:
        _check_mamba(config)
    if "moe" in kinds:
        _check_experts(config)


def _layers(kinds: list[str]) -> dict[str, Any]:
    """With the keys that the published files have in its place, which other programs read."""
    return {"layers_block_type": kinds, "num_hidden_layers": len(kinds), "hybrid_override_pattern": _pattern(kinds)}


def _pattern(kinds: list[str]) -> str:
    return "".join(_LETTERS[kind] for kind in kinds)


def _check_mamba(config: Config) -> None:
    require_positive(config, *_MAMBA_SIZES, "conv_kernel")
    if config["mamba_num_heads"] % config["n_groups"]:
        raise ValueError("mamba_num_heads must be a multiple of n_groups")
    if not (len(limits := config["time_step_limit"]) == 2 and 0 <= limits[0] <= limits[1]):
        raise ValueError(f"time_step_limit must be a lower and an upper limit, of zero or more, not {limits}")
    if not 0 < config["time_step_min"] <= config["time_step_max"] < math.inf:
        raise ValueError("time_step_min must be positive, and at most time_step_max")


def _check_experts(config: Config) -> None:
    require_positive(config, *_EXPERT_SIZES, "n_group", *["moe_latent_size"] * (config["moe_latent_size"] is not None))
    require_at_most(config, "topk_group", config["n_group"], "groups")
    group, rest = divmod(config["n_routed_experts"], config["n_group"])
    if rest or group < 2:
        raise ValueError("n_group must divide n_routed_experts into groups of two or more")
    require_at_most(config, "num_experts_per_tok", group * config["topk_group"], "experts in the topk_group groups")


def _shrink(config: Config, fit: Fit) -> Config:
    groups, latent = fit.heads(config["n_groups"]), config["moe_latent_size"]
    widths = (fit.width(config[key], least) for key, least in zip(_EXPERT_SIZES[1:], (13, 17), strict=True))
    return {
        **_layers(fit.kept(config["layers_block_type"])),
        **_state_space(min(3, config["mamba_num_heads"] // config["n_groups"]) * groups, 5, 7, groups),
        **dict(zip(_EXPERT_SIZES, (fit.experts, *widths), strict=True)),
        **fit.expert_groups(config["n_group"], config["topk_group"]),
        "moe_latent_size": latent and fit.width(latent, 11),
    }


def _state_space(*numbers: int) -> dict[str, int]:
    return dict(zip(_MAMBA_SIZES, numbers, strict=True))


def _sparse(count: int, top_k: int, hidden: int, latent: int | None, scale: float) -> dict[str, Any]:
    widths = dict(zip(_EXPERT_SIZES, (count, hidden, 2 * hidden), strict=True))
    return {**widths, "num_experts_per_tok": top_k, "moe_latent_size": latent, "routed_scaling_factor": scale}


def _preset(pattern: str, *keys: Config) -> Config:
    joined = {key: value for each in keys for key, value in each.items()}
    return joined | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


_MTP = Mtp(partial(_blocks, kinds=_MTP_KINDS), _mtp_keys, settle=_settle_mtp, eps_key="layer_norm_epsilon")

NEMOTRON_H = Family(
    model_type="nemotron_h",
    architecture="NemotronHForCausalLM",
    build=build,
    forms=_MTP.forms(_forms),
    settle=_settle,
    assumed=dict.fromkeys(["auto_map", *_WITHOUT_EFFECT, *_UNREAD], ()),
    shrink=_shrink,
    untrained=prediction_heads,
    mtp=_MTP,
    has_routing_bias=True,
    is_in_transformers_4=False,
    presets={
        "nemotron-h-tiny": _preset("M-M*E", TINY, _state_space(8, 32, 32, 2), _sparse(16, 2, 64, 64, 2.5)),
        "nemotron-h-small": _preset("M-M-M*-M-", SMALL, {"intermediate_size": 2048}, _state_space(16, 64, 128, 2)),
        # Its groups, its routing scale, its dense width and its context are assumed, and not from its config.json.
        "nemotron-3-ultra-550b": _preset(
            "*E".join("ME" * (count - 1) + "M" for count in (4, 3, 4, 4, 3, 4, 4, 3, 4, 4, 3, 4, 4)) + "E",
            sizes(108, 8192, 5120, 64, 2),
            {"vocab_size": 131_072, "max_position_embeddings": 262_144},
            _state_space(256, 64, 128, 8),
            _sparse(512, 22, 5120, 2048, 5.0),
        ),
    },
)
