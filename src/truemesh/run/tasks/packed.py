"""Examples in rows, and the way back from a micro-batch's tokens to its answers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truemesh.batch import Batch
from truemesh.data.collate import collate, spans
from truemesh.data.documents import Document
from truemesh.data.examples import Example, length_of, targets_in
from truemesh.devices import send
from truemesh.engine import RankEngine
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.context import whole_rows
from truemesh.parallel.ranks import gather_objects
from truemesh.run.dealing import SHORTEST, dealt, has_steady_shapes, picking_of_any_rows, rows_of_examples
from truemesh.run.job import Job
from truemesh.spmd import Axis, Mesh


class Answers(NamedTuple):
    """Of one micro-batch. Each row has room for as many examples as the fullest, and all tensors are padded."""

    # [rows, examples, answers, targets]: where each target is in its whole row, or -1.
    tokens: Tensor
    # [rows * examples, answers], or that with the targets.
    values: dict[str, Tensor]

    @property
    def mask(self) -> Tensor:
        return self.tokens.flatten(0, 1) >= 0

    def pick(self, by_token: Tensor, cp: Axis) -> Tensor:
        """From this rank's [rows, tokens] to [rows * examples, answers, targets]."""
        picked = whole_rows(by_token, cp).gather(1, self.tokens.flatten(1).clamp(min=0))
        # This also keeps from the model whatever gradient a loss makes of the padding, which may be NaN.
        return picked.view(self.tokens.shape).flatten(0, 1).where(self.mask, 0)


class PackedExamples:
    """One rank's micro-batches. An example is whole in one row, so that no loss needs another rank's."""

    def __init__(self, examples: Sequence[Example], job: Job, mesh: Mesh, temperature: float = 1.0) -> None:
        self.examples, self.mesh, settings = examples, mesh, job.settings
        self.laid_out = [example.laid_out(job.shares_prompts) for example in examples]
        lengths = np.array([*map(length_of, self.laid_out)], np.int64)
        self.numbers, longest = dealt(rows_of_examples(lengths, settings, mesh), lengths, settings, mesh)
        has_images = any(document.images for documents in self.laid_out for document in documents)
        form = job.rows.parts[0].corpus.image_format if has_images else None
        self.batches: list[Batch] = []
        for numbers in self.numbers:
            rows = [[document for number in row for document in self.laid_out[number]] for row in numbers]
            length = longest if has_steady_shapes(settings) else max(SHORTEST, *map(length_of, rows))
            batch = collate(rows, length, mesh, form, picks=picking_of_any_rows(settings))
            if length > settings.data.seq_len:  # or the padding could run past a table of positions
                batch = batch._replace(positions=batch.positions % settings.data.seq_len)
            self.batches.append(batch._replace(temperature=temperature))

    def answers(self, index: int, dtype: torch.dtype) -> Answers:
        rows, targets = self.numbers[index], list(self.targets(index))
        sizes = [max([1, *map(len, rows)]), max([1, *(len(example.answers) for example in self.examples)])]
        tokens = np.full([len(rows), *sizes, max([1, *(len(at) for *_, at in targets)])], -1)
        first = self.examples[0].values if self.examples else {}
        values = {name: np.zeros(tokens.shape[: 3 + np.ndim(each[0])]) for name, each in first.items()}
        for number, place, at in targets:
            tokens[place][: len(at)] = at
            for name, array in values.items():
                array[place if array.ndim == 3 else (*place, slice(len(at)))] = self.examples[number].values[name][
                    place[2]
                ]
        device = self.mesh.device
        sent = {name: send(torch.from_numpy(each).flatten(0, 1).to(dtype), device) for name, each in values.items()}
        return Answers(send(torch.from_numpy(tokens), device), sent)

    def logprobs(self, engine: RankEngine) -> list[list[np.ndarray]]:
        """Of each answer of each example, on every rank. No gradient."""
        own: dict[tuple[int, int], np.ndarray] = {}
        for index, by_token in enumerate(engine.logprobs(self.batches)):
            whole = whole_rows(by_token, self.mesh.cp)
            if self.mesh.cp.rank == self.mesh.tp.rank == 0:
                rows = whole.to("cpu", sum_dtype(whole.dtype)).numpy()
                own |= {(number, answer): rows[row, at] for number, (row, _, answer), at in self.targets(index)}
        found = {key: values for part in gather_objects(own) for key, values in part.items()}
        return [[found[number, at] for at in range(len(each.answers))] for number, each in enumerate(self.examples)]

    def targets(self, index: int) -> Iterator[tuple[int, tuple[int, int, int], np.ndarray]]:
        """Of each answer: its example's number, its place in `Answers.tokens`, and its targets' tokens in the row."""
        for row, numbers in enumerate(self.numbers[index]):
            found = _targets_in_row([document for number in numbers for document in self.laid_out[number]])
            for slot, number in enumerate(numbers):
                for at, answer in enumerate(self.examples[number].answers):
                    yield number, (row, slot, at), np.concatenate([next(found) for _ in answer])


def _targets_in_row(documents: Sequence[Document]) -> Iterator[np.ndarray]:
    return (span.start + targets_in(document) for document, span in zip(documents, spans(documents), strict=True))
