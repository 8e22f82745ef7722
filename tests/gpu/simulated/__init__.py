"""A GPU that computes on the CPU: a second device type, "sim", on which truemesh takes the branches of a real one.

It cannot be taken out of a process again, so its tests run in a pytest of their own, with `--simulated`.
"""

import functools
import sys

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.gpu.simulated import dispatch, kernels, memory, runtime
from truemesh import devices
from truemesh.kernels import delta_fla


@functools.cache
def install():
    _setup_privateuseone_for_python_backend(memory.TYPE, runtime)
    memory.patch_tensors()
    dispatch.register(kernels.OPS)
    # FSDP2 asks this for its stream. The compiler would too, and then need a real one.
    torch.accelerator.current_stream, torch.accelerator.is_available = runtime.current_stream, lambda: False
    torch.distributed.Backend.backend_capability["gloo"].append(memory.TYPE)
    if sys.gettrace():  # coverage does not see the thread in which a device's backward runs
        torch.autograd.set_multithreading_enabled(False)
    devices.GPU_TYPE, devices.GPU_BACKEND = memory.TYPE, "gloo"
    # Under Triton's interpreter, fla takes seconds a call. test_interpreted.py runs the real one.
    delta_fla._kernel = lambda: kernels.chunk_gated_delta_rule
