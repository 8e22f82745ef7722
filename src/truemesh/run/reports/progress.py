"""Live progress: a bar on a terminal, and a line now and then in a log."""

import statistics
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.progress import track
from rich.progress_bar import ProgressBar
from rich.text import Text

from truemesh.batch import Batch
from truemesh.console import console, note
from truemesh.devices import peak_memory
from truemesh.kernels.peak import matmul_peak
from truemesh.run.job import Job
from truemesh.run.reports.flops import FlopCounter
from truemesh.spmd import Mesh

_SECONDS_BETWEEN_LINES = 5


def counting(items: range, description: str, shown: bool) -> Iterable[int]:
    return track(items, description, console=console, transient=True, disable=not (shown and console.is_terminal))


def headline_figures(line: Mapping[str, Any]) -> str:
    """Those that it has, to follow its loss."""
    formats = {"accuracy": ".2%", "margin": ".3g", "reward": ".4g"}
    return "".join(f"  {name} {line[name]:{each}}" for name, each in formats.items() if name in line)


class TrainingProgress:
    def __init__(self, job: Job, mesh: Mesh, steps: range, shown: bool) -> None:
        train, seq_len = job.settings.train, job.settings.data.seq_len
        self.steps, self.device, self.shown, self.sharers = steps, mesh.device, shown, mesh.dp_cp.size
        self.epochs_per_step = job.settings.rows_per_step / len(job.rows)
        if shown:
            # Of the ranks that work on this one's rows.
            self.peak = matmul_peak(mesh.device, job.settings.options.dtype) * mesh.size / mesh.dp.size
            self.flops = FlopCounter(job.source.build(Mesh()), seq_len, mesh.cp.size)
        self.recent_flops: deque[float] = deque(maxlen=20)
        self.recent: deque[float] = deque(maxlen=20)
        self.last_line = 0.0
        waiting = "Compiling, then the first step" if train.compile != "none" else "Running the first step"
        live = shown and console.is_terminal
        self.live = Live(Text(waiting), console=console, transient=True, redirect_stdout=False) if live else None

    def __enter__(self) -> "TrainingProgress":
        if self.live:
            self.live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self.live:
            self.live.stop()

    def update(self, line: Mapping[str, Any], batches: Sequence[Batch]) -> None:
        if not self.shown:
            return
        step, last = line["step"], self.steps[-1]
        self.recent.append(line["seconds"])
        self.recent_flops.append(self.flops.needed_by(batches))
        seconds = statistics.median_low(self.recent)  # the first step, which may compile, must not colour the rest
        tokens = self.sharers * sum(batch.tokens.numel() for batch in batches)
        learning = f"step {step}/{last}  epoch {step * self.epochs_per_step:.2f}  " + (
            f"loss {line['loss']:.4f}{headline_figures(line)}  grad norm {line['grad_norm']:.3g}  lr {line['lr']:.2e}"
            if line["tokens"] and "skipped" not in line
            else ("skipped" if "skipped" in line else "no targets")
        )
        speed = (
            f"{tokens / seconds:,.0f} tokens/s  "
            f"MFU {statistics.mean(self.recent_flops) / self.peak / seconds:.0%}  "
            f"memory {peak_memory(self.device) / 2**30:.1f} GiB  "
            f"{timedelta(seconds=round(seconds * (last - step)))} left"
        )
        if self.live:  # on two lines, which fit 80 columns
            self.live.update(Group(Text(learning), Text(speed), ProgressBar(total=last, completed=step, width=72)))
        if step in (self.steps[0], last) or time.monotonic() - self.last_line >= _SECONDS_BETWEEN_LINES:
            self.last_line = time.monotonic()
            note(f"{learning}  {speed}")
