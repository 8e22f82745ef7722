"""Making the real code misbehave at its seams, and undoing that."""

import copy
import os
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from truemesh.layers import Block

# Names a folder. Ranks inherit the environment, so what fires in any of them is seen by the test.
_MARKS = "PLANTED_FAULT_MARKS"
# `restore` undoes whatever is set through this.
patch = pytest.MonkeyPatch()
_planted, _marked = set(), set()


def plant(bug):
    """Once, however often a process builds the model."""
    if bug not in _planted:
        _planted.add(bug)
        bug()


def restore():
    patch.undo()
    _planted.clear()
    _marked.clear()


@contextmanager
def watching():
    """Restores the real code, and fails if the real code never came by a seam at which something was planted."""
    with tempfile.TemporaryDirectory() as folder:
        patch.setenv(_MARKS, folder)
        try:
            yield
        finally:
            restore()
        idle = [mark.stem for mark in Path(folder).glob("*.planted") if not mark.with_suffix(".fired").exists()]
    assert not idle, f"What was planted at {', '.join(idle)} never fired."


def _mark(seam, event):
    if (seam, event) not in _marked and _MARKS in os.environ:
        _marked.add((seam, event))
        Path(os.environ[_MARKS], f"{seam}.{event}").touch()


def watched(seam, wrong, real=None, when=None):
    """`wrong`, noting that it ran. Calls whose arguments `when` refuses go to `real`, and do not count."""
    _mark(seam, "planted")

    def planted(*args, **kwargs):
        if when and not when(*args, **kwargs):
            return real(*args, **kwargs)
        _mark(seam, "fired")
        return wrong(*args, **kwargs)

    return planted


def wrap(owner, name, wrong, when=None, seam=None):
    """Calls of a class's method or a module's function go to `wrong(real, ...)`."""
    real = getattr(owner, name)
    patch.setattr(owner, name, watched(seam or f"{owner.__name__}.{name}", partial(wrong, real), real, when))


def after_building(kind, change, when=None):
    """`change(built)` follows each construction of this class."""
    change = watched(f"{kind.__name__}.__init__", change, lambda built: None, when)
    build = kind.__init__

    def __init__(self, *args, **kwargs):
        build(self, *args, **kwargs)
        change(self)

    patch.setattr(kind, "__init__", __init__)


def leave_out(owner, name):
    wrap(owner, name, lambda real, *args: None)


def wrap_move(module, axis, src, dst, wrong):
    """`wrap`, of the calls of `redistribute` in `module` that have this axis and these types. `dst` may be `ANY`."""
    wrap(module, "redistribute", wrong, when=lambda x, over, *types: (over.name, *types) == (axis, src, dst))


def skip_move(module, axis, src, dst):
    wrap_move(module, axis, src, dst, lambda real, x, *move: x)


def mistake_source(module, axis, src, dst, taken_for):
    wrap_move(module, axis, src, dst, lambda real, x, over, src, dst: real(x, over, taken_for, dst))


def redeclare(layer, name, **changes):
    layer.declarations[name] = replace(layer.declarations[name], **changes)


def swap_axes(layer, **axes):
    """For this layer alone, and not those inside it."""
    layer.mesh = copy.copy(layer.mesh)
    vars(layer.mesh).update(axes)


def before_first_norm(change):
    """A block's first norm is given `change(x, mesh)`, and the residual stream stays as it is."""
    hook = watched("Block.input_layernorm", lambda norm, args: change(args[0], norm.mesh))
    after_building(Block, lambda block: block.input_layernorm.register_forward_pre_hook(hook))
