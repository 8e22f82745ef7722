"""The sizes at which the code takes another path, scaled down to a miniature's."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

from truemesh.kernels.tiles import plan_tiles


class Scaled(NamedTuple):
    # Some of a miniature's tensors, documents or files are past the first, and nearly all are past the second.
    some: int
    most: int


_OF_TOKENS = {
    "kernels.tiles._BLOCK": Scaled(7, 5),
    "kernels.tiles._FEW_KEYS": Scaled(14, 0),
    "kernels.tiles._SMALL_BLOCK": Scaled(4, 4),
    "kernels.delta_chunks._LONGEST_CHUNK": Scaled(16, 8),
    "kernels.mamba_chunks._LONGEST_CHUNK": Scaled(16, 8),
    "layers.head._CPU_CHUNK": Scaled(20, 7),
    "layers.cache._FIRST_ROOM": Scaled(4, 1),
}
_OF_TENSORS = {
    "spmd.direct._SMALLEST_BYTES": Scaled(1 << 12, 1),
    "kernels.blas._SMALLEST": Scaled(1 << 16, 1),
    "kernels.four_bit._CPU_CHUNK": Scaled(1 << 9, 1 << 8),
    "parallel.graph._SMALL_SHARD": Scaled(1 << 8, 0),
    "parallel.ordered._CPU_BUCKET": Scaled(1 << 12, 1 << 9),
    "parallel.exact._CPU_SLAB": Scaled(1 << 11, 1 << 9),
    "parallel.packed._SLAB_ELEMENTS": Scaled(1 << 10, 1 << 9),
    "optim.dealing.ROUND_ELEMENTS": Scaled(1 << 12, 1 << 9),
    "hf.pretrained._SLAB_ELEMENTS": Scaled(1 << 8, 1 << 8),
    "checkpoint.pieces._FILE_BYTES": Scaled(1 << 17, 1 << 16),
    "checkpoint.pieces._BLOCK_BYTES": Scaled(1 << 12, 1 << 10),
    "checkpoint.pieces._READ_BYTES": Scaled(1 << 14, 1 << 10),
    "checkpoint.reading._HASHED_BYTES": Scaled(1 << 12, 1 << 8),
    "checkpoint.pieces.SLAB_ELEMENTS": Scaled(1 << 12, 1 << 12),
    "checkpoint.saving.SLAB_ELEMENTS": Scaled(1 << 10, 1 << 10),
    "run.evaluation._MICRO_BATCHES_BETWEEN_POLLS": Scaled(2, 1),
    "sampling.sampler._MOST_LOGITS": Scaled(1 << 9, 1),
    "sampling.setting._CPU_STRETCH": Scaled(3, 2),
    "sampling.setting._WORTH_A_COPY": Scaled(8, 1),
    "sampling.waves.MOST_SEQUENCES": Scaled(16, 8),
}

# The values that take the place of truemesh's own, by their names.
Thresholds = Mapping[str, object]
TRUE: Thresholds = {}
SOME: Thresholds = {name: scaled.some for name, scaled in (_OF_TOKENS | _OF_TENSORS).items()}
MOST: Thresholds = {name: scaled.most for name, scaled in (_OF_TOKENS | _OF_TENSORS).items()}
OF_LONGER_ROWS: Thresholds = {**SOME, **{name: 8 * each.some for name, each in _OF_TOKENS.items() if "kernels" in name}}
# For the run on one device: it takes long rows in one piece.
NONE: Thresholds = dict.fromkeys(
    ["kernels.tiles._BLOCK", "kernels.tiles._SMALL_BLOCK", "layers.head._CPU_CHUNK"], 1 << 20
)
# For a layout whose result does not depend on which documents share a row.
OF_PACKING: Thresholds = {"run.dealing._CPU_ROW": 12}
# Made-up answers are short, and would otherwise always be picked out of their rows.
WITHOUT_PICKS: Thresholds = {"batch.FEW_TARGETS": 0}
# A row fits in a chunk, and a micro-batch does not.
OF_SEVERAL_ROWS: Thresholds = {"layers.head._CPU_CHUNK": 28}
# For the files, which are opened once for both runs.
OF_FILES: Thresholds = {"hf.tensors._SLAB_ROWS": 16}
# For made-up rows, which are far below the true ones.
OF_TOKENISING: Thresholds = {"data.tokenising._CHUNK_BYTES": 1 << 10, "data.documents._GROUP_SIZE": 1 << 6}
# These bear on the result, so both runs of a miniature have them.
OF_BOTH: Thresholds = {"parallel.initialise._BLOCK": (7, 9), "run.skipping._FEWEST_STEPS": 2}


@contextmanager
def using(*thresholds: Thresholds) -> Iterator[None]:
    with ExitStack() as stack:
        plan_tiles.cache_clear()
        stack.callback(plan_tiles.cache_clear)
        for name, value in (item for each in thresholds for item in each.items()):
            stack.enter_context(patch(f"truemesh.{name}", value))
        yield
