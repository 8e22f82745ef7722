"""What the commands say of the rows that they leave out, and of runs whose rows an earlier version read otherwise."""

import json
import shutil
from pathlib import Path

import pytest

from tests.data.chatting import answer, tokenizer_files, trl_template, user
from tests.fixtures import metrics, write_jsonl
from truemesh.files import write_files

KEPT = Path(__file__).parents[1] / "checkpoint" / "kept" / "chats"
GOOD = {"messages": [user("Q"), answer("A", "R"), user("Thanks")]}
MARKED = {"messages": [user("Q"), answer("Wrong", loss=False), user("No"), answer("A")]}


@pytest.fixture
def keys(tmp_path):
    write_files(tmp_path / "tokenizer", tokenizer_files(trl_template("gptoss")))
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [GOOD, MARKED, {"messages": [user("Q")]}]) for name in "ab"]
    files[1].write_text(files[1].read_text() + json.dumps({"text": "x" * 600}))
    return {
        "model.name": "llama-tiny",
        "model.tokenizer": str(tmp_path / "tokenizer"),
        "data.train": [{"path": str(file), "weight": 1} for file in files],
        "data.seq_len": 512,
        "data.skip_bad": True,
        "data.drop_long": True,
        "train.batch": 1,
        "out": str(tmp_path / "run"),
    }


def test_data_shows_what_is_left_out_and_why(truemesh, keys):
    found = json.loads(truemesh("data", "--json", keys=keys).out)["left_out"]
    counts = {kind: entry["count"] for kind, entry in found.items()}
    assert counts == {"bad": 2, "marked_turn": 2, "last_message": 2, "too_long": 1}
    shown = truemesh("data", "--data.chat-template-kwargs", '{ reasoning_effort = "low" }', keys=keys).out
    assert "1 bad row: skipped. First: " in shown and 'a.jsonl:3: no message has the role "assistant"' in shown
    assert "Reasoning: low" in shown


def test_train_warns_once_for_each_kind_and_its_export_stops_only_where_an_answer_ends(truemesh, keys, tmp_path):
    said = truemesh("train", "--train.steps", 1, keys=keys).err
    for warning in ("2 bad rows: skipped", "2 assistant turns: not learnt", "2 messages: left out", "1 document: long"):
        assert said.count(f"warning: {warning}") == 1
    assert "The default of" not in said
    truemesh("export", tmp_path / "run", tmp_path / "export")
    stops = json.loads((tmp_path / "export" / "generation_config.json").read_text())["eos_token_id"]
    added = json.loads((tmp_path / "export" / "tokenizer.json").read_text())["added_tokens"]
    assert {token["content"] for token in added if token["id"] in stops} == {"<eos>", "<|return|>"}


def test_default_steps_that_make_many_epochs_are_warned_of(tmp_path, capfd):
    import truemesh

    data = {"train": write_jsonl(tmp_path / "a.jsonl", [{"text": "x" * 15}] * 40), "seq_len": 16}
    truemesh.train(model={"name": "llama-tiny"}, data=data, out=tmp_path / "run", on_step=lambda metrics: True)
    assert "The default of 1,000 steps makes 200 epochs" in capfd.readouterr().err


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Two runs of the first release, of four steps, with the checkpoint of the second."""
    monkeypatch.chdir(shutil.copytree(KEPT, tmp_path / "kept"))


def test_a_released_run_on_ordinary_conversations_goes_on_with_the_batches_that_it_had(truemesh, kept):
    written = metrics(Path("plain"))
    said = truemesh("train", "plain/recipe.toml").err
    assert "resumed after step 2" in said and "corrected" not in said
    assert metrics(Path("plain")) == [pytest.approx(line, abs=1e-5) for line in written]


def test_a_released_run_with_wrong_targets_goes_on_with_corrected_ones_and_says_so(truemesh, kept):
    written = metrics(Path("marked"))
    said = truemesh("train", "marked/recipe.toml").err
    assert "resumed after step 2" in said and "goes on with corrected ones" in said
    assert len(now := metrics(Path("marked"))) == 4 and now[:2] == written[:2] and now[2:] != written[2:]
    assert "corrected" not in truemesh("train", "marked/recipe.toml", "--train.steps", 5).err


@pytest.mark.parametrize("change", ["file", "template"])
def test_a_change_of_the_users_own_does_not_pass_for_a_correction(truemesh, kept, change):
    Path("other.jinja").write_text("{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}")
    flags = ["--data.train", "plain.jsonl"] if change == "file" else ["--model.chat-template", "other.jinja"]
    assert "was given other rows" in truemesh("train", "marked/recipe.toml", *flags, status=2).err


def test_eval_warns_if_the_held_out_documents_may_be_others_than_the_runs(truemesh, keys, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": str(n)} for n in range(9)])
    keys = {
        "model.name": "llama-tiny",
        "data.train": str(path),
        "data.hold_out": 0.3,
        "data.seq_len": 8,
        "out": keys["out"],
    }
    truemesh("train", "--train.steps", 1, keys=keys)
    assert "now held out" not in truemesh("eval", keys=keys).err
    write_jsonl(path, [{"text": str(n)} for n in range(19)])
    assert "now held out" in truemesh("eval", keys=keys).err


def test_generate_asks_with_the_template_arguments_that_the_run_was_trained_with(truemesh, tmp_path):
    template = (
        "{{ raise_exception('no style') if style != 'brief' }}{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    )
    write_files(tmp_path / "tokenizer", tokenizer_files(template))
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": "A"}])
    keys = {"model.name": "llama-tiny", "model.tokenizer": str(tmp_path / "tokenizer"), "data.train": str(data)}
    keys |= {"data.seq_len": 16, "train.steps": 1, "train.batch": 1, "out": str(tmp_path / "run")}
    truemesh("train", "--data.chat-template-kwargs", '{ style = "brief" }', keys=keys)
    assert "tokens" in json.loads(truemesh("generate", tmp_path / "run", "Q", "--max-tokens", 1, "--json").out)
