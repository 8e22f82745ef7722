"""`train.reproducible`: the same bits on any mesh. Floats are compared with ==, and weights by their bytes."""

import json
import math

import pytest
import torch

from tests import fixtures
from tests.api.engines import assert_close, engine_on, exercise
from tests.fixtures import mesh_keys
from tests.models.test_fallback import keys_of  # noqa: F401
from tests.models.test_mtp import with_mtp  # noqa: F401
from tests.parallel.bits import KEYS, assert_same_bits, bits_of, differences
from tests.tasks import runs as tasks
from tests.tracing import assert_same, trace
from truemesh.errors import InputError
from truemesh.parallel.exact import exact_sums
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve

DENSE, MOE, HYBRID = "llama", "deepseek", "qwen3.5"
LAYOUTS = [
    "train.recompute=selective",
    "train.recompute=full,train.micro_batch=7",
    "dp_shard=2",
    "dp_replicate=2,train.recompute=auto",
    "dp_shard=3,train.hold_weights=false",
    "dp_replicate=2,dp_shard=2,train.recompute=full",
    "pp=3,schedule=gpipe",
    "pp=2,dp_replicate=2,schedule=interleaved,train.recompute=selective",
    "pp=2,dp_shard=3,schedule=dualpipe",
    "pp=2,dp_shard=4,schedule=zero_bubble",
]
# Between them they have every axis and every way to recompute.
FEW_LAYOUTS = [
    "dp_shard=3,train.recompute=selective,train.hold_weights=false",
    "pp=2,dp_replicate=2,train.recompute=full",
]
SHORT = KEYS | {"train.steps": 3, "train.batch": 5}
LORA = {"lora.rank": 3, "moe.bias_rate": 0.0}


def test_three_data_ranks_have_the_bits_of_one(awkward):
    assert_same_bits(awkward(DENSE) | SHORT, ["dp_shard=3"])


def test_an_exact_sum_has_no_order_and_keeps_what_is_not_finite():
    terms = torch.randn(3000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) ** 5
    shuffled, broken = terms.sort().values, torch.cat([terms, torch.tensor([torch.nan])])
    first, second, of_none, of_broken = exact_sums([terms, shuffled, terms[:0], broken], []).tolist()
    assert terms.sum() != shuffled.sum()
    assert first == second == pytest.approx(math.fsum(terms.tolist()), rel=1e-12)
    assert of_none == 0
    assert math.isnan(of_broken)


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ("tp=2,dp_shard=2", "mesh.tp = 2, since .* --mesh.tp 1 --mesh.dp-shard 4"),
        ("grpo", "whose sampler"),
        ("cp=2", "mesh.cp = 2, since"),
        ("train.compile=full", "whose graph follows the mesh"),
        ("train.compile=blocks,train.recompute=selective", "--train.recompute full"),
        ("train.compile=blocks,train.hold_weights=false", "--train.hold-weights true"),
        ("train.compile=blocks,dp_shard=2,ep=2", "mesh.ep with train.compile"),
        ("dp_shard=2,ep=2,lora.rank=2,lora.dropout=0.1,lora.targets=experts", "mesh.ep with lora.dropout"),
    ],
)
def test_what_is_not_covered_is_refused(layout, reason):
    keys = {"model.name": "qwen3-moe-tiny", "train.reproducible": True}
    keys |= {"task": layout} if layout == "grpo" else mesh_keys(layout)
    with pytest.raises(InputError, match=f"train.reproducible does not cover .*{reason}"):
        resolve(read_recipe(None, keys))


@pytest.mark.slow
def test_without_the_key_the_bits_differ(awkward):
    keys = awkward(DENSE) | SHORT | {"train.reproducible": False, "train.batch": 6}
    with pytest.raises(AssertionError, match="dp_shard=3"):
        assert_same_bits(keys, ["dp_shard=3"])


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", [DENSE, MOE, HYBRID])
def test_ten_steps_on_every_layout_and_across_resumes(awkward, tmp_path, model, dtype):
    keys = awkward(model) | KEYS | {"train.dtype": dtype, "data.hold_out": 0.2, "train.validate_every": 3}
    expected = assert_same_bits(keys, LAYOUTS + ["dp_shard=4,ep=2"] * (model == MOE))
    for layout, last in (("dp_shard=4", 3), ("pp=2", 6), ("dp_replicate=3", 10)):
        (resumed,) = bits_of([keys | mesh_keys(layout) | {"out": str(tmp_path / "run")}], last)
    assert not differences(resumed, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (DENSE, "pp=2,dp_shard=3"),
        ("qwen3-moe", "dp_replicate=2,dp_shard=2,ep=2,optim.kind=muon"),
        ("qwen3.5-vision", "dp_shard=3,data.pack=false"),
    ],
)
def test_it_is_the_plain_run_but_for_rounding(awkward, model, layout):
    keys = awkward(model) | {"train.batch": 14} | mesh_keys(layout)
    plain = {key: value for key, value in keys.items() if not key.startswith("mesh.")}
    assert_same(trace(keys | {"train.reproducible": True, "train.check": True}), trace(plain), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "others"),
    [
        ("gemma4-mixed", {"train.dtype": "bfloat16"}),
        ("nemotron-h", {}),
        ("qwen3-vl-moe-vision", {"data.pack": False, "data.shuffle": False, "train.batch": 4}),
        ("qwen3", {"data.pack": False, "data.seq_len": 128, "moe.aux_loss": 0.0, "data.hold_out": 0.2}),
        ("qwen3-next", {"optim.kind": "muon"}),
        ("gpt-oss", {"optim.kind": "muon", "train.dtype": "bfloat16"}),
        (DENSE, LORA | {"lora.dropout": 0.3}),
        ("qwen3-moe", LORA | {"lora.base": "nf4", "lora.targets": ["q_proj", "experts"], "train.dtype": "bfloat16"}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_other_models_and_options(awkward, model, others):
    assert_same_bits(awkward(model) | SHORT | others, FEW_LAYOUTS)


@pytest.mark.slow
def test_multi_token_prediction(with_mtp):  # noqa: F811
    assert "3/mtp_loss" in assert_same_bits(with_mtp("glm4-moe") | SHORT, FEW_LAYOUTS)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", "float32"), ("lfm2", "bfloat16"), ("olmoe", "float32")])
def test_models_without_a_family(keys_of, kind, dtype):  # noqa: F811
    keys = keys_of(kind) | SHORT | {"train.dtype": dtype}
    assert_same_bits(keys, ["dp_shard=3,train.recompute=full"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "others"),
    [
        ("gpt-oss", {}),
        ("qwen3.5-moe", {"optim.kind": "muon"}),
        ("nemotron-h", {"train.dtype": "bfloat16"}),
        ("gemma4-moe", LORA | {"lora.targets": ["q_proj", "experts"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_expert_parallelism(awkward, model, others):
    layouts = ["dp_shard=3,ep=3,train.recompute=selective", "dp_shard=4,ep=2,train.hold_weights=false"]
    assert_same_bits(awkward(model) | SHORT | others, layouts)


@pytest.mark.slow
def test_compiled_blocks(awkward):
    keys = awkward(DENSE) | SHORT | {"train.compile": "blocks", "train.dtype": "bfloat16"}
    assert_same_bits(keys, ["dp_shard=2,train.recompute=full", "pp=2"])


@pytest.mark.slow
@pytest.mark.parametrize(("case", "others"), [("dpo", LORA), ("kto", {}), ("reward", {}), ("distill", {})])
def test_tasks(awkward, tmp_path, case, others):
    keys = tasks.keys_of(case, awkward("one-kv-head")["model.name"], tmp_path, awkward("qwen3")["model.name"])
    del keys["out"]
    assert_same_bits(keys | SHORT | others | {"data.validation": keys["data.train"]}, FEW_LAYOUTS)


@pytest.mark.slow
def test_an_engine(awkward, capfd):
    seen = []
    for layout in ("", *FEW_LAYOUTS):
        with engine_on(awkward(DENSE)["model.name"], layout, **KEYS) as engine:
            seen.append(exercise(engine))
            assert len(engine.sample([[5, 6]], n=2, max_tokens=3)[0]) == 2
    for each in seen[1:]:
        assert_close(each, seen[0], tolerance=0)
    assert "does not cover sampling" in capfd.readouterr().err


@pytest.mark.slow
def test_check_verify_and_plan(truemesh):
    keys = {"model.name": "qwen3-moe-tiny", "data.seq_len": 48, "train.batch": 10, "train.dtype": "bfloat16"}
    keys |= {"train.reproducible": True, "lora.rank": 2, "lora.dropout": 0.1, "lora.targets": ["q_proj"]}
    for command in ("check", "verify"):
        assert "random numbers" not in truemesh(command, keys=keys | mesh_keys("dp_shard=2,ep=2")).err
    layouts = json.loads(truemesh("plan", "--devices", 3, "--hardware", "h100", "--json", keys=keys).out)["layouts"]
    assert {(each["mesh"]["tp"], each["mesh"]["cp"], each["train"]["micro_batch"]) for each in layouts} == {(1, 1, 2)}
    assert any(each["mesh"]["dp_shard"] == 3 for each in layouts)


@pytest.mark.slow
def test_a_resume_tells_what_changes_the_bits(truemesh, awkward, tmp_path):
    keys = awkward(DENSE) | SHORT | {"out": str(tmp_path)}
    for steps, others, told in (
        (1, {"train.reproducible": False}, ""),
        (2, {}, "the same bits only from this checkpoint on"),
        (3, {"train.dtype": "bfloat16"}, "train.dtype was float32 and is now bfloat16"),
        (4, {"train.reproducible": False}, "its bits depend on the mesh"),
    ):
        assert told in " ".join(truemesh("train", keys=keys | others | {"train.steps": steps}).err.split())
    assert len(fixtures.metrics(tmp_path)) == 4
