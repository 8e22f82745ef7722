"""A reproducible run on the layout and on one device, with its real dropout. They must end with the same bits."""

from dataclasses import replace

import torch

from truemesh.run.folder import RunFolder, read_lines
from truemesh.run.loop import run_steps
from truemesh.run.recipe import MeshTable
from truemesh.verifier import thresholds
from truemesh.verifier.comparison import numbers_in
from truemesh.verifier.exports import whole_state
from truemesh.verifier.random_weights import drawing_rough
from truemesh.verifier.runs import in_folder
from truemesh.verifier.trials import Trial


def run_unwatched(trial: Trial, is_alone: bool = False) -> None:
    """On each rank, or on one device. The thresholds bear on the bits, so both have the same."""
    job = in_folder(trial.job, trial, "reference" if is_alone else "layout")
    if is_alone:
        job = replace(job, settings=job.settings.model_copy(update={"mesh": MeshTable()}))
    mesh = job.connect()
    with thresholds.using(trial.shared_thresholds, thresholds.SOME), drawing_rough(False, True):
        run_steps(job, job.build_engine(mesh), trial.steps, shown=False)
    mesh.disconnect()


def fault_in_bits(trial: Trial) -> str | None:
    """Once both have run."""
    own, alone = (_left_by(trial, folder) for folder in ("layout", "reference"))
    for name in own | alone:
        if not (name in own and name in alone and torch.equal(own[name], alone[name])):
            return f"train.reproducible is on, and one device has other bits of {name.strip()}."
    return None


def _left_by(trial: Trial, folder: str) -> dict[str, torch.Tensor]:
    run = RunFolder(trial.folder / folder)
    lines = {"metrics": read_lines(run.metrics), "validation": read_lines(run.validation)}
    pieces = numbers_in(lines, "") | whole_state(trial.last_checkpoint(folder))
    return {name: piece.values for name, piece in pieces.items()}
