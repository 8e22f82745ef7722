import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from truemesh.layers.rope import Rope
from truemesh.models.config import read_config
from truemesh.models.registry import PRESETS

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 123_456},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": PRESETS["llama-3.2-1b"]["rope_parameters"]},
        {"rope_scaling": YARN, "rope_theta": 1e6},
        {"rope_parameters": {**YARN, "rope_theta": 1e4, "truncate": False, "beta_fast": 16.0, "beta_slow": 2.0}},
        {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7}},
        {"rope_scaling": {**YARN, "attention_factor": 1.5}},
        {"rope_scaling": {**YARN, "factor": None}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 64},
    ],
    ids=str,
)
def test_frequencies_match_transformers_in_either_spelling(keys):
    raw = {"model_type": "llama", **keys}
    ours = Rope(128, read_config(raw, "test")["rope_parameters"], torch.device("cpu"))
    theirs = LlamaRotaryEmbedding(transformers.AutoConfig.for_model(**raw))
    torch.testing.assert_close(ours.frequencies, theirs.inv_freq, rtol=1e-6, atol=0)
    assert ours.gain == pytest.approx(theirs.attention_scaling)
