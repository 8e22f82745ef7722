"""A recipe's entries that name token files."""

from collections.abc import Sequence
from functools import cache

from truemesh.console import warn
from truemesh.data.sources import DataFile
from truemesh.data.token_files import in_threads, open_token_file
from truemesh.data.token_rows import TokenCorpus
from truemesh.data.tokenizer import Tokenizer, end_tokens
from truemesh.errors import InputError
from truemesh.remote import without_secrets
from truemesh.run.recipe import DataTable, SourceTable


def has_tokens(entry: SourceTable, files: Sequence[DataFile]) -> bool:
    """Refuses the keys that are for the other kind."""
    name = without_secrets(entry.path)
    are_tokens = any(file.has_tokens for file in files)
    has_arrays = any(file.has_tokens and not file.index for file in files)
    if not has_arrays and (entry.dtype or entry.end_token is not None):
        raise InputError(f"{name}: dtype and end_token are only for token arrays that have no .idx.")
    if are_tokens and entry.columns:
        raise InputError(f"{name}: token files have no columns.")
    return are_tokens


def open_tokens(
    entries: Sequence[tuple[SourceTable, Sequence[DataFile]]], data: DataTable, tokenizer: Tokenizer, vocab_size: int
) -> TokenCorpus:
    name = ", ".join(without_secrets(entry.path) for entry, _ in entries)
    if data.drop_long:
        raise InputError(f"data.drop_long would have to read all of {name}. Token files take only data.pack.")

    @cache
    def own_end_token() -> int:
        if found := [tokenizer.end_of_text] if tokenizer.exists else end_tokens(tokenizer.files):
            return found[0]
        warn(f"The model has no end-of-text token, so the documents in {name} see each other. Give it an end_token.")
        return -1

    def end_token(entry: SourceTable, file: DataFile) -> int:
        return -1 if file.index else own_end_token() if entry.end_token is None else entry.end_token

    found = [(file, entry.dtype, end_token(entry, file)) for entry, files in entries for file in files]
    shards = in_threads(lambda each: open_token_file(*each, vocab_size), found)
    if len(empty := [shard.file.name for shard in shards if shard.tokens < 2]) == len(shards):
        raise InputError(f"Nothing to predict in {name}: no file has two tokens.")
    if empty:
        warn(f"Skipped {len(empty):,} token files with nothing to predict. The first is {empty[0]}.")
    return TokenCorpus(name, tuple(shard for shard in shards if shard.tokens > 1), vocab_size, data.skip_bad)
