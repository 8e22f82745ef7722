import socket
import time

import numpy as np
import pytest

from tests.parallel.test_pipeline import around
from truemesh.layers import Layer
from truemesh.run.stragglers import WINDOW, slowness


class Slow(Layer):
    def __init__(self, mesh, is_slow):
        super().__init__(mesh)
        self.is_slow = is_slow

    def forward(self, x, batch):
        time.sleep(0.05 * self.is_slow)
        return x


def slow_second_rank(mesh, small):
    return around(mesh, Slow(mesh, mesh.rank == 1))


def slow_stage(mesh, small):
    return around(mesh, Slow(mesh, True))


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("slow_second_rank", {"mesh.tp": 2}),
        pytest.param("slow_second_rank", {"mesh.dp_shard": 2}, marks=pytest.mark.slow),
        pytest.param("slow_second_rank", {"mesh.dp_shard": 2, "train.weights": "graph"}, marks=pytest.mark.slow),
        pytest.param("slow_second_rank", {"mesh.cp": 2}, marks=pytest.mark.slow),
        pytest.param("slow_stage", {"mesh.dp_shard": 2, "mesh.pp": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_slow_rank_is_named_once_and_a_slow_stage_is_not(truemesh, awkward, tmp_path, model, layout):
    rows = layout.get("mesh.dp_shard", 1) * layout.get("mesh.pp", 1)
    keys = {"model.name": f"{__name__}:{model}", "train.batch": rows, "train.steps": 2 * WINDOW + 1}
    said = truemesh("train", "--out", tmp_path, keys=awkward() | keys | layout).err
    named = said.count(f"Rank 1, on {socket.gethostname()}, is steadily slower")
    assert named == said.count("steadily slower") == (model == "slow_second_rank")


def steps(seconds=1.0, is_saving=0, tokens=100):
    return np.stack([np.broadcast_to(each, WINDOW) for each in (seconds, is_saving, tokens)], 1).astype(float)


def test_what_is_no_straggler():
    assert slowness(steps(2), steps()) == 2
    assert slowness(steps(2, is_saving=np.arange(WINDOW) < 3), steps()) == 2
    assert not slowness(steps(2, is_saving=1), steps())
    assert not slowness(steps(2, tokens=200), steps())
    assert not slowness(steps(1 + 50 * (np.arange(WINDOW) % 2)), steps())
    assert not slowness(steps(0.002), steps(0.001))
