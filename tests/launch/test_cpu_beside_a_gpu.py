"""Ranks on the CPU of a machine that has a GPU."""

import pytest
import torch

from truemesh.launch import local


def forked_after_the_driver_started(*arguments):
    """torch then has a count of the GPUs, and raises at any use of one."""
    torch.cuda._is_compiled, torch._C._cuda_getDeviceCount = lambda: True, lambda: 1
    local._run_rank(*arguments)


@pytest.mark.timeout(60)
def test_they_see_none(monkeypatch):
    monkeypatch.setattr(local, "_run_rank", forked_after_the_driver_started)
    assert local.launch(torch.cuda.is_available, 2, "cpu") is False
