"""What only the text of the checked code can tell."""

import ast
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from truemesh.spmd.checker.sites import is_decorator

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[3]}/")
_REPORTS = re.compile(r"p?print|.*\b(log|logger|logging|warnings)\.(debug|info|warn|warning|error)", re.IGNORECASE)
_RANK = re.compile(r"(.*_)?rank|get_coordinate", re.IGNORECASE)
_Function = ast.FunctionDef | ast.Lambda


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or is_decorator(file)


def callers() -> Iterator[FrameType]:
    """Innermost first, from outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def user_frame() -> FrameType | None:
    return next((frame for frame in callers() if not is_library(frame.f_code.co_filename)), None)


def only_reports(frame: FrameType | None, or_asserts: bool = False) -> bool:
    """Whether the frame is at a print or a log call, or at an `if` around nothing else."""
    return frame is not None and frame.f_lineno in _reporting_lines(_text(frame), or_asserts)


def plain_rank_in(frame: FrameType, ranks: int, block: bool = False) -> tuple[str, int] | None:
    """The name and line of a plain number that seems made from a rank, in the frame's function or `with` block.

    It goes by names: those that end in `rank`, and those that the file assigns from them.
    """
    text, kind = _text(frame), ast.With if block else _Function
    around = [node for node in _nodes(text) if isinstance(node, kind) and frame.f_lineno in _lines([node])]
    nodes = [node for node in ast.walk(around[-1]) if isinstance(node, ast.Name | ast.Attribute)] if around else []
    # What is worked out here has its source here too.
    derived = _derived_names(text) - {node.id for node in nodes if isinstance(node, ast.Name) and _is_stored(node)}
    for node in nodes:
        name, value = _identifier(node), _value_of(node, frame)
        value = value[0] if type(value) in (list, tuple) and value else value
        if type(value) not in (int, float, bool, slice) or _is_stored(node):
            continue
        is_rank = value in range(ranks) if _RANK.fullmatch(name) else name in derived
        if is_rank and node.lineno not in _reporting_lines(text, True):
            return ast.unparse(node), node.lineno
    return None


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _lines(nodes: Sequence[Any]) -> set[int]:
    return {line for node in nodes for line in range(node.lineno, node.end_lineno + 1)}


def _text(frame: FrameType) -> str:
    return _joined(frame.f_code)


@functools.lru_cache(256)
def _joined(code: Any) -> str:
    return "".join(linecache.getlines(code.co_filename))


@functools.lru_cache(32)
def _nodes(text: str) -> list[ast.AST]:
    """Outermost first."""
    try:
        return list(ast.walk(ast.parse(text)))
    except SyntaxError:  # the file has been edited since
        return []


@functools.lru_cache(32)
def _reporting_lines(text: str, or_asserts: bool) -> set[int]:
    def reports(node: ast.AST) -> bool:
        if isinstance(node, ast.If):
            return all(map(reports, [*node.body, *node.orelse]))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            return bool(_REPORTS.fullmatch(ast.unparse(node.value.func)))
        return or_asserts and isinstance(node, ast.Assert)

    statements = [node for node in _nodes(text) if isinstance(node, ast.stmt)]
    simple = [node for node in statements if not hasattr(node, "body")]
    return _lines([node for node in statements if reports(node)]) - _lines([n for n in simple if not reports(n)])


@functools.lru_cache(32)
def _derived_names(text: str) -> set[str]:
    flows = []
    for node in _nodes(text):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                pairs: Any = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = zip(target.elts, node.value.elts, strict=False)
                flows += [
                    ({*map(_identifier, filter(_is_stored, ast.walk(to)))}, _read_for_numbers(x)) for to, x in pairs
                ]
    derived: set[str] = set()
    while found := {
        name
        for names, read in flows
        if read & derived or any(map(_RANK.fullmatch, read))
        for name in names - derived - {""}
    }:
        derived |= found
    return derived


def _read_for_numbers(node: ast.AST) -> set[str]:
    """An attribute does not follow from its owner: `x.shape` is the same on all ranks, though `x` is not."""
    inner = () if isinstance(node, ast.Attribute) else ast.iter_child_nodes(node)
    return {_identifier(node)}.union(*map(_read_for_numbers, inner))


def _identifier(node: ast.AST) -> str:
    """A string counts, for os.environ["RANK"]."""
    found = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
    return found if isinstance(found, str) else ""


def _value_of(node: ast.AST, frame: FrameType) -> Any:
    """Without running any of the code."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if not isinstance(node, ast.Attribute):
        return None
    owner = _value_of(node.value, frame)
    is_followed = getattr(type(owner), "follows_rank", False)
    return None if is_followed else inspect.getattr_static(owner, node.attr, None)
