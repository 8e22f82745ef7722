"""`truemesh data --step`: the rows of one step."""

from collections.abc import Iterator
from typing import Any, cast

from rich.text import Text

from truemesh.batch import NO_TARGET
from truemesh.checkpoint.reading import newest_checkpoint
from truemesh.console import printable, warn
from truemesh.data.example_corpus import ExampleCorpus
from truemesh.data.rows import Rows
from truemesh.data.tokenizer import Tokenizer
from truemesh.files import user_path
from truemesh.run import identity
from truemesh.run.folder import RunFolder
from truemesh.run.mixture import continued
from truemesh.run.reports.data import sample
from truemesh.run.settings import Settings


def documents_of_step(settings: Settings, rows: Rows, step: int) -> list[dict[str, Any]]:
    """As the run in the recipe's folder had them, whose mixture may have changed on a resume."""
    # As on a resume, its tensors are not read.
    if checkpoint := newest_checkpoint(RunFolder(user_path(settings.out)).checkpoints, damaged=()):
        now = identity.of_rows(settings, rows)["data"]
        rows, checkpoint = continued(rows, settings, checkpoint, now["data.train"])
        if changed := [key for key, value in now.items() if checkpoint.identity["data"].get(key, value) != value]:
            warn(f"These are not the rows that {settings.out} had: {' and '.join(changed)} changed since.")
    return [
        {"row": number, "where": place, "input_ids": ids, "labels": labels}
        for number, index in enumerate(settings.rows_of_step(step), 1)
        for place, documents in zip(rows.where(index), _labelled(rows, index), strict=True)
        for ids, labels in documents
    ]


def _labelled(rows: Rows, index: int) -> Iterator[list[tuple[list[int], list[int]]]]:
    """The ids and labels at each of a row's places. A pair has two documents."""
    if isinstance(rows.parts[0].corpus, ExampleCorpus):
        corpora = {part.corpus.fingerprint: cast(ExampleCorpus, part.corpus) for part in rows.parts}
        yield from ([*corpora[corpus].labelled(number)] for corpus, number in rows.origins(range(index, index + 1)))
        return
    for document in rows[index]:
        ids, labels = document.tokens.tolist(), [NO_TARGET, *document.targets.tolist()]
        # The last target of a document that goes on in another row is not among its tokens.
        yield [(ids, labels[:-1]) if labels[-1] == NO_TARGET else (ids + labels[-1:], labels)]


def shown(documents: list[dict[str, Any]], tokenizer: Tokenizer) -> Iterator[str | Text]:
    for document in documents:
        yield f"Row {document['row']}: {printable(document['where'])}"
        yield from sample(document["input_ids"], document["labels"], tokenizer)
