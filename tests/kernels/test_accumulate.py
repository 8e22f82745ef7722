"""The compiled add of a gradient to its sum."""

import pytest
import torch

from truemesh._torch import compiled_graph_count
from truemesh.kernels import accumulate


@pytest.mark.slow
def test_one_graph_gives_torchs_own_sums(monkeypatch):
    monkeypatch.setattr(accumulate, "_GPU_FEWEST", 2048)
    before = compiled_graph_count()
    for shape in [(4, 1024), (3, 2, 512), (64, 128), (5, 1000), (7,)]:
        total, term = torch.randn(shape), torch.randn(shape).bfloat16()
        right = total + term
        assert accumulate.add_compiled_(total, term) is total and torch.equal(total, right)
    assert compiled_graph_count() == before + 1
