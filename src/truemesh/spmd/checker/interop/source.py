"""What only the text of the checked code can tell."""

import ast
import functools
import inspect
import itertools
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
_AXIS = re.compile(r"mesh|axis|[tcpe]p|dp(_\w+)?")
_OWN_PLACE = re.compile(r"(\w+)\[.*\] = (\w+);[\w.]*all_gather\(\1, \2[,)]")
_Function = ast.FunctionDef | ast.Lambda
# A variable or an attribute, and for a local variable its function.
_Name = tuple[str, type, ast.FunctionDef | None]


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


def only_reports(frame: FrameType | None) -> bool:
    """Whether the frame is at a print or a log call, or at an `if` around nothing else."""
    return frame is not None and frame.f_lineno in _reporting_lines(_text(frame), False)


def is_harmless(frame: FrameType | None) -> bool:
    """Whether the plain value of a rank can change no tensor at this line."""
    return frame is not None and frame.f_lineno in _harmless_lines(_text(frame))


def plain_rank_in(frame: FrameType, ranks: int, block: bool = False) -> tuple[str, int] | None:
    """The name and line of a plain number that seems made from a rank, in the frame's function or `with` block.

    It goes by the names that the file assigns from a rank. Where there were `ranks` to read before the block, any name
    that ends in `rank` counts too.
    """
    text, kind = _text(frame), ast.With if block else _Function
    derived = _derived_names(text, bool(ranks))
    around = [node for node in _nodes(text) if isinstance(node, kind) and _spans(node, frame.f_lineno)]
    nodes = [node for node in ast.walk(around[-1]) if isinstance(node, ast.Name | ast.Attribute)] if around else []
    # What is worked out here has its source here too.
    own = {node.id for node in nodes if isinstance(node, ast.Name) and _is_stored(node)}
    for node in nodes:
        name, value = _identifier(node), _value_of(node, frame)
        value = value[0] if type(value) in (list, tuple) and value else value
        if type(value) not in (int, float, bool, slice) or _is_stored(node) or node.lineno in _harmless_lines(text):
            continue
        is_derived = name not in own and _is_among(node, derived)
        if is_derived or _reads_rank(node) or (_RANK.fullmatch(name) and value in range(ranks)):
            return ast.unparse(node), node.lineno
    return None


def _spans(node: Any, line: int) -> bool:
    return node.lineno <= line <= node.end_lineno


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
        if not isinstance(node, ast.If | ast.Expr | ast.Assert):
            return False
        if any(
            isinstance(each, ast.Lambda) or _identifier(each) in ("assert_type", "backward") for each in ast.walk(node)
        ):
            return False
        if isinstance(node, ast.If):
            return all(map(reports, [*node.body, *node.orelse]))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            return bool(_REPORTS.fullmatch(ast.unparse(node.value.func)))
        return or_asserts and isinstance(node, ast.Assert)

    statements = [node for node in _nodes(text) if isinstance(node, ast.stmt)]
    simple = [node for node in statements if not hasattr(node, "body")]
    return _lines([node for node in statements if reports(node)]) - _lines([n for n in simple if not reports(n)])


@functools.lru_cache(32)
def _harmless_lines(text: str) -> set[int]:
    """Older Megatron puts its own slice into the list that it then gathers."""
    lines = set(_reporting_lines(text, True))
    for body in (node.body for node in _nodes(text) if isinstance(node, ast.FunctionDef | ast.With)):
        for first, second in itertools.pairwise(body):
            if _OWN_PLACE.match(f"{ast.unparse(first)};{ast.unparse(second)}") if isinstance(first, ast.Assign) else ():
                lines |= _lines([first])
    return lines


@functools.lru_cache(32)
def _derived_names(text: str, by_name: bool) -> set[_Name]:
    functions = [node for node in _nodes(text) if isinstance(node, ast.FunctionDef)]
    flows: list[tuple[set[_Name], list[ast.AST]]] = []
    for node in _nodes(text):
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) or not node.value:
            continue
        scope = next((each for each in reversed(functions) if _spans(each, node.lineno)), None)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            pairs: Any = [(target, node.value)]
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = zip(target.elts, node.value.elts, strict=False)
            for to, value in pairs:
                stored = filter(_is_stored, ast.walk(to))
                names = {(_identifier(n), type(n), scope if isinstance(n, ast.Name) else None) for n in stored}
                flows.append((names, _read_for_numbers(value)))

    def is_source(node: ast.AST) -> bool:
        return _reads_rank(node) or bool(by_name and _RANK.fullmatch(_identifier(node))) or _is_among(node, derived)

    derived: set[_Name] = set()
    while found := {name for names, read in flows if names - derived and any(map(is_source, read)) for name in names}:
        derived |= found
    return derived


def _is_among(node: Any, names: set[_Name]) -> bool:
    return any(
        (name, kind) == (_identifier(node), type(node)) and (scope is None or _spans(scope, node.lineno))
        for name, kind, scope in names
        if name
    )


def _reads_rank(node: ast.AST) -> bool:
    """From a mesh or the environment, which needs no process group."""
    if isinstance(node, ast.Attribute):
        return node.attr == "rank" and bool(_AXIS.fullmatch(_identifier(node.value)))
    return isinstance(node, ast.Constant) and node.value in ("RANK", "LOCAL_RANK")


def _read_for_numbers(node: ast.AST) -> list[ast.AST]:
    """An attribute does not follow from its owner: `x.shape` is the same on all ranks, though `x` is not."""
    inner = () if isinstance(node, ast.Attribute) else ast.iter_child_nodes(node)
    return [node, *itertools.chain(*map(_read_for_numbers, inner))]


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
