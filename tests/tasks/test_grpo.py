"""GRPO's samples and rewards, and the ways in which this kind of training goes wrong without a sound."""

import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import truemesh as api
from tests import fixtures
from tests.api.engines import assert_close
from tests.tasks import runs
from truemesh import rewards
from truemesh.engine import RankEngine

HERE = "tests.tasks.test_grpo"
CALLS = []


def noting(**given):
    CALLS.append(given)
    return [len(set(ids)) for ids in given["completion_ids"]]


async def at_leisure(completion_ids):
    return [1.0] * len(completion_ids)


def raises(trap, **_):
    return [1 / (not each) for each in trap]


def exits(trap, **_):
    return [sys.exit() if each else 1 for each in trap]


def gives_nan(trap, **_):
    return [math.nan if each else 1 for each in trap]


def gives_text(trap, **_):
    return ["1" if each else 1 for each in trap]


def gives_too_few(trap, **_):
    return [1 for each in trap if not each]


def kills(completion_ids, trap, **_):
    if any(trap) and os.environ.get("KILL"):
        os.killpg(0, signal.SIGKILL)
    return [len(set(ids)) for ids in completion_ids]


@pytest.fixture
def keys(model, tmp_path):
    """The trap is in the third step's second row."""
    keys = runs.keys_of("grpo", model("dense"), tmp_path) | {"grpo.updates": 1, "grpo.weights": []}
    fixtures.write_jsonl(
        tmp_path / "rows.jsonl", [row | {"trap": at == 9} for at, row in enumerate(runs.rows_of("grpo"))]
    )
    return keys


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ("raises", "rows.jsonl:10: the reward {} raised ZeroDivisionError"),
        ("exits", "rows.jsonl:10: the reward {} raised SystemExit"),
        ("gives_nan", "rows.jsonl:10: the reward {} returned NaN"),
        ("gives_text", "rows.jsonl:10: the reward {} returned '1'"),
        ("gives_too_few", "rows.jsonl:9 and 3 more rows: the reward {} returned 15 values for 20 samples"),
    ],
)
def test_a_bad_reward_names_its_row_and_loses_no_step(keys, tmp_path, reward, cause):
    with pytest.raises(api.InputError) as error:
        api.train(**keys | {"grpo.rewards": [name := f"{HERE}:{reward}"]})
    assert cause.format(name) in str(error.value) and "Step 2 is saved" in str(error.value)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000002"]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_and_so_it_does_on_several_ranks(truemesh, keys):
    error = truemesh("train", keys=keys | {"grpo.rewards": [f"{HERE}:raises"], "mesh.dp_shard": 2}, status=2).err
    assert error.count("ZeroDivisionError") == 1 and "Step 2 is saved" in error


def test_it_trains_on_the_very_ids_and_calls_rewards_as_trl_does(tmp_path, monkeypatch):
    """Random bytes are no UTF-8, so their text would tokenise to other ids."""
    rows = [
        {"prompt": [{"role": "user", "content": "Hi"}], "Answer": 4},
        {"prompt": [{"role": "user", "content": "Yo"}]},
    ]
    seen, real = [], RankEngine.forward_backward
    monkeypatch.setattr(RankEngine, "forward_backward", lambda *given: seen.extend(given[1]) or real(*given))
    CALLS.clear()
    api.train(
        task="grpo",
        out=tmp_path,
        model={"name": "llama-tiny"},
        data={"train": fixtures.write_jsonl(tmp_path / "rows.jsonl", rows), "shuffle": False, "seq_len": 128},
        train={"steps": 1, "batch": 2, "device": "cpu"},
        grpo={"rewards": [f"{HERE}:noting", f"{HERE}:at_leisure"], "weights": [1.0, 0.5], "group": 3, "max_tokens": 9},
        report={"tensorboard": False, "picture": False},
    )
    [call], lines, [metrics] = CALLS, runs.lines_of(tmp_path / "samples.jsonl"), fixtures.metrics(tmp_path)
    assert call == {
        "prompts": [row["prompt"] for row in rows for _ in range(3)],
        "completions": [[{"role": "assistant", "content": line["completion"]}] for line in lines],
        "completion_ids": [line["completion_ids"] for line in lines],
        "Answer": [4] * 3 + [None] * 3,
    }
    assert any("\ufffd" in line["completion"] for line in lines)
    assert [line["reward"] for line in lines] == [len(set(ids)) + 0.5 for ids in call["completion_ids"]]
    assert metrics["reward"] == pytest.approx(sum(line["reward"] for line in lines) / 6)
    # A sample that was cut has no end token among its targets.
    targets = sorted(token for batch in seen for token in batch.targets.flatten().tolist() if token >= 0)
    assert targets == sorted(token for ids in call["completion_ids"] for token in ids)
    assert [line["finished"] for line in lines] == [ids[-1] == 256 for ids in call["completion_ids"]]
    assert metrics["cut_samples"] > 0
    # Each prompt is read once for its group.
    read = sum(int((~batch.is_padding()).sum()) for batch in seen)
    assert read == sum(len(line["prompt_ids"]) - 1 for line in lines[::3]) + len(targets)


@pytest.mark.timeout(300)
def test_ranks_and_steps_with_one_prompt_draw_their_own_samples(keys, tmp_path):
    fixtures.write_jsonl(tmp_path / "rows.jsonl", [{"prompt_ids": [5, 6], "liked": 1}])
    lines = runs.trained(keys | {"mesh.dp_shard": 2, "optim.lr": 0.0, "train.steps": 2})["samples"]
    groups = {str([line["completion_ids"] for line in lines[at : at + 5]]) for at in range(0, 40, 5)}
    assert len(groups) == 8


def test_a_column_that_one_source_lacks_is_none_there(keys, tmp_path):
    other = fixtures.write_jsonl(tmp_path / "other.jsonl", [{"prompt_ids": [5]}])
    mixture = [{"path": str(other), "weight": 100}, {"path": keys["data.train"][0], "weight": 1}]
    CALLS.clear()
    api.train(**keys | {"data.train": mixture, "grpo.rewards": [f"{HERE}:noting"], "train.steps": 1})
    assert CALLS[0]["liked"] == [None] * 20


def test_a_column_that_no_row_has_is_refused_at_once(keys, tmp_path):
    with pytest.raises(api.InputError, match=r"liked, trap, and is missing a required .*argument: 'answer'"):
        api.train(**keys | {"grpo.rewards": ["truemesh.rewards:number"]})
    fixtures.write_jsonl(tmp_path / "rows.jsonl", [{"prompt_ids": [5], " Liked ": 1}])
    assert api.train(**keys | {"train.steps": 1})["steps"] == 1


def test_a_step_whose_samples_are_all_dropped_changes_nothing(truemesh, keys, tmp_path):
    model = fixtures.save_model(tmp_path / "endless", fixtures.CONFIGS["one-kv-head"] | {"eos_token_id": None})
    output = truemesh("train", keys=keys | {"model.name": str(model), "grpo.drop_cut": True, "train.steps": 1})
    assert "grpo.drop_cut left no sample" in output.err
    assert fixtures.metrics(tmp_path / "run")[0]["loss"] is None


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_killed_run_resumes_to_the_same_samples_on_another_mesh(keys, tmp_path):
    keys |= {"grpo.rewards": [f"{HERE}:kills"], "grpo.updates": 2, "train.steps": 6, "checkpoint.every": 3}
    command = [sys.executable, "-m", "truemesh", "train", *fixtures.flags(keys | {"mesh.dp_shard": 2})]
    root, environment = Path(__file__).parents[2], os.environ | {"KILL": "1"}
    killed = subprocess.run(command, cwd=root, env=environment, start_new_session=True, check=False)
    assert killed.returncode and len(fixtures.metrics(tmp_path / "run")) == 4
    assert_close(runs.trained(keys | {"mesh.tp": 2}), runs.trained(keys | {"out": str(tmp_path / "whole")}))


@pytest.mark.parametrize(
    ("reward", "text", "wanted", "score"),
    [
        (rewards.exact_match, " Paris\n", "Paris", 1),
        (rewards.exact_match, "paris", "Paris", 0),
        (rewards.exact_match, "0", 0, 1),
        (rewards.exact_match, "Paris", None, None),
        (rewards.number, "3 boxes make 1,200.00.", "So 3 * 400\n#### 1200", 1),
        (rewards.number, "It is 12, or 13", 12, 0),
        (rewards.number, "It is \N{MINUS SIGN}4", -4, 1),
        (rewards.number, "pages 3-4", 4, 1),
        (rewards.number, "about .5", 0.5, 1),
        (rewards.number, "0.00001", 1e-5, 1),
        (rewards.number, "no idea", 4, 0),
        (rewards.pattern, "<think>\na\n</think>4", r"^<think>.*</think>\d$", 1),
        (rewards.pattern, "4", "<think>", 0),
    ],
)
def test_the_plain_rewards(reward, text, wanted, score):
    assert reward([text, [{"role": "assistant", "content": text}]], [wanted] * 2) == [score] * 2


def test_a_prompt_whose_ids_decode_to_no_text_is_judged(tmp_path):
    data = fixtures.write_jsonl(tmp_path / "rows.jsonl", [{"prompt_ids": [400]}])
    config = {**fixtures.CONFIGS["llama"], "vocab_size": 401}
    fixtures.save_model(tmp_path / "model", config)
    model, grpo = {"name": tmp_path / "model", "tokenizer": "bytes"}, {"rewards": [f"{HERE}:noting"], "max_tokens": 2}
    CALLS.clear()
    api.train(task="grpo", model=model, data={"train": [data]}, grpo=grpo, train={"steps": 1, "batch": 1}, out=tmp_path)
    assert set(CALLS[0]["prompts"]) == {""}
