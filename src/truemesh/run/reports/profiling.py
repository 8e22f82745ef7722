"""Profiler traces of chosen steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import ProfilerActivity, profile, supported_activities

from truemesh.console import note, warn
from truemesh.devices import is_gpu
from truemesh.spmd import Mesh


@contextmanager
def profiled(folder: Path, step: int, mesh: Mesh) -> Iterator[None]:
    """On the first rank of each pipeline stage. The others do the same work as that one."""
    if mesh.dp_cp.rank or mesh.tp.rank:
        yield
        return
    activities = supported_activities() if is_gpu(mesh.device) else [ProfilerActivity.CPU]
    with profile(activities=activities, record_shapes=True) as recorded:
        yield
    path = folder / f"step-{step:08}-rank-{mesh.rank:05}.json"
    try:
        folder.mkdir(exist_ok=True)
        recorded.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        warn(f"Cannot write the trace {path}: {error}.")
    else:
        note(f"Trace  {path}")
