"""A recipe's data: the rows to train on, and those to validate on."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from truemesh.console import warn
from truemesh.data import left_out
from truemesh.data.chat import ChatOptions
from truemesh.data.corpus import open_corpus
from truemesh.data.example_corpus import ExampleCorpus, open_examples
from truemesh.data.example_tokens import ExampleEncoder
from truemesh.data.mixture import phases_of, turns_of
from truemesh.data.packing import Packing
from truemesh.data.rows import AnyCorpus, Part, Rows
from truemesh.data.shapes import ROW_KEYS
from truemesh.data.sources import DataSource, repeated, warn_once
from truemesh.data.template import check_kwargs
from truemesh.data.token_rows import TokenCorpus, TokenRows
from truemesh.data.tokenising import Keeping, Tokenising
from truemesh.data.tokenizer import Tokenizer
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.models.family import text_of
from truemesh.models.source import ModelSource
from truemesh.run.corrected_data import was_packed_whole
from truemesh.run.recipe import DataTable, Recipe, SourceTable
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import task_class
from truemesh.run.token_data import has_tokens, open_tokens

_VALIDATION_SPLITS = ("validation", "test")


def check_sources(recipe: Recipe, validation_only: bool = False) -> None:
    """All that can be told without reading any."""
    data = recipe.data
    warn_once.cache_clear()
    if len({entry.weight is None for entry in data.train}) > 1:
        raise InputError("data.train gives some of its entries a weight. Give each one, or none.")
    _weights_by_step(data.train)
    check_kwargs(data.chat_template_kwargs)
    if any(entry.weights for entry in data.validation):
        raise InputError("data.validation takes no weights: each of its targets counts once.")
    sources = [(entry, _source(entry, _VALIDATION_SPLITS)) for entry in data.validation]
    held = {file.identity for _, source in sources for file in source.named_files()}
    if not validation_only:
        sources += (trained := [(entry, _source(entry, repeats=data.repeat_files)) for entry in data.train])
        files = [(source, file) for _, source in trained for file in source.named_files()]
        if both := [file.name for _, file in files if file.identity in held]:
            warn(f"{both[0]} is in both data.train and data.validation, so the validation loss will be too low.")
        whole_rows = [file for source, file in files if not source.columns]
        if not data.repeat_files and (twice := repeated(whole_rows)[1]):
            warn(f"{twice[0]} is in several entries of data.train, and is trained on for each of them.")
    for entry, source in sources:
        is_chosen = entry.config or entry.revision or entry.files
        if (is_chosen and not source.is_data_set) or (entry.split and not source.has_splits):
            raise InputError(
                f"{source.name} is a path here, and only a data set of the hub has a config or a split, "
                "a revision or files."
            )
        if unknown := [key for key in source.columns if key not in ROW_KEYS and recipe.task in ("lm", "distill")]:
            raise InputError(
                f'{source.name}: "{unknown[0]}" in columns is no key of a row. Write KEY = "COLUMN", where the key is '
                "text, messages, prompt, completion, system, tools, images, input_ids or labels."
            )


def training_corpora(settings: Settings, model: ModelSource) -> list[AnyCorpus]:
    """One for each entry of a mixture. Otherwise one of all files of rows, and one of all token files."""
    entries = settings.data.train
    groups = [[entry] for entry in entries] if entries[0].weights else [entries]
    return _open(groups, settings, model)


def training_rows(settings: Settings, corpora: list[AnyCorpus]) -> Rows:
    data, seed = settings.data, settings.train.seed if settings.data.shuffle else None
    parts = (_part(corpus, data.seq_len, data.pack, seed, data.hold_out) for corpus in corpora)
    if not (changes := _weights_by_step(data.train)):
        return Rows.of(*parts)
    return Rows(tuple(parts), phases_of((settings.rows_before(step), turns_of(each)) for step, each in changes.items()))


def _weights_by_step(entries: list[SourceTable]) -> dict[int, list[float]]:
    """Of all entries, wherever one changes. An entry has none before its first."""
    changes, now = {}, [0.0] * len(entries)
    for step in sorted({0}.union(*(entry.weights for entry in entries))) if entries[0].weights else ():
        changes[step] = now = [entry.weights.get(step, last) for entry, last in zip(entries, now, strict=True)]
        if not any(now):
            when = f"after step {step}" if step else "at the start, which is step 0"
            raise InputError(f"data.train has no entry with a weight above 0 {when}.")
    return changes


def validation_rows(settings: Settings, model: ModelSource, corpora: list[AnyCorpus] | None = None) -> Rows | None:
    """Always packed: documents do not see each other, so the loss is the same, and a long one is not cut short."""
    data, seq_len = settings.data, settings.data.seq_len
    if data.validation:
        corpora = _open([[entry] for entry in data.validation], settings, model, _VALIDATION_SPLITS)
        return Rows.of(*(_part(corpus, seq_len, True, seed=None) for corpus in corpora))
    if not data.hold_out:
        return None
    corpora = corpora or training_corpora(settings, model)
    return Rows.of(*(_part(corpus, seq_len, True, None, data.hold_out, held=True) for corpus in corpora))


def tokenizer_of(settings: Settings, model: ModelSource) -> Tokenizer:
    return Tokenizer(model.files, ChatOptions(settings.data.chat_template_kwargs, settings.data.single_pass))


def tokenising_of(settings: Settings, model: ModelSource) -> Tokenising:
    data, vocab_size = settings.data, text_of(model.config)["vocab_size"]
    keeping = Keeping(data.skip_bad, data.seq_len if data.drop_long else None)
    form = model.image_format(data.max_pixels)
    return Tokenising(tokenizer_of(settings, model), vocab_size, user_path(data.cache), form, keeping)


def all_sources(data: DataTable) -> list[tuple[DataSource, bool]]:
    """Each with whether it is trained on."""
    held = [(_source(entry, _VALIDATION_SPLITS, data.repeat_files), False) for entry in data.validation]
    return [(_source(entry, repeats=data.repeat_files), True) for entry in data.train] + held


def warn_of_left_out(corpora: Iterable[AnyCorpus]) -> None:
    """Once for each kind."""
    distinct = {(corpus.fingerprint, *corpus.files.values()): corpus.left_out for corpus in corpora}
    for line in left_out.described(left_out.merged(distinct.values())):
        warn(line)


def _part(
    corpus: AnyCorpus, seq_len: int, pack: bool, seed: int | None, hold_out: float = 0.0, held: bool = False
) -> Part:
    if isinstance(corpus, TokenCorpus):
        return TokenRows.of(corpus, seq_len, pack, seed, hold_out, held)
    # Prompts have their samples yet to come, so a row is one of them.
    has_prompts = isinstance(corpus, ExampleCorpus) and corpus.shape == "prompts"
    return Packing.of(corpus, seq_len, pack and not has_prompts, seed, hold_out, held)


def _source(entry: SourceTable, usual_splits: tuple[str, ...] = ("train",), repeats: bool = False) -> DataSource:
    splits = (entry.split,) if entry.split else usual_splits
    return DataSource(entry.path, entry.columns or {}, entry.config, splits, entry.revision, entry.files, repeats)


def _open(
    groups: list[list[SourceTable]], settings: Settings, model: ModelSource, splits: tuple[str, ...] = ("train",)
) -> list[AnyCorpus]:
    data, (tokenizer, vocab_size, cache, form, keeping) = settings.data, tokenising_of(settings, model)
    reading, corpora = task_class(settings)(settings).reading(model), list[AnyCorpus]()
    encoder = reading and ExampleEncoder(reading, tokenizer, vocab_size, form, data.seq_len, may_cut=not data.drop_long)
    for group in groups:
        sources, of_tokens = list[DataSource](), []
        for entry in group:
            source = _source(entry, splits, data.repeat_files)
            if not has_tokens(entry, files := source.files(cache)):
                sources.append(replace(source, found=files))
            elif encoder:
                raise InputError(f'{files[0].name} has only tokens, which the task "{settings.task}" cannot use.')
            else:
                of_tokens.append((entry, files))
        if sources and encoder:
            corpora.append(open_examples(sources, encoder, cache, keeping))
        elif sources:
            was_whole = partial(was_packed_whole, settings)
            corpora.append(open_corpus(sources, tokenizer, vocab_size, cache, form, keeping, was_whole))
        if of_tokens:
            corpora.append(open_tokens(of_tokens, data, tokenizer, vocab_size))
    return corpora
