"""Every chat template that TRL ships, against two outside references: the prompts of transformers, and TRL's masks."""

import json
import re
from datetime import datetime
from types import SimpleNamespace

import pytest
from PIL import Image
from transformers.utils.chat_template_utils import render_jinja_template

from tests.data.chatting import (
    BOS,
    EOS,
    TOOLS,
    TRL_TEMPLATES,
    Lesson,
    answer,
    calling,
    result,
    tokenizer_for,
    trl_template,
    user,
)  # fmt: skip
from truemesh.data.tokenizer_files import VISION_TOKENS
from truemesh.errors import InputError

NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
QUICK = ["qwen3", "qwen3_5_think", "gptoss", "llama3_1", "deepseekv3", "gemma4", "glm4moe"]
NEW_YEAR = datetime(2025, 1, 1)
SYSTEM = {"role": "system", "content": "Rule1 holds."}
# Each word that ends in a digit is in one place only, so it can be followed.
CONVERSATIONS = {
    "one turn": [user("Ask1?"), answer("Ans1.")],
    "system": [SYSTEM, user("Ask1?"), answer("Ans1, in\n\ntwo parts.")],
    "many turns": [each for n in range(1, 9) for each in (user(f"Ask{n}?"), answer(f"Ans{n}."))],
    "reasoning": [user("Ask1?"), answer("Ans1.", "Why1."), user("Ask2?"), answer("Ans2.", "Why2.")],
    "inline reasoning": [user("Ask1?"), answer("<think>\nWhy1.\n</think>\n\nAns1.")],
    "call": [user("Ask1?"), calling("Port1"), result("Port1", "Res1"), answer("Ans1.")],
    "calls with reasoning": [
        user("Ask1?"),
        *(
            each
            for n in range(1, 8)
            for each in (calling(f"Port{n}", reasoning=f"Why{n}."), result(f"Port{n}", f"Res{n}"))
        ),
        answer("Ans1.", "Why9."),
        user("Ask2?"),
        answer("Ans2."),
    ],
    "parallel calls": [
        user("Ask1?"),
        calling("Port1", "Port2", content="Ans1."),
        result("Port1", "Res1"),
        result("Port2", "Res2"),
        answer("Ans2."),
    ],
}
REPORTED_AS = {"Why": {"reasoning", "single_pass"}, "Ans": {"text", "single_pass"}, "Port": {"tool_call"}}


def cases():
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]


def spellings(messages):
    """As it is, and as the few templates want it that take no other."""

    def with_text(call):
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    yield messages
    yield [
        each | {"tool_calls": [*map(with_text, each["tool_calls"])]} if "tool_calls" in each else each
        for each in messages
    ]
    yield [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]


def rendered(source, messages, tools, **options):
    """The text and TRL's marked stretches, in the first spelling that comes out whole. None if there is none."""
    source = re.sub(r"strftime_now\((.*?)\)", r"new_year(\1)", source)
    source = re.sub(r"""new_year\(["'](.*?)["']\)""", lambda call: repr(NEW_YEAR.strftime(call[1])), source)
    for each in spellings(messages):
        try:
            (text,), spans = render_jinja_template([each], tools, None, source, bos_token=BOS, eos_token=EOS, **options)
        except Exception:
            continue
        if "Ask1" in text and "{'port': " not in text:
            return text, spans
    return None


def lessons(name, **options):
    tokenizer = tokenizer_for(name, **options)
    for kind, messages in CONVERSATIONS.items():
        tools = TOOLS if "call" in kind else None
        try:
            yield tokenizer, kind, messages, tools, Lesson(tokenizer, {"messages": messages, "tools": tools})
        except InputError as error:
            # Only for what the template itself cannot do.
            whole = rendered(trl_template(name), messages, tools)
            assert whole is None or "leaves tool calls out" in str(error), kind
            assert kind == "system" or "call" in kind
            first_call = rendered(trl_template(name), messages[:2], tools)
            assert whole is None or first_call is None or "Port1" not in first_call[0] or "Port2" not in whole[0], kind


def assert_nothing_is_silently_lost(kind, messages, lesson):
    turns = [message for message in messages if message["role"] == "assistant"]
    assert len(lesson.learnt) == len(turns), kind
    for turn, learnt in zip(turns, lesson.learnt, strict=True):
        own = set(re.findall(r"(?:Why|Ans|Port)\d", json.dumps(turn)))
        found = set(re.findall(r"(?:Why|Ans|Port|Ask|Res|Rule)\d", learnt))
        assert found <= own, kind
        assert all(REPORTED_AS[word[:-1]] & {*lesson.left_out} for word in own - found), (kind, learnt)
        assert any(learnt.endswith(end) for end in lesson.ends), kind
        assert sum(map(learnt.count, lesson.ends)) == 1, (kind, learnt)
    for word in re.findall(r"(?:Ask|Res|Rule)\d", json.dumps(messages)):
        assert word in lesson.prompts[-1] or any(each.endswith("_message") for each in lesson.left_out), (kind, word)


@pytest.mark.parametrize("kwargs", [{}, {"enable_thinking": True}, {"enable_thinking": False}], ids=str)
@pytest.mark.parametrize("name", cases())
def test_each_turn_follows_the_prompt_that_inference_gives_it(name, kwargs):
    checked = 0
    for tokenizer, kind, messages, tools, lesson in lessons(name, kwargs=kwargs):
        assert_nothing_is_silently_lost(kind, messages, lesson)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, (before, _) in zip(turns, lesson.turns, strict=True):
            prompt, _ = rendered(trl_template(name), messages[:index], tools, add_generation_prompt=True, **kwargs)
            assert before == tokenizer.opened(prompt, add_special_tokens=False)["input_ids"], (kind, index)
            checked += 1
    assert checked >= 12


@pytest.mark.parametrize("name", cases())
def test_a_single_pass_learns_every_turn_or_says_what_it_loses(name):
    for _, kind, messages, _, lesson in lessons(name, single_pass=True):
        assert len(lesson.documents) == 1, kind
        assert_nothing_is_silently_lost(kind, messages, lesson)


@pytest.mark.parametrize("name", [each for each in cases() if f"{each.values[0]}_training" in NAMES])
def test_the_targets_are_those_that_trl_marks(name):
    for _, kind, messages, tools, lesson in lessons(name):
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, ours in zip(turns, lesson.learnt, strict=True):
            source = trl_template(f"{name}_training")
            text, (spans,) = rendered(source, messages[: index + 1], tools, return_assistant_tokens_mask=True)
            context_ends = list(re.finditer(r"(?:Ask|Res)\d", text))[-1].end()
            theirs = "".join(text[start:stop] for start, stop in spans if start >= context_ends)
            assert agree(ours.strip(), theirs.strip(), lesson.ends), (kind, ours, theirs)


# A block of reasoning in each family's spelling, with or without the start that a prompt may have.
REASONING = re.compile(
    r"^.*</think>|<\|channel>thought.*<channel\|>|\[THINK\].*\[/THINK\]|^.*Why\d\.<\|(end|eom)\|><\|start\|>assistant"
    r"|^.*Why\d\.<\|end_message\|><\|message_model\|>",
    re.DOTALL,
)


def agree(ours, theirs, ends):
    """Exactly, or but for what follows from the rule."""
    if ours == theirs:
        return True
    # Generation stops at the turn's end, so Phi's end-of-text token after that is never written.
    if theirs.removeprefix(ours).strip() == EOS:
        return True
    # The model stops with the token that the published template gives a last turn. TRL changes OLMo's.
    if ends == {EOS} and ours.removesuffix(EOS) == theirs.removesuffix("<|im_end|>"):
        return True
    # Gemma 4 moves a call's text behind its results, where it is part of the next prompt.
    theirs = re.sub(r"^Ans1\.(<turn\|>\n)?(<\|turn>model\n)?(?=Ans2)", "", theirs)
    # DiffusionGemma's prompt has no header after a tool's result, so the model must write it.
    ours = ours.removeprefix("<|turn>model\n")
    # Reasoning is learnt where the prompt lets the model write it, in the template's own place, and a block that the
    # prompt opens must be closed. TRL's copies drop it, or write it after a prompt that inference does not give.
    theirs = re.sub(r"<think>\nWhy\d\.\n</think>\n\n", "", theirs)
    return REASONING.sub("", ours).strip() == REASONING.sub("", theirs).strip()


@pytest.mark.parametrize("name", cases())
def test_images_stand_in_the_prompts_that_have_seen_them(name, tmp_path):
    tokenizer = tokenizer_for(name)
    start, end, token = (tokenizer.opened.convert_tokens_to_ids(each) for each in list(VISION_TOKENS.values())[:3])
    if "<|patch|>" in trl_template(name):  # it escapes any other marker
        token = tokenizer.opened.convert_tokens_to_ids("<|patch|>")
    form = SimpleNamespace(token=token, brackets=(start, end), grid=lambda image, path: (1, image.width))
    for width in (2, 3):
        Image.new("RGB", (width, 1)).save(tmp_path / f"{width}.png")
    messages = [
        each
        for n in (2, 3)
        for each in (user([{"type": "image"}, {"type": "text", "text": f"Ask{n}?"}]), answer(f"Ans{n}.", f"Why{n}."))
    ]
    lesson = Lesson(tokenizer, {"messages": messages, "images": ["2.png", "3.png"]}, form, tmp_path)
    assert_nothing_is_silently_lost("images", messages, lesson)
    assert [before.count(token) for before, _ in lesson.turns] == [2, 5]
    assert [image.path.name for image in lesson.documents[-1].images] == ["2.png", "3.png"]
