"""Where in the user's code an op comes from."""

import contextlib
import functools
import linecache
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from truemesh._torch import tracing as torch_tracing

_PACKAGE = Path(__file__).parents[2]
# Code that only carries out what its caller asked for.
_PLUMBING = (
    f"{Path(torch.__file__).parent}/",
    *(f"{_PACKAGE}/{part}" for part in ("_torch/", "spmd/", "kernels/", "check/", "plan/")),
)
_SHOWN_FRAMES = 4


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        path = Path(self.file)
        with contextlib.suppress(ValueError):
            path = path.relative_to(Path.cwd())
        return f"{path}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class Site(NamedTuple):
    # Innermost first. In a backward: the lines of a hand-written backward, if any, and then the forward's.
    frames: tuple[Frame, ...]
    module: str
    stage: str

    def __str__(self) -> str:
        line = str(self.frames[0]) if self.frames else "an unknown line"
        return f"the backward of {line}" if self.stage == "backward" else line


class Locator:
    def __init__(self) -> None:
        self.module_names: Mapping[nn.Module, str] = {}
        self._forward_sites: dict[int, Site] = {}
        self._next_node = torch_tracing.newest_autograd_node() + 1
        self.last = Site((), "", "step")
        # Whether the op at `last` was in place.
        self.wrote = False

    @property
    def in_backward(self) -> bool:
        return self.last.stage == "backward"

    def here(self) -> Site:
        node = torch_tracing.running_autograd_node()
        frames, module, recomputing = self._walk(sys._getframe(1))
        if node is None or recomputing:
            # An op's node is made before the op is seen here, but a write through a view makes more after it.
            newest, previous = torch_tracing.newest_autograd_node(), self.last
            self.last = Site(frames, module, "recomputation" if recomputing else "forward" if module else "step")
            self._forward_sites |= dict.fromkeys(range(self._next_node, newest), previous if self.wrote else self.last)
            self._forward_sites.setdefault(newest, self.last)
            self._next_node, self.wrote = newest + 1, False
        else:
            # Adding into `.grad` has no forward of its own: it goes with whatever made the gradient.
            forward = self._forward_sites.get(node, self.last)
            self.last = Site(tuple(dict.fromkeys(frames[:1] + forward.frames)), forward.module, "backward")
        return self.last

    def _walk(self, frame: FrameType | None) -> tuple[tuple[Frame, ...], str, bool]:
        frames: list[Frame] = []
        module, shown, recomputing = "", 1, False
        while frame is not None and frame.f_code.co_name != torch_tracing.AUTOGRAD_ENGINE_FRAME:
            code = frame.f_code
            recomputing = recomputing or code.co_name == torch_tracing.RECOMPUTATION_FRAME
            if not is_plumbing(code.co_filename):
                frames.append(Frame(code.co_filename, frame.f_lineno, code.co_qualname))
            if code.co_name == "forward" and isinstance(owner := frame.f_locals.get("self"), nn.Module):
                name, kind = self.module_names.get(owner), type(owner).__name__
                module = module or (f"{name} ({kind})" if name else kind)
                if name or not self.module_names:  # the root only loops over its units
                    shown = max(len(frames), 1)
            elif code.co_name == "forward" and not is_plumbing(code.co_filename):
                shown = len(frames) + 1  # an autograd function: its caller too
            frame = frame.f_back
        return tuple(frames[: min(shown, _SHOWN_FRAMES)]), module, recomputing


@functools.cache
def is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING) or is_decorator(file)


def is_decorator(file: str) -> bool:
    """Of those that torch wraps its functions in."""
    return file in (contextlib.__file__, warnings.__file__) or file.endswith("/typing_extensions.py")
