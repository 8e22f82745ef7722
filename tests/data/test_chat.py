# ruff: noqa: E501  (a template is one line)

import json

import pytest

from truemesh.data.corpus import open_corpus
from truemesh.data.tokenizer import Tokenizer, byte_tokenizer_files
from truemesh.errors import InputError

END = "<|endoftext|>"
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say hi"},
    {"role": "assistant", "content": "hi"},
    {"role": "user", "content": [{"type": "text", "text": "Again"}]},
    {"role": "assistant", "content": " hi again "},
]
PROMPT = "{% if add_generation_prompt %}[assistant]\n{% endif %}"
TEMPLATES = {
    "plain": ("{% for m in messages %}[{{ m.role }}]\n{{ m.content }}END\n{% endfor %}", ["hiEND", " hi again END"]),
    "trims": ("{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }} END{% endfor %}", ["hi END", "hi again END"]),
    "thinks only in the last turn": (
        "{% for m in messages %}[{{ m.role }}]\n{{ '<t></t>' if loop.last and m.role == 'assistant' }}{{ m.content }}END{% endfor %}",
        ["hiEND", "<t></t> hi again END"],
    ),
    "has no end token": ("{% for m in messages %}[{{ m.role }}]\n{{ m.content }}|{% endfor %}", ["hi", " hi again "]),
}  # fmt: skip


def learnt(tmp_path, row, template=None):
    """The stretches of text that are targets."""
    files = byte_tokenizer_files()
    if template is not None:
        files["chat_template.jinja"] = (template.replace("END", END) + PROMPT * bool(template)).encode()
    (tmp_path / "chat.jsonl").write_text(json.dumps(row))
    tokenizer = Tokenizer(files)
    targets = open_corpus([str(tmp_path / "chat.jsonl")], tokenizer, 257, tmp_path / "cache").array("targets")
    text = "".join("\0" if token < 0 else tokenizer._opened.decode([token]) for token in targets.tolist())
    return [part.replace(END, "END") for part in text.split("\0") if part]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_assistant_turn_is_learnt_with_its_end_token(tmp_path, name):
    template, expected = TEMPLATES[name]
    assert learnt(tmp_path, {"messages": CONVERSATION}, template) == expected


def test_tool_calls_are_learnt_and_their_results_are_not(tmp_path):
    call = [{"function": {"name": "add", "arguments": {"a": 1}}}]
    messages = [
        {"role": "user", "content": "1?", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": call},
        {"role": "tool", "content": "one"},
        {"role": "assistant", "content": "one"},
    ]
    assert learnt(tmp_path, {"messages": messages}) == [f"{json.dumps(call)}END", "oneEND"]
    needs_the_call = (
        "{% for m in messages %}[{{ m.role }}]\n{% if m.role == 'tool' %}{{ messages[loop.index0 - 1].tool_calls[0].x }}"
        "{% endif %}{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}END{% endfor %}"
    )
    assert learnt(tmp_path, {"messages": messages}, needs_the_call) == ["addEND", "oneEND"]


@pytest.mark.parametrize(
    ("messages", "template", "cause"),
    [
        ("hello", None, "must be a list"),
        ([{"from": "human", "value": "hi"}], None, "must be a list"),
        (CONVERSATION[:2], None, "nothing to learn"),
        ([{"role": "assistant"}], None, 'no "content"'),
        ([{"role": "assistant", "content": [{"type": "video"}]}], None, "list of parts"),
        (CONVERSATION, "{{ raise_exception('no system role') }}", "refuses the conversation: no system role"),
        (CONVERSATION, "", "no chat template"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line(tmp_path, messages, template, cause):
    with pytest.raises(InputError, match=rf"chat\.jsonl:1.*{cause}"):
        learnt(tmp_path, {"messages": messages}, template)
