"""Which ranks `check` traces. Each costs a second or more."""

import pytest

from tests.fixtures import mesh_keys
from truemesh.check import step_types
from truemesh.layers import RMSNorm


@pytest.mark.parametrize(
    ("asks", "expected"), [(False, [0, 3]), pytest.param(True, [0, 1, 2, 3], marks=pytest.mark.slow)]
)
def test_the_last_rank_of_each_axis_is_traced_only_if_a_layer_asks_for_its_rank(truemesh, monkeypatch, asks, expected):
    ranks, trace_step, forward = [], step_types.trace_step, RMSNorm.forward
    monkeypatch.setattr(step_types, "trace_step", lambda *args: ranks.append(args[2]) or trace_step(*args))
    if asks:
        monkeypatch.setattr(RMSNorm, "forward", lambda norm, *args: (norm.mesh.tp.rank, forward(norm, *args))[1])
    keys = {"model.name": "llama-tiny", "data.seq_len": 16, "train.device": "cpu"}
    truemesh("check", keys=keys | mesh_keys("dp_shard=2,tp=2"))
    assert ranks == expected
