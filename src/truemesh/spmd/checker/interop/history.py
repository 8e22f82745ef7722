"""Where tensors came from, for the rules that span several ops. A record lapses when its tensor is written."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from truemesh.spmd.checker.interop.notes import KEEP_ORDER, Op
from truemesh.spmd.checker.tensor_type import Type


class Cut(NamedTuple):
    """A tensor that was cut into equal parts, one of which may go to each rank."""

    whole: list[Type]
    dim: int
    parts: int


class History:
    def __init__(self) -> None:
        self._writes: Counter[int] = Counter()
        # With the tensor, so that its id stays its own.
        self._records: dict[tuple[str, int, int], tuple[Tensor, Any]] = {}

    def wrote(self, tensor: Tensor) -> None:
        self._writes[id(tensor.untyped_storage())] += 1

    def record(self, op: Op, outputs: Sequence[Tensor]) -> None:
        x = op["self"]
        if op.name == "arange" and not op["start"] and op["step"] in (None, 1):
            self._set("counts", outputs[0], True)
        elif op.name in KEEP_ORDER and outputs:
            if (
                outputs[0].dtype.itemsize >= min(4, x.dtype.itemsize)
                and outputs[0].is_floating_point() == x.is_floating_point()
            ):
                self._set("values", outputs[0], self.values_of(x))
                self._set("counts", outputs[0], self._get("counts", x))
            if outputs[0].shape == x.shape:
                for kind in ("part", "stack"):
                    self._set(kind, outputs[0], self._get(kind, x))
        elif op.name in ("split", "split_with_sizes") and len(set(op.call.shapes)) == 1 and not op.note(x):
            cut = Cut(op.plain(x), op["dim"] % x.ndim, len(outputs))
            for index, part in enumerate(outputs):
                self._set("part", part, (cut, index))
        elif op.name == "slice" and op["step"] == 1 and isinstance(op["start"], int) and not op.note(x):
            dim = op["dim"] % x.ndim
            length, start = op.shape[dim], op["start"] % max(1, x.shape[dim])
            if length and not start % length and not x.shape[dim] % length:
                kind = f"cut of {dim} into {length}"
                self._set(kind, x, self._get(kind, x) or Cut(op.plain(x), dim, x.shape[dim] // length))
                self._set("part", outputs[0], (self._get(kind, x), start // length))
        elif op.name in ("cat", "stack") and op["dim"] == 0:
            self._set("stack", outputs[0], self.cut_into(op["tensors"]))

    def values_of(self, tensor: Tensor) -> object:
        """Equal for tensors that hold the same values in the same order."""
        if self._get("values", tensor) is None:
            self._set("values", tensor, object())
        return self._get("values", tensor)

    def counts_from_zero(self, tensor: Tensor) -> bool:
        return bool(self._get("counts", tensor))

    def cut_into(self, tensors: Sequence[Tensor]) -> Cut | None:
        """If these are all the parts of one tensor, in order."""
        parts = [self._get("part", tensor) or (None, 0) for tensor in tensors]
        cut = parts[0][0]
        in_order = all(each is cut and index == at for at, (each, index) in enumerate(parts))
        return cut if cut and in_order and cut.parts == len(parts) else None

    def cut_stacked_in(self, tensor: Tensor) -> Cut | None:
        return self._get("stack", tensor)

    def _key(self, kind: str, tensor: Tensor) -> tuple[str, int, int]:
        return kind, id(tensor), self._writes[id(tensor.untyped_storage())]

    def _get(self, kind: str, tensor: Tensor) -> Any:
        return self._records.get(self._key(kind, tensor), (None, None))[1]

    def _set(self, kind: str, tensor: Tensor, value: Any) -> None:
        if value is not None:
            self._records[self._key(kind, tensor)] = tensor, value
