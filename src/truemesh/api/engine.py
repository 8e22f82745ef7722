"""`truemesh.Engine`: a model on a mesh, for a training loop of one's own."""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from truemesh.api.callers_loss import CallersLoss
from truemesh.api.opening import Opened, open_model
from truemesh.api.process import as_a_fresh_process, callers, files_as_input, own_ranks
from truemesh.api.rows import Call, RowReader, digest_of
from truemesh.api.sampling import Request, checked_temperature
from truemesh.api.worker import LossFailed, Worker, merged
from truemesh.batch import NO_TARGET
from truemesh.checkpoint.index import DamagedCheckpoint
from truemesh.checkpoint.reading import falling_back, folder_of_step
from truemesh.console import warn
from truemesh.data.documents import Document
from truemesh.data.images import ImageFormat
from truemesh.data.tokenizer import with_end_tokens
from truemesh.errors import InputError, RunError
from truemesh.files import user_path
from truemesh.hf import export as exporting
from truemesh.hf.whole_weights import WholeWeights
from truemesh.launch.ranks import Answer, Rank, Ranks, no_answer
from truemesh.launch.signals import stop_requests
from truemesh.launch.torchrun import torchrun_ranks
from truemesh.parallel.shard import Piece
from truemesh.run.copy import claim_copy, is_copy, set_aside_after, steps_anywhere
from truemesh.run.folder import RunFolder
from truemesh.run.recipe import Recipe
from truemesh.run.recipe_file import dotted_keys, open_recipe, recipe_toml
from truemesh.run.setup import Setup
from truemesh.sampling import Sample, Sampling

Rows = Iterable[Mapping[str, Any]]
PathLike = str | os.PathLike[str]


class Engine:
    """Each keyword is a key or a table of the recipe, and wins over the file. A checkpoint in `out` is resumed.

    A call that raises InputError, or the error of a loss of yours, has changed nothing.
    """

    def __init__(self, recipe: PathLike | None = None, **tables: Any) -> None:
        given = open_recipe(recipe, dotted_keys(tables), or_demo=False)
        falling_back(partial(self._open, given))

    def _open(self, given: Recipe, damaged: Sequence[DamagedCheckpoint]) -> None:
        with as_a_fresh_process(), ExitStack() as stack:
            self._ranks = stack.enter_context(callers(given))
            start = own_ranks(given, stack, "truemesh.api.worker")
            self._opened: Opened = self._ranks.once(files_as_input()(partial(open_model, given, damaged)))
            setup = self._opened.setup
            if started := start():
                self._ranks = stack.enter_context(started)
                weakref.finalize(self, _close_if_own, started, os.getpid())
            self._reader = RowReader(setup.settings, setup.source)
            self._ranks.call(partial(_start, setup, self._reader.form))
            self._resources: ExitStack | None = stack.pop_all()
        self._in_use = threading.Lock()
        self._steps_done, self._has_gradients = setup.steps_done, False
        # The newest checkpoint that is this engine's, in each folder.
        self._saved = {setup.run.path.resolve(): setup.checkpoint.step} if setup.checkpoint else {}
        self._has_saved_in_out = False
        self._turn_ends: set[int] = set()

    def sample(
        self,
        prompts: Iterable[Any],
        n: int = 1,
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> list[list[Sample]]:
        """`n` samples of each prompt, which is a string, a list of messages or a list of ids. 0 is greedy."""
        with self._calling():
            request = Request.of(self._reader, prompts, n, Sampling(max_tokens, temperature, top_p, seed))
            if torchrun_ranks() and len({*self._ranks.call(lambda rank: request.digest())}) > 1:
                raise InputError("The ranks were given different prompts or settings. Give each the same.")
            found = self._call(Worker.sample, request.prompts, request.n, request.sampling)
            return request.with_texts(found[0])

    def logprobs(self, rows: Rows, *, temperature: float = 1.0) -> list[Tensor]:
        """For each row, its targets' log-probabilities, in order and on the CPU. Dropout is off."""
        with self._calling():
            self._require_head()
            call, temperature = self._read(rows), checked_temperature(temperature)
            found = merged(self._call(Worker.logprobs, call.documents, temperature)) if call.documents else {}
            return call.by_row([found[number] for number in range(len(found))])

    def forward_backward(
        self,
        rows: Rows,
        loss: Callable[[list[Tensor]], Tensor] | None = None,
        *,
        row_loss: Callable[[Tensor, int], Tensor] | None = None,
        temperature: float = 1.0,
    ) -> float:
        """Add a loss's gradient to those since the last `step`, and return the loss.

        It is the targets' mean cross-entropy, or `loss(logprobs)`, or the sum of `row_loss(logprobs[i], i)`.
        Only `loss` may need a second forward pass, and `row_loss` if a row makes several documents.
        """
        with self._calling():
            if loss is not None and row_loss is not None:
                raise InputError("Give loss or row_loss, and not both.")
            function = loss if row_loss is None else row_loss
            own = None if function is None else CallersLoss(function, is_per_row=row_loss is not None)
            call = self._read(rows)
            if not any((document.targets != NO_TARGET).any() for document in call.documents):
                raise InputError("The rows have no target, so there is no loss. A row's first token is never one.")
            if own and max(call.counts) > 1:
                own = own.of_documents(call.by_row)
            value = self._backward(call.documents, own, checked_temperature(temperature))
            self._has_gradients = True
            if own:
                own.reach_callers_parameters()
            self._turn_ends.update(call.turn_ends)
            return value

    def step(self) -> dict[str, Any]:
        """Clip the gradients, update the weights, and clear the gradients. Returns the step's metrics."""
        with self._calling():
            if not self._has_gradients:
                raise InputError("There is no gradient to apply. Call forward_backward before each step.")
            self._has_gradients = False  # a step that fails drops them too
            metrics, settings = self._call(Worker.step)[0], self._opened.setup.settings
            self._steps_done = metrics["step"]
            if metrics["step"] == settings.train.steps + 1 and settings.optim.schedule != "constant":
                warn(
                    f"The schedule ended at train.steps = {settings.train.steps}. The rate stays at {metrics['lr']:g}."
                )
            return metrics

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors on the CPU, one at a time, named and laid out as in an export."""
        with self._calling():
            whole = self._whole_weights()
        return self._each_tensor(exporting.exported_tensors(whole, whole.dtype, shard_bytes=0), self._steps_done)

    def save(self, out: PathLike | None = None) -> Path:
        """Write a checkpoint into the run's folder, or into another. Returns the checkpoint's folder."""
        with self._calling():
            run = RunFolder(user_path(os.fspath(out))) if out else self._opened.setup.run
            if self._has_gradients:
                warn("A checkpoint has no gradients, so it leaves out the calls since the last step.")
            self._ranks.once(files_as_input()(partial(self._save, run, self._steps_done)))
            self._saved[run.path.resolve()] = self._steps_done
            self._has_saved_in_out |= run.path.resolve() == self._opened.setup.run.path.resolve()
            return folder_of_step(run.checkpoints, self._steps_done)

    def export(
        self,
        folder: PathLike,
        *,
        dtype: torch.dtype | str | None = None,
        adapter: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Write a Hugging Face folder, as the `export` command does."""
        path, name = user_path(os.fspath(folder)), dtype and str(dtype).removeprefix("torch.")
        if name and name not in exporting.DTYPES:
            raise InputError(f"dtype must be one of {', '.join(exporting.DTYPES)}, not {name}.")

        def write() -> None:
            exporting.check_destination(path, overwrite)
            exporting.export(self._whole_weights(), path, getattr(torch, name) if name else None, int(5e9), adapter)

        with self._calling():
            self._ranks.once(files_as_input()(write))

    def close(self) -> None:
        """End the ranks. It saves nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if resources := self._resources:
            self._resources = None
            resources.__exit__(*exception)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        if not self._resources:
            raise InputError("The engine is closed.")
        if not self._in_use.acquire(blocking=False):
            raise InputError("The engine is in another call. A loss cannot call the engine that calls it.")
        try:
            # A first Ctrl-C waits for the call to finish, so that the engine is still of use.
            with as_a_fresh_process(), stop_requests(numbers=[signal.SIGINT]) as interrupt:
                yield
        finally:
            self._in_use.release()
        if interrupt.signal:
            raise KeyboardInterrupt

    def _call(self, method: Callable[..., Any], *arguments: Any, answer: Answer = no_answer) -> list[Any]:
        return self._ranks.call(partial(_on_worker, method, arguments), answer)

    def _read(self, rows: Rows) -> Call:
        call = self._reader.read(rows)
        if torchrun_ranks() and len({*self._ranks.call(lambda rank: digest_of(call.documents))}) > 1:
            raise InputError("The ranks were given different rows. Give each all of them: the engine shares them out.")
        return call

    def _backward(self, documents: list[Document], own: CallersLoss | None, temperature: float) -> float:
        if own or temperature != 1:
            self._require_head()
        if own is None:
            return self._call(Worker.cross_entropy, documents, temperature)[0]
        method = Worker.sum_over_rows if own.is_per_row else Worker.loss_of_all_rows
        try:
            return self._call(method, documents, temperature, answer=own)[0]
        except LossFailed as error:
            cause = InputError(*error.args) if error.args else RunError("The loss failed in another rank's process.")
        raise own.failure or cause

    def _require_head(self) -> None:
        if not self._opened.has_plain_head:
            raise InputError(
                "Log-probabilities need a Head, with its own forward, as the model's last unit. "
                "Put what comes before it in a unit of its own, and add other terms with AuxLoss."
            )

    def _model_files(self) -> dict[str, bytes]:
        return with_end_tokens(self._opened.model_files, self._turn_ends)

    def _whole_weights(self) -> WholeWeights:
        def read(pieces: list[tuple[str, Piece]]) -> None:
            for parts in self._call(Worker.parts_of, [(name, piece.box) for name, piece in pieces]):
                for (_, piece), part in zip(pieces, parts, strict=True):
                    if part:
                        piece.copy_from(part)

        setup = self._opened.setup
        own = merged(self._call(Worker.entries))
        whole = WholeWeights(self._model_files(), own, read, setup.source.lora)
        if base_name := self._opened.identity["model"]["base"]:
            return replace(whole, base_name=base_name).on_base(setup.pretrained, setup.source)
        return whole

    def _each_tensor(self, files: Iterator[tuple[str, dict[str, Tensor]]], step: int) -> Iterator[tuple[str, Tensor]]:
        while True:
            with self._calling():
                if self._steps_done != step:
                    raise InputError("The engine has taken a step since weights() was called. Call it again.")
                if not (file := next(files, None)):
                    return
            yield from file[1].items()

    def _save(self, run: RunFolder, step: int) -> None:
        own, opened = self._saved.get(run.path.resolve()), self._opened
        is_out, settings = run.path.resolve() == opened.setup.run.path.resolve(), opened.setup.settings
        settings = settings.model_copy(update={"out": str(run.path)})
        settings = settings if is_out else settings.changed("checkpoint", copy_to="")
        # What it resumed from is then not in its folder yet.
        from_copy = is_out and is_copy(opened.setup.checkpoint, opened.setup.run) and not self._has_saved_in_out
        with run.locked():
            if max(steps_anywhere(run, settings) - (opened.damaged if is_out else set()), default=None) != own:
                raise InputError(f"{run.path} holds checkpoints that are not this engine's. Give save another folder.")
            if own != step or from_copy:
                claim = claim_copy(run, settings, own or 0, from_copy)
                set_aside_after(run, -1 if own is None else own - from_copy)
                run.start_from(step, recipe_toml(settings), keep_recipe=run.has_own_recipe() and own is not None)
                identity = opened.identity | {"chats": opened.identity["chats"] or bool(self._turn_ends)}
                self._call(Worker.save, RunFolder(run.path.resolve()), self._model_files(), identity, claim)
                opened.damaged.clear()


def _start(setup: Setup, form: ImageFormat | None, rank: Rank) -> None:
    rank.worker = Worker(setup, form, rank)


def _on_worker(method: Callable[..., Any], arguments: tuple[Any, ...], rank: Rank) -> Any:
    return method(rank.worker, *arguments)


def _close_if_own(ranks: Ranks, process: int) -> None:
    """A fork of the caller, such as a DataLoader's worker, has a copy of the engine too."""
    if os.getpid() == process:
        ranks.close()
