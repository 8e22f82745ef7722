"""The checker's refusals, and how they read."""

import re
from collections.abc import Mapping

from truemesh.spmd.checker.dims import TAG
from truemesh.spmd.checker.sites import Site
from truemesh.spmd.checker.tensor_type import Type
from truemesh.spmd.mesh import axis_of

_RAGGED_FIX = (
    "Rows from dispatch lie in their route's order. Treat each by itself, pair it only with rows of the same route, "
    "and turn them back into tokens with combine(rows, route)."
)


class ShardingError(Exception):
    """The ranks together do not compute what one device would."""


class MissingRule(ShardingError):
    """The checker cannot type this code. That says nothing of whether the code is right."""


class Refusal(Exception):
    """What a rule raises. The checker adds the place and the operands."""

    def __init__(self, problem: str, fix: str, missing_rule: bool = False) -> None:
        super().__init__(problem)
        self.problem, self.fix, self.missing_rule = problem, fix, missing_rule


def no_rule(what: str) -> Refusal:
    fix = "Give the op a rule with truemesh.spmd.register_signature or register_rule, or write it with other ops."
    return Refusal(f"has no sharding rule{what}. This is a limit of the checker, not a bug found", fix, True)


def pending_sum_fix(atom: str, backward: bool) -> str:
    if backward:
        return (
            f"Where the sum became pending, a value that is I on {atom} feeds work that differs between the ranks. "
            f"Make it R first, with redistribute(x, mesh.{atom}, I, R) or by gathering to R. "
            "If it is a parameter, declare it R."
        )
    return f"Take the sum first: redistribute(x, mesh.{atom}, P, I), or to S(dim) to keep a slice."


def report(
    subject: str, refusal: Refusal, site: Site, operands: Mapping[str, Type], sizes: Mapping[str, int]
) -> ShardingError:
    lines = [f"{subject} {refusal.problem}", *locate(site)]
    for name, operand in operands.items():
        lines.append(f"  {name}: {operand.describe(sizes)}")
        if operand.partial and operand.origin and operand.origin != site:
            source = operand.origin.frames[0].source if operand.origin.frames else ""
            lines.append(f"    its sum became pending at {operand.origin}: {source}")
    fix = re.sub(r"(?<=mesh\.)[\w/]+", lambda atom: axis_of(atom[0]), refusal.fix)
    lines.append(f"  fix: {_RAGGED_FIX if f'mesh.{TAG}' in fix else fix}")
    return (MissingRule if refusal.missing_rule else ShardingError)("\n".join(lines))


def locate(site: Site) -> list[str]:
    lines = []
    for index, frame in enumerate(site.frames):
        lines += [f"  {'from' if index else '  at'} {frame}", f"       | {frame.source}"]
    if site.module or site.stage != "step":
        lines.append(f"  in the {site.stage}" + (f" of {site.module}" if site.module else ""))
    return lines
