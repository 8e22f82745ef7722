"""Preparing a recipe's data ahead of a run, as a part of a job array, or on all the hosts of a job."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from truemesh.data.corpus import Corpus, listed
from truemesh.data.packing import Layout, pack_shard
from truemesh.data.shards import Shard
from truemesh.data.tokenising import shards_of
from truemesh.data.workers import Share, on_every_host
from truemesh.errors import InputError, RunError
from truemesh.launch.ranks import Rank, Ranks
from truemesh.launch.torchrun import local_ranks, torchrun_ranks
from truemesh.models.source import ModelSource
from truemesh.run import data
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import task_class


def part_named(text: str | None) -> Share:
    """By `--part`, or else by Slurm's variables for a job array."""
    if text is None:
        names = ("ID", "MIN", "MAX", "COUNT")
        own, first, last, count = (int(os.environ.get(f"SLURM_ARRAY_TASK_{name}") or 0) for name in names)
        step = int(os.environ.get("SLURM_ARRAY_TASK_STEP") or 1)
        if count and (last - first) // step + 1 != count:
            raise InputError("The job array has gaps, so it does not tell this task's part. Give --part I/N.")
        return Share((own - first) // step, count or 1)
    if not (match := re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", text)) or int(match[1]) > int(match[2]):
        raise InputError(f"--part must be I/N, as in 3/16, with I from 0 to N - 1 or from 1 to N. It is {text:.40}.")
    return Share(int(match[1]) % int(match[2]), int(match[2]))


def prepare(settings: Settings, model: ModelSource, part: Share) -> dict[str, Any]:
    """Returns the figures of this part."""
    if part.among > 1 and task_class(settings)(settings).reading(model) is None:
        shards = [*_prepare_part(settings, model, part)]
    elif part.number:  # the examples of other tasks are prepared together
        shards = []
    else:
        corpora = data.training_corpora(settings, model)
        data.training_rows(settings, corpora)
        validation = data.validation_rows(settings, model, corpora)
        everything = [*corpora, *(each.corpus for each in (validation.parts if validation else ()))]
        data.warn_of_left_out(everything)
        shards = [shard for corpus in everything if isinstance(corpus, Corpus) for shard in corpus.shards]
    tables = {(shard.table, shard.files): shard.table for shard in shards}
    return {
        "part": part.number,
        "parts": part.among,
        "files": sum(len(files) for _, files in tables),
        **{key: sum(table.figures[key] for table in tables.values()) for key in ("documents", "tokens")},
        "cache": settings.data.cache,
    }


def _prepare_part(settings: Settings, model: ModelSource, part: Share) -> Iterator[Shard]:
    """It cannot know if the corpus will be large enough to be packed by file, and that costs little."""
    keys, how, dealt = settings.data, data.tokenising_of(settings, model), 0
    layouts = [Layout(keys.seq_len, keys.pack, settings.train.seed if keys.shuffle else None, keys.hold_out)]
    if keys.hold_out and not keys.validation:
        layouts.append(Layout(keys.seq_len, True, None, keys.hold_out, held=True))
    for source, is_trained in data.all_sources(keys):
        groups = [files for files in listed([source], how.cache)[1] if not any(file.has_tokens for file in files)]
        for shard in shards_of(groups[(part.number - dealt) % part.among :: part.among], how):
            for layout in layouts if is_trained else [Layout(keys.seq_len, True, None)]:
                pack_shard(shard, layout, how.form)
            yield shard
        dealt += len(groups)


@contextmanager
def with_every_host(ranks: Ranks) -> Iterator[None]:
    """What `ranks.once` prepares meanwhile is shared out among torchrun's hosts."""
    has_others = (torchrun_ranks() or 1) > 1
    before = on_every_host.set((lambda work: ranks.first_result(partial(_do_share, work))) if has_others else None)
    try:
        yield
    finally:
        on_every_host.reset(before)


def _do_share(work: Callable[[Share], object], rank: Rank) -> None:
    """The first rank of each host does, on all its cores."""
    host, local_rank = divmod(int(os.environ["RANK"]), local_ranks())
    if not local_rank:
        with suppress(InputError, RunError, OSError):  # the job's first rank then does what is left, and meets it too
            work(Share(host, math.ceil((torchrun_ranks() or 1) / local_ranks())))
