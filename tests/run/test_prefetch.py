import threading

import pytest
import torch

from truemesh.data.prefetch import prefetched

CPU = torch.device("cpu")


def test_the_next_step_is_read_unasked_and_none_past_the_last():
    read = {step: threading.Event() for step in (4, 5, 6)}
    with prefetched(lambda step: read[step].set() or step, 5, CPU) as take:
        assert take(4) == 4
        assert read[5].wait(10)
        assert take(5) == 5
    assert not read[6].is_set()


def test_an_error_waits_for_its_own_step():
    with prefetched(lambda step: 1 / (step - 2), 3, CPU) as take:
        assert take(1) == -1
        with pytest.raises(ZeroDivisionError):
            take(2)
