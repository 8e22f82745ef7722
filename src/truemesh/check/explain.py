"""A check's result, for people."""

from rich.filesize import decimal

from truemesh.check.step_types import Report
from truemesh.check.traffic import mesh_key
from truemesh.console import table


def summary(report: Report) -> str:
    if report.errors:
        ending = "The layout is wrong." if report.verdict == "bug" else "The step could not be checked."
        return "\n".join([*report.errors, ending])
    sent = ", ".join(f"{decimal(size)} over {axis}" for axis, size in report.bytes.items() if size)
    if not sent:
        return "The step is well typed, and sends nothing."
    return f"The step is well typed on {report.ranks:,} ranks. In a step, a rank sends {sent}."


def explanation(report: Report) -> str:
    if report.trace is None:
        return ""
    modules = []
    for name, (takes, *returns) in report.trace.modules.items():
        more = len(report.trace.repeats.get(name, ()))
        modules.append([f"{name} (and {more} like it)" if more else name, takes, *(returns or [""])])
    sent = [
        [each.kind, mesh_key(each.axis, report.trace.mesh), f"{each.times:,}", decimal(round(each.sent)), each.where]
        for each in report.transfers
    ]
    tables = [table(["Module", "Takes (whole shape)", "Returns"], modules)]
    stages = [[str(index), ", ".join(_ends(names))] for index, names in enumerate(report.trace.stages)]
    tables += [table(["Stage", "Units"], stages)] if len(stages) > 1 else []
    tables += [table(["Collective", "Axis", "Times a step", "A rank sends", "Where"], sent)] if sent else []
    return "".join(f"{each}\n\n" for each in tables)


def _ends(names: list[str]) -> list[str]:
    return [names[0], f"{len(names) - 2} more", names[-1]] if len(names) > 3 else names
