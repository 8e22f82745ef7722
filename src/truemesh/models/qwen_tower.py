"""The vision tower of Qwen3-VL, which Qwen3.5 has without DeepStack."""

from typing import Any

from torch import nn

from truemesh.data.tokenizer_files import BYTE_END_OF_TEXT, VISION_TOKENS
from truemesh.layers.deepstack import DeepStackMerger
from truemesh.layers.mlp import ACTIVATIONS
from truemesh.layers.parameter import normal
from truemesh.layers.vision import GridEmbedding, PatchEmbedding, PatchMerger, VisionBlock
from truemesh.models.family import Config, require_positive
from truemesh.models.fit import Fit
from truemesh.models.forms import Form, Shape, as_it_is, rows_of_fused
from truemesh.spmd import Mesh

_SIZES = ("depth", "hidden_size", "intermediate_size", "num_heads")
# The blocks after which a feature is taken.
DEEPSTACK = "deepstack_visual_indexes"


def build(config: Config, mesh: Mesh) -> dict[str, nn.Module]:
    """Its units, from a `vision_config`."""
    depth, width, hidden, heads = (config[key] for key in _SIZES)
    init, patch, tapped = normal(config["initializer_range"]), config["patch_size"], config.get(DEEPSTACK, [])
    block = {"theta": config["rope_parameters"]["rope_theta"], "activation": ACTIVATIONS[config["hidden_act"]]}
    merger = (mesh, width, config["spatial_merge_size"] ** 2, config["out_hidden_size"], init)
    units: dict[str, nn.Module] = {
        "patch_embed.proj": PatchEmbedding(mesh, (3, config["temporal_patch_size"], patch, patch), width, init),
        "pos_embed": GridEmbedding(mesh, config["num_position_embeddings"], width, init),
    }
    for index in range(depth):
        units[f"blocks.{index}"] = VisionBlock(mesh, width, heads=heads, hidden=hidden, init=init, **block)
        if index in tapped:
            units[f"deepstack_merger_list.{tapped.index(index)}"] = DeepStackMerger(*merger, f"deepstack {index}")
    units["merger"] = PatchMerger(*merger)
    return {f"model.visual.{name}": unit for name, unit in units.items()}


def forms(name: str, shape: Shape, config: Config) -> list[Form]:
    if ".attn.qkv." in name:
        return rows_of_fused(name, shape, dict.fromkeys("qkv", shape[0]))
    return as_it_is(name, shape, config)


def settle(config: dict[str, Any]) -> None:
    text, vision = config["text_config"], config["vision_config"]
    text["tie_word_embeddings"] = config["tie_word_embeddings"]  # the outer one decides in transformers
    require_positive(
        vision, *_SIZES, "patch_size", "temporal_patch_size", "spatial_merge_size", "num_position_embeddings"
    )
    needed = {"in_channels": 3, "out_hidden_size": text["hidden_size"]}
    for key in (key for key, value in needed.items() if vision.get(key, value) != value):
        raise ValueError(f"vision_config.{key} must be {needed[key]}, not {vision[key]}")
    if vision["hidden_size"] % (4 * vision["num_heads"]):
        raise ValueError("vision_config.hidden_size must give each of its num_heads a multiple of four features")
    if vision["hidden_act"] not in ACTIVATIONS or vision["rope_parameters"]["rope_type"] != "axial":
        raise ValueError(f"vision_config needs axial rope_parameters, and a hidden_act of {', '.join(ACTIVATIONS)}")


def shrink(config: Config, fit: Fit) -> Config:
    """`config` already has its small language model."""
    vision, text = config["vision_config"], config["text_config"]
    heads, depth = fit.heads(vision["num_heads"]), min(vision["depth"], 3)
    hidden = fit.width(vision["intermediate_size"], 19)
    small: dict[str, Any] = sizes(depth, 8 * heads, hidden, heads) | {"patch_size": 2, "num_position_embeddings": 9}
    small |= {"spatial_merge_size": min(vision["spatial_merge_size"], 2), "out_hidden_size": text["hidden_size"]}
    if tapped := vision.get(DEEPSTACK):
        small[DEEPSTACK] = [*range(min(depth, text["num_hidden_layers"]))][: len(tapped)]
    tokens = {key: text["vocab_size"] - index for index, key in enumerate(VISION_TOKENS, start=1)}
    return {"vision_config": {**vision, **small}, **tokens}


def sizes(*values: int) -> dict[str, int]:
    return dict(zip(_SIZES, values, strict=True))


def preset(text: Config, vision: Config, tied: bool = False) -> Config:
    vision = {**vision, "out_hidden_size": text["hidden_size"]}
    return {"text_config": text, "vision_config": vision, "tie_word_embeddings": tied}


def tiny(text: Config, **options: Any) -> Config:
    vision = {**sizes(2, 64, 192, 4), "patch_size": 4, "num_position_embeddings": 64, **options}
    return preset({**text, "vocab_size": BYTE_END_OF_TEXT + 1 + len(VISION_TOKENS)}, vision)


BASE = sizes(12, 768, 3072, 12)
LARGE = sizes(24, 1024, 4096, 16)
FULL = sizes(27, 1152, 4304, 16)
