"""Qwen3-VL, dense and with experts: Qwen3 behind a vision tower, whose inner blocks also feed the first layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from truemesh.layers.deepstack import DeepStackBlock, deepstack_features
from truemesh.layers.model import Model
from truemesh.models import qwen3_moe, qwen_tower
from truemesh.models.decoder import decoder, mlp
from truemesh.models.family import TINY, Config, Family, plain_rope, sizes
from truemesh.models.fit import Fit
from truemesh.models.forms import Form, Shape, experts_apart_or_stacked
from truemesh.models.qwen3 import PUBLISHED, mrope, qwen3_attention, settle_mrope
from truemesh.models.qwen3_moe import is_sparse, moe, sparse
from truemesh.models.qwen_tower import DEEPSTACK, FULL, LARGE
from truemesh.spmd import Mesh

_SECTIONS = [24, 20, 20]


def build(config: Config, mesh: Mesh) -> Model:
    return _build_text(config["text_config"], mesh, qwen_tower.build(config["vision_config"], mesh))


def _build_text(config: Config, mesh: Mesh, tower: Mapping[str, nn.Module] | None = None) -> Model:
    features, width = deepstack_features(tower or {}), config["hidden_size"]

    def layers_of(index: int) -> tuple[nn.Module, nn.Module] | DeepStackBlock:
        mixer = qwen3_attention(config, mesh, rope=mrope(config, mesh, _SECTIONS))
        has_experts = _has_experts(config) and is_sparse(config, index)
        layers = mixer, moe(config, mesh, renormalise=True) if has_experts else mlp(config, mesh)
        if index < len(features):
            return DeepStackBlock(features[index], mesh, width, config["rms_norm_eps"], *layers)
        return layers

    model = decoder(config, mesh, layers_of, tower=tower)
    model.stream_width = width  # the features have that shape too, so a pipeline needs no forward to learn theirs
    return model


def _has_experts(config: Config) -> bool:
    return config["model_type"] == "qwen3_vl_moe_text"


def _forms(name: str, shape: Shape, config: Config) -> list[Form]:
    """Experts are published stacked with their inputs first. transformers 5 holds and saves them with those last.

    Only the shape tells the two apart, so like transformers we take square matrices to be the second kind.
    """
    if ".experts." not in name:
        return qwen_tower.forms(name, shape, config)
    stacked = experts_apart_or_stacked(name, shape, config)[-1]
    count, outputs, inputs = stacked[0].shape
    published = [
        part._replace(shape=(count, inputs, outputs), where=(part.at[0], slice(None), *part.where[1:]), transposed=True)
        for part in stacked
    ]
    return [stacked] if inputs == outputs else [published, stacked]


def _settle(config: dict[str, Any]) -> None:
    qwen_tower.settle(config)
    tapped, depth = config["vision_config"][DEEPSTACK], config["vision_config"]["depth"]
    layers = config["text_config"]["num_hidden_layers"]
    # transformers would keep a merger for each of the others, and never use what it gives.
    if not len(tapped) == len({*tapped} & {*range(depth)}) <= layers:
        raise ValueError(
            f"vision_config.{DEEPSTACK} is {tapped}. It must name different blocks of the tower, from 0 to "
            f"{depth - 1}, and no more of them than the language model's {layers} layers"
        )


def _settle_text(config: dict[str, Any]) -> None:
    config["rope_parameters"].setdefault("mrope_section", [*_SECTIONS])  # transformers 4 needs a table to look in
    settle_mrope(config)
    if _has_experts(config):
        qwen3_moe.settle(config)


def _shrink_text(config: Config, fit: Fit) -> Config:
    small = {"rope_parameters": {**config["rope_parameters"], "mrope_section": [2, 1, 1]}}
    return {**small, **(qwen3_moe.shrink_experts(config, fit) if _has_experts(config) else {})}


def _tiny(**experts: Any) -> Config:
    rope = plain_rope(10_000.0, mrope_section=[6, 5, 5])
    return qwen_tower.tiny({**TINY, "rope_parameters": rope, **experts}, **{DEEPSTACK: [0, 1]})


def _published(text: Config, vision: Config, **experts: Any) -> Config:
    rope = plain_rope(5e6, mrope_section=_SECTIONS, mrope_interleaved=True)
    text = {**PUBLISHED, **text, **experts, "max_position_embeddings": 262_144, "rope_parameters": rope}
    return qwen_tower.preset(text, vision, text["tie_word_embeddings"])


_LARGE = {**LARGE, DEEPSTACK: [5, 11, 17]}
_FULL = {**FULL, DEEPSTACK: [8, 16, 24]}

# transformers has no causal model of these two alone, so they are not registered.
_TEXT = Family(
    model_type="qwen3_vl_text",
    architecture="Qwen3VLTextModel",
    build=_build_text,
    settle=_settle_text,
    assumed={
        **dict.fromkeys(["bos_token_id", "eos_token_id", "mrope_section", "tie_word_embeddings"], ()),
        "mrope_interleaved": (True,),
        "sliding_window": (None,),
    },
    shrink=_shrink_text,
    presets={},
)
_MOE_TEXT = replace(
    _TEXT,
    model_type="qwen3_vl_moe_text",
    architecture="Qwen3VLMoeTextModel",
    assumed={**_TEXT.assumed, "norm_topk_prob": (True,), "num_experts": ()},
)
QWEN3_VL = Family(
    model_type="qwen3_vl",
    architecture="Qwen3VLForConditionalGeneration",
    build=build,
    forms=_forms,
    settle=_settle,
    shrink=qwen_tower.shrink,
    text=_TEXT,
    presets={
        "qwen3-vl-tiny": _tiny(),
        "qwen3-vl-2b": _published(sizes(28, 2048, 6144, 16, 8, tied=True), _LARGE),
        "qwen3-vl-4b": _published(sizes(36, 2560, 9728, 32, 8, tied=True), _LARGE),
        "qwen3-vl-8b": _published(sizes(36, 4096, 12_288, 32, 8), _FULL),
        "qwen3-vl-32b": _published(sizes(64, 5120, 25_600, 64, 8), _FULL),
    },
)
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    model_type="qwen3_vl_moe",
    architecture="Qwen3VLMoeForConditionalGeneration",
    text=_MOE_TEXT,
    presets={
        "qwen3-vl-moe-tiny": _tiny(**sparse(16, 2, 96)),
        "qwen3-vl-30b-a3b": _published(sizes(48, 2048, 6144, 32, 4), _FULL, **sparse(128, 8, 768)),
        "qwen3-vl-235b-a22b": _published(sizes(94, 4096, 12_288, 64, 4), _FULL, **sparse(128, 8, 1536)),
    },
)
