"""The ranks' side of an Engine's calls."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from truemesh import losses
from truemesh.api.callers_loss import Gradient
from truemesh.api.rows import PackedCall
from truemesh.checkpoint.copying import Claim
from truemesh.checkpoint.pieces import saved_dtype
from truemesh.data.documents import Document
from truemesh.data.images import ImageFormat
from truemesh.errors import SharedRunError
from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.trials import report_slow_path
from truemesh.launch.ranks import Rank
from truemesh.parallel.ranks import gather_objects
from truemesh.parallel.shard import Piece
from truemesh.run.folder import RunFolder
from truemesh.run.loop import take_step
from truemesh.run.saves import saver_for
from truemesh.run.setup import Setup
from truemesh.sampling import Sample, Sampling, sample
from truemesh.spmd import I, P, redistribute


class LossFailed(SharedRunError):
    """With no message, the process in which it failed knows why."""


class Worker:
    def __init__(self, setup: Setup, form: ImageFormat | None, rank: Rank) -> None:
        self.setup, self.form, self.rank, self.mesh = setup, form, rank, setup.connect()
        self.engine = setup.build_engine(self.mesh)
        self.dtype = sum_dtype(self.engine.options.dtype)

    def sample(self, prompts: Sequence[Document], n: int, sampling: Sampling) -> list[list[Sample]] | None:
        """Every rank has them all, and one for each caller is enough."""
        if self.engine.options.reproducible:
            report_slow_path(
                "train.reproducible does not cover sampling: rounding may draw other tokens on another mesh."
            )
        groups = sample(self.engine, prompts, n, sampling, self.form)
        return groups if self.rank.speaks else None

    def logprobs(self, documents: Sequence[Document], temperature: float) -> dict[int, Tensor]:
        call = self._pack(documents, temperature)
        return _by_document(call, self.engine.logprobs(call.batches))

    def cross_entropy(self, documents: Sequence[Document], temperature: float) -> float:
        with self._all_or_nothing():
            loss = self.engine.forward_backward(self._pack(documents, temperature).batches).loss.item()
            if not math.isfinite(loss):
                raise SharedRunError(f"The loss is {loss}: the model's weights or activations are not finite.")
        return loss

    def loss_of_all_rows(self, documents: Sequence[Document], temperature: float) -> float:
        call, answers = self._pack(documents, temperature), list[Gradient | None]()

        def weights_for(logprobs: Sequence[Tensor]) -> list[Tensor]:
            found = merged(gather_objects(_by_document(call, logprobs)))
            own = self.rank.ask(found) if self.rank.speaks else True
            first, *others = gather_objects(own if self.mesh.rank == 0 else bool(own))
            answers.append(first if all(others) else None)
            of_rows = answers[0].of_rows if answers[0] else {}
            return [call.own(call.by_token(index, of_rows, self.dtype)) for index in range(len(call.batches))]

        with self._all_or_nothing():
            if len(call.batches) == self.mesh.pp.size == 1:  # the forward can wait for the caller
                self.engine.forward_backward(call.batches, lambda _, own: losses.weighted(weights_for([own]))(0, own))
            else:
                with torch.enable_grad():
                    rehearsed = self.engine.rehearse([batch._replace(wants_logprobs=True) for batch in call.batches])
                weights = weights_for(rehearsed)
                if answers[0]:
                    self.engine.forward_backward(call.batches, losses.weighted(weights))
            if not answers[0]:
                raise LossFailed
        return answers[0].loss

    def sum_over_rows(self, documents: Sequence[Document], temperature: float) -> float:
        call, answers = self._pack(documents, temperature), list[Gradient | None]()

        def loss(index: int, logprobs: Tensor) -> Tensor:
            if found := call.by_document(index, logprobs):
                answers.append(self.rank.ask(found))
            weights = call.by_token(index, answers[-1].of_rows if found and answers[-1] else {}, self.dtype)
            # One rank has asked, and the others that share these rows have zeros.
            weights = redistribute(redistribute(weights, self.mesh.tp, P, I), self.mesh.cp, P, I)
            return (call.own(weights) * logprobs).sum()

        with self._all_or_nothing():
            self.engine.forward_backward(call.batches, loss)
            given = [answer for answer in answers if answer]
            own = all(answers), any(each.of_rows for each in given), [each.loss for each in given]
            has_answered, has_gradient, terms = zip(*gather_objects(own), strict=True)
            if not all(has_answered):
                raise LossFailed
            if not any(has_gradient):
                raise LossFailed("No row's loss has a gradient with respect to its log-probabilities.")
        return math.fsum(itertools.chain(*terms))

    def step(self) -> dict[str, Any]:
        line = take_step(self.engine)
        if not math.isfinite(line.pop("loss") + line["grad_norm"]):
            self.engine.steps_done -= 1
            raise SharedRunError(
                f"The gradient norm is {line['grad_norm']}. The gradients were dropped, and the weights are unchanged."
            )
        return line

    def save(
        self, run: RunFolder, files: Mapping[str, bytes], identity: Mapping[str, Any], claim: Claim | None
    ) -> None:
        with saver_for(run, self.setup.settings.checkpoint, files, identity, self.mesh, claim) as saver:
            saver.begin(self.engine.steps_done, self.setup.saved_part(self.engine.state), background=False)

    def entries(self) -> dict[str, Tensor]:
        """The weights' shapes and dtypes, as a checkpoint would have them."""
        state = self.setup.saved_part(self.engine.state)
        pieces = state.pieces_of_weights() | {name: shard.outline for name, shard in state.packed.items()}
        return {
            name: torch.empty(piece.shape, dtype=saved_dtype(piece), device="meta") for name, piece in pieces.items()
        }

    def parts_of(self, boxes: Sequence[tuple[str, tuple[slice, ...]]]) -> list[Piece | None]:
        """What this rank is the first to hold of each box, on the host."""
        state = self.engine.state
        wanted = replace(state, shards={name: state.shards[name] for name, _ in boxes if name in state.shards})
        pieces = wanted.pieces_of_weights(first_copies=True)
        packed = {name: shard for name, shard in wanted.packed.items() if shard.is_first_copy}
        parts = (
            packed[name].within(box) if name in packed else pieces[name].within(box) if name in pieces else None
            for name, box in boxes
        )
        return [part and part._replace(values=part.values.to("cpu", copy=True)) for part in parts]

    def close(self) -> None:
        self.mesh.disconnect()

    def _pack(self, documents: Sequence[Document], temperature: float) -> PackedCall:
        call = PackedCall(documents, self.setup.settings, self.mesh, self.form, self.setup.source.mtp_depths)
        call.batches = [batch._replace(temperature=temperature) for batch in call.batches]
        return call

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        restore = self.engine.snapshot()
        try:
            yield
        except BaseException:
            restore()
            raise


def _by_document(call: PackedCall, logprobs: Sequence[Tensor]) -> dict[int, Tensor]:
    return merged(call.by_document(index, each) for index, each in enumerate(logprobs))


def merged(parts: Iterable[Mapping[Any, Tensor]]) -> dict[Any, Tensor]:
    return {key: tensor for part in parts for key, tensor in part.items()}
