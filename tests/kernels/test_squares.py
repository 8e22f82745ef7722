import pytest
import torch

from truemesh.kernels.squares import sum_of_squares


def test_small_terms_are_not_lost_beside_large_ones():
    x = torch.full((8192, 512), 1e-4)
    x[0] = 1
    assert sum_of_squares(x).item() == pytest.approx(x.double().square().sum().item(), rel=1e-6)
