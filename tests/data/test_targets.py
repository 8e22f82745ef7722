"""A target is a token that the model must generate, in the context that it will have then. The rest is reported."""

import base64
import io
import json

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.data.chatting import BOS, EOS, TOOLS, Lesson, answer, calling, result, tokenizer_for, user
from tests.data.reading import BYTES, corpus_of
from truemesh.data import conversation
from truemesh.data.corpus import open_corpus
from truemesh.data.packing import Packing, held_out
from truemesh.data.shapes import parse_row
from truemesh.data.sources import DataSource
from truemesh.data.template import ChatTemplate
from truemesh.data.tokenising import Keeping
from truemesh.errors import InputError

TWO_THOUGHTS = [user("Q1"), answer("A1", "R1"), user("Q2"), answer("A2", "R2")]
ONE_CALL = [user("Q"), calling("Oban"), result("Oban", "nine"), answer("At nine.")]


def template_of(end, header="[{{ m.role }}]\n", prompt="[assistant]\n", body="{{ m.content }}"):
    loop = "{% for m in messages %}" + header + body + "{{ " + json.dumps(end) + " }}{% endfor %}"
    return loop + "{% if add_generation_prompt %}{{ " + json.dumps(prompt) + " }}{% endif %}"


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_each_turn_is_learnt_with_its_reasoning_after_a_history_that_has_none():
    lesson = Lesson(tokenizer_for("qwen3"), TWO_THOUGHTS)
    assert lesson.learnt == [f"<think>\nR{n}\n</think>\n\nA{n}<|im_end|>" for n in (1, 2)]
    assert "R1" not in lesson.prompts[1] and len(lesson.documents) == 2 and not lesson.left_out


def test_a_single_pass_is_one_document_and_reports_the_reasoning_that_it_loses():
    lesson = Lesson(tokenizer_for("qwen3", single_pass=True), TWO_THOUGHTS)
    assert lesson.learnt == ["A1<|im_end|>", "<think>\nR2\n</think>\n\nA2<|im_end|>"]
    assert len(lesson.documents) == 1 and lesson.left_out == ["single_pass"]


def test_a_single_pass_that_cannot_be_made_is_reported():
    body = "{% if m.role == 'user' %}{{ m.content }} {{ m.content }}{% elif loop.last %}{{ m.content }}{% endif %}"
    messages = [user("Q1"), answer("A1"), user("Q2"), answer("A2")]
    lesson = Lesson(tokenizer_for(template_of("<|end|>", body=body), single_pass=True), messages)
    assert len(lesson.documents) == 2 and lesson.left_out == ["several_passes"]


@pytest.mark.parametrize("single_pass", [False, True])
def test_only_what_ends_an_answer_stops_generation(single_pass):
    lesson = Lesson(tokenizer_for("gptoss", single_pass), [*TWO_THOUGHTS, user("Thanks")])
    assert lesson.ends == {"<|return|>"} and "last_message" in lesson.left_out
    assert all(learnt.endswith("<|return|>") for learnt in lesson.learnt)


def test_a_token_that_also_ends_the_reasoning_does_not_stop_generation():
    body = "{% if m.reasoning_content %}{{ m.reasoning_content }}<|end|>{% endif %}{{ m.content }}"
    lesson = Lesson(tokenizer_for(template_of("<|end|>", body=body)), TWO_THOUGHTS[:2])
    assert lesson.learnt == [f"R1<|end|>A1<|end|>{EOS}"] and lesson.ends == {EOS}


@pytest.mark.parametrize("turn", [answer("<think>\nR\n</think>\n\nA"), answer("R\n</think>\n\nA"), answer("A", "R")])
def test_reasoning_is_learnt_under_a_template_that_cuts_it_off(turn):
    lesson = Lesson(tokenizer_for("deepseek_r1_distill"), [user("Q"), turn])
    assert lesson.prompts[0].endswith("<think>\n") and lesson.learnt[0].startswith("R\n</think>\n\nA<")
    assert not lesson.left_out


@pytest.mark.parametrize(
    ("template", "row", "kinds"),
    [
        ("deepseek_r1_distill", [user("Q"), answer("A")], ["no_reasoning"]),
        ("qwen3_5_nothink", TWO_THOUGHTS[:2], ["reasoning"]),
        ("qwen3", [user("Q"), answer("one</think>two</think>A")], ["text"]),
        ("qwen3", [user("Q"), answer("A<eos>B")], ["stop_inside"]),
        ("gptoss", [user("Q"), calling("Oban", "Mull", "Tiree")], ["tool_call"] * 2),
        ("llama3_1", [user("Q"), calling("Oban", content="a")], ["text"]),
        ("qwen3", [{"role": "developer", "content": "D"}, user("Q"), answer("A")], ["role"]),
        ("gptoss", [user("Q"), {"role": "system", "content": "Q"}, answer("A")], ["system_message"]),
        ("phi3", [user("Q"), result("Oban", "9"), answer("A")], ["tool_message"]),
        ("smollm2", {"messages": [user("Q"), answer("A")], "tools": TOOLS}, ["tools"]),
        ("qwen3", {"messages": [user("Q"), answer("A")], "chat_template_kwargs": {"thonk": 1}}, ["template_kwargs"]),
        ("qwen3", {"messages": [{"role": "system", "content": "S"}, *ONE_CALL], "system": "T"}, ["system_column"]),
        ("qwen3", [user("Q"), answer(" "), user("Q"), answer("A")], ["empty_turn"]),
        ("qwen3", [user("Q"), answer("", tool_calls=[{"name": "f", "arguments": "1 +"}])], ["arguments"]),
        ("qwen3_5_nothink", [answer("Hello"), user("Q"), answer("A")], ["no_prompt"]),
        ("qwen3", {"prompt": "Q", "completion": "A", "label": 0}, ["labelled_zero"]),
        ("qwen3", {"text": "A review", "label": False}, []),
        ("qwen2_5", [user("Q"), answer("It is 42", "42")], ["reasoning"]),
        ("qwen3", [user("Q"), answer("<think>\nHm")], ["open_reasoning"]),
        ("qwen3", [user("Q"), answer("A", train_detail=[{"train": False}])], ["unread_key"]),
        ("qwen3", [user("Q"), answer("A", ["R"])], ["unread_key"]),
        ("qwen3", [user("Q"), answer("A", loss=0.37, training="sft")], []),
        ("gptoss", ONE_CALL, []),
    ],
)
def test_what_is_neither_shown_nor_learnt_is_reported(template, row, kinds):
    lesson = Lesson(tokenizer_for(template), row)
    assert lesson.learnt and lesson.left_out == kinds


def test_a_developers_message_is_shown_as_a_system_message():
    lesson = Lesson(
        tokenizer_for("qwen3"), [{"role": "developer", "content": "In French."}, user("Hi"), answer("Salut")]
    )
    assert lesson.prompts[0].startswith("<|im_start|>system\nIn French.<|im_end|>")


def test_around_a_tools_result_the_model_learns_its_own_part_and_no_more():
    assert Lesson(tokenizer_for("gptoss"), ONE_CALL).learnt[1] == "<|channel|>final<|message|>At nine.<|return|>"
    call = '<|tool_call>call:tide{port:<|"|>Oban<|"|>}<tool_call|><|tool_response>'
    native = [user("Q"), calling("Oban", content="At nine.") | {"tool_responses": [{"name": "tide", "response": "9"}]}]
    for messages in (ONE_CALL, native):
        assert Lesson(tokenizer_for("gemma4"), messages).learnt == [call, "At nine.<turn|>"]
    twice = Lesson(tokenizer_for("deepseekv3"), [*ONE_CALL[:3], calling("Mull")])
    assert 'tide\n```json\n{"port": "Mull"}' in twice.learnt[1]


def test_a_turn_ends_with_the_next_messages_marker_where_it_has_none_of_its_own():
    lesson = Lesson(tokenizer_for("glm4moe"), ONE_CALL)
    assert lesson.learnt[0].endswith("</tool_call><|observation|>") and lesson.learnt[1].endswith("nine.<|user|>")
    assert lesson.ends == {"<|observation|>", "<|user|>"}


@pytest.mark.parametrize("single_pass", [False, True])
@pytest.mark.parametrize("end", ["", "\n\n", "<|end_of_turn|>\n"])
def test_the_end_of_text_token_ends_a_turn_where_no_one_token_does(end, single_pass):
    messages = [user("Q1"), answer("One"), user("Q2"), answer("Two")]
    lesson = Lesson(tokenizer_for(template_of(end), single_pass, markers=[]), messages)
    assert lesson.learnt == [f"One{EOS}", f"Two{EOS}"] and lesson.ends == {EOS}
    assert EOS not in lesson.prompts[1] and lesson.left_out == ["no_end"] * 2


def test_no_token_reaches_from_the_prompt_into_the_answer():
    template = template_of("<|end|>", header="{{ m.role }}: ", prompt="assistant: ")
    lesson = Lesson(tokenizer_for(template), [user("Q"), answer("A1"), user("Q"), answer("A2")])
    assert lesson.learnt == ["A1<|end|>", "A2<|end|>"] and all(each.endswith(": ") for each in lesson.prompts)
    plain = Lesson(tokenizer_for(""), {"prompt": "Q: ", "completion": "A"})
    assert (plain.prompts, plain.learnt) == (["Q: "], [f"A{EOS}"])


@pytest.mark.parametrize("row", [{"text": f"{BOS}QA{EOS}"}, {"text": "QA"}, {"prompt": f"{BOS}Q", "completion": "A"}])
def test_a_text_starts_and_ends_once(row):
    lesson = Lesson(tokenizer_for("", adds_bos=True), row)
    assert lesson.decode(lesson.documents[0].tokens) == f"{BOS}QA{EOS}"


@pytest.mark.parametrize("empty", ["", " ", None, "null", "{}"])
def test_empty_arguments_are_an_empty_object_and_the_others_are_objects_too(empty):
    given = [empty, '{"port":"Oban"}', json.dumps('{"port": "Mull"}')]
    calls = [answer(None, tool_calls=[{"function": {"name": "f", "arguments": each}}]) for each in given]
    lesson = Lesson(tokenizer_for("qwen2_5"), [each for call in calls for each in (user("Q"), call)])
    found = [json.loads(learnt.split("\n")[1])["arguments"] for learnt in lesson.learnt]
    assert found == [{}, {"port": "Oban"}, {"port": "Mull"}]


@pytest.mark.parametrize("key", ["loss", "weight", "train", "training"])
def test_a_turn_that_is_marked_is_context_alone(key):
    lesson = Lesson(tokenizer_for("smollm2"), [user("Q"), answer("Wrong", **{key: False}), user("No"), answer("Right")])
    assert lesson.learnt == ["Right<|im_end|>"] and "Wrong" in lesson.prompts[0]
    assert lesson.left_out == ["marked_turn"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines(*({"prompt": "Q", "completion": each, "label": each == "4"} for each in "545"))),
        ("a.csv", "prompt,completion,label\nQ,5,FALSE\nQ,4,TRUE\nQ,5,False\n"),
    ],
)
def test_answers_that_are_labelled_bad_are_left_out_and_counted(tmp_path, name, content):
    corpus = corpus_of(tmp_path, content, name)
    assert corpus.documents == 1 and corpus.skipped == 0
    assert BYTES.opened.decode(corpus.document(0)[0]).endswith("4<|endoftext|>")
    assert corpus.left_out["labelled_false"]["count"] == 2


def test_a_rows_template_arguments_win_over_the_recipes():
    tokenizer, messages = tokenizer_for("gptoss", kwargs={"reasoning_effort": "low"}), TWO_THOUGHTS[:2]
    assert "Reasoning: low" in Lesson(tokenizer, messages).prompts[0]
    for own in ({"reasoning_effort": "high"}, '{"reasoning_effort": "high"}'):
        assert "Reasoning: high" in Lesson(tokenizer, {"messages": messages, "chat_template_kwargs": own}).prompts[0]
    with pytest.raises(InputError, match='cannot set "tokenize"'):
        Lesson(tokenizer, {"messages": messages, "chat_template_kwargs": {"tokenize": True}})


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_a_table_that_holds_json_reads_as_its_lines_do(tmp_path, save):
    rows = [
        {"messages": [user([{"type": "text", "text": "Tide?"}]), answer('At "nine".\nSharp.')]},
        {"messages": [user("Fare?"), answer("Three.")]},
    ]
    for number, own in enumerate((rows, [*rows, {"messages": ONE_CALL}])):
        path = tmp_path / (f"{number}.parquet" if save == "to_parquet" else f"{number}")
        table = datasets.Dataset.from_list(own, on_mixed_types="use_json")
        assert "Json" in str(table.features)
        getattr(table, save)(str(path))
        found = open_corpus([DataSource(str(path))], BYTES, 257, tmp_path / "cache")
        assert found.fingerprint == corpus_of(tmp_path, lines(*own)).fingerprint


def test_an_image_may_be_a_data_url_or_a_file_url_and_a_link_is_refused_briefly(tmp_path):
    Image.new("RGB", (3, 2)).save(content := io.BytesIO(), "PNG")
    (path := tmp_path / "a b.png").write_bytes(content.getvalue())
    data_url = "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()

    def read(url):
        in_message = {"messages": [user([{"type": "image_url", "image_url": {"url": url}}]), answer("A")]}
        rows = (in_message, {"prompt": "Q", "completion": "A", "images": [url]})
        return [parse_row(row, "row", tmp_path / "other", tmp_path, {}) for row in rows]

    for row in (*read(data_url), *read(path.as_uri())):
        assert row.images[0].read_bytes() == content.getvalue()
    for url, cause in {"https://a.invalid/" + "x" * 999: "is a link", data_url[22:] * 99: "no file's name"}.items():
        assert all(cause in row.error and len(row.error) < 200 for row in read(url))


def test_bad_and_long_rows_are_left_out_on_request_and_counted(tmp_path):
    good = {"messages": [user("Q"), answer("A")]}
    content = lines(good, {"messages": [user("Q")]}) + '{"text": "cut\n' + lines({"text": "x" * 99}, [1], good)
    with pytest.raises(InputError, match=r"jsonl:2: no message.*data\.skip_bad"):
        corpus_of(tmp_path, content)
    path = tmp_path / "data.jsonl"
    corpus = open_corpus([DataSource(str(path))], BYTES, 257, tmp_path / "cache", keeping=Keeping(True, 50))
    assert corpus.fingerprint == corpus_of(tmp_path, lines(good, good), "clean.jsonl").fingerprint
    assert corpus.left_out["too_long"] == {"count": 1, "first": f"{path}:4"}
    assert corpus.left_out["bad"]["count"] == 3 and corpus.left_out["bad"]["first"].startswith(f"{path}:2: no message")
    moved = path.rename(tmp_path / "moved.jsonl")
    again = open_corpus([DataSource(str(moved))], BYTES, 257, tmp_path / "cache", keeping=Keeping(True, 50))
    assert again.shards[0].table == corpus.shards[0].table and again.left_out["too_long"]["first"] == f"{moved}:4"


def test_a_conversations_documents_are_held_out_together_and_no_piece_is_history_alone(tmp_path):
    rows = [{"messages": [user(f"{n} " * 40), *TWO_THOUGHTS[1:]]} for n in range(12)]
    (path := tmp_path / "a.jsonl").write_text(lines(*rows))
    corpus = open_corpus([DataSource(str(path))], tokenizer_for("qwen3"), 999, tmp_path / "cache")
    held = held_out(corpus, 0.5).reshape(12, 2)
    assert held.sum() == 12 and (held[:, 0] == held[:, 1]).all() and corpus.conversations == 12
    pieces = Packing.of(corpus, 32, pack=True, seed=0).tables[0].read("pieces").tolist()
    targets = [(corpus.piece(*piece).targets >= 0).sum() for piece in pieces]
    assert min(targets) > 0 and sum(targets) == corpus.targets


def many_turns(count):
    return [each for n in range(count) for each in (user(f"Q{n}"), answer(f"A{n}"))]


def many_calls(count):
    return [user("Q"), *(each for n in range(count) for each in (calling(f"P{n}"), result(f"P{n}", "R"))), answer("A")]


@pytest.mark.parametrize(
    ("template", "make", "single_pass"),
    [("llama3_1", many_turns, False), ("gptoss", many_calls, False), ("qwen3", many_turns, True)],
)
def test_the_work_grows_as_the_tokens_do(monkeypatch, template, make, single_pass):
    tokenizer, rendered, render = tokenizer_for(template, single_pass), [], ChatTemplate._render

    def counting(self, spelling, messages, *others):
        rendered[-1] += len(messages)
        return render(self, spelling, messages, *others)

    monkeypatch.setattr(ChatTemplate, "_render", counting)
    for count in (30, 120):
        rendered.append(0)
        assert len(Lesson(tokenizer, make(count)).documents) == 1
    assert rendered[1] < 4.5 * rendered[0]


def test_a_conversation_that_would_repeat_too_much_is_refused_at_once():
    messages = [each | {"content": "x" * 400} for each in many_turns(1000)]
    with pytest.raises(InputError, match=r"1,000 turns needs the history again.*data\.single_pass"):
        Lesson(tokenizer_for("qwen3"), messages)


# An excerpt has other numbers than the whole.
NUMBERED = template_of("<|end|>", body="{{ m.content }}{{ loop.index }}{{ m.tool_calls | tojson if m.tool_calls }}")
TOKENIZERS = [
    tokenizer_for(each) for each in ("qwen3", "qwen2_5", "gptoss", "glm4moe", "gemma4", "deepseekv3", NUMBERED)
]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(TOKENIZERS), st.lists(st.sampled_from("aaaccrm"), min_size=6, max_size=14))
def test_excerpts_of_a_long_conversation_give_what_its_whole_history_does(tokenizer, kinds):
    steps = {
        "a": lambda n: [answer(f"A{n}"), user(f"Q{n}")],
        "r": lambda n: [answer(f"A{n}", f"R{n}"), user(f"Q{n}")],
        "m": lambda n: [answer(f"A{n}", weight=0), user(f"Q{n}")],
        "c": lambda n: [calling(f"P{n}"), result(f"P{n}", f"T{n}")],
    }
    messages = [user("Q"), *(each for n, kind in enumerate(kinds) for each in steps[kind](n)), answer("Done")]
    quick = Lesson(tokenizer, messages)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversation, "_TURNS_BEFORE_EXCERPTS", 99)
        slow = Lesson(tokenizer, messages)
    assert (quick.turns, quick.left_out) == (slow.turns, slow.left_out)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_a_single_pass_does_not_take_a_question_that_quotes_an_answer_for_it(template):
    messages = [user("Q"), answer("Grey."), user("Translate:\n\n</think>\n\nGrey.\nThanks"), answer("Gris.")]
    lesson = Lesson(tokenizer_for(template, single_pass=True), messages)
    assert lesson.learnt[0].startswith("Grey.<") and "Translate" not in lesson.prompts[0] + lesson.learnt[0]


def test_a_template_may_change_the_case_of_what_it_writes():
    lesson = Lesson(tokenizer_for(template_of("<|end|>", body="{{ m.content | upper }}")), [user("q"), answer("grey")])
    assert lesson.learnt == ["GREY<|end|>"] and not lesson.left_out


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
def test_reasoning_that_a_turn_has_twice_is_learnt_once(template):
    once, twice = (answer(content, "Why") for content in ("A", "<think>\nWhy\n</think>\n\nA"))
    tokenizer = tokenizer_for(template)
    assert Lesson(tokenizer, [user("Q"), twice]).learnt == Lesson(tokenizer, [user("Q"), once]).learnt


@pytest.mark.parametrize(
    ("junk", "count"),
    [('{"text": "a\nb"}\n', 2), ("[INFO] saved\n", 1), ("{'text': 'a'}\n" * 9000, 9000)],
    ids=range(3),
)
def test_lines_that_are_no_json_are_skipped_one_by_one(tmp_path, junk, count):
    (path := tmp_path / "a.jsonl").write_text(lines({"text": "a"}) + junk + " " + lines({"text": "b"}))
    corpus = open_corpus([DataSource(str(path))], BYTES, 257, tmp_path / "cache", keeping=Keeping(True))
    assert corpus.documents == 2 and corpus.left_out["bad"]["count"] == count


def test_a_bad_row_does_not_decide_whether_a_table_is_quoted(tmp_path):
    (path := tmp_path / "a.tsv").write_text('prompt\tcompletion\nq1\t"Hi\nq2\tsix inch"\nbroken\nq3\ta\n')
    with pytest.raises(InputError, match=r"tsv:2: the quote here may start"):
        open_corpus([DataSource(str(path))], BYTES, 257, tmp_path / "cache", keeping=Keeping(True))


def test_a_long_message_after_the_last_answer_does_not_make_a_row_too_long(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(lines({"messages": [user("Q"), answer("A"), user("x" * 99)]}))
    corpus = open_corpus([DataSource(str(path))], BYTES, 257, tmp_path / "cache", keeping=Keeping(False, 40))
    assert (corpus.tokens, corpus.targets, corpus.left_out) == (40, 2, {})
