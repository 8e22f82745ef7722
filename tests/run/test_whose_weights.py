"""Runs, checkpoints and adapters as models, and what each command says of the weights that it uses."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import truemesh as library
from tests import fixtures
from tests.fixtures import mesh_keys, validation, with_slow, write_jsonl
from tests.models.test_tokens import MARKERS, TEMPLATE, base_model
from tests.tracing import assert_same, trace

LORA = {"lora.rank": 2, "moe.bias_rate": 0.0}


@pytest.fixture
def keys(awkward):
    def of(model="llama"):
        own = awkward(model)
        return own | {"data.validation": own["data.train"], "train.steps": 2, "checkpoint.every": 1}

    return of


def loss_of(truemesh, *arguments, **options):
    output = truemesh("eval", *arguments, "--json", **options)
    (line,) = [line for line in output.err.splitlines() if line.startswith("Evaluating")]
    return pytest.approx(json.loads(output.out)["loss"], rel=1e-12), line


def weights_in(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("extra", [{}, LORA], ids=["full", "lora"])
def test_eval_takes_a_run_a_checkpoint_or_an_adapter(truemesh, keys, tmp_path, extra):
    run, first = tmp_path / "run", tmp_path / "run/checkpoints/step-00000001"
    truemesh("train", "--out", run, keys=keys() | extra)
    losses, bare = validation(run), {key: value for key, value in keys().items() if key != "model.name"}
    assert len({*losses.values()}) == 3

    loss, line = loss_of(truemesh, run)
    assert loss == losses[2] and "step-00000002" in line
    loss, line = loss_of(truemesh, first)
    assert loss == losses[1] and str(first) in line
    assert loss_of(truemesh, shutil.copytree(first, tmp_path / "alone"), keys=bare)[0] == losses[1]
    assert loss_of(truemesh, "--model.name", first, "--out", run, keys=bare)[0] == losses[1]
    loss, line = loss_of(truemesh, keys()["model.name"], "--out", run, keys=bare)
    assert loss == losses[0] and "pretrained weights" in line
    if extra:
        truemesh("export", run, tmp_path / "adapter", "--adapter")
        loss, line = loss_of(truemesh, tmp_path / "adapter", keys=bare)
        assert loss == losses[2] and "the adapter" in line


def test_eval_says_when_there_is_no_run(truemesh, keys, tmp_path):
    assert "warning: There is no checkpoint in" in truemesh("eval", "--out", tmp_path / "typo", keys=keys()).err
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    held = ("--data.validation", keys()["data.train"][0])
    assert "holds no checkpoint" in truemesh("eval", tmp_path / "run", *held, status=2).err


@pytest.mark.parametrize(
    ("model", "rank", "layout"),
    with_slow(
        [("llama", 2, "dp_shard=2,tp=2")],
        [("gpt-oss", 0, "dp_shard=2,ep=2"), ("deepseek", 2, "pp=2"), ("qwen3.5-vision", 2, "tp=2")],
    ),
)
def test_a_run_or_its_adapter_starts_a_run_as_its_export_does(truemesh, keys, tmp_path, model, rank, layout):
    extra = LORA if rank else {}
    truemesh("train", "--out", tmp_path / "run", keys=keys(model) | extra)
    truemesh("export", tmp_path / "run", tmp_path / "export")
    if extra:
        truemesh("export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    again = keys(model) | {"train.steps": 1, "data.validation": []}
    expected = trace(again | {"model.name": str(tmp_path / "export")})
    for name in ("run", "adapter") if extra else ("run",):
        assert_same(trace(again | {"model.name": str(tmp_path / name)} | mesh_keys(layout)), expected, 1e-9)


@pytest.mark.parametrize("start", ["run", pytest.param("adapter", marks=pytest.mark.slow)])
def test_adapters_on_top_of_a_run_resume_and_merge(truemesh, keys, tmp_path, start):
    truemesh("train", "--out", tmp_path / "run", keys=keys() | LORA)
    truemesh("export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    truemesh("export", tmp_path / "run", tmp_path / "export")
    for name in (start, "export"):
        own = keys() | LORA | {"model.name": str(tmp_path / name), "out": str(tmp_path / f"on-{name}")}
        truemesh("train", keys=own)
        truemesh("train", keys=own | {"train.steps": 3})
        assert "with its adapters on" in truemesh("export", own["out"], tmp_path / f"from-{name}").err
    assert_same(weights_in(tmp_path / f"from-{start}"), weights_in(tmp_path / "from-export"), 1e-9)
    assert "peft cannot open" in truemesh("export", tmp_path / f"on-{start}", tmp_path / "second", "--adapter").err
    refused = truemesh("export", tmp_path / f"on-{start}", tmp_path / "x", "--model", tmp_path / "on-export", status=2)
    assert "does not have the weights" in refused.err


def test_a_run_hands_on_its_tokenizer_its_template_and_its_ends(truemesh, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    chats = str(write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "Q", "completion": "A"}]))
    short = {"train.steps": 1, "train.batch": 1, "data.seq_len": 32, "report.picture": False, "optim.lr": 0.0}
    first = {"model.name": str(base_model(tmp_path / "base")), "model.chat_template": str(tmp_path / "t.jinja")}
    first |= {"model.new_tokens": MARKERS, "data.train": chats, "data.validation": chats}
    truemesh("train", "--out", tmp_path / "run", keys=first | short)
    shutil.rmtree(tmp_path / "base")
    (tmp_path / "t.jinja").unlink()
    assert loss_of(truemesh, tmp_path / "run")[0] == validation(tmp_path / "run")[1]

    texts = str(write_jsonl(tmp_path / "texts.jsonl", [{"text": "a<|more|>"}]))
    second = {"model.name": str(tmp_path / "run"), "model.new_tokens": ["<|more|>"], "data.train": texts}
    assert "from the checkpoint" in truemesh("train", "--out", tmp_path / "next", keys=second | short).err
    for name in ("run", "next"):
        truemesh("export", tmp_path / name, tmp_path / f"of-{name}")
    assert (tmp_path / "of-next/chat_template.jinja").read_text() == TEMPLATE
    assert 258 in json.loads((tmp_path / "of-next/generation_config.json").read_text())["eos_token_id"]
    old, new = (weights_in(tmp_path / name)["model.embed_tokens.weight"] for name in ("of-run", "of-next"))
    torch.testing.assert_close(new, torch.cat([old, old.mean(0, keepdim=True)]))

    borrowed = {"model.tokenizer": str(tmp_path / "run"), "model.chat_template": str(tmp_path / "run")}
    dumped = [
        truemesh("data", "--dump", "--data.train", chats, keys=each).out
        for each in (borrowed, {"model.name": str(tmp_path / "run")})
    ]
    assert dumped[0] == dumped[1]


def test_an_adapter_generates_and_exports_as_its_run_does(truemesh, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Q", "completion": "yes"}])
    keys = {"model.name": str(base_model(tmp_path / "base")), "data.train": str(rows), "data.seq_len": 32}
    keys |= LORA | {"train.steps": 5, "train.batch": 1, "optim.lr": 0.05, "report.picture": False}
    truemesh("train", "--out", tmp_path / "run", keys=keys)
    truemesh("export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    run, adapter, base = (
        truemesh("generate", tmp_path / name, "Q", "--max-tokens", 8) for name in ("run", "adapter", "base")
    )
    assert run.out == adapter.out != base.out
    assert "Using the checkpoint" in run.err and "Using the adapter" in adapter.err and "pretrained" in base.err
    for name in ("run", "adapter"):
        truemesh("export", tmp_path / name, tmp_path / f"of-{name}")
    assert_same(weights_in(tmp_path / "of-adapter"), weights_in(tmp_path / "of-run"), 1e-6)


def test_random_weights_that_nobody_asked_for_are_warned_of(truemesh, keys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(fixtures.CONFIGS["llama"]))
    for number, (change, warns, why) in enumerate(
        [
            ({"model.name": str(tmp_path)}, True, "has a config.json and no weights"),
            ({"model.name": "Llama-Tiny"}, True, "names a preset"),
            ({"model.name": "llama-tiny"}, False, "names a preset"),
            ({"model.name": str(tmp_path), "model.pretrained": False}, False, "model.pretrained is false"),
        ]
    ):
        for command in ("eval", "train"):
            own = keys() | change | {"train.steps": 1, "out": str(tmp_path / str(number))}
            lines = [line for line in truemesh(command, keys=own).err.splitlines() if "random weights" in line]
            assert [line.startswith("warning") for line in lines] == [True] * warns + [False]
            assert why in lines[-1]


def test_a_run_is_resumed_or_started_from_but_not_both(truemesh, keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = keys() | {"model.name": "Llama-Tiny", "data.validation": [], "train.steps": 1}
    truemesh("train", "--out", "runs/x", keys=own)
    resumed = truemesh("train", "runs/x/recipe.toml", "--train.steps", 2).err
    assert "from the run's checkpoint" in resumed and "warning: The model starts" not in resumed
    assert "needs a folder of its own" in truemesh("train", keys=own | {"model.name": "runs/x"}, status=2).err


def test_an_engine_starts_from_a_run_and_says_so(truemesh, keys, tmp_path, capfd):
    truemesh("train", "--out", tmp_path / "run", keys=keys())
    truemesh("export", tmp_path / "run", tmp_path / "export")
    with library.Engine(model={"name": tmp_path / "run"}, train={"dtype": "float64", "device": "cpu"}) as engine:
        assert_same(dict(engine.weights()), weights_in(tmp_path / "export"), 0)
    assert "from the checkpoint" in capfd.readouterr().err


def test_an_answer_ends_before_a_stop_string(truemesh, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "abc ### def"}])
    keys = {"data.train": str(rows), "data.seq_len": 16, "train.steps": 30, "train.batch": 1, "optim.lr": 3e-3}
    truemesh("train", "--out", tmp_path / "run", "--report.no-picture", keys=keys)
    truemesh("export", tmp_path / "run", tmp_path / "export")
    for stops, answer in ((None, "bc ### def"), (" ##", "bc"), (["e", "###"], "bc ")):
        (tmp_path / "export/generation_config.json").write_text(json.dumps({"stop_strings": stops}))
        assert truemesh("generate", tmp_path / "export", "a", "--no-chat").out == answer + "\n"
