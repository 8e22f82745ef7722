"""Every shape of row gives the tokens of its conversation."""

import json

import pytest

from tests.data.reading import BYTES, corpus_of
from truemesh.data.tokenizer import Tokenizer
from truemesh.errors import InputError


def turns(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[index % 2], text), strict=True)) for index, text in enumerate(texts)]


def shared(*texts):
    return turns(*texts, roles=("human", "gpt"), keys=("from", "value"))


SYSTEM, CALL = {"role": "system", "content": "S"}, {"name": "f", "arguments": {"a": 1}}
SILENT = {"role": "assistant", "content": "", "weight": 0}
WITH_A_CALL = [
    *turns("Q"),
    {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
    *turns("R", "A", roles=("tool", "assistant")),
]
SAME = [
    ({"conversations": shared("Q", "A", "Q2", "A2"), "id": 1}, turns("Q", "A", "Q2", "A2")),
    ({"Conversations": shared("Q", "A"), "system": "S"}, [SYSTEM, *turns("Q", "A")]),
    ({"messages": shared("Q", "A"), "prompt": "Q", "text": None}, turns("Q", "A")),
    ({"MESSAGES": turns("Q", "A", roles=("User", "ASSISTANT"), keys=("Role", "Content"))}, turns("Q", "A")),
    ({"messages": json.dumps(turns("Q", "A")), "tools": "[]"}, turns("Q", "A")),
    (
        {
            "conversations": [
                *shared("Q"),
                {"from": "function_call", "value": json.dumps(CALL)},
                *turns("R", "A", roles=("observation", "gpt"), keys=("from", "value")),
            ]
        },
        WITH_A_CALL,
    ),
    ({"prompt": "Q", "context": "I", "response": "A"}, turns("Q\n\nI", "A")),
    ({"messages": turns("Q", "A", "Q2", None)}, [*turns("Q", "A", "Q2"), SILENT]),
    (
        {"messages": [*turns("Q", "A", "Q2"), {"role": "assistant", "content": "B", "train": False}]},
        [*turns("Q", "A", "Q2"), SILENT | {"content": "B"}],
    ),
    ({"Prompt": "Q", "Completion": "A"}, turns("Q", "A")),
    (
        {"prompt": turns("Q", "A", "Q2"), "completion": turns("Q2", "A2")[1:]},
        [*turns("Q"), {"role": "assistant", "content": "A", "weight": 0}, *turns("Q2", "A2")],
    ),
    ({"instruction": "Q", "input": "", "output": "A", "text": "### Q ### A"}, turns("Q", "A")),
    ({"instruction": "Q", "input": "I", "output": "A"}, turns("Q\n\nI", "A")),
    ({"instruction": "Q", "context": "I", "response": "A"}, turns("Q\n\nI", "A")),
    (
        {"instruction": "Q2", "output": "A2", "system": "S", "history": [["Q", "A"]]},
        [SYSTEM, *turns("Q", "A", "Q2", "A2")],
    ),
]


@pytest.mark.parametrize(("row", "messages"), SAME)
def test_a_shape_is_its_conversation(tmp_path, row, messages):
    expected = corpus_of(tmp_path, json.dumps({"messages": messages})).document(0)
    assert corpus_of(tmp_path, json.dumps(row)).document(0) == expected


def test_without_a_template_a_completion_follows_its_prompt(tmp_path):
    base = Tokenizer({name: content for name, content in BYTES.files.items() if "template" not in name})
    ids, labels = corpus_of(tmp_path, '{"prompt": "1+1=", "completion": " 2"}', tokenizer=base).document(0)
    assert [ids] == BYTES.encode(["1+1= 2"])
    assert labels == [-100] * 4 + ids[4:]


def test_named_columns_are_the_only_ones_read(tmp_path):
    row = '{"Question": "Q", "answer": "A", "text": "other"}'
    named = corpus_of(tmp_path, row, prompt="question", completion="answer")
    assert named.fingerprint == corpus_of(tmp_path, json.dumps({"messages": turns("Q", "A")})).fingerprint
    assert corpus_of(tmp_path, row, text="answer").document(0)[0] == BYTES.encode(["A"])[0]
    with pytest.raises(InputError, match=r':1: the row has no "body". Its keys are Question'):
        corpus_of(tmp_path, row, text="body")


def test_rows_with_no_answer_are_skipped_and_counted(tmp_path):
    rows = [{"prompt": "Q", "completion": answer} for answer in ("", None, "A")]
    rows += [{"messages": messages} for messages in (None, [], turns("Q", None))]
    rows += [
        {"prompt": None, "completion": "A"},
        {"instruction": "Q", "output": "", "text": "Q", "history": [["Q", "A"]]},
    ]
    corpus = corpus_of(tmp_path, "\n".join(map(json.dumps, rows)))
    assert (corpus.documents, corpus.skipped) == (1, 7)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": turns("Q", "A"), "text": "other"}, 'another "text"'),
        ({"messages": turns("Q", "A"), "prompt": "Q", "completion": "B"}, "another completion"),
        ({"messages": turns("Q", "A"), "conversations": shared("Q", "B")}, 'both "messages" and "conversations"'),
        ({"prompt": "Q", "completion": "A", "response": "B"}, 'both "completion" and "response"'),
        ({"prompt": "Q", "chosen": "A"}, "keys are prompt, chosen"),
        ({"prompt": "Q", "completion": 2}, '"completion" must be a string'),
        ({"instruction": "Q", "output": "A", "history": ["Q"]}, "pairs"),
        ({"conversations": [{"from": "narrator", "value": "A"}]}, 'role "narrator"'),
    ],
)
def test_an_unclear_row_is_refused(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"data.jsonl:1: .*{cause}"):
        corpus_of(tmp_path, json.dumps(row))
