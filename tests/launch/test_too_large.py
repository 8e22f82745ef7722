"""What cannot fit is refused before anything large is read or made."""

import json
import resource
import subprocess

import pytest

from tests.fixtures import flags
from tests.plan.test_budget import TINY, estimate
from tests.processes import COMMAND
from truemesh import Engine, devices
from truemesh.errors import InputError
from truemesh.models.registry import PRESETS
from truemesh.models.source import ModelSource, find_model
from truemesh.run import layout
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve

CASES = [
    ({"model.name": "llama-3.1-8b"}, r"GiB for weights"),
    ({"model.name": "llama-tiny", "data.seq_len": 10**7}, "GiB for the activations of 1 x 10,000,000 tokens"),
    ({"model.name": "llama-tiny", "mesh.dp_shard": 4096, "train.batch": 4096}, "each of its 4,096 ranks needs"),
]


@pytest.fixture
def laptop(monkeypatch):
    monkeypatch.setattr(devices, "_cgroup_limits", lambda: [8 * 2**30])
    monkeypatch.setattr("psutil.swap_memory", lambda: type("Swap", (), {"total": 0}))
    monkeypatch.setattr(ModelSource, "fetch_weights", lambda *_: pytest.fail("the weights were fetched"))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("keys", "need"), CASES)
def test_refused_before_data_or_weights_are_read(truemesh, laptop, tmp_path, keys, need):
    (tmp_path / "rows.jsonl").write_text("not JSON")
    keys = keys | {"train.device": "cpu", "out": str(tmp_path / "run")}
    for command in ("train", "eval"):
        data = {"data.train": [str(tmp_path / "rows.jsonl")], "data.hold_out": 0.1}
        said = truemesh(command, keys=keys | data, status=2).err
        assert need in said and "this machine allows" in said
    tables = {}
    for key, value in keys.items():
        if "." in key:
            tables.setdefault(key.split(".")[0], {})[key.split(".")[1]] = value
    with pytest.raises(InputError, match=need):
        Engine(**tables)


@pytest.mark.timeout(60)
def test_a_batch_that_is_given_in_tokens_is_refused(truemesh, laptop, tmp_path):
    (tmp_path / "rows.jsonl").write_text("not JSON")
    keys = {"model.name": "llama-tiny", "data.train": [str(tmp_path / "rows.jsonl")], "data.seq_len": 2048}
    said = truemesh("train", "--out", tmp_path / "run", keys=keys | {"train.batch": 2**22}, status=2).err
    assert "train.batch counts rows" in said


def test_generate_refuses_before_the_weights_are_fetched(truemesh, laptop, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(find_model("llama-3.1-8b").config))
    assert "GiB for weights" in truemesh("generate", tmp_path, "Hello", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "need"), CASES)
def test_refused_under_a_cap_on_memory_and_time(tmp_path, keys, need):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [*COMMAND, "train", *flags(keys | {"train.device": "cpu"})]
    done = subprocess.run(command, cwd=tmp_path, preexec_fn=cap, capture_output=True, text=True, timeout=200)
    assert done.returncode == 2 and need in done.stderr, done.stderr
    assert "mesh.dp_shard" in keys or "allows 4.0 GiB" in done.stderr


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_the_limit_of_a_group_above_the_process_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000\n")
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
    assert devices.memory_of_a_rank("cpu", 2) == 500


def test_a_host_is_not_shared_by_the_ranks_of_other_hosts(laptop, monkeypatch):
    alone = devices.memory_of_a_rank("cpu", 1)
    monkeypatch.setenv("RANK", "0")
    assert devices.memory_of_a_rank("cpu", 64) == alone
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert devices.memory_of_a_rank("cpu", 64) == alone // 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        *({"model.name": name} for name in PRESETS if name.endswith("-tiny")),
        {"lora.rank": 4, "lora.base": "nf4"},
        {"mesh.tp": 2, "mesh.pp": 2},
        {"optim.kind": "muon", "mesh.dp_shard": 2},
    ],
    ids=str,
)
def test_the_bound_is_below_the_planners_estimate(monkeypatch, keys):
    keys = TINY | {"data.seq_len": 1024, "train.recompute": "full"} | keys
    settings, _, model = resolve(read_recipe(None, keys))
    needs = []
    monkeypatch.setattr(layout, "require_room", lambda each, *_: needs.extend(each.values()))
    layout.check_memory(settings, model, "train")
    assert min(needs) > 0 and sum(needs) < estimate(keys).memory
