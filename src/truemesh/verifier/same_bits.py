"""A reproducible run on the layout and on one device, with its real dropout. They must end with the same bits."""

from dataclasses import replace

import torch

from truemesh.launch.ranks import Rank
from truemesh.run.folder import RunFolder, read_lines
from truemesh.run.job import Job
from truemesh.run.loop import run_steps
from truemesh.spmd import Mesh
from truemesh.verifier import thresholds
from truemesh.verifier.comparison import numbers_in
from truemesh.verifier.exports import whole_state
from truemesh.verifier.random_weights import drawing_rough
from truemesh.verifier.runs import Outcome, in_folder
from truemesh.verifier.trials import Trial


def run_alone(trial: Trial) -> None:
    job = in_folder(trial.job, trial, "reference")
    _run(replace(job, settings=job.settings.on_one_device()), trial)


def run_for_bits(trial: Trial, _: Rank) -> Outcome | None:
    """On each rank, once one device has run. The first rank has the outcome."""
    if _run(in_folder(trial.job, trial, "layout"), trial).rank:
        return None
    own, alone = (_left_by(trial, folder) for folder in ("layout", "reference"))
    other = [name for name in own | alone if not (name in own and name in alone and own[name].equal(alone[name]))]
    faults = [f"train.reproducible is on, and one device has other bits of {name.strip()}." for name in other[:1]]
    return Outcome(0.0, [], faults, [])


def _run(job: Job, trial: Trial) -> Mesh:
    """The thresholds bear on the bits, so both sides have the same."""
    mesh = job.connect()
    with thresholds.using(trial.shared_thresholds, thresholds.SOME), drawing_rough(False, True):
        run_steps(job, job.build_engine(mesh), trial.steps, shown=False)
    mesh.disconnect()
    return mesh


def _left_by(trial: Trial, folder: str) -> dict[str, torch.Tensor]:
    run = RunFolder(trial.folder / folder)
    lines = {"metrics": read_lines(run.metrics), "validation": read_lines(run.validation)}
    pieces = numbers_in(lines, "") | whole_state(trial.last_checkpoint(folder))
    return {name: piece.values for name, piece in pieces.items()}
