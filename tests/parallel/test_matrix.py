"""Every family on every mesh: each case passes `check`, and matches one device in float64."""

import pytest
import torch

from tests import fixtures
from tests.fixtures import mesh_keys, opened, with_slow
from tests.parallel import matrix
from tests.parallel.test_layouts import COMPILED
from tests.tracing import assert_same, trace

SIXTEEN = ("qwen3.5-moe-vision", "pp=2,dp_shard=2,cp=2,tp=2,ep=4")
QUICK = [
    ("llama", "pp=2,cp=2,schedule=dualpipe,train.recompute=full"),
    ("nine-heads", "pp=4,schedule=interleaved"),
    ("qwen3", "dp_shard=2,cp=2,tp=2"),
    ("deepseek-plain", "cp=3,ep=3"),
    ("gpt-oss", "pp=2,dp_shard=2,ep=2,schedule=zero_bubble"),
    ("qwen3.5-moe-vision", "pp=2,cp=2,tp=2,ep=4"),
]
SLOW = [
    *map(matrix.as_layout, matrix.pairwise()),
    *(case for family in matrix.VARIANTS for case in matrix.alone_and_together(family)),
    *((family, "train.compile=full,train.compiler=aot_eager") for family in matrix.VARIANTS),
    ("phi3", "cp=2,tp=2,train.compile=full,train.compiler=aot_eager"),
    ("olmo3", f"tp=2,{COMPILED}"),
    ("olmo3-nine-heads", "tp=2,train.weights=graph,train.recompute=selective"),
    ("deepseek", "pp=2,dp_shard=2,tp=2,ep=4"),
    ("gpt-oss", "pp=2,dp_shard=2,cp=2,ep=4,train.recompute=selective"),
    ("qwen3", "dp_shard=2,cp=2,tp=2,sequence_parallel=false"),
    SIXTEEN,
    ("deepseek", "pp=4,schedule=dualpipe"),
    ("llama", "pp=3,dp_shard=2,schedule=gpipe"),
    ("qwen3.5-vision", "cp=4"),
    ("gpt-oss", "dp_shard=2,cp=4,ep=2"),
    ("deepseek", "pp=2,cp=2,ep=2,schedule=zero_bubble,train.weights=graph"),
    ("llama", "pp=2,dp_shard=2,schedule=dualpipe,train.weights=graph"),
    ("gpt-oss", f"pp=2,cp=2,ep=2,schedule=zero_bubble,train.recompute=selective,{COMPILED}"),
    ("qwen3.5-vision", f"pp=2,cp=2,{COMPILED}"),
]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("model", "layout"), with_slow(QUICK, SLOW))
def test_layout_is_well_typed_and_matches_one_device(awkward, one_device, model, layout):
    # Sixteen rows give every schedule its micro-batches on every mesh.
    keys = awkward(model) | mesh_keys(layout) | {"train.batch": 16, "train.check": True}
    assert_same(trace(keys), one_device(model, batch=16), 1e-9)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("model", "layout"), [*dict.fromkeys(QUICK + SLOW)])
def test_verify_refuses_no_layout(truemesh, awkward, model, layout):
    keys = awkward(model) | mesh_keys(layout) | {"train.batch": 16}
    assert "matches one device" in truemesh("verify", keys=keys).out


def test_the_matrix_leaves_out_no_pair_that_any_mesh_allows():
    covered = set().union(*map(matrix.pairs_of, matrix.pairwise()))
    assert covered == set().union(*map(matrix.pairs_of, matrix.possible(most_ranks=32)))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("model", "layout"),
    [("qwen3-moe-plain", "pp=2,cp=2,ep=2,schedule=interleaved"), pytest.param(*SIXTEEN, marks=pytest.mark.slow)],
)
def test_a_run_moves_to_one_device_and_back(truemesh, awkward, tmp_path, model, layout):
    keys = awkward(model) | {"optim.schedule": "constant"}
    truemesh("train", "--out", tmp_path / "still", keys=keys)
    for steps, mesh in enumerate((layout, "", layout), start=1):
        truemesh("train", "--out", tmp_path / "moved", keys=keys | mesh_keys(mesh) | {"train.steps": steps})
    for moved, still in zip(*(fixtures.metrics(tmp_path / run) for run in ("moved", "still")), strict=True):
        assert moved == pytest.approx(still, abs=1e-9)
    for run in ("moved", "still"):
        truemesh("export", tmp_path / run, tmp_path / f"{run}-export")
    weights = (opened(tmp_path / f"{run}-export").state_dict() for run in ("moved", "still"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-9)
