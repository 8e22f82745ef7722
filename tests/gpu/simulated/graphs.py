"""CUDA graphs on the simulated GPU: the same ops again, on the same tensors, with the host's numbers of then."""

from contextlib import contextmanager

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.gpu.simulated.memory import host_view, is_simulated

_recording = []


def refuse_to_record(what):
    if _recording:
        raise RuntimeError(f"operation not permitted when stream is capturing: {what}")


class CUDAGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        for each in op._schema.arguments:
            if each.alias_info and each.alias_info.is_write:
                self.overwritten += [(view, view.clone()) for view in _host_views(given.get(each.name))]
        result = op(*args, **kwargs)
        if not op.is_view:
            self.ops.append((op, args, kwargs, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.ops:
            for old, new in zip(_host_views(result), _host_views(op(*args, **kwargs)), strict=True):
                old.copy_(new.clone())


@contextmanager
def graph(recording, capture_error_mode):
    """A real one runs nothing while it records, so all that this wrote is undone."""
    _recording.append(recording)
    try:
        with recording:
            yield
    finally:
        _recording.pop()
    while recording.overwritten:
        view, before = recording.overwritten.pop()
        view.copy_(before)


def _host_views(value):
    return [host_view(each) for each in tree_leaves(value) if is_simulated(each)]
