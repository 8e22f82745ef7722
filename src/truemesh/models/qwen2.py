"""Qwen2: Llama's block, with biases on the queries, keys and values."""

from torch import nn

from truemesh.layers.model import Model
from truemesh.models.decoder import attention, decoder, mlp, window
from truemesh.models.family import TINY, Config, Family, plain_rope, sizes
from truemesh.spmd import Mesh


def build(config: Config, mesh: Mesh) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        return attention(config, mesh, bias=True, output_bias=False, window=window(config, index)), mlp(config, mesh)

    return decoder(config, mesh, layers_of)


_PUBLISHED = {"vocab_size": 152_064, "max_position_embeddings": 32_768, "rope_parameters": plain_rope(1e6)}

QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    build=build,
    presets={
        "qwen2-tiny": TINY,
        "qwen2.5-0.5b": {**_PUBLISHED, **sizes(24, 896, 4864, 14, 2, tied=True), "vocab_size": 151_936},
        "qwen2.5-32b": {**_PUBLISHED, **sizes(64, 5120, 27_648, 40, 8)},
        "qwen2.5-72b": {**_PUBLISHED, **sizes(80, 8192, 29_568, 64, 8)},
        "qwen1.5-110b": {**_PUBLISHED, **sizes(80, 8192, 49_152, 64, 8)},
    },
)
