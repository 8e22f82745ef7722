"""A Hugging Face tokenizer, carried as its files and opened only when there is text to tokenise."""

import hashlib
import json
import tempfile
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from truemesh.batch import NO_TARGET
from truemesh.data.chat import encode_chat
from truemesh.data.images import ImageFormat
from truemesh.data.shapes import FileRow
from truemesh.data.tokenizer_files import VOCABULARY_FILES, open_tokenizer
from truemesh.errors import InputError
from truemesh.files import json_digest, write_files


class Tokenizer:
    """Opened from the very files that an export will hold, so that training and the export tokenise alike."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files

    @cached_property
    def fingerprint(self) -> str:
        return json_digest({name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()})

    @property
    def exists(self) -> bool:
        return any(name in self.files for name in VOCABULARY_FILES)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's tokens, with whatever the tokenizer puts in front, and one end-of-text token."""
        rows = self.opened(texts, return_attention_mask=False, verbose=False)["input_ids"]
        return [self._ended(ids) for ids in rows]

    def encode_chat(self, row: FileRow, form: ImageFormat | None) -> tuple[list[int], list[int]]:
        if self.has_template:
            return encode_chat(row, self.opened, form)
        if row.plain is None or row.images:
            raise InputError(
                f"{row.where} is a conversation, but the model's tokenizer has no chat template. Use the model's "
                "instruct version, or name that as model.tokenizer."
            )
        prompt, completion = row.plain
        encoded = self.opened(prompt + completion, return_offsets_mapping=True, verbose=False)
        first = next((index for index, (_, end) in enumerate(encoded["offset_mapping"]) if end > len(prompt)), 0)
        ids = self._ended(encoded["input_ids"])
        return ids, [NO_TARGET] * first + ids[first:]

    @property
    def has_template(self) -> bool:
        return bool(self.opened.chat_template)

    def special(self, ids: Collection[int]) -> list[int]:
        added = self.opened.added_tokens_decoder if ids else {}
        return sorted(token for token in ids if token in added and added[token].special)

    def _ended(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self.end_of_text] else [*ids, self.end_of_text]

    @cached_property
    def opened(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), self.files)
            opened = open_tokenizer(Path(folder))
        if not opened.chat_template:  # where processors of transformers 4 kept it
            opened.chat_template = json.loads(self.files.get("chat_template.json", b"{}")).get("chat_template")
        return opened

    @cached_property
    def end_of_text(self) -> int:
        token = self.opened.eos_token_id
        if token is None:
            config = json.loads(self.files.get("config.json", b"{}"))
            token = config.get("text_config", config).get("eos_token_id")
        if token is None or token == []:
            raise InputError("The tokenizer has no end-of-text token. Set eos_token in its tokenizer_config.json.")
        return token[0] if isinstance(token, list) else token


def end_tokens(files: Mapping[str, bytes]) -> list[int]:
    """Those at which transformers stops generating."""
    config, generation = (json.loads(files.get(name, b"{}")) for name in ("config.json", "generation_config.json"))
    for table in (generation, config, config.get("text_config", {})):
        if (given := table.get("eos_token_id")) is not None:
            return given if isinstance(given, list) else [given]
    return []


def with_end_tokens(files: dict[str, bytes], learnt: Collection[int]) -> dict[str, bytes]:
    """A base model's own settings do not stop at the token with which its template ends a turn."""
    if not (new := sorted({*learnt} - {*(known := end_tokens(files))})):
        return files
    settings = json.loads(files.get("generation_config.json", b"{}")) | {"eos_token_id": [*known, *new]}
    settings.pop("_from_model_config", None)  # or transformers may make the settings anew from config.json
    return files | {"generation_config.json": json.dumps(settings, indent=2).encode()}
