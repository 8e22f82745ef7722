"""A Hugging Face tokenizer, carried as its files and opened only when there is text to tokenise."""

import hashlib
import itertools
import json
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from truemesh.batch import NO_TARGET
from truemesh.data.chat import ChatEncoder, ChatOptions, Labelled
from truemesh.data.images import ImageFormat
from truemesh.data.plain_tokenizer import open_plain_tokenizer
from truemesh.data.shapes import FileRow
from truemesh.data.tokenizer_files import has_tokenizer, open_tokenizer_files
from truemesh.errors import InputError
from truemesh.files import json_digest


class Tokenizer:
    """Opened from the very files that an export will hold, so that training and the export tokenise alike."""

    def __init__(self, files: dict[str, bytes], chat_options: ChatOptions | None = None) -> None:
        self.files, self.chat_options = files, chat_options or ChatOptions()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.files, self.chat_options)

    @cached_property
    def fingerprint(self) -> str:
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}
        return json_digest([digests, self.chat_options])

    @property
    def exists(self) -> bool:
        return has_tokenizer(self.files)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's tokens, with whatever the tokenizer puts in front, and one end-of-text token."""
        if self._backend:  # a fifth quicker, for leaving out each token's place in the text
            rows = [each.ids for each in self._backend.encode_batch_fast(texts)]
        else:
            rows = self.opened(texts, return_attention_mask=False, verbose=False)["input_ids"]
        return [self._ended(self._started_once(ids), text) for ids, text in zip(rows, texts, strict=True)]

    def encode_chat(self, row: FileRow, form: ImageFormat | None) -> list[Labelled]:
        if self.has_template:
            return self._chats.encode(row, form)
        if row.plain is None or row.images:
            raise _no_template(row)
        return [self.encode_completion(*row.plain)]

    def encode_completion(self, prompt: str, completion: str) -> Labelled:
        """As plain text."""
        asked, answer = self.encode_prompt(prompt), self._ended(self._chats.after(prompt, completion), completion)
        return Labelled(asked + answer, [NO_TARGET] * len(asked) + answer, [self.end_of_text])

    def encode_prompt(self, prompt: str) -> list[int]:
        """Plain text that is to go on."""
        ids = self._started_once(self.opened(prompt, verbose=False)["input_ids"])
        is_ended_by_tokenizer = ids[-1:] == [self.end_of_text] and not prompt.endswith(self._end_text)
        return ids[:-1] if is_ended_by_tokenizer else ids

    def encode_rendered(self, row: FileRow, form: ImageFormat | None, as_prompt: bool) -> Labelled:
        """A conversation as its template writes it, with no target."""
        if not self.has_template:
            raise _no_template(row)
        return self._chats.rendered(row, form, as_prompt)

    @property
    def has_template(self) -> bool:
        return bool(self.opened.chat_template)

    def _started_once(self, ids: list[int]) -> list[int]:
        """A text that a chat template rendered has its own start token."""
        return ids[1:] if len(ids) > 1 and ids[0] == ids[1] == self._added_in_front else ids

    def _ended(self, ids: list[int], text: str) -> list[int]:
        is_ended = ids[-1:] == [self.end_of_text] or text[-256:].rstrip().endswith(self._end_text)
        return ids if is_ended else [*ids, self.end_of_text]

    @cached_property
    def _backend(self) -> Any:
        """That of a class of transformers that does nothing but call it."""
        own = itertools.takewhile(lambda kind: kind.__name__ != "TokenizersBackend", kinds := type(self.opened).__mro__)
        methods = [{"__call__", "_encode_plus", "_switch_to_input_mode"} & vars(kind).keys() for kind in own]
        if len(methods) == len(kinds) or any(methods):
            return None
        self.opened("a")  # which turns off the padding and the truncation that its file may ask for
        return self.opened.backend_tokenizer

    @cached_property
    def _added_in_front(self) -> int | None:
        with_added, plain = (self.opened("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
        return with_added[0] if with_added[:1] != plain[:1] else None

    @cached_property
    def _end_text(self) -> str:
        return self.opened.convert_ids_to_tokens(self.end_of_text) or "\0"

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self.opened, self.end_of_text, end_tokens(self.files), self.chat_options)

    @cached_property
    def opened(self) -> Any:
        opened = open_plain_tokenizer(self.files) or open_tokenizer_files(self.files)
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


def _no_template(row: FileRow) -> InputError:
    return InputError(
        f"{row.where} is a conversation, but the model's tokenizer has no chat template. Use the model's "
        "instruct version, or name one as model.chat_template."
    )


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
