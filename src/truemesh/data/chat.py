"""Conversations as tokens under the model's chat template, with the assistant's turns as the targets.

Few templates mark those turns, and some render a turn differently once others follow it. So each turn is found by
rendering the whole conversation again with that turn replaced, and seeing what changes.
"""

import os
from collections.abc import Sequence
from typing import Any

from truemesh.data.batch import NO_TARGET
from truemesh.data.images import ImageFormat
from truemesh.data.readers import Row
from truemesh.errors import InputError

Message = dict[str, Any]
# From Unicode's private area, so that it shares no character with the turn that it replaces.
_STAND_IN = "\ue000\ue001"
# How many data sets mark an image's place in a message.
_PLACEHOLDER = "<image>"


def encode_chat(row: Row, tokenizer: Any, form: ImageFormat | None) -> tuple[list[int], list[int]]:
    """Token ids and labels. Each image is one token."""
    try:
        messages = _with_images(row, tokenizer, form) if row.images and form else list(row.messages)
        text = _render(tokenizer, messages, row.tools)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        spans = [_span(tokenizer, messages, row.tools, index, text) for index in turns]
    except Exception as error:  # a template may raise anything
        raise InputError(f"{row.where}: the model's chat template refuses the conversation: {error}") from None
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
    labels, special = [NO_TARGET] * len(ids), tokenizer.added_tokens_decoder.keys()
    for start, stop in spans:
        first = next((index for index, (_, end) in enumerate(offsets) if end > start), len(ids))
        after = next((index for index in range(first, len(ids)) if offsets[index][0] >= stop), len(ids))
        # The end token follows the span, past any white space, unless the span already ends inside it.
        if not (after > first and offsets[after - 1][1] > stop and ids[after - 1] in special):
            following = (i for i in range(after, len(ids)) if ids[i] in special or text[slice(*offsets[i])].strip())
            if (end_token := next(following, None)) is not None and ids[end_token] in special:
                after = end_token + 1
        labels[first:after] = ids[first:after]
    return ids, labels


def _render(tokenizer: Any, messages: Sequence[Message], tools: Any, prompt: bool = False) -> str:
    return tokenizer.apply_chat_template(list(messages), tools=tools, tokenize=False, add_generation_prompt=prompt)


def _span(tokenizer: Any, messages: list[Message], tools: Any, index: int, text: str) -> tuple[int, int]:
    """The characters of `text` that turn `index` wrote, up to its end token."""
    prompt = _render(tokenizer, messages[:index], tools, prompt=True) if index else ""
    try:
        replaced = [*messages[:index], {"role": "assistant", "content": _STAND_IN}, *messages[index + 1 :]]
        before, after = _render(tokenizer, replaced, tools).split(_STAND_IN)
    except Exception:  # such as one that needs the turn's tool call to render the answer to it
        so_far = _render(tokenizer, messages[: index + 1], tools).rstrip()
        return _shared(text, prompt), _shared(text, so_far) - 1
    start = _shared(text, before)
    # Whatever follows the prompt is the model's to write, an empty thought too. Some templates have no prompt.
    is_earlier = prompt and len(prompt) < start and text.startswith(prompt)
    if is_earlier and prompt != _render(tokenizer, messages[:index], tools):
        start = len(prompt)
    return start, max(start, len(text) - _shared(text[::-1], after[::-1]))


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  (these are no paths)


def _with_images(row: Row, tokenizer: Any, form: ImageFormat) -> list[Message]:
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
        knows_images = _render(tokenizer, listed, row.tools).count(token) == len(row.images)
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
