"""The sound models that faults are planted in."""

import torch

from tests.fixtures import build_model
from truemesh.layers import Layer, Model
from truemesh.spmd import I, P, redistribute

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 31,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "layer_types": ["full_attention"],
    "attention_bias": True,
    "tie_word_embeddings": True,
    "pad_token_id": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0},
}
MOE_CONFIG = {
    **CONFIG,
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_local_experts": 12,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.1,
    "swiglu_alpha": 1.7,
    "swiglu_limit": 7.0,
}


def recomputing():
    return torch._C._current_autograd_node() is not None


class Counter(Layer):
    """Keeps a statistic in a buffer, as a router keeps its experts' load."""

    def __init__(self, mesh):
        super().__init__(mesh)
        self.register_buffer("steps_seen", torch.zeros((), dtype=torch.int64))

    def forward(self, x, batch):
        if not recomputing():
            count = (batch.targets >= 0).sum()
            self.steps_seen += redistribute(count, self.mesh.dp_cp, P, I)
        return x.tanh()


def sound(mesh, small):
    model = build_model(CONFIG, mesh)
    *body, head = model.units.items()
    return Model(dict([*body, ("counter", Counter(mesh)), head]), model.vocab_size)


def sound_moe(mesh, small):
    """In the first block, no token chooses the last half of the experts."""
    model = build_model(MOE_CONFIG, mesh)
    model.routers[0].e_score_correction_bias[6:] = -10
    model.routers[0].balancing = model.routers[0].balancing._replace(bias_rate=0.02)
    return model
