"""Thousands of ranks in one process, which save and resume with the real code, and what each of them costs.

Each rank is a thread. One runs at a time, up to its next collective, so the process's counters are then its own.
"""

import os
import pickle
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from truemesh.checkpoint.reading import newest_checkpoint, read_together
from truemesh.checkpoint.saving import Saver
from truemesh.checkpoint.state import State
from truemesh.layers.parameter import Declaration
from truemesh.parallel import ranks
from truemesh.parallel.shard import Cut, Shard
from truemesh.spmd import I, Mesh, S

_running = []
sys.addaudithook(lambda event, arguments: event == "open" and _running and _running[0].update(files=1))


class World:
    """Stands in for torch.distributed. It has no gather, whose result would grow with the world."""

    ReduceOp = dist.ReduceOp

    def __init__(self, size):
        self.costs = [Counter(files=0, bytes=0, exchanged=0) for _ in range(size)]
        self._turn, self._own, self._given = threading.Lock(), threading.local(), [None] * size
        self._barrier = threading.Barrier(size, self._combine, timeout=600)

    def run(self, work):
        """Returns the most that any rank spent of each."""

        def as_rank(rank):
            self._own.rank = rank
            self._take_turn()
            try:
                return work(rank)
            except BaseException:
                self._barrier.abort()
                raise
            finally:
                self._end_turn()

        with (
            Path("/proc/self/io").open("rb", 0) as self._io,
            mock.patch.object(ranks, "dist", self),
            ThreadPoolExecutor(len(self.costs)) as pool,
        ):
            futures = [pool.submit(as_rank, rank) for rank in range(len(self.costs))]
        for future in sorted(futures, key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError)):
            future.result()
        return {key: max(cost[key] for cost in self.costs) for key in self.costs[0]}

    def is_initialized(self):
        return True

    def all_reduce(self, tensor, op):
        combine = torch.amax if op == dist.ReduceOp.MAX else torch.sum
        tensor.copy_(self._meet(tensor, tensor.nbytes, lambda given: combine(torch.stack(given), 0)))

    def broadcast_object_list(self, box, src):
        box[0] = self._meet(box[0], len(pickle.dumps(box[0])), lambda given: given[src])

    def _meet(self, value, size, combine):
        self._given[self._own.rank], self._how = value, combine
        _running[0]["exchanged"] += size
        self._end_turn()
        try:
            self._barrier.wait()
            return self._result
        finally:
            self._take_turn()

    def _combine(self):
        self._result = self._how(self._given)

    def _take_turn(self):
        self._turn.acquire()
        _running[:] = [self.costs[self._own.rank]]
        text = os.pread(self._io.fileno(), 512, 0)
        self._read_before = int(text.split()[1]) + len(text)

    def _end_turn(self):
        _running.pop()["bytes"] += int(os.pread(self._io.fileno(), 512, 0).split()[1]) - self._read_before
        self._turn.release()


def growing_model(size):
    """Two layers that grow with the world, so that every rank has about as much to save in any."""
    layer = {
        "up": Declaration((4 * size, 32), None, S(0)),
        "down": Declaration((4 * size, 32), None, S(1)),
        "norm": Declaration((4 * size,), None, I),
        "experts": Declaration((4, 2 * size, 16), None, S(2), per_expert=True),
    }
    return {f"{number}.{name}": each for number in range(2) for name, each in layer.items()}


def state_of(model, mesh):
    """Zeros. Each layer is on a stage of its own."""
    shards = {
        name: Shard(each, nn.Parameter(torch.zeros(Cut.of(each, mesh).shape)), mesh)
        for name, each in model.items()
        if int(name[0]) % mesh.pp.size == mesh.pp.rank
    }
    optimizer = SimpleNamespace(
        sharded_state={"exp_avg": {name: torch.zeros_like(shard.tensor) for name, shard in shards.items()}},
        whole_state={"updates": {name: torch.zeros(1) for name in shards}},
    )
    return State(SimpleNamespace(saved_buffers=dict), mesh, shards, optimizer)


def values_of(name, piece):
    """They differ between tensors, and between the places in one."""
    values = torch.tensor(sum(name.encode()))
    for span, size in zip(piece.box, piece.shape, strict=True):
        values = values[..., None] * size + torch.arange(span.start, span.stop)
    return (values % 1_000_003).float()


def save(model, folder, layout, step=1):
    def on_rank(rank):
        state = state_of(model, mesh := Mesh(**layout, rank=rank))
        for name, piece in state.pieces().items():
            piece.values.copy_(values_of(name, piece))
        with Saver(folder, {"config.json": b"{}"}, {}, mesh) as saver:
            saver.begin(step, state, background=False)

    return World(Mesh(**layout).size).run(on_rank)


def resume(model, folder, layout):
    """What it costs the process that prepares the job, which hands the ranks a pickle, and what it costs the ranks."""
    sent = []
    preparing = World(1).run(lambda _: sent.append(pickle.dumps(newest_checkpoint(folder, damaged=()))))

    def on_rank(rank):
        state = state_of(model, mesh := Mesh(**layout, rank=rank))
        with read_together(mesh):
            pickle.loads(sent[0]).load(state)
        for name, piece in state.pieces().items():
            assert torch.equal(piece.values, values_of(name, piece)), (rank, name)

    return preparing | {"exchanged": len(sent[0])}, World(Mesh(**layout).size).run(on_rank)


def costs_of(size, folder):
    model, layout = growing_model(size), {"pp": 2, "dp_shard": size // 4, "tp": 2, "ep": 4}
    costs = {"saving": save(model, folder, layout)}
    costs["preparing to resume"], costs["resuming on the same mesh"] = resume(model, folder, layout)
    costs["resuming on another mesh"] = resume(model, folder, {"dp_shard": size // 4, "tp": 4})[1]
    return costs
