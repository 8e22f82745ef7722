"""Naming a rank that is steadily slower than the others of its pipeline stage.

Collectives give all ranks the same step time. So each times its units' forward passes, which FSDP2's and the pipeline's
messages lie outside of, and stops the clock while it waits in a layer's own collective.
"""

import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from truemesh import _torch, devices
from truemesh.batch import PADDING_DOCUMENT, Batch
from truemesh.console import warn
from truemesh.engine import RankEngine
from truemesh.kernels.places import DOCUMENT_STRIDE, on_host
from truemesh.parallel.ranks import summed

# The ranks compare so many steps at once.
WINDOW = 20
# In three of four steps, a straggler takes so many times as long as the others, and so many seconds more.
_SLOWER, _NOTICEABLE = 1.25, 0.01


class Stragglers:
    """Each rank compares itself with a sum, so nothing grows with the world."""

    def __init__(self, engine: RankEngine, is_wanted: bool) -> None:
        self._mesh, self._is_compiled = engine.mesh, engine.options.compile != "none"
        self._peers = self._mesh.size // self._mesh.pp.size - 1
        # One graph for the whole model has no place for a clock.
        self._is_on = is_wanted and self._peers > 0 and engine.options.compile != "full"
        self._marks: list[Any] = []
        self._steps: list[list[float]] = []
        self._judge: Callable[[], None] | None = None
        self._has_told = False
        for unit in dict.fromkeys(engine.model.units.values()) if self._is_on else ():
            unit.forward = partial(self._timed, unit.forward)

    def after_step(self, batches: Sequence[Batch], is_saving: bool) -> None:
        """On every rank, once the step's metrics have been read. The device has then done all that is read here."""
        if not self._is_on:
            return
        marks, self._marks = self._marks, []
        seconds = sum(map(devices.seconds_between, marks[::2], marks[1::2]))
        self._steps.append([seconds, is_saving, *sum(map(_work, batches), np.zeros(5))])
        if judge := self._judge:
            self._judge = None
            judge()
        if len(self._steps) == WINDOW:
            own, self._steps, mesh = np.array(self._steps), [], self._mesh
            by_stage = torch.zeros(mesh.pp.size, *own.shape, dtype=torch.float64)
            by_stage[mesh.pp.rank] = torch.from_numpy(own)
            # It is read after the next step, so that the host need not wait for it.
            (total,), _ = devices.copy_to_host([summed(devices.send(by_stage, mesh.device))[mesh.pp.rank]], mesh.device)
            self._judge = lambda: self._tell(own, (total.numpy() - own) / self._peers)

    def _timed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # sampling and validation give the ranks unequal work
            return forward(*args, **kwargs)
        with _torch.marking_waits(lambda: self._marks.append(devices.mark_time(self._mesh.device))):
            return forward(*args, **kwargs)

    def _tell(self, own: np.ndarray, others: np.ndarray) -> None:
        if self._has_told or not (ratio := slowness(own, others)):
            return
        self._has_told, mesh = True, self._mesh
        unsure = " Compiled blocks hide their waits, so it may be a rank that shares a layer with it."
        warn(
            f"Rank {mesh.rank}, on {socket.gethostname()}, is steadily slower than the rest: over {WINDOW} steps its "
            f"layers took {ratio:.1f} times as long as theirs, and all wait for it."
            + unsure * (self._is_compiled and mesh.tp.size * mesh.cp.size * mesh.ep.size > 1)
            + " Its experts may be the busiest." * (mesh.ep.size > 1)
        )


def slowness(own: np.ndarray, others: np.ndarray) -> float | None:
    """Of a straggler. Each has a row for a step: its seconds, whether the rank was saving, and measures of its work."""
    is_free = own[:, 1] == 0
    if is_free.sum() < len(own) / 2:
        return None
    own, others = own[is_free], others[is_free]
    more_work = max(1, *(own[:, 2:].sum(0) / others[:, 2:].sum(0).clip(min=1)))
    is_slow = own[:, 0] > np.maximum(_SLOWER * more_work * others[:, 0], others[:, 0] + _NOTICEABLE)
    return float(np.median(own[:, 0] / others[:, 0].clip(min=1e-9))) if is_slow.mean() >= 0.75 else None


def _work(batch: Batch) -> np.ndarray:
    """Tokens with and without padding, the pairs that attention sees, the head's tokens, and patches."""
    places = np.frombuffer(on_host(batch.places).values, np.int64)
    positions = places[places < PADDING_DOCUMENT * DOCUMENT_STRIDE] % DOCUMENT_STRIDE
    picks = len(places) if batch.picks is None else batch.picks.numel()
    patches = batch.images.patches.places.numel() if batch.images else 0
    return np.array([len(places), len(positions), positions.sum(), picks, patches])
