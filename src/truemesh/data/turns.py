"""What the model must write, after the prompt that it will be given, to make one assistant turn.

Mostly that is what the turn adds to the prompt's rendering. But many templates are written for history alone: they drop
the reasoning, or spell the turn's start otherwise than their own prompt does. The turn is then put together from parts.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from truemesh.data.messages import REASONING, Message, spoken, with_arguments, with_text_around
from truemesh.data.template import ChatTemplate, mark, marks_in, shared_length

# From Unicode's private area, so that it shares no first character with the text that it replaces.
_STAND_IN = "\ue000\ue001"
_OPEN, _CLOSE = "<think>", "</think>"
# A tag such as <think> or [THINK], at the end of a prompt.
_OPENS_REASONING = re.compile(r"[<\[](?!/|\W*end)[^\s<\[]*(?:think|thought|reason)[^\s<\[]*\s*$", re.IGNORECASE)
_HALF_A_TAG = re.compile(r"[<\[][^\s<>\[\]]*$")
_INLINE_REASONING = re.compile(rf"\s*(?:{_OPEN})?(.*?){_CLOSE}\s*", re.DOTALL)
_LONGEST_TAG = 64


class Turn(NamedTuple):
    text: str
    # The token that follows it and stops generation, or None for the end-of-text token.
    end: str | None
    # Kinds of `left_out`.
    notes: list[str]

    @property
    def with_end(self) -> str:
        return self.text + (self.end or "")


class _Written(NamedTuple):
    text: str
    follows_prompt: bool
    # If it does not: what the template put between the point where the two part and the turn's own text.
    skipped: str = ""


class _Parts(NamedTuple):
    reasoning: str
    # The turn without it.
    answer: Message
    # The reasoning with its tags, if the content has it so.
    inline: str = ""


def generated(template: ChatTemplate, tools: Any, history: Sequence[Message], turn: Message, prompt: str) -> Turn:
    # Gemma's own spelling keeps a call's results in the turn that made it.
    turn = {key: value for key, value in turn.items() if key != "tool_responses"}
    opening = _OPENS_REASONING.search(prompt[-_LONGEST_TAG:])
    writer, notes = _Writer(template, tools, history, prompt, opening[0] if opening else ""), list[str]()
    if "tool_calls" in turn:
        turn, notes = writer.as_far_as_calls_allow(turn)
    parts = _parts_of(turn, may_be_open=bool(opening) or _CLOSE in template.source)
    text = writer.write_with_reasoning(turn, parts)
    ending = template.call_ending if "tool_calls" in turn else template.answer_ending
    text = text.removesuffix(ending.dropped) + ending.added
    faults = {
        "reasoning": not _has_reasoning(text, parts),
        "open_reasoning": spoken(parts.answer).lstrip().startswith(_OPEN) and _CLOSE not in spoken(parts.answer),
        "no_reasoning": opening and not parts.reasoning,
        "text": not _holds(text, spoken(parts.answer)),
        "stop_inside": any(stop and stop in text for stop in (*template.stops, ending.token)),
        "no_end": ending.token is None,
    }
    return Turn(text, ending.token, notes + [kind for kind, is_there in faults.items() if is_there])


class LeavesCallsOut(Exception):
    """The template has no way to write a tool call."""


def keeps(kept: str, text: str, turn: Message) -> bool:
    """Whether a shorter rendering of a turn has all of its reasoning and its answer that `text` has."""
    parts = _parts_of(turn, may_be_open=True)
    answer = spoken(parts.answer)
    return _has_reasoning(kept, parts) >= _has_reasoning(text, parts) and _holds(kept, answer) >= _holds(text, answer)


def _has_reasoning(text: str, parts: _Parts) -> bool:
    """Outside the answer, which may well repeat it."""
    return _holds("".join(text.rsplit(spoken(parts.answer).strip() or _STAND_IN, 1)), parts.reasoning)


def _holds(text: str, part: str) -> bool:
    """A template may trim, escape or capitalise what it writes, but not lose a word of it."""
    if part.strip() in text:
        return True
    text = text.casefold()
    return all(word in text for word in {*re.findall(r"\w+", part.casefold())})


def opening_length(first: str, second: str) -> int:
    """Of their common start, less the beginning of two tags that differ."""
    length = shared_length(first, second)
    half = _HALF_A_TAG.search(first, max(0, length - _LONGEST_TAG), length)
    return half.start() if half and length < len(first) else length


class _Writer(NamedTuple):
    template: ChatTemplate
    tools: Any
    history: Sequence[Message]
    prompt: str
    # The end of the prompt, if that opens the reasoning.
    opening_tag: str

    def write(self, turn: Message) -> _Written:
        whole = self.template.render([*self.history, turn], self.tools)
        if whole.startswith(self.prompt):
            return _Written(whole[len(self.prompt) :], True)
        asked, written = self._after_history(), self._after_history(turn)
        if written.startswith(asked):  # only the history was written otherwise
            return _Written(written[len(asked) :], True)
        parted = opening_length(asked, written)
        start = max(parted, opening_length(self._after_history({"role": "assistant", "content": _STAND_IN}), written))
        return _Written(written[start:], False, written[parted:start])

    def write_with_reasoning(self, turn: Message, parts: _Parts) -> str:
        """With none, if the prompt does not let the model write it."""
        text, follows_prompt, _ = self.write(turn)
        is_whole = follows_prompt and _has_reasoning(text, parts)
        if is_whole and not parts.inline.startswith(_OPEN):
            return text
        frame = self._frame_for_reasoning(parts.answer)
        if parts.reasoning and frame:
            framed = frame.replace(_STAND_IN, parts.reasoning)
            # The row's own spelling stays, if white space is all that differs.
            return text if is_whole and "".join(text.split()) == "".join(framed.split()) else framed
        if is_whole:
            return text
        if self.opening_tag:
            return self._after_opening_tag(parts, frame)
        text = self.write(parts.answer).text
        has_room = self.template.may_reason_inline and _CLOSE not in text
        return _block(parts) + text if parts.reasoning and has_room else text

    def _frame_for_reasoning(self, answer: Message) -> str | None:
        """The turn with a stand-in for its reasoning, if the template has a place for that after this prompt."""
        text, follows_prompt, _ = self.write(answer | dict.fromkeys(REASONING, _STAND_IN))
        return text if follows_prompt and _STAND_IN in text else None

    def _after_opening_tag(self, parts: _Parts, frame: str | None) -> str:
        """The reasoning, if any, then what closes it, then the answer."""
        text, _, skipped = self.write(parts.answer)
        if skipped.strip() and not parts.inline:  # the template's own way to close it
            return parts.reasoning + skipped + text
        if frame:
            return frame.replace(_STAND_IN, "")
        tag = self.opening_tag.rstrip()
        closing_tag = f"{tag[0]}/{tag[1:]}"
        rest = _block(parts).removeprefix(_OPEN).removeprefix(self.opening_tag.removeprefix(tag))
        return rest.replace(_CLOSE, closing_tag) + re.sub(rf"^\s*{re.escape(closing_tag)}\s*", "", text)

    def as_far_as_calls_allow(self, turn: Message) -> tuple[Message, list[str]]:
        """Some templates write only a turn's first call, and some its text or its calls. Also says what is lost."""
        count, has_text = len(turn["tool_calls"]), bool(spoken(turn).strip())
        numbers = iter(range(count))
        marked = with_arguments(turn, lambda _: {"key": mark(next(numbers))})
        rendered = self.template.render(
            [*self.history, with_text_around(marked, "", mark(count) * has_text)], self.tools
        )
        shown = {int(found[1]) for found in marks_in(rendered)} & {*range(count + 1)}
        if not shown - {count}:
            if not has_text:
                raise LeavesCallsOut
            turn, notes = self.as_far_as_calls_allow(turn | {"content": ""})
            return turn, [*notes, "text"]
        notes = ["tool_call" for number in range(count) if number not in shown]
        return (turn | {"content": ""}, [*notes, "text"]) if has_text and count not in shown else (turn, notes)

    def _after_history(self, *turn: Message) -> str:
        """The rendering from the end of the history's text on: of the turn, or with none, of the prompt."""
        marked = [each if "tool_calls" in each else with_text_around(each, "", mark(0)) for each in self.history]
        text = self.template.render([*marked, *turn], self.tools, prompt=not turn) if marked or turn else self.prompt
        return text.rpartition(mark(0))[2]


def _parts_of(turn: Message, may_be_open: bool) -> _Parts:
    """With `may_be_open`, the content may start inside the reasoning, as it does when a prompt has opened that."""
    answer, content = {key: value for key, value in turn.items() if key not in REASONING}, turn["content"]
    inline = _INLINE_REASONING.match(content) if isinstance(content, str) and _CLOSE in content else None
    if turn.get(REASONING[0]) or not inline or not (may_be_open or content.lstrip().startswith(_OPEN)):
        return _Parts(turn.get(REASONING[0], "").strip(), answer)
    return _Parts(inline[1].strip(), answer | {"content": content[inline.end() :]}, inline[0].lstrip())


def _block(parts: _Parts) -> str:
    return _OPEN + (parts.inline.removeprefix(_OPEN) or f"\n{parts.reasoning}\n{_CLOSE}\n\n")


def prompt_of_greeting(template: ChatTemplate, tools: Any, history: Sequence[Message]) -> str:
    """A conversation that the assistant opens has no prompt at first. What stands before its text will do."""
    return template.render([*history, {"role": "assistant", "content": _STAND_IN}], tools).partition(_STAND_IN)[0]
