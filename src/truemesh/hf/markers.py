"""The added tokens that a chat template writes around turns, and whether a model knows them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from truemesh.data.tokenizer import Tokenizer, end_tokens
from truemesh.data.tokenizer_files import VISION_TOKENS

Files = dict[str, bytes]
_ANSWER = "An answer."
_TURNS = [{"role": "user", "content": "A question."}, {"role": "assistant", "content": _ANSWER}]


def new_markers(tokenizer: Tokenizer, own: Files) -> list[int]:
    """The ids of those that the model, whose own files are `own`, was not tuned to.

    The tokenizer is opened only if the model's own template is replaced, or is one that it was not tuned to.
    """
    template, tuned_to = _template(tokenizer.files), _template(own) if _is_tuned(own) else ""
    if not tokenizer.exists or template in ("", tuned_to):
        return []
    written = _written_by(tokenizer)
    known = " ".join(
        [_named_token(own, "bos_token"), *VISION_TOKENS.values(), tuned_to and _written_by(Tokenizer(own))]
    )
    added = tokenizer.opened.get_added_vocab()
    return sorted(index for text, index in added.items() if text.strip() and text in written and text not in known)


def ending_at_a_turn(files: Files) -> Files:
    """With the token that ends an answer as the tokenizer's eos_token, where callers of peft look for it."""
    tokenizer = Tokenizer(files)
    if not tokenizer.exists or not _template(files) or not (ends := end_tokens(files)):
        return files
    texts = [text for text in tokenizer.opened.convert_ids_to_tokens(ends) if text]
    after = "".join(sample.partition(_ANSWER)[2] for sample in _samples(tokenizer))
    end = min((text for text in texts if text in after), key=after.index, default=None)
    # A template that writes eos_token would change with it.
    if end in (None, tokenizer.opened.eos_token) or "eos_token" in _template(files):
        return files
    names = {"tokenizer_config.json", *files.keys() & {"special_tokens_map.json"}}
    return files | {name: json.dumps(_table(files, name) | {"eos_token": end}, indent=2).encode() for name in names}


def _written_by(tokenizer: Tokenizer) -> str:
    """The template's source, and some of its results: it may put a marker together from a role's name."""
    return _with_named_tokens(_template(tokenizer.files), tokenizer.files) + "".join(_samples(tokenizer))


def _is_tuned(files: Files) -> bool:
    """Some base models ship a template. They do not stop at anything that it writes."""
    if not (template := _with_named_tokens(_template(files), files)):
        return False
    added = _table(files, "tokenizer_config.json").get("added_tokens_decoder") or {
        str(entry["id"]): entry for entry in _table(files, "tokenizer.json").get("added_tokens", ())
    }
    ends = [added[str(token)]["content"] for token in end_tokens(files) if str(token) in added]
    if "eos_token_id" not in _table(files, "generation_config.json"):
        ends.append(_named_token(files, "eos_token"))
    return any(end and end in template for end in ends)


def _template(files: Files) -> str:
    """The source of all its templates."""
    if sources := [content.decode(errors="replace") for name, content in files.items() if name.endswith(".jinja")]:
        return "".join(sources)
    given = (_table(files, name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json"))
    found = next(filter(None, given), "")
    return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)


def _with_named_tokens(template: str, files: Files) -> str:
    return re.sub(r"\b[be]os_token\b", lambda match: _named_token(files, match[0]), template)


def _named_token(files: Files, key: str) -> str:
    given = _table(files, "tokenizer_config.json").get(key) or _table(files, "special_tokens_map.json").get(key) or ""
    return given["content"] if isinstance(given, Mapping) else given


def _samples(tokenizer: Tokenizer) -> list[str]:
    """Short conversations, as far as the template takes them."""
    samples = []
    for messages in (_TURNS, [*_TURNS, _TURNS[0]], [{"role": "system", "content": "A rule."}, *_TURNS]):
        with suppress(Exception):  # a template raises what it likes
            samples.append(tokenizer.opened.apply_chat_template(messages, tokenize=False))
    return samples


def _table(files: Files, name: str) -> dict[str, Any]:
    """What is wrong with a file is reported by what opens the tokenizer."""
    with suppress(ValueError):
        if isinstance(table := json.loads(files.get(name, b"{}")), dict):
            return table
    return {}
