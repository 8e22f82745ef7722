"""What a record of a data file means: text, token ids, a conversation, or a prompt and its completion."""

import ast
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from truemesh.data.formats import JSON, BadText
from truemesh.data.image_sources import image_file
from truemesh.data.messages import HAS_UNREAD, REASONING, BadRow, Message, fold_keys, is_learnt, parse_messages, spoken

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS, _INPUTS, _ANSWERS = ("prompt", "instruction"), ("input", "context"), ("completion", "output", "response")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
# Each of these is a document by itself.
_WHOLE = ("text", "input_ids", *_CONVERSATIONS)
_EXTRAS = ("system", "history", "tools", "images", "image", "labels", "attention_mask", "label", "chat_template_kwargs")
ROW_KEYS = (*_WHOLE, *_PROMPTS, *_INPUTS, *_ANSWERS, *_EXTRAS, *_MASKS)
# A tokenizer takes over 100 times a text's bytes in memory, and aborts the process if it does not get that.
MAX_TEXT_BYTES = 1 << 24
_KEEPING_LISTS = "JSONL and Parquet keep lists as they are."
_NAMING = 'Name the columns to read as { path = "...", columns = { text = "body" } }.'


@dataclass(frozen=True)
class FileRow:
    """One document as its file gives it: text, token ids or a conversation. With none, it is empty and gets skipped."""

    where: str
    text: str = ""
    input_ids: Sequence[int] = ()
    labels: Sequence[int] | None = None
    # A message's content is a string, or if it holds an image, parts of the types "text" and "image".
    messages: Sequence[Message] = ()
    tools: list[Any] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    images: Sequence[Any] = ()
    # A lone prompt and its completion as they follow each other in plain text, for a model with no chat template.
    plain: tuple[str, str] | None = None
    # A kind of `left_out` for each thing that is. Tokenising adds to them.
    left_out: list[str] = field(default_factory=list)
    # Why it is a bad row, with its place.
    error: str = ""


def parse_row(record: Any, where: str, folder: Path, cache: Path, own_names: Mapping[str, str]) -> FileRow:
    """Images are named relative to `folder`. `own_names` has the record's name for each key, if those differ."""
    try:
        value = values_of(record, ROW_KEYS, own_names)
        if not (value.keys() & _WHOLE or (value.keys() & _PROMPTS and value.keys() & _ANSWERS)):
            are_pairs = not own_names and fold_keys(record, ("chosen", "chosen_ids"))
            raise BadRow(
                f"the row's keys are {listed_keys(value if own_names else record)}. A row has text, messages, "
                f"conversations, prompt and completion, instruction and output, or input_ids. "
                + ('For pairs, set task = "dpo".' if are_pairs else _NAMING)
            )
        row = _parse_content(value, where)
        if row.messages and (label := str(value.get("label")).strip().lower()) in ("false", "0", "0.0"):
            # KTO's rows mark a bad answer so. But 0 may as well be the first of several classes.
            if label == "false":
                return FileRow(where, left_out=["labelled_false"])
            row.left_out.append("labelled_zero")
        images = images_of(value, row, folder, cache)
    except BadRow as error:
        return FileRow(where, error=f"{where}: {error}")
    return replace(row, images=images) if images else row


def values_of(record: Any, keys: Collection[str], own_names: Mapping[str, str]) -> dict[str, Any]:
    if isinstance(record, BadText):
        raise BadRow(record.cause)
    if not isinstance(record, dict):
        raise BadRow('the row is not a JSON object, such as {"text": "..."}.')
    value = fold_keys(record, own_names.values() or keys)
    if missing := [name for name in own_names.values() if name not in value]:
        raise BadRow(f'the row has no "{missing[0]}". Its keys are {listed_keys(record)}.')
    return {key: value[name] for key, name in own_names.items()} or value


def _parse_content(value: dict[str, Any], where: str) -> FileRow:
    # A tokenised export often keeps its other columns; the ids are the most exact of them.
    if value.get("input_ids") is not None:
        return _parse_ids(value, where)
    key, given = _one_of(value, _CONVERSATIONS)
    chat = parse_chat(as_list(given, key), value, where) if key else FileRow(where)
    is_asked = value.keys() & _PROMPTS and value.keys() & _ANSWERS and any(map(value.get, _PROMPTS + _INPUTS))
    pair = _parse_pair(value, where) if is_asked else FileRow(where)
    text = as_text(value, "text")
    # Data sets often carry the same document in two forms. Two that differ leave no way to tell which is meant.
    if chat.messages and pair.messages and not _answer(chat).endswith(_answer(pair)):
        raise BadRow(f'the row has both "{key}" and another completion, so it is not clear which to learn. {_NAMING}')
    row = chat if chat.messages else pair
    if row.messages and text.strip() and _answer(row) not in text:
        raise BadRow(
            f'the row has both a conversation and another "text", so it is not clear which to learn. {_NAMING}'
        )
    if row.messages:
        return row
    # The text beside a conversation with no answer is most likely its question alone.
    return FileRow(where, left_out=chat.left_out or pair.left_out) if is_asked or given else FileRow(where, text)


def parse_chat(given: list[Any], value: dict[str, Any], where: str, context: Sequence[Any] = ()) -> FileRow:
    """The assistant's turns in `context`, which comes first, are not learnt."""
    (asked, first_images), (messages, images) = parse_messages([*context]), parse_messages(given)
    turns = [each for each in messages if each["role"] == "assistant"]
    left_out = [
        "empty_turn" if is_learnt(each) else "marked_turn" for each in turns if not is_learnt(each) or _is_empty(each)
    ]
    messages = [each | {"weight": 0} if each["role"] == "assistant" else each for each in asked] + messages
    if messages and not any(message["role"] == "assistant" for message in messages):
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
        raise BadRow(f'no message has the role "assistant", so there is nothing to learn. It has {roles}.')
    # An empty turn would teach the model to say nothing.
    messages = [each | {"weight": 0} if each["role"] == "assistant" and _is_empty(each) else each for each in messages]
    if not any(map(is_learnt, messages)):
        return FileRow(where, left_out=left_out if "marked_turn" in left_out else [])
    left_out += ["unread_key" for each in turns if HAS_UNREAD in each]
    calls = (call["function"] for each in messages for call in each.get("tool_calls", ()))
    left_out += ["arguments" for call in calls if type(call["arguments"]) is str]
    return conversation_row(messages, first_images + images, value, where, left_out)


def conversation_row(
    messages: list[Message], images: list[Any], value: Mapping[str, Any], where: str, left_out: list[str]
) -> FileRow:
    """With the row's system message, tools and template arguments."""
    if (system := as_text(value, "system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif system.strip() not in spoken(messages[0]):
        left_out.append("system_column")
    tools = as_list(value["tools"], "tools") if value.get("tools") else None
    kwargs = as_object(value.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    check_unicode(json.dumps([messages, tools, kwargs], ensure_ascii=False, default=str, skipkeys=True))
    return FileRow(
        where, messages=messages, tools=tools or None, template_kwargs=kwargs, images=images, left_out=left_out
    )


def _parse_pair(value: dict[str, Any], where: str) -> FileRow:
    (prompt_key, prompt), (answer_key, answer) = _one_of(value, _PROMPTS), _one_of(value, _ANSWERS)
    if isinstance(prompt := as_messages(prompt), list):
        answer = as_messages(answer)
    if isinstance(answer, list):
        answered = answer
    elif not as_text(value, answer_key).strip():
        return FileRow(where)
    else:
        answered = [{"role": "assistant", "content": answer}]
    if isinstance(prompt, list):
        return parse_chat(answered, value, where, context=prompt)
    parts = [as_text(value, key) for key in (prompt_key, _one_of(value, _INPUTS)[0])]
    prompt = "\n\n".join(part for part in parts if part.strip())
    history = as_list(value.get("history") or [], "history")
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise BadRow('"history" must be a list of [question, answer] pairs.')
    asked = [
        {"role": role, "content": said}
        for turn in history
        for role, said in zip(("user", "assistant"), turn, strict=True)
    ]
    row = parse_chat([*asked, {"role": "user", "content": prompt}, *answered], value, where)
    if len(row.messages) == 2 and isinstance(answer, str):
        return replace(row, plain=(prompt if prompt_key == "prompt" else f"{prompt}\n\n", answer))
    return row


def _parse_ids(value: dict[str, Any], where: str) -> FileRow:
    lists = {key: as_list(value[key], key) for key in ("input_ids", "labels") if value.get(key) is not None}
    for key, numbers in lists.items():
        if not set(map(type, numbers)) <= {int}:
            raise BadRow(f'"{key}" must be a list of whole numbers.')
    ids, labels = lists["input_ids"], lists.get("labels")
    if labels is not None and len(labels) != len(ids):
        raise BadRow(f"{len(ids)} input_ids but {len(labels)} labels. Give a label for each token.")
    masks = [key for key in ("attention_mask", *_MASKS) if value.get(key) and 0 in as_list(value[key], key)]
    if "attention_mask" in masks:
        raise BadRow('"attention_mask" marks padding, which would be trained on. Give rows unpadded.')
    if masks and labels is None:
        raise BadRow(f'"{masks[0]}" is not read. Give "labels", with -100 for the tokens to leave out.')
    return FileRow(where, input_ids=ids, labels=labels)


def images_of(value: Mapping[str, Any], row: FileRow, folder: Path, cache: Path) -> list[Path]:
    # Rows of text from the web often have an "image" that is only a link.
    given = value.get("images") or (row.messages and value.get("image")) or list(row.images)
    if isinstance(given, str) and given.startswith("["):
        given = as_list(given, "images")
    return [image_file(image, folder, cache) for image in (given if isinstance(given, list) else [given])]


def _one_of(value: Mapping[str, Any], keys: Sequence[str]) -> tuple[str, Any]:
    """The one of these keys that has a value, if any."""
    found = [(key, value[key]) for key in keys if value.get(key) not in (None, "")]
    if others := [key for key, each in found if each != found[0][1]]:
        raise BadRow(f'the row has both "{found[0][0]}" and "{others[0]}", so it is not clear which to read. {_NAMING}')
    return found[0] if found else ("", None)


def as_text(value: Mapping[str, Any], key: str) -> str:
    text = value.get(key)
    if not isinstance(text, str | None):
        raise BadRow(f'"{key}" must be a string, not {type(text).__name__}.')
    check_unicode(text or "")
    return text or ""


def as_list(given: Any, key: str) -> list[Any]:
    return _from_cell(given, key, list, "a list")


def as_object(given: Any, key: str) -> dict[str, Any]:
    return {str(name): each for name, each in _from_cell(given, key, dict, "an object").items() if each is not None}


def _from_cell(given: Any, key: str, kind: type, named: str) -> Any:
    """A cell of a table holds it as JSON, or if pandas wrote it, as Python prints it."""
    if isinstance(given, str):
        try:
            given = JSON.decode(given)
        except ValueError as error:
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                given = ast.literal_eval(given)
            if isinstance(given, str):
                raise BadRow(f'"{key}" must be {named}, and is not valid JSON ({error}). {_KEEPING_LISTS}') from None
    if not isinstance(given, kind):
        raise BadRow(f'"{key}" must be {named}.')
    return given


def as_messages(cell: Any) -> Any:
    """The list of messages that a cell spells, or else the cell."""
    if isinstance(cell, str) and re.match(r"""\[\s*\{.*["'](role|from)["']""", cell, re.DOTALL | re.IGNORECASE):
        with suppress(BadRow):
            parse_messages(listed := as_list(cell, ""))
            return listed
    return cell


def _is_empty(message: Message) -> bool:
    return not (spoken(message).strip() or any(map(message.get, ("tool_calls", *REASONING))))


def _answer(row: FileRow) -> str:
    return next(spoken(message) for message in reversed(row.messages) if message["role"] == "assistant").strip()


def check_unicode(text: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise BadRow("the text is not valid Unicode. Save the file as UTF-8.") from None
    if size > MAX_TEXT_BYTES:
        raise BadRow(f"the text has {size:,} bytes in UTF-8, past the limit of {MAX_TEXT_BYTES:,}. Split it.")


def listed_keys(keys: Collection[str]) -> str:
    return f"{', '.join(keys):.200}" or "none"
