"""OLMo 3: norms after each branch and across all heads, and windowed layers with a RoPE of their own."""

from torch import nn

from truemesh.layers.model import Model
from truemesh.models.decoder import decoder, layer_rope, mlp, window
from truemesh.models.family import BYTE_IDS, TINY, Config, Family, plain_rope, sizes
from truemesh.models.qwen3 import qwen3_attention
from truemesh.spmd import Mesh


def build(config: Config, mesh: Mesh) -> Model:
    def layers_of(index: int) -> tuple[nn.Module, nn.Module]:
        rope = layer_rope(config, mesh, index)
        mixer = qwen3_attention(config, mesh, rope=rope, window=window(config, index), norm_across_heads=True)
        return mixer, mlp(config, mesh)

    return decoder(config, mesh, layers_of, norms="post")


_YARN = {"rope_type": "yarn", "rope_theta": 500_000.0, "factor": 8.0, "original_max_position_embeddings": 8192}
_PUBLISHED = {
    "vocab_size": 100_278,
    "max_position_embeddings": 65_536,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"full_attention": _YARN, "sliding_attention": plain_rope(500_000.0)},
}

OLMO3 = Family(
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    build=build,
    has_rope_by_layer_type=True,
    presets={
        "olmo3-tiny": {**TINY, **BYTE_IDS, "sliding_window": 64},
        "olmo-3-7b": {**_PUBLISHED, **sizes(32, 4096, 11_008, 32, 32)},
        "olmo-3-32b": {**_PUBLISHED, **sizes(64, 5120, 27_648, 40, 8)},
    },
)
