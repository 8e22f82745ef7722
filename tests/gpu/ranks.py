"""Setting up the tests' ranks: where there are no GPUs for them or too few, and so that they start soon."""

import importlib.util
import os

from truemesh import devices
from truemesh.launch import local

MOST = 4


def run_simulated(*arguments):
    from tests.gpu import simulated

    simulated.install()
    local._run_rank(*arguments)


def run_on_gpus(gpus, rank, count, *arguments):
    """NCCL lets ranks share a GPU if it takes each for another host. They then talk over loopback."""
    if gpus < count:
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1")
    use_gpu = devices.use_gpu
    devices.use_gpu = lambda index: use_gpu(index % gpus)
    skip_tuning()
    local._run_rank(rank, count, *arguments)


def skip_tuning():
    """For each size of head, fla would compile about 90 forms of its kernels, which takes minutes."""
    if importlib.util.find_spec("triton"):
        from triton.runtime.autotuner import Autotuner

        Autotuner.prune_configs = _first_config(Autotuner.prune_configs)


def _first_config(prune):
    return lambda *arguments: prune(*arguments)[:1]
