"""Running one recipe on many layouts through the real loop, and comparing every bit. A launch serves many runs."""

import hashlib
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

from tests.fixtures import mesh_keys, metrics
from tests.tracing import _assemble, _buffers
from truemesh.launch.local import launch
from truemesh.parallel import ordered
from truemesh.run.folder import read_lines
from truemesh.run.job import prepare_training
from truemesh.run.loop import run_steps
from truemesh.run.recipe_file import read_recipe

# Seven micro-batches of two rows, which no mesh shares evenly.
KEYS = {"train.reproducible": True, "train.batch": 14, "train.dtype": "float32", "train.steps": 10}


def bits_of(runs, last=None):
    """For each recipe's keys: its metrics, its validations, and a digest of each weight, after step `last`."""
    by_ranks, results = defaultdict(dict), {}
    with ExitStack() as held:
        for number, keys in enumerate(runs):
            recipe = read_recipe(None, {"out": held.enter_context(tempfile.TemporaryDirectory()), **keys})
            by_ranks[recipe.mesh.ranks][number] = prepare_training(recipe, held)
        for ranks, jobs in by_ranks.items():
            results |= launch(partial(_run_all, jobs, last), ranks, runs[0]["train.device"])
    return [results[number] for number in range(len(runs))]


def differences(got, expected):
    return [name for name in expected | got if got.get(name) != expected.get(name)]


def assert_same_bits(keys, layouts):
    """Returns those of one device."""
    expected, *others = bits_of([keys, *(keys | mesh_keys(layout) for layout in layouts)])
    assert all(expected[f"{step}/grad_norm"] > 0 for step in range(1, keys["train.steps"] + 1))
    wrong = {layout: differences(got, expected)[:3] for layout, got in zip(layouts, others, strict=True)}
    assert not any(wrong.values()), {layout: names for layout, names in wrong.items() if names}
    return expected


def _run_all(jobs, last):
    with patch.multiple(ordered, _CPU_BUCKET=4000, _GPU_BUCKET=40_000):  # so that a tiny model has several
        return {number: _run(job, last or job.settings.train.steps) for number, job in jobs.items()}


def _run(job, last):
    engine = job.build_engine(mesh := job.connect())
    run_steps(job, engine, last, shown=False)
    arrays = _assemble(engine.shards, "tensor", "weight") | _buffers(engine.model, "buffer")
    mesh.disconnect()
    if mesh.rank:
        return None
    lines = {"": metrics(job.run.path), "validation ": read_lines(job.run.validation)}
    numbers = {f"{kind}{line['step']}/{key}": line[key] for kind in lines for line in lines[kind] for key in line}
    return numbers | {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays.items()}
