"""The first rows of the recipe's own files, against the tokens that transformers' tokenizer makes of them."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from truemesh.batch import NO_TARGET
from truemesh.data.corpus import Corpus
from truemesh.data.example_corpus import ExampleCorpus
from truemesh.data.example_rows import EXAMPLE_KEYS
from truemesh.data.formats import read_records
from truemesh.data.shapes import ROW_KEYS
from truemesh.data.sources import DataFile
from truemesh.run.settings import Settings
from truemesh.verifier.gaps import FaultOrGap, NotCovered

_MOST_DOCUMENTS = 128
_KEYS = {*ROW_KEYS, *EXAMPLE_KEYS}
# What a run reports as left out, and no plain reading would leave out.
_LOST_ROWS, _LOST_TEXT = {"bad", "too_long"}, {"text", "no_prompt", "stop_inside"}


class _Turn(NamedTuple):
    """A stretch of targets, and the tokens in front of it."""

    prompt: list[int]
    # A text stands for any tokens that spell it, and then a token that ends generation.
    answer: list[int] | str
    # Whether a chat template may have written more around the text.
    is_chat: bool = False
    # Whether it is a good answer, where answers are labelled.
    label: bool | None = None


class _NotPlain(Exception):
    """The row has more than text, or a form that only truemesh reads."""


def faults_in_text(
    corpus: Corpus, tokenizer: Any, settings: Settings, files: Sequence[DataFile]
) -> Iterator[FaultOrGap]:
    """`tokenizer` is transformers', and `files` are those of all sources."""
    data, files = settings.data, [file for file in files if file.name in corpus.files]
    shape = corpus.shape if isinstance(corpus, ExampleCorpus) else None
    if reason := _why_not_compared(corpus, shape, files):
        yield NotCovered(f"the tokens of {corpus.name}, since {reason}")
        return
    found, reading = _first_turns(corpus), _PlainReading(tokenizer, data.chat_template_kwargs)
    last, not_plain = next(reversed(found)), []
    for where, row in _rows(files):
        if where == last and corpus.documents > _MOST_DOCUMENTS:  # it may have more documents
            break
        try:
            wanted, own = reading.turns(row, shape), found.get(where, [])
        except _NotPlain:
            not_plain += [where] * (where in found)
            continue
        if len(own) < len(wanted) and corpus.left_out.keys() & _LOST_ROWS:
            continue
        if data.single_pass and not shape and wanted[-1].is_chat:
            wanted, own = wanted[-1:], own[-1:]
        if len(own) != len(wanted):
            yield f"{where} has {len(own)} stretches of targets, and should have {len(wanted)}."
        for turn, expected in zip(own, wanted, strict=False):
            is_cut = "cut_answer" in corpus.left_out and len(turn.prompt) + len(turn.answer) > data.seq_len
            if turn.prompt != expected.prompt:
                yield f"The prompt of {where} does not have the tokens that transformers gives it."
            elif turn.label != expected.label:
                yield f"An answer of {where} has the wrong label."
            elif not (is_cut or reading.is_answer(turn.answer, expected)):
                yield f"The targets of {where} are not its own text and one end token."
    if not_plain:
        count = f"{len(not_plain)} of the first {len(found)}"
        yield NotCovered(f"the tokens of rows that are not plain, such as {not_plain[0]} ({count})")


def _why_not_compared(corpus: Corpus, shape: str | None, files: Sequence[DataFile]) -> str:
    if shape == "scored":
        return "its rows are a reward model's"
    if corpus.left_out.keys() & _LOST_TEXT:
        return "some of its answers are not learnt as they are written"
    return "one of its files is named twice" if len({each.name for each in files}) < len(files) else ""


def _rows(files: Iterable[DataFile]) -> Iterator[tuple[str, Any]]:
    """None stands for one whose columns are renamed, and for several that share a line."""
    for file in files:
        records = read_records(file.path, file.name, _KEYS, lambda _: None)
        for line, ((_, row), *others) in itertools.groupby(records, operator.itemgetter(0)):
            yield f"{file.name}:{line}", None if file.columns or others else row


def _first_turns(corpus: Corpus) -> dict[str, list[_Turn]]:
    """By the file and line of their row."""
    turns: dict[str, list[_Turn]] = {}
    starts = range(corpus.documents) if isinstance(corpus, ExampleCorpus) else [0, *corpus.array("ends")[:-1].tolist()]
    for index, start in enumerate(starts[:_MOST_DOCUMENTS]):
        own = turns.setdefault(corpus.where(start), [])
        values = corpus.example(index).values if isinstance(corpus, ExampleCorpus) else {}
        label = bool(values["label"][0]) if "label" in values else None
        own += (turn._replace(label=label) for each in corpus.labelled(index) for turn in _turns_in(*each))
    return turns


def _turns_in(ids: list[int], labels: list[int]) -> list[_Turn]:
    stretches = itertools.groupby(range(1, len(labels)), lambda at: labels[at] != NO_TARGET)
    places = [list(each) for is_learnt, each in stretches if is_learnt]
    return [_Turn(ids[: each[0]], [labels[at] for at in each]) for each in places] or [_Turn(ids, [])]


def _are_lists(*values: Any) -> bool:
    return all(isinstance(each, list) and each for each in values)


@dataclass(frozen=True)
class _PlainReading:
    tokenizer: Any
    template_kwargs: Mapping[str, Any]

    def turns(self, row: Any, shape: str | None) -> list[_Turn]:
        if not isinstance(row, dict):
            raise _NotPlain
        match shape, sorted(key for key in row if str(key).strip().lower() in _KEYS):
            case None, ["text"]:
                ids = [*self._prompt(self._text(row["text"])), self.tokenizer.eos_token_id]
                return _turns_in(ids, ids)
            case None, ["input_ids"] | ["input_ids", "labels"] if _are_lists(row["input_ids"], row.get("labels", [0])):
                return _turns_in(row["input_ids"], row.get("labels") or row["input_ids"])
            case None, ["messages"] if _are_lists(row["messages"]):
                messages = self._messages(row["messages"], "assistant")
                ends = range(2 + len(messages) % 2, len(messages) + 1, 2)
                return [self._answered(messages[: end - 1], messages[end - 1 : end]) for end in ends]
            case None, ["completion", "prompt"] if self.tokenizer.chat_template and isinstance(row["prompt"], str):
                asked, answer = {"role": "user", "content": row["prompt"]}, {"role": "assistant"}
                return [self._answered([asked], [answer | {"content": row["completion"]}])]
            case None, ["completion", "prompt"]:
                return [self._answered(row["prompt"], row["completion"])]
            case "labelled", ["completion", "label", "prompt"]:
                is_good = str(row["label"]).strip().lower() in ("true", "1", "1.0")
                return [self._answered(row["prompt"], row["completion"])._replace(label=is_good)]
            case "pairs" | "labelled", ["chosen", "prompt", "rejected"]:
                labels = {"chosen": True, "rejected": False} if shape == "labelled" else {}
                sides = ("chosen", "rejected")
                return [self._answered(row["prompt"], row[side])._replace(label=labels.get(side)) for side in sides]
            case "prompts", ["prompt"]:
                return [_Turn(self._prompt(row["prompt"]), [])]
        raise _NotPlain

    def is_answer(self, ids: Any, expected: _Turn) -> bool:
        """White space is not compared, since templates trim it and tokenizers add it."""
        if not (isinstance(expected.answer, str) and ids):
            return bool(ids == expected.answer)
        plain = self.tokenizer.encode(expected.answer, add_special_tokens=False, verbose=False)
        text, wanted = ("".join(self.tokenizer.decode(each).split()) for each in (ids[:-1], plain))
        if expected.is_chat:
            return wanted in text and ids[-1] in self.tokenizer.added_tokens_decoder
        return text == wanted and ids[-1] == self.tokenizer.eos_token_id

    def _answered(self, prompt: Any, answer: Any) -> _Turn:
        if isinstance(prompt, str):
            return _Turn(self._prompt(prompt), self._text(answer))
        if not (_are_lists(prompt, answer) and len(answer) == 1):
            raise _NotPlain
        return _Turn(self._prompt(prompt), self._messages(prompt + answer, "assistant")[-1]["content"], is_chat=True)

    def _prompt(self, prompt: Any) -> list[int]:
        if not isinstance(prompt, list):
            ids: list[int] = self.tokenizer.encode(self._text(prompt), verbose=False)
            return ids[:-1] if ids[-1:] == [self.tokenizer.eos_token_id] else ids
        messages, today = self._messages(prompt, "user"), {"strftime_now": datetime(2025, 1, 1).strftime}
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **today | dict(self.template_kwargs)
            )
        except Exception:  # a template may raise anything
            raise _NotPlain from None
        if messages[-1]["content"].strip() not in text:  # the template wants a list of parts
            raise _NotPlain
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _messages(self, messages: list[Any], last_role: str) -> list[dict[str, str]]:
        """Questions and answers in turn, after a system message or none."""
        if not all(isinstance(each, dict) and each.keys() == {"role", "content"} for each in messages):
            raise _NotPlain
        roles = [each["role"] for each in messages if self._text(each["content"])]
        roles = roles[1:] if roles[:1] == ["system"] else roles
        if roles != (["user", "assistant"] * len(roles))[: len(roles)] or roles[-1:] != [last_role]:
            raise _NotPlain
        return messages

    def _text(self, text: Any) -> str:
        """With no marker or unknown token, and no list that a table has written as text."""
        if not (isinstance(text, str) and text.strip()) or text.lstrip()[0] == "[" or "think>" in text:
            raise _NotPlain
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if not ids or self.tokenizer.eos_token_id is None or {*ids} & {*self.tokenizer.all_special_ids}:
            raise _NotPlain
        return text
