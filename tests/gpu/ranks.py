"""Starting several ranks where there are no GPUs for them, or too few."""

import os

from truemesh import devices
from truemesh.launch import local

MOST = 2


def run_simulated(*arguments):
    from tests.gpu import simulated

    simulated.install()
    local._run_rank(*arguments)


def run_sharing(gpus, rank, *arguments):
    """NCCL lets ranks share a GPU if it takes each for another host. They then talk over loopback."""
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1")
    use_gpu = devices.use_gpu
    devices.use_gpu = lambda index: use_gpu(index % gpus)
    local._run_rank(rank, *arguments)
