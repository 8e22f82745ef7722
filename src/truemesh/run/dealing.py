"""Sharing out any number of rows between the data ranks, as micro-batches that the mesh can run."""

import itertools
import math
from typing import TypeVar

import numpy as np

from truemesh.batch import Picking
from truemesh.data.packing import even_rows
from truemesh.run.settings import Settings
from truemesh.spmd import Mesh

T = TypeVar("T")

# A micro-batch is at least so many tokens long.
SHORTEST = 16
# Of a row's length. A GPU's libraries plan anew for each shape.
LENGTH_MULTIPLE = 64
# Longer rows would cost a CPU memory, and gain it no speed.
_CPU_ROW = 768


def has_steady_shapes(settings: Settings) -> bool:
    """Each new shape costs a compilation, or a new schedule. A reproducible run has a pipeline's on every mesh."""
    return settings.train.compile != "none" or settings.mesh.pp > 1 or settings.train.reproducible


def picks_freely(settings: Settings) -> bool:
    """Whether each micro-batch may have picks or not, whatever the others have. A compiled graph is for one of the two.

    And adapters are read in another order with picks, so ranks that gather them at each use must all do alike.
    """
    train, mesh = settings.train, settings.mesh
    gathers_each_use = train.weights == "graph" and not train.hold_weights and mesh.ranks > mesh.tp * mesh.pp
    return train.compile == "none" and not (settings.lora.rank and (gathers_each_use or train.reproducible))


def picking_of_any_rows(settings: Settings) -> Picking:
    """Later rows may have few targets."""
    return "if few" if picks_freely(settings) else "always"


def row_room(settings: Settings) -> int:
    """The tokens that a row is filled to, unless an example has more."""
    return min(settings.data.seq_len, _CPU_ROW) if settings.train.device == "cpu" else settings.data.seq_len


def rows_of_examples(lengths: np.ndarray, settings: Settings, mesh: Mesh) -> np.ndarray:
    """The row of each. The experts' balancing loss sees the rows, so with it they are the same on every mesh."""
    wanted = mesh.dp.size * (settings.train.micro_batch * mesh.pp.size if has_steady_shapes(settings) else 1)
    return even_rows(lengths, row_room(settings), 1 if settings.moe.aux_loss or settings.train.reproducible else wanted)


def fewest_micro_batches(rows: int, size: int, settings: Settings) -> int:
    """That hold so many of a rank's rows, and that the pipeline's schedule can run."""
    return next(count for count in itertools.count(math.ceil(rows / size)) if settings.mesh.takes(count))


def in_turns(rows: list[list[T]], settings: Settings, mesh: Mesh) -> list[list[list[T]]]:
    """This rank's of a reproducible run's micro-batches, which no mesh changes. The data ranks take them in turn."""
    size = max(1, min(settings.train.micro_batch, len(rows)))
    count = settings.mesh.turns_for(math.ceil(len(rows) / size)) * mesh.dp.size
    filled = rows + [[]] * (count * size - len(rows))
    return [filled[number * size :][:size] for number in range(mesh.dp.rank, count, mesh.dp.size)]


def padded_length(longest: int, settings: Settings) -> int:
    """Of all the rows of a reproducible step that is not compiled. A pipeline needs them to have one length."""
    length = max(SHORTEST, longest + -longest % LENGTH_MULTIPLE)
    return min(length, settings.data.seq_len) if longest <= settings.data.seq_len else length


def dealt(row_of: np.ndarray, lengths: np.ndarray, settings: Settings, mesh: Mesh) -> tuple[list[list[list[int]]], int]:
    """For each of this rank's micro-batches, the numbers of the pieces in each of its rows. Also the rows' length."""
    rows: list[list[int]] = [[] for _ in range(row_of.max(initial=0) + 1)]
    for number, row in enumerate(row_of.tolist()):
        rows[row].append(number)
    own_rows, size = math.ceil(len(rows) / mesh.dp.size), settings.train.micro_batch
    longest = int(np.bincount(row_of, lengths, minlength=1).max())
    length, own = max(SHORTEST, longest), rows[mesh.dp.rank :: mesh.dp.size]
    if is_steady := has_steady_shapes(settings):
        length = 1 << (length - 1).bit_length()
    else:
        size = math.ceil(own_rows / math.ceil(own_rows / size))
    count = fewest_micro_batches(own_rows, size, settings)
    own += [[]] * ((count * size if is_steady else own_rows) - len(own))
    if longest <= settings.data.seq_len:
        length = min(length, settings.data.seq_len)
    if settings.train.reproducible:
        is_compiled = settings.train.compile != "none"
        return in_turns(rows, settings, mesh), length if is_compiled else padded_length(longest, settings)
    return [own[at : at + size] for at in range(0, len(own), size)], length
