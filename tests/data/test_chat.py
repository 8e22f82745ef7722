# ruff: noqa: E501  (a template is one line)

import json

import pytest

from truemesh.data.corpus import open_corpus
from truemesh.data.sources import DataSource
from truemesh.data.tokenizer import Tokenizer
from truemesh.data.tokenizer_files import byte_tokenizer_files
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
        ["<t></t>hiEND", "<t></t> hi again END"],
    ),
    "has no end token": ("{% for m in messages %}[{{ m.role }}]\n{{ m.content }}|{% endfor %}", ["hiEND", " hi again END"]),
}  # fmt: skip


def learnt(tmp_path, row, template=None):
    """The stretches of text that are targets."""
    files = byte_tokenizer_files()
    if template is not None:
        files["chat_template.jinja"] = (template.replace("END", END) + PROMPT * bool(template)).encode()
    (tmp_path / "chat.jsonl").write_text(json.dumps(row))
    tokenizer = Tokenizer(files)
    targets = open_corpus([DataSource(str(tmp_path / "chat.jsonl"))], tokenizer, 257, tmp_path / "cache").array(
        "targets"
    )
    text = "".join("\0" if token < 0 else tokenizer.opened.decode([token]) for token in targets.tolist())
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
        "{% endif %}{{ m.tool_calls[0].function.name ~ m.tool_calls[0].function.arguments | tojson if m.tool_calls else m.content }}END{% endfor %}"
    )
    assert learnt(tmp_path, {"messages": messages}, needs_the_call) == ['add{"a": 1}END', "oneEND"]


# Drops a call's thought once an answer follows, and names the call again in front of its result.
FORGETFUL = (
    "{{ strftime_now('%Y') }}{% for m in messages %}{% if m.role == 'tool' %}[{{ messages[loop.index0 - 1].tool_calls[0].function.name }}]{{ m.content }}END"
    "{% elif m.tool_calls %}[assistant]\n{{ m.thinking if messages[-1].tool_calls }}"
    "{{ m.tool_calls[0].function.name }}({{ m.tool_calls[0].function.arguments | tojson }})END"
    "{% else %}[{{ m.role }}]\n{{ m.content }}END{% endif %}{% endfor %}"
)


def test_calls_are_found_where_later_turns_change_them(tmp_path):
    def call(name, arguments):
        return {
            "role": "assistant",
            "thinking": "hm",
            "tool_calls": [{"function": {"name": name, "arguments": arguments}}],
        }

    result = {"role": "tool", "content": "result"}
    messages = [{"role": "user", "content": "?"}, call("f", {}), result, call("g", '{"a": 1}')]
    assert learnt(tmp_path, {"messages": messages}, FORGETFUL) == ["hmf({})END", 'hmg({"a": 1})END']
    messages += [result, {"role": "assistant", "content": "done", "tool_calls": []}]
    assert learnt(tmp_path, {"messages": messages}, FORGETFUL) == ["hmf({})END", 'hmg({"a": 1})END', "doneEND"]


def test_a_greeting_is_learnt_a_turn_of_no_weight_is_not_and_the_date_is_fixed(tmp_path):
    template = "{{ raise_exception('no question') if messages | length < 2 }}" + TEMPLATES["plain"][0]
    messages = [CONVERSATION[0], CONVERSATION[2], CONVERSATION[1], CONVERSATION[4] | {"weight": 0}]
    assert learnt(tmp_path, {"messages": messages}, template) == ["hiEND"]
    dated = "{% for m in messages %}[{{ m.role }}]\n{{ strftime_now('%Y-%j') }}{{ m.content }}END{% endfor %}"
    assert learnt(tmp_path, {"messages": CONVERSATION[:3]}, dated) == ["2025-001hiEND"]


@pytest.mark.parametrize(
    ("messages", "template", "cause"),
    [
        ("hello", None, "must be a list"),
        (["hi"], None, "must be a list"),
        ([{"role": "asistant", "content": "hi"}], None, "Did you mean assistant"),
        ([{"role": "assistant", "content": "hi", "weight": 0.5}], None, "0 or 1"),
        ([{"role": "assistant", "tool_calls": "f()"}], None, "tool call must be an object"),
        ([{"role": "assistant", "tool_calls": [{"name": None, "arguments": {}}]}], None, 'with a "name"'),
        (CONVERSATION[:2], None, "nothing to learn"),
        ([{"role": "assistant"}], None, 'no "content"'),
        ([{"role": "assistant", "content": [{"type": "video"}]}], None, "list of parts"),
        (CONVERSATION, "{{ raise_exception('no system role') }}", "refuses the conversation: no system role"),
        ([{"role": "assistant", "tool_calls": [{"name": "f"}]}], TEMPLATES["plain"][0], "leaves tool calls out"),
        (CONVERSATION, "", "no chat template"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line(tmp_path, messages, template, cause):
    with pytest.raises(InputError, match=rf"chat\.jsonl:1.*{cause}"):
        learnt(tmp_path, {"messages": messages}, template)
