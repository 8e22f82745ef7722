"""Runs that each version of the format wrote, which must open for ever. Never write these files anew.

Each run was saved at step 2, and its metrics go on to step 4.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.fixtures import metrics, opened, validation
from truemesh.checkpoint.reading import FORMAT_VERSION

KEPT = Path(__file__).parent / "kept"
ONE_DEVICE = {"mesh.dp_shard": 1, "mesh.tp": 1, "mesh.ep": 1}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("run", ["full", "lora"])
def test_a_kept_run_exports_and_resumes_on_another_mesh(truemesh, tmp_path, monkeypatch, version, run):
    monkeypatch.chdir(shutil.copytree(KEPT / f"version-{version}", tmp_path / "kept"))
    written, held = metrics(Path(run)), validation(Path(run))
    truemesh("export", run, "export", "--model", "base")
    assert not torch.equal(*(opened(name).model.layers[0].mlp.up_proj.weight for name in ("export", "base")))
    again = truemesh("eval", f"{run}/recipe.toml", "--out", "new", "--model.name", "export", "--json", keys=ONE_DEVICE)
    assert json.loads(again.out)["loss"] == pytest.approx(held[2], abs=1e-5)

    assert "resumed after step 2" in truemesh("train", f"{run}/recipe.toml", keys=ONE_DEVICE).err
    assert metrics(Path(run)) == [pytest.approx(line, abs=1e-5) for line in written]
    assert validation(Path(run)) == pytest.approx(held, abs=1e-5)
