"""The engine's calls give what a plain transformers loop gives, on every mesh."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from tests import fixtures
from tests.api.engines import CLIP, DECAY, EPS, LR, ROWS, assert_close, engine_on, exercise
from tests.fixtures import with_slow

CONFIGS = {"dense": "one-kv-head", "moe": "qwen3-moe", "hybrid": "qwen3.5-moe"}
AOT = "train.compiler=aot_eager,train.compile"


class InFloat64(TorchFunctionMode):
    """transformers rounds norms, softmaxes and cosines to float32, whatever the model's dtype."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("cos", "sin"):
            return function(args[0].double())
        if args and getattr(args[0], "dtype", None) == torch.float64:
            if name == "float":
                return args[0]
            args = [torch.float64 if each is torch.float32 else each for each in args]
            kwargs = {key: torch.float64 if each is torch.float32 else each for key, each in kwargs.items()}
        return function(*args, **kwargs)


class PlainLoop:
    def __init__(self, folder):
        self.model, self.steps = fixtures.opened(folder, dtype=torch.float64), 0
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LR, (0.9, 0.95), EPS, DECAY)

    def _logprobs(self, row):
        with InFloat64():
            logits = self.model(torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:])
        return -torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]

    def logprobs(self, rows):
        return [self._logprobs(row).detach() for row in rows]

    def forward_backward(self, rows, loss=lambda logprobs: -torch.cat(logprobs).mean(), row_loss=None):
        logprobs = list(map(self._logprobs, rows))
        value = sum(map(row_loss, logprobs, range(len(rows)))) if row_loss else loss(logprobs)
        value.backward()
        return value.item()

    def step(self):
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP).item()
        assert norm > CLIP
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        return {"step": self.steps, "grad_norm": norm, "lr": LR}

    def weights(self):
        return self.model.state_dict().items()


@pytest.fixture(scope="module")
def plain_loop(awkward):
    return functools.cache(lambda kind: exercise(PlainLoop(awkward(CONFIGS[kind])["model.name"])))


AXES = ["", "dp_shard=2", "dp_replicate=2", "tp=2", "cp=2", "pp=2"]
SCHEDULES = [f"pp=2,dp_shard=2,schedule={name}" for name in ("gpipe", "interleaved", "zero_bubble", "dualpipe")]
QUICK = [
    *((kind, "") for kind in CONFIGS),
    ("dense", "dp_replicate=2,dp_shard=2"),
    ("dense", "pp=2,tp=2,schedule=zero_bubble"),
    ("moe", "dp_shard=2,ep=2,train.weights=graph,train.recompute=full,train.micro_batch=8"),
    ("hybrid", "pp=2,cp=2,ep=2"),
]
SLOW = [
    *((kind, layout) for kind in CONFIGS for layout in AXES),
    *((kind, "dp_shard=2,ep=2") for kind in ("moe", "hybrid")),
    ("dense", "pp=2,dp_shard=2,cp=2,tp=2"),
    *((kind, "pp=2,dp_shard=2,cp=2,tp=2,ep=4") for kind in ("moe", "hybrid")),
    *(("moe", layout) for layout in SCHEDULES),
    ("dense", "dp_shard=3,data.pack=false,train.micro_batch=2"),
    ("dense", "pp=3,tp=2,sequence_parallel=false,train.weights=graph"),
    ("dense", "dp_replicate=2,dp_shard=2,train.weights=graph,train.hold_weights=false"),
    ("dense", "dp_shard=2,tp=2,train.compile=blocks"),
    ("dense", f"dp_shard=2,tp=2,{AOT}=full,train.hold_weights=false"),
    ("moe", f"pp=2,tp=2,ep=2,{AOT}=full"),
    ("hybrid", f"dp_shard=2,ep=2,train.recompute=selective,{AOT}=blocks"),
]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "layout"), with_slow(QUICK, SLOW))
def test_every_call_matches_a_plain_loop(awkward, plain_loop, tmp_path, kind, layout):
    with engine_on(folder := awkward(CONFIGS[kind])["model.name"], layout) as engine:
        seen, expected = exercise(engine), plain_loop(kind)
    for step in ("first step", "second step"):
        seen[step] = {key: seen[step][key] for key in expected[step]}
    shutil.copy(f"{folder}/config.json", tmp_path)
    save_file(seen["weights"], tmp_path / "model.safetensors")
    seen["weights"] = dict(fixtures.opened(tmp_path, dtype=torch.float64).state_dict())
    assert_close(seen, expected)


@pytest.mark.parametrize(
    ("model", "layout", "keys"),
    with_slow(
        [("deepseek", "pp=2,dp_shard=2,ep=2", "balancing"), ("llama", "dp_shard=2,tp=2", "lora")],
        [("qwen3.5-vision", "pp=2,dp_shard=2,cp=2", "balancing"), ("gpt-oss", "pp=2,cp=2,ep=2", "lora")],
    ),
)
def test_balancing_images_and_lora_are_as_on_one_device_and_in_the_export(awkward, tmp_path, model, layout, keys):
    keys = {"lora.rank": 2} if keys == "lora" else {"moe.aux_loss": 0.1, "moe.bias_rate": 0.02}
    name, rows = awkward(model)["model.name"], ROWS
    if "vision" in model:
        folder = awkward(model)["data.train"][0].removesuffix("images.jsonl")
        rows = [row | {"images": [folder + each for each in row["images"]]} for row in fixtures.rows_of(awkward(model))]
    with engine_on(name, **keys) as one, engine_on(name, layout, **keys) as several:
        assert_close(seen := exercise(several, rows[:12]), exercise(one, rows[:12]))
        several.export(tmp_path / "export")
    assert_close(seen["weights"], load_file(tmp_path / "export/model.safetensors"), 0)


def test_a_step_is_the_training_loops(truemesh, awkward, tmp_path):
    keys = awkward("deepseek") | {"data.pack": False, "data.shuffle": False}
    truemesh("train", "--out", tmp_path, keys=keys)
    rows = fixtures.rows_of(keys)
    with engine_on(keys["model.name"], **keys | {"optim.schedule": "cosine"}) as engine:
        for number, line in enumerate(fixtures.metrics(tmp_path)):
            loss = engine.forward_backward(rows[8 * number :][:8])
            assert {"loss": loss, **engine.step()} == pytest.approx(line, abs=1e-12)


@pytest.mark.parametrize("keys", [{}, {"lora.rank": 2}], ids=["full", "lora"])
def test_a_checkpoint_opens_in_another_engine_and_in_the_commands(truemesh, awkward, tmp_path, keys):
    name, out = awkward()["model.name"], tmp_path / "run"
    with engine_on(name, "dp_shard=2", out=out, **keys) as first:
        assert not out.exists()
        exercise(first)
        assert first.save() == first.save() == out / "checkpoints/step-00000002"
        saved, logprobs = dict(first.weights()), first.logprobs(ROWS)
        first.export(tmp_path / "own", adapter=bool(keys))
        with engine_on(name, "tp=2", out=out, **keys) as second:
            assert_close(exercise(second), exercise(first))

    truemesh("export", out, tmp_path / "export")
    assert_close(load_file(tmp_path / "export/model.safetensors"), saved, 0)
    truemesh("export", out, tmp_path / "command", *["--adapter"] * bool(keys))
    for path in (tmp_path / "command").iterdir():
        assert path.read_bytes() == (tmp_path / "own" / path.name).read_bytes(), path.name
    data = fixtures.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    result = json.loads(truemesh("eval", out / "recipe.toml", "--data.validation", data, "--json").out)
    assert (result["step"], result["loss"]) == pytest.approx((2, -torch.cat(logprobs).mean().item()), abs=1e-9)
    truemesh("train", out / "recipe.toml", "--data.train", data, "--train.steps", 3)
    assert [line["step"] for line in fixtures.metrics(out)] == [3]


def test_a_released_run_opens(tmp_path, monkeypatch, pytestconfig):
    from truemesh import Engine

    monkeypatch.chdir(shutil.copytree(pytestconfig.rootpath / "tests/checkpoint/kept/version-1", tmp_path / "kept"))
    with Engine("full/recipe.toml", mesh={"dp_shard": 1, "tp": 1, "ep": 1}) as engine:
        engine.forward_backward([{"input_ids": [1, 2, 3]}])
        assert engine.step()["step"] == 3
