"""TensorBoard, Weights & Biases and the picture of the loss.

A thread of the launcher feeds them from the run's files, so no rank waits for one, and a fault in one ends no run.
"""

import importlib.util
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter, methodcaller
from pathlib import Path
from typing import Any, Protocol

from truemesh.console import note, warn
from truemesh.errors import InputError, first_line
from truemesh.files import commit, staging_path, write_atomically
from truemesh.remote import without_secrets
from truemesh.run.folder import RunFolder
from truemesh.run.recipe import Recipe
from truemesh.run.reports.chart import loss_chart

# A step, and its metrics by name.
Line = tuple[int, dict[str, Any]]
_SECONDS_BETWEEN_READS, _SECONDS_BETWEEN_PICTURES = 2, 30


class Report(Protocol):
    def add(self, lines: list[Line]) -> None: ...

    def close(self) -> None: ...


def check_reports(recipe: Recipe) -> None:
    if recipe.report.wandb and not importlib.util.find_spec("wandb"):
        raise InputError("report.wandb is set, but wandb is not installed. Run `pip install wandb`.")


@contextmanager
def reporting(recipe: Recipe, run: RunFolder, resumed_after: int) -> Iterator[None]:
    """Each report is given all of the run's lines, from step 1."""
    reports: dict[str, Report] = {}
    if recipe.report.wandb:
        reports["Weights & Biases"] = _Wandb(recipe, run.path / "wandb", resumed_after)
    if recipe.report.tensorboard:
        reports["TensorBoard"] = _TensorBoard(run.path / "tensorboard")
    if recipe.report.picture:
        reports["the picture"] = _Picture(run.path / "loss.png")
    ended = threading.Event()

    def for_each(action: Callable[[Report], None]) -> None:
        for name, report in list(reports.items()):
            try:
                action(report)
            except Exception as error:
                warn(f"The metrics no longer go to {name}: {first_line(error)}")
                del reports[name]

    def follow() -> None:
        followed, is_last = (_new_lines(run.metrics), _new_lines(run.validation)), False
        while not is_last:
            is_last = ended.wait(_SECONDS_BETWEEN_READS)
            trained, held = map(next, followed)
            lines = [(line["step"], _training_metrics(line)) for line in trained]
            lines += [(line["step"], _validation_metrics(line)) for line in held]
            if lines:
                for_each(methodcaller("add", sorted(lines, key=itemgetter(0))))
        for_each(lambda report: report.close())

    thread = threading.Thread(target=follow, name="reports", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _training_metrics(line: dict[str, Any]) -> dict[str, float]:
    """A step without targets has no loss and no gradient. Older runs have zeros for them."""
    left_out = ("step",) if line["tokens"] else ("step", "loss", "grad_norm")
    return {name: float(value) for name, value in line.items() if name not in left_out and value is not None}


def _validation_metrics(line: dict[str, Any]) -> dict[str, float]:
    """Sources have curves of their own if there are several. Two splits of one data set have the same name."""
    sources = line.get("sources", [])
    names, by_suffix = [source["name"] for source in sources], {"": line}
    for number, source in enumerate(sources if len(sources) > 1 else (), 1):
        name = source["name"]
        by_suffix[f"/{name}" if names.count(name) == 1 else f"/{name} ({number})"] = source
    return {
        f"validation_{key}{suffix}": means[key]
        for suffix, means in by_suffix.items()
        for key in ("loss", "accuracy", "margin", "reward")
        if key in means
    }


def _new_lines(path: Path) -> Iterator[list[dict[str, Any]]]:
    """Each time, the whole lines that the file has gained."""
    offset = 0
    while True:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                texts = file.read().split(b"\n")[:-1]
            offset += sum(map(len, texts)) + len(texts)
            yield [json.loads(text) for text in texts]
        except (OSError, ValueError):  # it is not there yet, or someone has edited it
            yield []


class _TensorBoard:
    """Without a SummaryWriter, whose own thread would print a traceback on a full disk."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}.truemesh"
        self.has_begun = False

    def add(self, lines: list[Line]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        events, now = [], time.time()
        if not self.has_begun:
            # Written anew, since a killed run's events may end before its checkpoint, or after.
            self.path.parent.mkdir(exist_ok=True)
            for old in self.path.parent.glob("events.out.tfevents.*.truemesh"):
                old.unlink()
            events, self.has_begun = [Event(wall_time=now, file_version="brain.Event:2")], True
        for step, values in lines:
            scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
            events.append(Event(wall_time=now, step=step, summary={"value": scalars}))
        with self.path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    def close(self) -> None:
        pass


class _Wandb:
    def __init__(self, recipe: Recipe, folder: Path, resumed_after: int) -> None:
        import wandb

        self.first_new, kept_id = resumed_after + 1, folder / "id"
        if not (resumed_after and kept_id.exists()):
            self.first_new = 0
            folder.mkdir(exist_ok=True)
            write_atomically(kept_id, uuid.uuid4().hex[:16])
        entity, _, project = recipe.report.wandb.rpartition("/")
        try:
            self.run = wandb.init(
                entity=entity or None,
                project=project,
                dir=folder.parent,
                id=kept_id.read_text(),
                name=folder.parent.resolve().name,
                resume="allow",
                config=json.loads(without_secrets(recipe.model_dump_json())),
                allow_val_change=True,
                settings=wandb.Settings(console="off", silent=True),
            )
        except Exception as error:
            raise InputError(
                f"Weights & Biases does not take the run ({first_line(error)}). Run `wandb login`, set "
                'WANDB_MODE=offline, or pass --report.wandb "".'
            ) from None
        # Its own counter cannot go back, as ours does after a kill.
        self.run.define_metric("*", step_metric="step")
        note(f"W&B    {self.run.dir if self.run.offline else self.run.url}")

    def add(self, lines: list[Line]) -> None:
        for step, values in lines:
            if step >= self.first_new:
                self.run.log({"step": step, **values})

    def close(self) -> None:
        self.run.finish()


class _Picture:
    def __init__(self, path: Path) -> None:
        self.path, self.drawn = path, time.monotonic()
        self.curves: dict[str, dict[int, float]] = {"loss": {}, "validation_loss": {}}

    def add(self, lines: list[Line]) -> None:
        for step, values in lines:
            for name in self.curves.keys() & values.keys():
                self.curves[name][step] = values[name]
        if time.monotonic() - self.drawn > _SECONDS_BETWEEN_PICTURES:
            self.close()

    def close(self) -> None:
        if not (losses := self.curves["loss"]):
            return
        loss_chart(losses, self.curves["validation_loss"]).save(staging_path(self.path), "png")
        commit(staging_path(self.path), self.path)
        self.drawn = time.monotonic()
