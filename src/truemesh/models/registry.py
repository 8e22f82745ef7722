"""The families that truemesh has."""

from truemesh.layers.model import Model
from truemesh.models.deepseek_v3 import DEEPSEEK_V3
from truemesh.models.family import Config
from truemesh.models.gpt_oss import GPT_OSS
from truemesh.models.llama import LLAMA
from truemesh.models.qwen3 import QWEN3
from truemesh.models.qwen3_5 import QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from truemesh.models.qwen3_5_vision import QWEN3_5, QWEN3_5_MOE
from truemesh.models.qwen3_moe import QWEN3_MOE
from truemesh.spmd import Mesh

FAMILIES = {
    family.model_type: family
    for family in (LLAMA, QWEN3, QWEN3_MOE, DEEPSEEK_V3, GPT_OSS, QWEN3_5, QWEN3_5_MOE, QWEN3_5_TEXT, QWEN3_5_MOE_TEXT)
}
PRESETS: dict[str, Config] = {
    name: {"model_type": family.model_type, **config}
    for family in FAMILIES.values()
    for name, config in family.presets.items()
}


def build_model(config: Config, mesh: Mesh) -> Model:
    """The model for one rank of `mesh`. Its parameters take no memory yet."""
    return FAMILIES[config["model_type"]].build(config, mesh)
