import json

import pytest

from tests.fixtures import write_jsonl

ROWS = [
    {"prompt": "[bold]\x1b[2J\u202e", "completion": "yes\nno"},
    {"text": ""},
    {"input_ids": list(range(50)), "labels": [7, -100, *range(2, 50)]},
    {"text": "ab"},
]


@pytest.fixture
def keys(tmp_path):
    return {"model.name": "llama-tiny", "data.train": str(write_jsonl(tmp_path / "a.jsonl", ROWS)), "data.seq_len": 40}


def test_the_dump_has_each_document_in_order_with_labels_that_are_not_shifted(truemesh, keys):
    chat, given, text = map(json.loads, truemesh("data", "--dump", keys=keys).out.splitlines())
    assert chat["labels"] == [-100] * 31 + chat["input_ids"][-7:]
    assert given == ROWS[2]
    assert text["labels"] == text["input_ids"] == [64, 65, 256]


def test_the_figures(truemesh, keys):
    found = json.loads(truemesh("data", "--json", "--data.no-pack", keys=keys).out)
    assert found.pop("sources")[0]["lengths"] == {"min": 3, "median": 38, "p95": 50, "max": 50}
    assert found == {
        "documents": 3,
        "tokens": 91,
        "targets": 7 + 48 + 2,
        "skipped": 1,
        "cut": 1,
        "lost_targets": 9,
        "held_out": 0,
        "rows": 3,
        "efficiency": 81 / 120,
        "steps_per_epoch": 1,
        "validation_rows": 0,
    }


def test_the_sample_marks_its_targets_and_is_only_text(truemesh, keys):
    shown = truemesh("data", keys=keys).out
    assert (
        "| user: [bold]\\x1b[2J\\u202e<|endoftext|>assistant: \n  target > yes\n  target > no<|endoftext|>\n" in shown
    )


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ([{"path": "a.jsonl", "weight": 1}, "a.jsonl"], "Give each one, or none"),
        ([{"path": "a.jsonl", "weight": 0}], "no entry with a weight above 0 at the start"),
        ([{"path": "a.jsonl", "weight": {"0": 1, "7": 0}}], "no entry with a weight above 0 after step 7"),
        ([{"path": "a.jsonl", "weight": -1}], "data.train.weight should be 0 to 1e18"),
        ([{"path": "a.jsonl", "weight": {"soon": 1}}], "or a table by step, as { 0 = 3, 5000 = 1 }"),
        ([{"path": "a.jsonl", "wieght": 1}], "Did you mean data.train.weight?"),
        ([{"path": "a.jsonl", "split": "test"}], "only a data set of the hub"),
        ([{"path": "a.jsonl", "columns": {"body": "text"}}], '"body" in columns is no key'),
    ],
)
def test_bad_sources(truemesh, keys, tmp_path, monkeypatch, sources, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in truemesh("data", keys=keys | {"data.train": sources}, status=2).err


def test_validating_on_training_data_and_unused_tools_are_warned_of(truemesh, keys, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [ROWS[0] | {"tools": [{"name": "f"}]}])
    warnings = truemesh("data", "--data.validation", tmp_path, keys=keys).err
    assert "a.jsonl is in both" in warnings
    assert 'leaves the rows\' "tools" out' in warnings
