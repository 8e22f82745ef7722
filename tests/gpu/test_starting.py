"""Weights that do not come straight from safetensors reach a GPU too."""

import torch
from safetensors.torch import load_file

from tests.fixtures import write_jsonl
from tests.models.test_folders import as_torch_files
from tests.models.test_tokens import base_model


def test_a_run_from_torchs_files_and_one_from_that_run_grow_their_embeddings(truemesh, tmp_path):
    name = "model.embed_tokens.weight"
    old = load_file(base_model(tmp_path / "base") / "model.safetensors")[name].clone()
    as_torch_files(tmp_path / "base")
    keys = {"data.train": str(write_jsonl(tmp_path / "rows.jsonl", [{"text": "a<first>b<second>"}])), "optim.lr": 0.0}
    keys |= {"train.device": "cuda", "train.compile": "none", "train.steps": 1, "data.seq_len": 16}
    for start, out in (("base", "first"), ("first", "second")):
        model = {"model.name": str(tmp_path / start), "model.new_tokens": f"<{out}>"}
        truemesh("train", "--out", tmp_path / out, "--report.no-picture", keys=keys | model)
    truemesh("export", tmp_path / "second", tmp_path / "export")
    grown = load_file(tmp_path / "export/model.safetensors")[name]
    torch.testing.assert_close(grown, torch.cat([old, old.mean(0).expand(2, -1)]))
