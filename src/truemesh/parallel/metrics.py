"""From what layers report to a step's auxiliary losses and metrics.

Reports are among a unit's results. So a compiled graph has no side effect, and a recomputation's are dropped.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truemesh.batch import Batch, Reports
from truemesh.errors import InputError
from truemesh.layers.model import AUX_TERM, Model, Named
from truemesh.layers.reporting import Metric, MtpLoss
from truemesh.layers.router import AUX_LOSS, Router
from truemesh.parallel.exact import exact_sums
from truemesh.spmd import I, Mesh, P, redistribute
from truemesh.spmd.collectives import overall_maximum


def has_reports(unit: nn.Module) -> bool:
    return any(isinstance(layer, Metric | MtpLoss | Router) for layer in unit.modules())


def returning_reports(forward: Callable[..., Any]) -> Callable[..., tuple[Any, Reports]]:
    def with_reports(x: Any, batch: Batch, *named: Tensor) -> tuple[Any, Reports]:
        reports = Reports({}, {}, {})
        return forward(x, batch._replace(reports=reports), *named), reports

    return with_reports


class Metrics:
    """Made from the whole model, so that every pipeline stage knows all the names."""

    def __init__(self, model: Model, mesh: Mesh, is_exact: bool = False) -> None:
        self.mesh, self.routers, self.is_exact = mesh, model.routers, is_exact
        declared = [layer for layer in model.modules() if isinstance(layer, Metric)]
        # How many layers each mean is over.
        self.means = Counter(layer.name for layer in declared if layer.reduce == "mean")
        self.means.update(AUX_LOSS for _ in self.routers)
        self.maxima = list(dict.fromkeys(layer.name for layer in declared if layer.reduce == "max"))
        if both := self.means.keys() & self.maxima:
            raise InputError(f"The metric {min(both)} is both a mean and a maximum. Give each a name of its own.")
        self.mtp = next((layer for layer in model.modules() if isinstance(layer, MtpLoss)), None)
        _number_routers(model)
        # What the auxiliary losses of the micro-batches now running are means over.
        self.divisors: dict[str, Tensor] = {}
        self.of_forward: list[tuple[dict[str, Router], Reports]] = []
        # This rank's so far in the step, by name. A router's counts are under the router.
        # If it `is_exact`, a sum is kept as its terms.
        self.totals: dict[str | Router, Tensor] = {}

    def divide_by(self, tokens: Tensor, rows: Tensor, targets_ahead: Sequence[Tensor]) -> None:
        """Counts over all ranks and micro-batches. A depth of multi-token prediction may have no target."""
        of_depths = zip(self.mtp.counts if self.mtp else (), targets_ahead, strict=True)
        self.divisors = {"tokens": tokens, "rows": rows} | {name: count.clamp(min=1) for name, count in of_depths}

    def taking_reports(self, forward: Callable[..., tuple[Any, Reports]], unit: nn.Module) -> Callable[..., Any]:
        routers = {layer.counts_key: layer for layer in unit.modules() if isinstance(layer, Router)}

        def without_reports(*args: Any) -> Any:
            y, reports = forward(*args)
            self.of_forward.append((routers, Reports(reports.sums, reports.maxima, {})))
            terms = [term / self.divisors[over] for over, term in reports.losses.items() if term.requires_grad]
            if not terms:
                return y
            # Among the unit's results, so that FSDP2 gathers its weights for the term's backward too.
            x, named = y if isinstance(y, Named) else (y, {})
            return Named(x, {**named, AUX_TERM: sum(terms[1:], terms[0])})

        return without_reports

    def count_forward(self) -> None:
        """Add the last forward's reports to the step's."""
        for routers, reports in self.of_forward:
            for combine, values in ((torch.add, reports.sums), (torch.maximum, reports.maxima)):
                for name, value in values.items():
                    key, value = routers.get(name, name), value.double()
                    if self.is_exact and combine is torch.add and name not in routers:  # counts are exact anyway
                        self.totals[key] = torch.cat([self.totals.get(key, value.new_empty(0)), value.flatten()])
                    else:
                        self.totals[key] = combine(self.totals[key], value) if key in self.totals else value
        self.of_forward.clear()

    def finish_step(self, tokens: Tensor, rows: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Over all ranks: the metrics, and how many tokens each router gave each expert."""
        totals, self.totals, mesh = self.totals, {}, self.mesh
        names = [*self.means, *(self.mtp.losses + self.mtp.counts if self.mtp else ())]
        summed: dict[Any, Tensor] = {}
        if self.is_exact and names:
            nothing = torch.zeros(0, dtype=torch.float64, device=mesh.device)
            sums = exact_sums([totals.get(name, nothing) for name in names], (mesh.dp_cp, mesh.pp))
            summed, names = dict(zip(names, sums.split(1), strict=True)), []
        sizes: dict[Any, int] = dict.fromkeys(names, 1) | {router: router.experts for router in self.routers}
        metrics = {}
        if sizes:
            joined = self._joined(totals, sizes, absent=0)
            for axis in (mesh.tp, mesh.dp_cp, mesh.pp):
                joined = redistribute(joined, axis, P, I)
            summed |= dict(zip(sizes, joined.split(list(sizes.values())), strict=True))
        for name, layers in self.means.items():
            metrics[name] = summed[name][0] / (layers * (rows if name == AUX_LOSS else tokens))
        if self.mtp:
            metrics["mtp_loss"] = self.mtp.mean(summed)
        if not any(router.aux_weight for router in self.routers):
            metrics.pop(AUX_LOSS, None)
        if self.maxima:
            joined = self._joined(totals, dict.fromkeys(self.maxima, 1), absent=-torch.inf)
            for axis in (mesh.tp, mesh.dp_cp, mesh.pp):
                joined = overall_maximum(joined, axis)
            metrics |= zip(self.maxima, joined.unbind(), strict=True)
        return metrics, [summed[router] for router in self.routers]

    def _joined(self, totals: dict[Any, Tensor], sizes: dict[Any, int], absent: float) -> Tensor:
        """What is absent is another pipeline stage's."""
        options: Any = {"dtype": torch.float64, "device": self.mesh.device}
        return torch.cat(
            [
                totals[key].reshape(n) if key in totals else torch.full([n], absent, **options)
                for key, n in sizes.items()
            ]
        )


def _number_routers(model: Model) -> None:
    """Within each unit, so that equal blocks can share a graph. Through the model, if units share a router."""
    groups = [[layer for layer in unit.modules() if isinstance(layer, Router)] for unit in model.units.values()]
    for routers in groups if sum(map(len, groups)) == len(model.routers) else [model.routers]:
        for number, router in enumerate(routers):
            router.counts_key = f"counts of router {number}"
