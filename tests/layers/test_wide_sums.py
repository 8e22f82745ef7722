"""In bfloat16 on a CPU, the gradient of a norm or an embedding counts every token."""

import numpy as np
import pytest
import torch
import transformers

from truemesh.data.collate import collate
from truemesh.data.documents import Document
from truemesh.layers.norm import LayerNorm
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve_any_batch
from truemesh.run.setup import Setup
from truemesh.spmd import Mesh


def test_of_a_vision_tower():
    norm = LayerNorm(Mesh(), 8, 1e-6)
    norm.weight, norm.bias = (torch.nn.Parameter(torch.ones(8, dtype=torch.bfloat16)) for _ in range(2))
    norm(torch.randn(1, 8192, 8).bfloat16()).sum().backward()
    assert norm.bias.grad.tolist() == [8192] * 8


def test_of_a_model_without_a_family(tmp_path):
    transformers.GPT2Config(
        n_embd=16,
        n_layer=1,
        n_head=2,
        vocab_size=8,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        architectures=["GPT2LMHeadModel"],
        bos_token_id=0,
        eos_token_id=0,
        tie_word_embeddings=False,
    ).save_pretrained(tmp_path)
    row = [Document(np.arange(64) % 8, np.ones(64, np.int64))]

    def gradients(dtype):
        keys = {"model.name": str(tmp_path), "model.pretrained": False, "train.dtype": dtype, "data.seq_len": 64}
        engine = Setup(*resolve_any_batch(read_recipe(None, keys))[:2], None, None).build_engine(Mesh())
        engine.forward_backward([collate([row] * 128, 64, Mesh(), None)])
        return {name: float(shard.grad.norm()) for name, shard in engine.shards.items()}

    wide = gradients("float32")
    assert "transformer.wte.weight" in wide and gradients("bfloat16") == pytest.approx(wide, rel=0.03)
