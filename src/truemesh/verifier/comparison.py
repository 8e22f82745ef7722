"""Each stage of a step, written down (on one device) or compared with that (on a layout)."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from truemesh.batch import PADDING_DOCUMENT, Batch
from truemesh.kernels.places import DOCUMENT_STRIDE
from truemesh.layers.context import whole_rows
from truemesh.parallel.ranks import gather_objects
from truemesh.parallel.shard import Piece
from truemesh.spmd import Mesh

# In the order in which one causes the next.
STAGES = (
    "initial weights",
    "state after resuming",
    "rows",
    "loss",
    "gradient",
    "gradient norm",
    "spike",
    "buffer",
    "updated weights",
    "moments",
    "logged lines",
    "final state",
    "checkpoint, read on another mesh",
    "export",
    "start of a later run",
    "exported adapter",
)
# No rounding leaves so many values all at zero.
_SHORTEST_ROW = 8


class Tolerance(NamedTuple):
    # Of the difference's size, as a share of the tensor's.
    limit: float
    # A tensor that is zero in theory holds only rounding noise, so it is measured against at least this share of the
    # largest size of its kind.
    floor: float
    # A size is the largest value, or the root mean square, in which a few unlucky roundings count for little.
    is_of_mean: bool = False

    def size_of(self, values: torch.Tensor) -> float:
        if not values.numel():
            return 0.0
        return float(values.square().mean().sqrt() if self.is_of_mean else values.abs().max())


TOLERANCES = {"float64": Tolerance(1e-9, 1e-3), "float32": Tolerance(1e-3, 1e-2), "bfloat16": Tolerance(0.2, 0.1, True)}


class Finding(NamedTuple):
    step: int
    stage: str
    name: str
    error: float
    rank: int

    def __str__(self) -> str:
        what = self.stage if self.name == self.stage else f"{self.stage} ({self.name})"
        amount = f"by {self.error:.1e} of its size" if math.isfinite(self.error) else "entirely"
        return f"the {what}: it differs {amount}"


@dataclass
class Comparison:
    """Files carry the single device's tensors, so no rank of the layout holds more than its own pieces."""

    folder: Path
    is_reference: bool
    rank: int
    tolerance: Tolerance
    max_error: float = 0.0
    wrong: list[Finding] = field(default_factory=list)
    _seen: list[Finding] = field(default_factory=list)
    # What one device had. A pipeline rank has only part of that, and some rank must have each.
    _expected: set[tuple[int, str, str]] = field(default_factory=set)

    def see(self, step: int, stage: str, pieces: Mapping[str, Piece], like: str = "") -> None:
        """`like` is the stage that one device had them in, if that is another."""
        path = self._path(step, like or stage)
        if self.is_reference:
            self._write(pieces, path)
            return
        file = safe_open(path, framework="pt")
        stored, scales = set(file.keys()), file.metadata()
        self._expected |= {(step, stage, name) for name in stored}
        for name, piece in pieces.items():
            error = math.inf
            if name in stored:
                error = _difference(piece, file, name, self.tolerance) / float(scales[f"scale/{name}"])
            self._seen.append(Finding(step, stage, name, error, self.rank))

    def take_over(self, step: int, stage: str, pieces: Mapping[str, Piece]) -> None:
        """Give the pieces the values that one device had, so that rounding does not grow from step to step."""
        file = safe_open(self._path(step, stage), framework="pt")
        for name, piece in pieces.items():
            if piece.values.numel():
                piece.values.copy_(file.get_slice(name)[piece.box] if piece.values.ndim else file.get_tensor(name))

    def has_parted(self) -> bool:
        """Takes in what all ranks have seen since the last call. Every rank calls this."""
        seen, expected = zip(*gather_objects((self._seen, self._expected)), strict=True)
        findings = [*itertools.chain(*seen)]
        missing = set().union(*expected) - {finding[:3] for finding in findings}
        findings += [Finding(step, stage, name, math.inf, 0) for step, stage, name in sorted(missing)]
        self._seen, self._expected = [], set()
        self.max_error = max([self.max_error, *(finding.error for finding in findings)])
        self.wrong += [finding for finding in findings if finding.error > self.tolerance.limit]
        return bool(self.wrong)

    def _path(self, step: int, stage: str) -> Path:
        return self.folder / f"{step}-{STAGES.index(stage)}.safetensors"

    def _write(self, pieces: Mapping[str, Piece], path: Path) -> None:
        tensors = {
            name: piece.values.detach().to("cpu", torch.float64, copy=True).contiguous()
            for name, piece in pieces.items()
        }
        peaks = {name: self.tolerance.size_of(t) for name, t in tensors.items()}
        of_kinds: dict[str, float] = {}
        for name, peak in peaks.items():
            of_kinds[_kind(name)] = max(peak, of_kinds.get(_kind(name), 0))
        floors = {name: self.tolerance.floor * of_kinds[_kind(name)] for name in peaks}
        scales = {f"scale/{name}": repr(max(peak, floors[name]) or 1.0) for name, peak in peaks.items()}
        save_file(tensors, path, {"format": "pt"} | scales)


def _kind(name: str) -> str:
    """Counts would hide all else. A state's names start with their kind."""
    return "count" if name.endswith("tokens") else name.rpartition("/")[0].partition("/")[0]


def _difference(piece: Piece, file: Any, name: str, tolerance: Tolerance) -> float:
    values = piece.values
    if not values.numel():  # this rank holds none of it
        return 0.0
    expected = file.get_slice(name)[piece.box] if values.ndim else file.get_tensor(name)
    if values.shape != expected.shape or list(piece.shape) != file.get_slice(name).get_shape():
        return math.inf
    size = tolerance.size_of(difference := values.detach().cpu().double() - expected)
    if tolerance.is_of_mean and values.ndim > 1 and values.shape[-1] >= _SHORTEST_ROW:
        # A row that is lost whole would drown in the mean.
        size = max(size, tolerance.size_of(difference[~values.cpu().any(-1)]) / tolerance.limit)
    return math.inf if math.isnan(size) else size


def documents(batches: Sequence[Batch], mesh: Mesh) -> dict[str, Piece]:
    """Those of all data ranks, in an order that does not depend on where each ran."""
    own = []
    for batch in batches:
        fields = {name: whole_rows(each, mesh.cp).cpu().flatten(0, 1) for name, each in batch.by_token().items()}
        if "coordinates" not in fields:  # they are the positions, where no document of the step has an image
            fields["coordinates"] = fields["positions"].unsqueeze(1).expand(-1, 3)
        numbers = fields["places"] // DOCUMENT_STRIDE
        fields["places"] = fields["places"] % DOCUMENT_STRIDE
        rows = torch.arange(len(numbers)) * len(batch.tokens) // len(numbers)
        lengths = (rows * DOCUMENT_STRIDE + numbers).unique_consecutive(return_counts=True)[1].tolist()
        for at in torch.arange(len(numbers)).split(lengths):
            if numbers[at[0]] != PADDING_DOCUMENT:
                own.append({name: each[at].tolist() for name, each in fields.items()})
    place = mesh.pp.rank, mesh.cp.rank, mesh.tp.rank
    found = [each for at, part in gather_objects((place, own)) if at == place for each in part]
    found.sort(key=lambda document: [*document.values()])
    return {name: Piece.whole(torch.tensor([x for each in found for x in each[name]])) for name in fields}


def numbers_in(value: Any, name: str) -> dict[str, Piece]:
    """Of a run's logged lines, each by its path."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {path: piece for key, each in items for path, piece in numbers_in(each, f"{name} {key}").items()}
    is_compared = isinstance(value, int | float) and not name.endswith("seconds")
    return {name: Piece.whole(torch.tensor(value, dtype=torch.float64))} if is_compared else {}
