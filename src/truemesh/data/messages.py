"""The messages of a conversation, from OpenAI's spelling or ShareGPT's into the one that chat templates read."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from truemesh.errors import did_you_mean

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
# Templates read the first two, and data has all three.
REASONING = ("reasoning_content", "thinking", "reasoning")
# With 0 or false, each says that a turn is not to be learnt.
_SWITCHES = ("weight", "train", "training", "loss")
# axolotl's, for spans of a message.
_PARTIAL_SWITCHES = ("train_detail", "training_detail")
# Marks a message that has those, or reasoning that is not text.
HAS_UNREAD = "_has_unread"
_KEYS = ("role", "from", "content", "value", "tool_calls", "function_call", *_SWITCHES, *REASONING)


class BadRow(Exception):
    """Its message is the cause, to which the reader adds the file and the line."""


class JsonText(str):
    """A call's arguments as the row spells them. Most templates want their `value`, and a few this text."""

    value: Any


def fold_keys(record: Mapping[Any, Any], known: Collection[str]) -> dict[str, Any]:
    """The record's values for the `known` keys, in whatever case it spells them."""
    found: dict[str, Any] = {}
    for key, value in record.items():
        if (name := str(key).strip().lower()) in known:
            if found.get(name) is None:
                found[name] = value
            elif value not in (None, found[name]):
                raise BadRow(f'two keys spell "{name}", and have different values. Remove one.')
    return found


def parse_messages(given: list[Any]) -> tuple[list[Message], list[Any]]:
    """Also the images that the messages name."""
    images: list[Any] = []
    return [part for each in given for part in _in_order(_parse_message(each, images))], images


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def spoken(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def with_text_around(message: Message, before: str, after: str) -> Message:
    """Inside any white space at its ends, which a template may trim."""
    content = message["content"]
    if not isinstance(content, str):
        parts = [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]
        return message | {"content": [part for part in parts if part.get("text") != ""]}
    return message | {"content": content.replace(content.strip(), before + content.strip() + after, 1)}


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    functions = (call["function"] for call in message["tool_calls"])
    changed = (function | {"arguments": change(function["arguments"])} for function in functions)
    calls = [call | {"function": function} for call, function in zip(message["tool_calls"], changed, strict=True)]
    return message | {"tool_calls": calls}


def _parse_message(given: Any, images: list[Any]) -> Message:
    # Tables give every message every key, and templates take a key that is there for one in use.
    named = fold_keys(given, _KEYS) if isinstance(given, dict) else {}
    own = {key: value for key, value in named.items() if value is not None}
    if not isinstance(speaker := own.get("role", own.get("from")), str):
        raise BadRow('a conversation must be a list of {"role": ..., "content": ...} or {"from": ..., "value": ...}.')
    if (speaker := speaker.strip().lower()) not in _ROLES:
        advice = did_you_mean(speaker, _ROLES) or " Use system, user, assistant or tool."
        raise BadRow(f'a message has the role "{speaker:.40}", so it is not clear whether to learn it.{advice}')
    content, calls = own.get("content", own.get("value", "")), own.get("tool_calls") or own.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    if not (named.keys() & {"content", "value"} or calls):
        raise BadRow(f'a message of the {speaker} has no "content".')
    others = {key: value for key, value in given.items() if value is not None and str(key).strip().lower() not in _KEYS}
    message = {"role": _ROLES[speaker], "content": _parse_parts(content, images), **others}
    message |= _parse_reasoning(own, message["content"])
    for key in own.keys() & _SWITCHES:
        if own[key] == 0:
            message["weight"] = 0
        elif own[key] != 1 and key in _SWITCHES[:2]:  # the other two also hold scores and tags
            raise BadRow(f'a message\'s "{key}" must be 0 or 1.')
    if any(own.get(key) and not isinstance(own[key], str) for key in REASONING) or others.keys() & _PARTIAL_SWITCHES:
        message[HAS_UNREAD] = True
    return message | {"tool_calls": calls} if calls and (calls := _parse_calls(calls)) else message


def _parse_reasoning(own: Message, content: Any) -> Message:
    given = {key: own[key] for key in REASONING if isinstance(own.get(key), str)}
    if not (reasoning := next(filter(None, given.values()), None)):
        return given  # templates tell an empty one from none
    # Servers give it both under its key and in the content.
    if isinstance(content, str) and (inline := re.match(r"\s*<think>(.*?)</think>\s*", content, re.DOTALL)):
        given["content"] = content[inline.end() :]
        reasoning += "" if inline[1].strip() in reasoning else f"\n{inline[1].strip()}"
    return given | dict.fromkeys(REASONING[:2], reasoning)


def _in_order(message: Message) -> list[Message]:
    """Gemma's own spelling has calls, their results and the answer in one message, which the model writes as two."""
    if not (message.get("tool_responses") and message.get("tool_calls") and message["content"]):
        return [message]
    answer = {key: value for key, value in message.items() if key in ("role", "content", "weight")}
    return [message | {"content": ""}, answer]


def _parse_calls(given: Any) -> list[Message]:
    try:
        calls = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        calls = None
    calls = calls if isinstance(calls, list) else [calls]
    functions = (call.get("function", call) if isinstance(call, dict) else None for call in calls)
    if not all(isinstance(function, dict) and function.get("name") for function in functions):
        raise BadRow('a tool call must be an object with a "name" and "arguments".')
    calls = [call if "function" in call else {"type": "function", "function": call} for call in calls]
    return [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]


def _with_parsed_arguments(function: Message) -> Message:
    """Text that is not JSON stays as it is."""
    given = function.get("arguments", function.get("parameters"))
    if given is None or (isinstance(given, str) and given.strip() in ("", "null")):
        given = {}
    while type(given) is str:
        try:
            value = json.loads(given)
        except (ValueError, RecursionError):
            break
        if isinstance(value, str):  # encoded twice
            given = value
        else:
            given = JsonText(given)
            given.value = value
    return function | {"arguments": given}


def _parse_parts(content: Any, images: list[Any]) -> str | list[dict[str, str]]:
    """Adds the images that the parts name to `images`."""
    if isinstance(content, str):
        return content
    parts = []
    for part in content if isinstance(content, list) else [{}]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "image_url":
            kind, part = "image", url if isinstance(url := part.get("image_url"), dict) else {"url": url}
        if kind == "image":
            parts.append({"type": "image"})
            images += [part[key] for key in ("image", "path", "url") if isinstance(part.get(key), str | bytes | dict)][
                :1
            ]
        elif kind == "text" and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        else:
            raise BadRow('"content" must be a string, or a list of parts of the types "text" and "image".')
    return parts if {"type": "image"} in parts else "".join(part["text"] for part in parts)
