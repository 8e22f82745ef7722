"""`verify` holds the recipe's own rows to transformers' tokenizer."""

import json

import datasets
import pytest

from tests.check.test_verify import instead
from tests.data.chatting import answer, calling, tokenizer_files, trl_template, user
from tests.data.test_chat import TEMPLATES
from tests.data.test_published_templates import cases
from truemesh.data import chat, corpus, example_corpus, example_rows
from truemesh.data.tokenizer import Tokenizer
from truemesh.files import write_files
from truemesh.models.source import find_model
from truemesh.run import data
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve_any_batch
from truemesh.verifier.gaps import NotCovered
from truemesh.verifier.own_data import fault_in_data

ASKED = [user("Ask?"), answer("An answer."), user(" Again,\n\nplease ")]
ROWS = {
    "lm": [
        {"text": "Some  text, and é.\n", "id": 3},
        {"input_ids": [5, 6, 7, 8, 9], "labels": [5, 6, -100, 8, 3]},
        {"text": "It ends itself<eos>"},
        {"messages": [*ASKED, answer(" A last one\n")]},
        {"messages": [{"role": "system", "content": "Rule."}, user("Ask?"), answer("\nYes")]},
        {"messages": [user("Ask?"), answer("Ans.", "Why.")]},
        {"text": " "},
        {"input_ids": [5]},
        {"input_ids": [5, 6], "labels": [-100, -100]},
        {"prompt": "Ask?", "completion": " A reply"},
        {"prompt": ASKED, "completion": [answer("Reply")]},
    ],
    "dpo": [
        {"prompt": "Ask ", "chosen": "A good one", "rejected": "A bad one, " * 40},
        {"prompt": ASKED, "chosen": [answer("Good")], "rejected": [answer("Bad")]},
        {"chosen": [*ASKED, answer("Good")], "rejected": [*ASKED, answer("Bad")]},
    ],
    "kto": [
        {"prompt": "Ask?", "completion": "Good", "label": True},
        {"prompt": "Ask?", "completion": "Poor", "label": "false"},
        {"prompt": ASKED, "chosen": [answer("Good")], "rejected": [answer("Bad")]},
    ],
    "grpo": [{"prompt": "Ask?", "answer": "4"}, {"prompt": ASKED, "answer": "5"}],
}


def fault(*given, **keys):
    """In the rows that can be compared."""
    try:
        return fault_or_gap(*given, **keys)
    except NotCovered as gap:
        if all(each.startswith("the tokens of ") for each in str(gap).split("; ")):
            return None
        raise


def fault_or_gap(tmp_path, rows, template="qwen3", task="lm", copies=1, **keys):
    template = trl_template(template) if template.isidentifier() else template
    (folder := tmp_path / str(len([*tmp_path.iterdir()]))).mkdir()
    config = dict(find_model("llama-tiny").config) | {"vocab_size": 512, "max_position_embeddings": 4096}
    write_files(folder, tokenizer_files(template, adds_bos=True) | {"config.json": json.dumps(config).encode()})
    paths = [str(folder / f"{number}.jsonl") for number in range(copies)]
    for path in paths:
        (folder / path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    own = {
        "model.name": str(folder),
        "model.pretrained": False,
        "task": task,
        "data.train": paths,
        "data.seq_len": 2048,
    }
    own |= {f"data.{key}": value for key, value in keys.items()} | ({"grpo.max_tokens": 4} if task == "grpo" else {})
    return fault_in_data(*resolve_any_batch(read_recipe(None, own))[:2], folder / "cache")


@pytest.mark.parametrize("name", cases())
def test_no_published_template_is_refused(tmp_path, name):
    for task, rows in ROWS.items():
        try:
            assert fault(tmp_path, rows, name, task, skip_bad=True) is None
        except NotCovered as gap:
            assert "chat template" in str(gap)
    assert fault(tmp_path, ROWS["lm"], name, skip_bad=True, single_pass=True) is None


@pytest.mark.parametrize("name", TEMPLATES)
def test_nor_is_one_without_markers(tmp_path, name):
    template = TEMPLATES[name][0].replace("END", "<eos>") + "{{ '[assistant]\n' if add_generation_prompt }}"
    assert fault(tmp_path, ROWS["lm"], template) is None


def test_nor_are_rows_that_are_cut_or_dropped(tmp_path):
    assert fault(tmp_path, ROWS["dpo"], task="dpo", seq_len=200) is None
    assert fault(tmp_path, ROWS["dpo"], task="dpo", seq_len=200, drop_long=True) is None
    assert fault(tmp_path, [*ROWS["lm"], {"messages": [user("Ask?"), calling("Port")]}] * 20, copies=2) is None
    assert fault(tmp_path, ROWS["lm"], seq_len=60, drop_long=True) is None


def test_nor_are_rows_that_share_a_line(tmp_path):
    (path := tmp_path / "rows.json").write_text(json.dumps([{"text": "One"}, {"text": "Two"}]))
    recipe = read_recipe(None, {"model.name": "llama-tiny", "data.train": str(path)})
    with pytest.raises(NotCovered, match=r"not plain, such as \S+rows\.json:1 \(1 of the first 1\)$"):
        fault_in_data(*resolve_any_batch(recipe)[:2], tmp_path / "cache")


def test_rows_that_are_not_compared_are_named(tmp_path):
    assert fault_or_gap(tmp_path, ROWS["lm"][:2]) is None
    with pytest.raises(NotCovered, match=r"not plain, such as \S+0\.jsonl:3 \(2 of the first 6\)$"):
        fault_or_gap(tmp_path, ROWS["lm"][:6])
    with pytest.raises(NotCovered, match=r"0\.jsonl, since its rows are a reward model's$"):
        fault_or_gap(tmp_path, ROWS["dpo"], task="reward")
    with pytest.raises(NotCovered, match=r"since some of its answers are not learnt as they are written$"):
        fault_or_gap(tmp_path, [{"messages": [user("Ask?"), answer("One<|im_end|>two")]}])


def test_validation_reads_its_own_split(tmp_path, monkeypatch):
    splits = {name: datasets.Dataset.from_dict({"text": [f"For {name}"]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(path := str(tmp_path / "splits"))
    recipe = read_recipe(None, {"model.name": "llama-tiny", "data.train": path, "data.validation": path})
    assert fault_in_data(*resolve_any_batch(recipe)[:2], tmp_path / "cache") is None
    instead(monkeypatch, data, "_open", lambda real, *given: real(*given[:3]))
    assert "/test/" in fault_in_data(*resolve_any_batch(recipe)[:2], tmp_path / "cache")


def no_end_token(monkeypatch):
    monkeypatch.setattr(Tokenizer, "_ended", lambda own, ids, text: ids)


def a_start_token_is_dropped(monkeypatch):
    monkeypatch.setattr(Tokenizer, "_started_once", lambda own, ids: ids[1:])


def only_the_last_turn_is_learnt(monkeypatch):
    instead(monkeypatch, chat.ChatEncoder, "encode", lambda real, *given: real(*given)[-1:])


def prompts_are_learnt(monkeypatch):
    instead(monkeypatch, chat.ChatEncoder, "_labelled", lambda real, *given: chat.Labelled(*[real(*given).ids] * 2))


def the_sides_are_swapped(monkeypatch):
    monkeypatch.setattr(example_rows, "_SIDES", ("rejected", "chosen"))


def the_templates_arguments_are_lost(monkeypatch):
    instead(monkeypatch, chat, "ChatTemplate", lambda real, opened, tools, _, stops: real(opened, tools, {}, stops))


def any_label_in_words_is_good(monkeypatch):
    monkeypatch.setattr(example_rows, "_label", lambda value: float(bool(value["label"])))


def a_prompt_trades_with_itself(monkeypatch):
    instead(monkeypatch, example_corpus, "mismatched", lambda real, own, size: [real([each], size)[0] for each in own])


def a_file_is_not_read(monkeypatch):
    instead(monkeypatch, corpus, "shards_of", lambda real, groups, how: real(groups[:1], how))


@pytest.mark.parametrize(
    ("plant", "task", "message"),
    [
        (no_end_token, "lm", "0.jsonl:1 are not its own text"),
        (no_end_token, "kto", "0.jsonl:1 are not its own text"),
        (a_start_token_is_dropped, "grpo", "0.jsonl:1 does not have the tokens"),
        (only_the_last_turn_is_learnt, "lm", "0.jsonl:4 has 1 stretches of targets, and should have 2"),
        (prompts_are_learnt, "lm", "0.jsonl:4 does not have the tokens"),
        (the_sides_are_swapped, "dpo", "0.jsonl:1 are not its own text"),
        (the_templates_arguments_are_lost, "grpo", "0.jsonl:2 does not have the tokens"),
        (any_label_in_words_is_good, "kto", "0.jsonl:2 has the wrong label"),
        (a_prompt_trades_with_itself, "kto", "is not given the answer to another"),
        (a_file_is_not_read, "lm", "1.jsonl is not read"),
    ],
)
def test_it_finds(tmp_path, monkeypatch, plant, task, message):
    keys = {"task": task, "copies": 2, "chat_template_kwargs": {"enable_thinking": task != "grpo"}}
    assert fault(tmp_path, ROWS[task], **keys) is None
    plant(monkeypatch)
    assert message in fault(tmp_path, ROWS[task], **keys)
