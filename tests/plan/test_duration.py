"""The run's duration, and the cards that talk over PCIe."""

import json

import pytest

from truemesh.plan.hardware import find_hardware


@pytest.fixture
def keys(awkward):
    return {key: awkward()[key] for key in ("model.name", "data.train", "data.seq_len", "train.batch")}


def test_steps_need_no_data(truemesh, keys):
    keys |= {"data.train": ["missing.jsonl"], "train.steps": 10**7}
    plan = json.loads(truemesh("plan", "--json", "--hardware", "rtx4090", keys=keys).out)
    layout = plan["layouts"][0]
    assert plan["steps"] == 10**7
    assert layout["seconds"] == pytest.approx(10**7 * 8 * 23 / layout["tokens_per_s"])
    assert f"{layout['seconds'] / 3600:.1f} h" in truemesh("plan", "--hardware", "rtx4090", keys=keys).out


def test_epochs_make_the_steps_that_train_takes(truemesh, keys, tmp_path):
    keys |= {"train.epochs": 2.5, "data.hold_out": 0.3, "report.picture": False, "report.tensorboard": False}
    trained = json.loads(truemesh("train", "--json", "--out", tmp_path, keys=keys).out)
    assert json.loads(truemesh("plan", "--json", keys=keys).out)["steps"] == trained["steps"]


def test_epochs_of_data_that_is_not_here_leave_only_the_duration_out(truemesh, keys):
    output = truemesh("plan", "--json", keys=keys | {"train.epochs": 1, "data.train": ["missing.jsonl"]})
    plan = json.loads(output.out)
    assert (plan["steps"], plan["layouts"][0]["seconds"], plan["layouts"][0]["fits"]) == (None, None, True)
    assert "duration is left out" in output.err and "missing.jsonl" in output.err


@pytest.mark.parametrize("name", ["rtx4090", "RTX 4090", "rtx-4090", "4090"])
def test_a_card_is_found_as_people_write_it(name):
    assert find_hardware(name).name == "rtx4090"
