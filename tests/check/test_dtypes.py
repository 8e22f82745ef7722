"""`check` types the dtype that the run will have."""

import json

import pytest
import torch

from truemesh.layers import RowLinear


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({}, "bug"),
        ({"train.device": "cuda"}, "bug"),
        ({"train.dtype": "bfloat16"}, "bug"),
        ({"train.device": "cpu"}, "ok"),
    ],
)
def test_code_that_runs_only_in_bfloat16_is_typed(truemesh, monkeypatch, keys, verdict):
    forward = RowLinear.forward

    def normalised_by_one_slice(self, x, *args, **kwargs):
        return forward(self, x.softmax(-1) if x.dtype == torch.bfloat16 else x, *args, **kwargs)

    monkeypatch.setattr(RowLinear, "forward", normalised_by_one_slice)
    keys = {"model.name": "llama-tiny", "mesh.tp": 2, "data.seq_len": 16, **keys}
    output = truemesh("check", "--json", keys=keys, status=int(verdict != "ok"))
    result = json.loads(output.out)
    assert result["verdict"] == verdict
    assert all("softmax needs all of dimension 2" in error for error in result["errors"])
