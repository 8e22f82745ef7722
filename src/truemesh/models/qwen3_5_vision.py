"""Qwen3.5 as it is published: the language model behind a vision tower."""

from dataclasses import replace
from typing import Any

from torch import nn

from truemesh.data.tokenizer_files import BYTE_END_OF_TEXT, VISION_TOKENS
from truemesh.layers.mlp import ACTIVATIONS
from truemesh.layers.model import Model
from truemesh.layers.parameter import normal
from truemesh.layers.vision import GridEmbedding, PatchEmbedding, PatchMerger, VisionBlock
from truemesh.models import qwen3_5
from truemesh.models.family import Config, Family, Fit, require_positive
from truemesh.models.forms import Form, Shape, rows_of_fused
from truemesh.models.untrained import prediction_heads
from truemesh.spmd import Mesh

_TOWER_SIZES = ("depth", "hidden_size", "intermediate_size", "num_heads")


def build(config: Config, mesh: Mesh) -> Model:
    return qwen3_5.build(config["text_config"], mesh, _tower(config["vision_config"], mesh))


def _tower(config: Config, mesh: Mesh) -> dict[str, nn.Module]:
    depth, width, hidden, heads = (config[key] for key in _TOWER_SIZES)
    init, patch = normal(config["initializer_range"]), config["patch_size"]
    block = {"theta": config["rope_parameters"]["rope_theta"], "activation": ACTIVATIONS[config["hidden_act"]]}
    units = {
        "patch_embed.proj": PatchEmbedding(mesh, (3, config["temporal_patch_size"], patch, patch), width, init),
        "pos_embed": GridEmbedding(mesh, config["num_position_embeddings"], width, init),
        **{
            f"blocks.{i}": VisionBlock(mesh, width, heads=heads, hidden=hidden, init=init, **block)
            for i in range(depth)
        },
        "merger": PatchMerger(mesh, width, config["spatial_merge_size"] ** 2, config["out_hidden_size"], init),
    }
    return {f"model.visual.{name}": unit for name, unit in units.items()}


def _forms(name: str, shape: Shape, config: Config) -> list[Form]:
    if ".attn.qkv." in name:
        return rows_of_fused(name, shape, dict.fromkeys("qkv", shape[0]))
    return qwen3_5.forms(name, shape, config["text_config"])


def _settle(config: dict[str, Any]) -> None:
    text, vision = config["text_config"], config["vision_config"]
    text["tie_word_embeddings"] = config["tie_word_embeddings"]  # the outer one decides in transformers
    require_positive(
        vision, *_TOWER_SIZES, "patch_size", "temporal_patch_size", "spatial_merge_size", "num_position_embeddings"
    )
    needed = {"in_channels": 3, "out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []}
    for key in (key for key, value in needed.items() if vision.get(key, value) != value):
        raise ValueError(f"vision_config.{key} must be {needed[key]}, not {vision[key]}")
    if vision["hidden_size"] % (4 * vision["num_heads"]):
        raise ValueError("vision_config.hidden_size must give each of its num_heads a multiple of four features")
    if vision["hidden_act"] not in ACTIVATIONS or vision["rope_parameters"]["rope_type"] != "axial":
        raise ValueError(f"vision_config needs axial rope_parameters, and a hidden_act of {', '.join(ACTIVATIONS)}")


def _shrink(config: Config, fit: Fit) -> Config:
    """`config` already has its small language model."""
    vision, text = config["vision_config"], config["text_config"]
    heads = fit.heads(vision["num_heads"])
    small = _tower_sizes(2, 8 * heads, 19, heads) | {"patch_size": 2, "num_position_embeddings": 9}
    small |= {"spatial_merge_size": min(vision["spatial_merge_size"], 2), "out_hidden_size": text["hidden_size"]}
    tokens = {key: text["vocab_size"] - index for index, key in enumerate(VISION_TOKENS, start=1)}
    return {"vision_config": {**vision, **small}, **tokens}


def _tower_sizes(*sizes: int) -> dict[str, int]:
    return dict(zip(_TOWER_SIZES, sizes, strict=True))


def _preset(text: Config, vision: Config, tied: bool = False) -> Config:
    vision = {**vision, "out_hidden_size": text["hidden_size"]}
    return {"text_config": text, "vision_config": vision, "tie_word_embeddings": tied}


def _tiny(text: Config) -> Config:
    vision = {**_tower_sizes(2, 64, 192, 4), "patch_size": 4, "num_position_embeddings": 64}
    return _preset({**text, "vocab_size": BYTE_END_OF_TEXT + 1 + len(VISION_TOKENS)}, vision)


def _published(layers: int, width: int, heads: int, kv_heads: int, value_heads: int, **feed_forward: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    return {
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "rope_parameters": rope,
        **qwen3_5.linear(16, value_heads, 128, 128),
        **feed_forward,
    }


_BASE = _tower_sizes(12, 768, 3072, 12)
_LARGE = _tower_sizes(24, 1024, 4096, 16)
_FULL = _tower_sizes(27, 1152, 4304, 16)

QWEN3_5 = Family(
    model_type="qwen3_5",
    architecture="Qwen3_5ForConditionalGeneration",
    build=build,
    forms=_forms,
    settle=_settle,
    shrink=_shrink,
    untrained=prediction_heads,
    is_in_transformers_4=False,
    text=qwen3_5.QWEN3_5_TEXT,
    presets={
        "qwen3.5-tiny": _tiny(qwen3_5.QWEN3_5_TEXT.presets["qwen3.5-text-tiny"]),
        "qwen3.5-0.8b": _preset(_published(24, 1024, 8, 2, 16, intermediate_size=3584), _BASE, tied=True),
        "qwen3.5-2b": _preset(_published(24, 2048, 8, 2, 16, intermediate_size=6144), _LARGE, tied=True),
        "qwen3.5-4b": _preset(_published(32, 2560, 16, 4, 32, intermediate_size=9216), _LARGE, tied=True),
        "qwen3.5-9b": _preset(_published(32, 4096, 16, 4, 32, intermediate_size=12_288), _FULL),
        "qwen3.5-27b": _preset(_published(64, 5120, 24, 4, 48, intermediate_size=17_408), _FULL),
    },
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe",
    architecture="Qwen3_5MoeForConditionalGeneration",
    text=qwen3_5.QWEN3_5_MOE_TEXT,
    presets={
        "qwen3.5-moe-tiny": _tiny(qwen3_5.QWEN3_5_MOE_TEXT.presets["qwen3.5-moe-text-tiny"]),
        "qwen3.5-35b-a3b": _preset(_published(40, 2048, 16, 2, 32, **qwen3_5.sparse(256, 8, 512)), _FULL),
        "qwen3.5-122b-a10b": _preset(_published(48, 3072, 32, 2, 64, **qwen3_5.sparse(256, 8, 1024)), _FULL),
        "qwen3.5-397b-a17b": _preset(_published(60, 4096, 32, 2, 64, **qwen3_5.sparse(512, 10, 1024)), _FULL),
    },
)
