"""Where a run goes on from, its folder or its copy at checkpoint.copy_to, and whose that copy is."""

import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from truemesh.checkpoint.copying import OWNER, Claim
from truemesh.checkpoint.index import DamagedCheckpoint, read_object
from truemesh.checkpoint.places import Place, copy_file, place_of
from truemesh.checkpoint.reading import (
    MANIFEST,
    Checkpoint,
    copied_steps,
    newest_checkpoint,
    read_together,
    saved_steps,
)
from truemesh.data.workers import Share, on_every_host
from truemesh.errors import InputError
from truemesh.files import json_digest, set_aside, write_atomically
from truemesh.run.folder import RunFolder
from truemesh.run.recipe import Recipe
from truemesh.spmd import Mesh


def checkpoint_to_resume(run: RunFolder, recipe: Recipe, damaged: Sequence[DamagedCheckpoint]) -> Checkpoint | None:
    """Changes nothing. The ranks check the tensors, and `damaged` is what they have found so far."""
    return newest_checkpoint(run.checkpoints, copies_of(run, recipe), damaged)


def stands_in(checkpoint: Checkpoint, run: RunFolder, recipe: Recipe) -> bool:
    """Whether it takes the place of a damaged one."""
    is_here_too = is_copy(checkpoint, run) and checkpoint.step in saved_steps(run.checkpoints)
    return is_here_too or checkpoint.step < max(steps_anywhere(run, recipe))


def check_stand_in(run: RunFolder, checkpoint: Checkpoint) -> None:
    """Read all of it, on all hosts, before the newer checkpoints and their metrics are given up for it."""
    with read_together(Mesh()):
        if not (share_out := on_every_host.get()):
            checkpoint.reader.check()
            return
        # A host has no other way to answer.
        share_out(partial(_check_share, checkpoint, verdict := run.path / f".damage-{uuid.uuid4().hex}"))
        if verdict.exists():
            cause = verdict.read_text()
            verdict.unlink()
            raise DamagedCheckpoint(checkpoint.folder, cause)


def _check_share(checkpoint: Checkpoint, verdict: Path, share: Share) -> None:
    try:
        checkpoint.reader.check(share.number, share.among)
    except DamagedCheckpoint as fault:
        with suppress(FileExistsError), verdict.open("x") as file:  # one host's cause is enough
            file.write(fault.args[1])


def set_aside_after(run: RunFolder, step: int) -> None:
    """The damaged checkpoints that a run fell back from must not count among those that it keeps."""
    for later, folder in saved_steps(run.checkpoints).items():
        if later > step:
            set_aside(folder, "damaged")


def steps_anywhere(run: RunFolder, recipe: Recipe) -> set[int]:
    return {*saved_steps(run.checkpoints), *(copied_steps(copies) if (copies := copies_of(run, recipe)) else ())}


def is_copy(checkpoint: Checkpoint | None, run: RunFolder) -> bool:
    return checkpoint is not None and checkpoint.folder.parent != run.checkpoints


def claim_copy(run: RunFolder, recipe: Recipe, done: int, fetches_logs: bool) -> Claim | None:
    """For a run that goes on after step `done`. An earlier start of it that is still alive then stops copying."""
    if not (copies := copies_of(run, recipe)):
        return None
    place, steps = copies.parent, copied_steps(copies)
    name = _owner_of(place if steps else run.path).get("run") or uuid.uuid4().hex
    owner = json.dumps({"run": name, "start": uuid.uuid4().hex, **_marks(run, recipe)})
    write_atomically(run.path / OWNER, owner)
    copy_file(run.path / OWNER, place / OWNER)
    for log in run.logs if fetches_logs else ():
        if (place / log.name).exists():
            copy_file(place / log.name, log)
    for damaged in (folder for step, folder in steps.items() if step > done):
        (damaged / MANIFEST).unlink()  # it then counts as unfinished
    return Claim(place, owner.encode(), frozenset(step for step in steps if step <= done))


def copies_of(run: RunFolder, recipe: Recipe) -> Place | None:
    """Where its checkpoints are copied to. Refuses the copy of another run."""
    if not recipe.checkpoint.copy_to:
        return None
    place = place_of(recipe.checkpoint.copy_to)
    if isinstance(place, Path) and (place := place.resolve()) == run.path.resolve():
        raise InputError("checkpoint.copy_to is the run's own folder. Name another.")
    theirs, copies = _owner_of(place), place / run.checkpoints.name
    is_alike = any(theirs.get(key) == own for key, own in _marks(run, recipe).items())
    if theirs and theirs.get("run") == _owner_of(run.path).get("run"):
        is_free = True
    elif copied_steps(copies):  # a new folder takes the run up, if the model and the data then turn out the same too
        is_free = is_alike and not saved_steps(run.checkpoints)
    else:
        is_free = is_alike or not any((place / name).exists() for name in (OWNER, run.recipe.name, run.metrics.name))
    if not is_free:
        raise InputError(
            f"{place} holds another run than {run.path}. Choose another checkpoint.copy_to. To go on from a copy, "
            "start with an empty --out, and either the --out or the [optim] that the run had."
        )
    return copies


def _marks(run: RunFolder, recipe: Recipe) -> dict[str, str]:
    """The runs of a sweep share neither."""
    return {"out": str(run.path.resolve()), "optim": json_digest(recipe.optim.model_dump(exclude={"warmup"}))}


def _owner_of(folder: Place) -> dict[str, str]:
    with suppress(DamagedCheckpoint):
        return read_object(folder, OWNER)
    return {}
