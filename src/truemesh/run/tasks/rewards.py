"""Calling a user's reward functions as TRL does, and refusing what is no reward."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from typing import Any, NamedTuple, cast

from truemesh.console import warn
from truemesh.data.example_corpus import ExampleCorpus
from truemesh.data.prompts import stop_tokens
from truemesh.data.rows import Rows
from truemesh.errors import InputError
from truemesh.models.custom import UsersCode, described_failure, is_function_name
from truemesh.models.source import ModelSource
from truemesh.run.data import tokenizer_of
from truemesh.run.folder import Line
from truemesh.run.settings import Settings


class Judging(NamedTuple):
    """What is settled before any rank starts."""

    rewards: list[UsersCode]
    weights: list[float]
    # The tokens that end a sample.
    ends: set[int]
    # Those that any row has, but for the prompt.
    columns: list[str]

    @classmethod
    def of(cls, settings: Settings, source: ModelSource, data: Sequence[Rows]) -> "Judging":
        """Without `data`, the run is only to be checked or planned, which needs no reward."""
        names, weights = settings.grpo.rewards, settings.grpo.weights
        if not data:
            return cls([], [], set(), [])
        if not (names and all(map(is_function_name, names))):
            raise InputError(f'grpo.rewards must name functions, as ["truemesh.rewards:exact_match"], and is {names}.')
        if weights and len(weights) != len(names):
            raise InputError(f"grpo.weights has {len(weights)} numbers, and grpo.rewards {len(names)} functions.")
        rewards = [*map(UsersCode, names)]
        corpora = [cast(ExampleCorpus, part.corpus) for rows in data for part in rows.parts]
        ends = stop_tokens(tokenizer_of(settings, source), any(corpus.conversations for corpus in corpora))
        if not ends:
            warn("The model has no end token, so every sample runs to grpo.max_tokens.")
        columns = sorted({name for corpus in corpora for name in corpus.columns} - {"prompt"})
        for reward in rewards:
            given = ["prompts", "completions", "completion_ids", *columns]
            try:
                inspect.signature(function := reward.find()).bind(**_keywords(function, given))
            except TypeError as error:
                raise InputError(f"The reward {reward.name} is given {', '.join(given)}, and is {error}.") from None
        return cls(rewards, weights or [1.0] * len(names), ends, columns)

    def judge(self, lines: list[Line], rows: Sequence[Mapping[str, Any]]) -> None:
        """Gives each sample's line its "reward". `rows` has the row that each is of."""
        prompts: list[Any] = [line.get("prompt", line["prompt_ids"]) for line in lines]
        texts = zip(prompts, (line.get("completion") for line in lines), strict=True)
        columns = {name: [row.get(name) for row in rows] for name in self.columns} | {
            "prompts": prompts,
            "completions": [
                [{"role": "assistant", "content": text}] if asked and isinstance(asked[0], dict) else text
                for asked, text in texts
            ],
            "completion_ids": [line["completion_ids"] for line in lines],
        }
        scores = [_scores_of(reward, columns, [line["row"] for line in lines]) for reward in self.rewards]
        for line, own in zip(lines, zip(*scores, strict=True), strict=True):
            terms = [weight * score for weight, score in zip(self.weights, own, strict=True) if score is not None]
            line["reward"] = sum(terms) if terms else None
            if len(self.rewards) > 1:
                line["rewards"] = {reward.name: score for reward, score in zip(self.rewards, own, strict=True)}


def _scores_of(reward: UsersCode, columns: Mapping[str, list[Any]], places: Sequence[str]) -> list[float | None]:
    """Each column has an entry for each sample, and `places` has the row that it is of."""
    function = reward.find()
    try:
        given = _call(function, columns)
    except (Exception, SystemExit) as error:  # it may run a sample as code
        where, cause = _first_to_fail(function, columns, places) or (_span(places), error)
        raise InputError(f"{where}: the reward {reward.name} raised {described_failure(cause)}") from None
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple) or len(given) != len(places):
        found = f"{len(given):,} values" if isinstance(given, list | tuple) else f"a {type(given).__name__}"
        raise InputError(
            f"{_span(places)}: the reward {reward.name} returned {found} for {len(places):,} samples. "
            "It must return a list, with a number or None for each."
        )
    return [_number(value, reward.name, where) for value, where in zip(given, places, strict=True)]


def _keywords(function: Callable[..., Any], columns: Collection[str]) -> dict[str, str]:
    """The column for each keyword that it takes. One that it names may be in another case."""
    named = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in named.values())
    folded = {name.lower(): name for name in columns if name.lower() in named}
    return folded | {name: name for name in columns if takes_all or name in named}


def _call(function: Callable[..., Any], columns: Mapping[str, list[Any]]) -> Any:
    # Copies, so that it cannot change what is trained on.
    result = function(**deepcopy({keyword: columns[name] for keyword, name in _keywords(function, columns).items()}))
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as thread:  # a notebook has a loop running in this one
        return thread.submit(asyncio.run, result).result()


def _first_to_fail(
    function: Callable[..., Any], columns: Mapping[str, list[Any]], places: Sequence[str]
) -> tuple[str, BaseException] | None:
    for where in dict.fromkeys(places):
        own = [at for at, place in enumerate(places) if place == where]
        try:
            _call(function, {name: [values[at] for at in own] for name, values in columns.items()})
        except (Exception, SystemExit) as error:
            return where, error
    return None


def _number(value: Any, name: str, where: str) -> float | None:
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        shown = "NaN" if isinstance(value, float) and math.isnan(value) else f"{value!r:.60}"
        raise InputError(
            f"{where}: the reward {name} returned {shown}. It must return a finite number, or None for no score."
        )
    return number


def _span(places: Sequence[str]) -> str:
    others = len(set(places)) - 1
    return f"{places[0]} and {others:,} more row{'s' * (others > 1)}" if others else places[0]
