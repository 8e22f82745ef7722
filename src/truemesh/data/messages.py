"""The messages of a conversation, from OpenAI's spelling or ShareGPT's into the one that chat templates read."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from truemesh.errors import did_you_mean

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
_KEYS = ("role", "from", "content", "value", "tool_calls", "function_call", "weight", "train")


class BadRow(Exception):
    """Its message is the cause, to which the reader adds the file and the line."""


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


def parse_messages(given: list[Any]) -> tuple[list[Message], list[Path]]:
    """Also the image files that the messages name."""
    images: list[Path] = []
    return [_parse_message(each, images) for each in given], images


def spoken(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _parse_message(given: Any, images: list[Path]) -> Message:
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
    for key in own.keys() & {"weight", "train"}:
        if own[key] not in (0, 1):
            raise BadRow(f'a message\'s "{key}" must be 0 or 1.')
        if not own[key]:
            message["weight"] = 0
    return message | {"tool_calls": calls} if calls and (calls := _parse_calls(calls)) else message


def _parse_calls(given: Any) -> list[Message]:
    try:
        calls = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        calls = None
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls):
        raise BadRow('a tool call must be an object with a "name" and "arguments".')
    return [call if "function" in call else {"type": "function", "function": call} for call in calls]


def _parse_parts(content: Any, images: list[Path]) -> str | list[dict[str, str]]:
    """Adds the files that the parts name to `images`."""
    if isinstance(content, str):
        return content
    parts = []
    for part in content if isinstance(content, list) else [{}]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "image_url":
            kind, part = "image", url if isinstance(url := part.get("image_url"), dict) else {"url": url}
        if kind == "image":
            parts.append({"type": "image"})
            images += [Path(part[key]) for key in ("image", "path", "url") if isinstance(part.get(key), str)][:1]
        elif kind == "text" and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        else:
            raise BadRow('"content" must be a string, or a list of parts of the types "text" and "image".')
    return parts if {"type": "image"} in parts else "".join(part["text"] for part in parts)
