"""Conversations as tokens under the model's chat template, with the assistant's turns as the targets.

Few templates mark those turns, and some render a turn differently once others follow it. So each turn is found by
rendering the whole conversation again with that turn replaced, and seeing what changes.
"""

import bisect
import itertools
import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache, partial
from typing import Any

from truemesh.batch import NO_TARGET
from truemesh.console import warn
from truemesh.data.images import ImageFormat
from truemesh.data.messages import Message
from truemesh.data.shapes import FileRow
from truemesh.errors import InputError

Render = Callable[..., str]
# For the templates that print the date. The real one would change the tokens from day to day, and so stop a resume.
_TODAY = datetime(2025, 1, 1)
_SPOKEN = ("content", "thinking", "reasoning_content")
# From Unicode's private area, so that it shares no character with the turn that it replaces.
_STAND_IN = "\ue000\ue001"
# How many data sets mark an image's place in a message.
_PLACEHOLDER = "<image>"


def encode_chat(row: FileRow, tokenizer: Any, form: ImageFormat | None) -> tuple[list[int], list[int]]:
    """Token ids and labels. Each image is one token."""
    render = partial(_render, tokenizer, row.tools)
    try:
        messages = _with_images(row, tokenizer, form) if row.images and form else list(row.messages)
        messages = _with_usable_arguments(messages, render)
        text = render(messages)
        if row.tools and text == _render(tokenizer, None, messages):
            _warn_of_unused_tools()
        turns = [
            i for i, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0
        ]
        spans = [(_span_of_calls if "tool_calls" in messages[i] else _span)(render, messages, i, text) for i in turns]
    except Exception as error:  # a template may raise anything
        raise InputError(f"{row.where}: the model's chat template refuses the conversation: {error}") from None
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
    labels, special = [NO_TARGET] * len(ids), tokenizer.added_tokens_decoder.keys()
    reached = list(itertools.accumulate((end for _, end in offsets), max))
    for start, stop in spans:
        first = bisect.bisect_right(reached, start)
        after = next((index for index in range(first, len(ids)) if offsets[index][0] >= stop), len(ids))
        # The end token follows the span, past any white space, unless the span already ends inside it.
        if not (after > first and offsets[after - 1][1] > stop and ids[after - 1] in special):
            following = (i for i in range(after, len(ids)) if ids[i] in special or text[slice(*offsets[i])].strip())
            if (end_token := next(following, None)) is not None and ids[end_token] in special:
                after = end_token + 1
        labels[first:after] = ids[first:after]
    return ids, labels


@cache
def _warn_of_unused_tools() -> None:
    warn("The model's chat template leaves the rows' \"tools\" out, so the model will not see them.")


def render_prompt(row: FileRow, tokenizer: Any, form: ImageFormat | None) -> str:
    """The messages as training spells them, and what asks for an answer."""
    try:
        return _render(tokenizer, row.tools, _with_images(row, tokenizer, form) if form else row.messages, prompt=True)
    except Exception as error:
        raise InputError(f"The model's chat template refuses the prompt: {error}") from None


def _render(tokenizer: Any, tools: Any, messages: Sequence[Message], prompt: bool = False) -> str:
    template = _with_fixed_date(tokenizer.get_chat_template(tools=tools))
    return tokenizer.apply_chat_template(
        list(messages), tools=tools, chat_template=template, tokenize=False, add_generation_prompt=prompt
    )


@cache
def _with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(_TODAY.strftime(call[2])), template)


def _span(render: Render, messages: list[Message], index: int, text: str) -> tuple[int, int]:
    """The characters of `text` that turn `index` wrote, up to its end token."""
    start, stop = _changed(render, messages, index, {"role": "assistant", "content": _STAND_IN}, text)
    history, header = _prompt(render, messages[:index])
    # Whatever follows the prompt is the model's to write, an empty thought too.
    if header and text.startswith(history + header):
        start = min(start, len(history + header))
    return start, stop


def _span_of_calls(render: Render, messages: list[Message], index: int, text: str) -> tuple[int, int]:
    """Other turns may depend on this one's calls, so those keep their names and only what they say is replaced."""
    turn = messages[index]
    calls = _with_arguments(turn, lambda given: _STAND_IN if isinstance(given, str) else {_STAND_IN: _STAND_IN})
    if render([*messages[:index], calls, *messages[index + 1 :]]) == text:
        raise ValueError("it leaves tool calls out. Name a model.tokenizer whose template has them")
    said = {key: _STAND_IN for key, value in turn.items() if key in _SPOKEN and value}
    start, stop = _changed(render, messages, index, calls | said, text)
    history, header = _prompt(render, messages[:index])
    if header and (at := text.rfind(header.splitlines()[0] or header, 0, start)) >= 0:
        start = at + _shared(text[at:], header)
    elif history and text.startswith(history):
        start = len(history)
    # What follows the last argument when this turn is the last is the rest of the turn.
    rest = render([*messages[:index], calls]).rstrip()
    rest = rest[len(rest) - _shared(rest[::-1], render(messages[: index + 1]).rstrip()[::-1]) :]
    return start, stop + max(0, _shared(text[stop:], rest) - 1)


def _changed(render: Render, messages: list[Message], index: int, turn: Message, text: str) -> tuple[int, int]:
    other = render([*messages[:index], turn, *messages[index + 1 :]])
    start = _shared(text, other)
    return start, max(start, len(text) - _shared(text[::-1], other[::-1]))


def _prompt(render: Render, messages: list[Message]) -> tuple[str, str]:
    """The messages, and what the template adds to ask for an answer. Some add nothing, and some need a question."""
    try:
        history, prompt = render(messages), render(messages, prompt=True)
    except Exception:
        return "", ""
    return history[: _shared(history, prompt)], prompt[_shared(history, prompt) :]


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    def changed(call: Message) -> Message:
        if "function" in call:
            return call | {"function": changed(call["function"])}
        return call | {"arguments": change(call.get("arguments"))}

    return message | {"tool_calls": [*map(changed, message["tool_calls"])]} if "tool_calls" in message else message


def _with_usable_arguments(messages: list[Message], render: Render) -> list[Message]:
    """Data often has a call's arguments as JSON text. Most templates want the object, and a few the text."""
    try:
        parsed = [
            _with_arguments(each, lambda given: json.loads(given) if type(given) is str else given) for each in messages
        ]
        if parsed != messages:
            render(parsed)
    except Exception:
        return messages
    return parsed


def _shared(first: str, second: str) -> int:
    """The length of their common start. By halving, since a long conversation is compared again for each turn."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not first.startswith(second[:length]))


def _with_images(row: FileRow, tokenizer: Any, form: ImageFormat) -> list[Message]:
    """Images that the messages give no place go in front of the first of the user's."""
    messages = [{**message, "content": _as_parts(message.get("content"))} for message in row.messages]
    token = tokenizer.convert_ids_to_tokens(form.token)
    parts = [part for message in messages for part in message["content"]]
    if not any(part["type"] == "image" or token in part["text"] for part in parts):
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = [{"type": "image"}] * len(row.images) + first["content"]

    opening, closing = tokenizer.convert_ids_to_tokens(list(form.brackets))
    spelled = [
        {**message, "content": "".join(part.get("text", f"{opening}{token}{closing}") for part in message["content"])}
        for message in messages
    ]
    listed = [
        message if {"type": "image"} in message["content"] else plain
        for message, plain in zip(messages, spelled, strict=True)
    ]
    try:
        knows_images = _render(tokenizer, row.tools, listed).count(token) == len(row.images)
    except TypeError:  # it joins the content to a string
        knows_images = False
    return listed if knows_images else spelled


def _as_parts(content: str | list[Message] | None) -> list[Message]:
    if isinstance(content, list):
        return content
    first, *others = (content or "").split(_PLACEHOLDER)
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""]
