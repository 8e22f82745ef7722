"""The families that truemesh has."""

from truemesh.layers.model import Model
from truemesh.models.family import Config
from truemesh.models.llama import LLAMA
from truemesh.models.qwen3 import QWEN3
from truemesh.spmd import Mesh

FAMILIES = {family.model_type: family for family in (LLAMA, QWEN3)}
PRESETS: dict[str, Config] = {
    name: {"model_type": family.model_type, **config}
    for family in FAMILIES.values()
    for name, config in family.presets.items()
}


def build_model(config: Config, mesh: Mesh) -> Model:
    """The model for one rank of `mesh`. Its parameters take no memory yet."""
    return FAMILIES[config["model_type"]].build(config, mesh)
