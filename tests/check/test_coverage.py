"""`verify` takes every branch that a real run of the recipe takes."""

import itertools
import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import coverage
import pytest

import truemesh
from tests.check.real_runs import RUNS, keys_of, train
from truemesh.kernels.blas import better_blas
from truemesh.run import loop
from truemesh.run.recipe_file import read_recipe
from truemesh.verifier import verify

SOURCE = Path(truemesh.__file__).parent
# What decides a run's numbers once its ranks have started.
MEASURED = [
    *(f"{package}/*" for package in ("layers", "kernels", "parallel", "optim", "checkpoint", "run/tasks", "hf")),
    *(f"spmd/{name}.py" for name in ("collectives", "direct", "routing", "mesh")),
    *(f"run/{name}.py" for name in ("evaluation", "repacking", "dealing", "setup", "job")),
    *(f"data/{name}.py" for name in ("collate", "patches")),
    "engine.py",
    "batch.py",
]


def _covered(folder, work, *arguments):
    measuring = coverage.Coverage(
        folder / str(os.getpid()), branch=True, include=[str(SOURCE / each) for each in MEASURED], config_file=False
    )
    measuring.load()
    better_blas()  # which is looked for only once
    # The progress lines count FLOPs, and change no number.
    quiet = patch.object(loop, "run_steps", partial(loop.run_steps, shown=False))
    with quiet, measuring.collect():
        result = work(*arguments)
    measuring.save()
    return result


def _branches(folder):
    found = set()
    for path in folder.iterdir():
        data = coverage.CoverageData(path)
        data.read()
        found |= {
            (Path(file).relative_to(SOURCE).as_posix(), *arc)
            for file in data.measured_files()
            for arc in data.arcs(file)
        }
    return found


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "dtype"), [*zip(RUNS, itertools.cycle(["float32", "bfloat16"]))])
def test_verify_leaves_out_no_branch_of_a_real_run(tmp_path, monkeypatch, name, dtype):
    keys = keys_of(name, tmp_path / "data", seq_len=800) | {"train.dtype": dtype}
    real, small = tmp_path / "real", tmp_path / "small"
    train(keys, tmp_path / "run", partial(_covered, real))
    monkeypatch.setattr(verify, "run_layout", partial(_covered, small, verify.run_layout))
    verdict = verify.verify(read_recipe(None, keys), seconds=600)
    assert verdict.first_difference is None
    assert not [gap for gap in verdict.not_covered if gap.startswith("code")]
    assert len(taken := _branches(real)) > 1500
    assert sorted(taken - _branches(small)) == []
