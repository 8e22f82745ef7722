"""`torch.sim`: what truemesh and torch use of `torch.cuda`, as on a machine with eight H100s."""

import contextlib
import time
import warnings
from types import SimpleNamespace

import torch

from tests.gpu.simulated.graphs import CUDAGraph, graph, refuse_to_record  # noqa: F401
from tests.gpu.simulated.memory import usage

# The tests change these.
state = SimpleNamespace(capability=(9, 0), sync_debug_mode=0, pads_logsumexp=False, skips_empty_groups=False)
# Copies to the host that have been asked for, and that no one has waited for yet.
under_way = []


def wait(cause):
    """The host waits for the device. As on a real one, the debug mode can make that a warning or an error."""
    refuse_to_record(cause)
    if state.sync_debug_mode == 2:
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
    if state.sync_debug_mode == 1:
        warnings.warn(f"called a synchronizing CUDA operation: {cause}", stacklevel=2)
    synchronize()


def synchronize(device=None):
    while under_way:
        target, values = under_way.pop()
        target.copy_(values)


def set_sync_debug_mode(mode):
    state.sync_debug_mode = ["default", "warn", "error"].index(mode) if isinstance(mode, str) else mode


def reset_peak_memory_stats(device=None):
    usage["peak"] = usage["now"]


def _constant(value):
    return lambda *args, **kwargs: value


class Event:
    __init__ = wait = _constant(None)
    query = _constant(True)
    synchronize = staticmethod(synchronize)

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Stream:
    __init__ = wait_event = _constant(None)
    record_event = _constant(Event())

    def wait_stream(self, other):
        refuse_to_record("a stream that joins and never leaves")


is_available = is_initialized = is_bf16_supported = _constant(True)
set_device = manual_seed = manual_seed_all = set_rng_state = empty_cache = _constant(None)
_is_in_bad_fork, current_device, device_count = _constant(False), _constant(0), _constant(8)
stream = device = _constant(contextlib.nullcontext())
current_stream = _constant(Stream())
get_device_name = _constant("simulated H100")
get_device_properties = _constant(SimpleNamespace(total_memory=80 * 2**30))
get_amp_supported_dtype = _constant([torch.bfloat16, torch.float16])


def get_rng_state(device=None):
    """Its random numbers come from the host's generator."""
    return torch.get_rng_state()


def get_device_capability(device=None):
    return state.capability


def get_sync_debug_mode():
    return state.sync_debug_mode


def memory_allocated(device=None):
    return usage["now"]


def max_memory_allocated(device=None):
    return usage["peak"]
