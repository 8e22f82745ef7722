from collections import Counter

import numpy as np
import pytest

from truemesh.data.permutation import permuted


@pytest.mark.parametrize("count", [1, 2, 3, 256, 257, 1000, 1024])
def test_each_index_comes_once(count):
    assert sorted(permuted(index, count, 7, 0) for index in range(count)) == list(range(count))


def test_every_order_of_a_few_is_as_likely():
    orders = Counter(tuple(permuted(index, 4, seed) for index in range(4)) for seed in range(2400))
    assert len(orders) == 24 and min(orders.values()) > 65 and max(orders.values()) < 135


@pytest.mark.parametrize("count", [2000, 10**12 + 1])
def test_neighbours_and_epochs_are_unrelated(count):
    first, second = (np.array([permuted(index, count, 0, epoch) / count for index in range(2000)]) for epoch in (0, 1))
    assert np.histogram(first, 10, (0, 1))[0].min() > 150
    for other in (second, np.roll(first, 1), np.arange(2000)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.08


def test_the_order_is_the_one_that_runs_were_started_with():
    assert [permuted(3, count, 1, 2) for count in (10, 1000, 10**12)] == [4, 356, 197181008375]
