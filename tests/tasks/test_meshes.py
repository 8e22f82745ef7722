"""Each task gives on any mesh what it gives on one device: metrics, validation, samples and weights."""

import functools

import pytest

from tests import fixtures
from tests.api.engines import assert_close
from tests.tasks import runs

TASKS = ["dpo", "kto", "reward", "distill", "grpo"]
AOT = "train.compiler=aot_eager,train.compile"
AXES = ["dp_replicate=2", "dp_shard=2", "cp=2", "tp=2", "pp=2", "pp=2,dp_shard=2,cp=2,tp=2"]
EXPERTS = ["dp_shard=2,ep=2", "pp=2,dp_shard=2,cp=2,tp=2,ep=4"]
OPTIONS = [
    "dp_shard=4,train.weights=graph,train.recompute=full",
    "tp=3,sequence_parallel=false,train.micro_batch=2",
    "pp=2,schedule=zero_bubble",
    f"cp=2,{AOT}=full",
    f"dp_shard=2,{AOT}=blocks",
]
QUICK = [
    ("dpo", "hybrid", "cp=2"),
    ("kto", "dense", "pp=2"),
    ("reward", "dense", "tp=2"),
    ("distill", "dense", "pp=2,tp=2"),
    ("grpo", "moe", "pp=2,dp_shard=2,ep=2"),
]
ALL = [
    (task, kind, layout)
    for task in TASKS
    for kind, layouts in {"dense": AXES + OPTIONS, "moe": AXES[:-1] + EXPERTS, "hybrid": AXES[:-1] + EXPERTS}.items()
    for layout in layouts
] + [("dpo", "hybrid", "cp=2,tp=2,ep=2")]


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    def on(task, kind, layout, lora=0):
        keys = runs.keys_of(task, model(kind), tmp_path_factory.mktemp("run"), model("teacher"), layout)
        balancing = {"moe.aux_loss": 0.1, "moe.bias_rate": 0.02 * (not lora)} if kind == "moe" else {}
        return runs.trained(keys | balancing | {"data.hold_out": 0.3, "data.shuffle": True, "lora.rank": lora})

    return functools.cache(on)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("task", "kind", "layout"), fixtures.with_slow(QUICK, ALL))
def test_a_mesh_matches_one_device(run, task, kind, layout):
    assert_close(run(task, kind, layout), run(task, kind, ""))


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("task", TASKS)
def test_and_with_muon(run, task):
    assert_close(run(task, "moe", "dp_shard=2,ep=2,optim.kind=muon"), run(task, "moe", "optim.kind=muon"))


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("task", TASKS)
def test_and_so_it_does_with_lora(run, task):
    assert_close(run(task, "dense", "pp=2,dp_shard=2,tp=2", 2), run(task, "dense", "", 2))


@pytest.mark.slow
def test_ranks_that_gather_adapters_at_each_use_pick_alike(model, tmp_path):
    """Only some ranks have few targets here, and with picks the adapters are read in another order."""
    layout = "dp_shard=3,train.weights=graph,train.hold_weights=false,train.batch=6,lora.rank=3"
    assert len(runs.trained(runs.keys_of("dpo", model("dense"), tmp_path, layout=layout))["metrics"]) == 3
