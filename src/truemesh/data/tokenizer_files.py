"""The files that a tokenizer is kept in, and a tokenizer of bytes that needs none."""

import json
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from truemesh.errors import InputError
from truemesh.files import read_files, write_files
from truemesh.imports import importing

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_CONFIG = "tokenizer_config.json"
_TOKEN_FILES = (*VOCABULARY_FILES, "merges.txt", _CONFIG, "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*_TOKEN_FILES, *TEMPLATE_FILES)


def has_tokenizer(files: Mapping[str, bytes]) -> bool:
    return any(name in files for name in VOCABULARY_FILES)


def open_tokenizer(folder: Path) -> Any:
    with importing():
        from transformers import AutoTokenizer

    # It reads config.json too, and would warn that a user's own model is of no type that it knows.
    of_configs = logging.getLogger("transformers.configuration_utils")
    was_disabled, of_configs.disabled = of_configs.disabled, True
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"The model's tokenizer does not open: {error}") from None
    finally:
        of_configs.disabled = was_disabled


def open_tokenizer_files(files: Mapping[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), files)
        return open_tokenizer(Path(folder))


def with_tokenizer(files: Mapping[str, bytes], opened: Any) -> dict[str, bytes]:
    """With this tokenizer in place of the one in `files`."""
    with tempfile.TemporaryDirectory() as folder:
        opened.save_pretrained(folder)
        saved = read_files(Path(folder))
    kept = {name: content for name, content in files.items() if name not in _TOKEN_FILES}
    # tokenizer.json now says all. The class of a family would change it on opening, and differently in each version.
    return kept | for_transformers_4(saved, any_class="tokenizer.json" in saved)


def for_transformers_4(files: dict[str, bytes], any_class: bool = False) -> dict[str, bytes]:
    """What transformers 5 saves in spellings of its own, in those that both versions read."""
    try:
        settings = dict(before := json.loads(files[_CONFIG]))
    except (KeyError, TypeError, ValueError):  # for whoever opens it to report
        return files
    if any_class or settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return files if settings == before else files | {_CONFIG: json.dumps(settings, indent=2).encode()}


BYTE_END_OF_TEXT = 256
# By their keys in a config.json.
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_BYTE_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|endoftext|>"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def byte_tokenizer_files(vision: bool = False) -> dict[str, bytes]:
    """A tokenizer that needs no download: a token for each byte, one for the end of a text, and those of images."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", *(VISION_TOKENS.values() if vision else ())])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|endoftext|>",
        "pad_token": "<|endoftext|>",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    texts = {
        "tokenizer.json": backend.to_str(),
        "tokenizer_config.json": json.dumps(config),
        "chat_template.jinja": _BYTE_TEMPLATE,
    }
    return {name: text.encode() for name, text in texts.items()}
