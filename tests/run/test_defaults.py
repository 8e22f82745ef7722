import shutil

import pytest

from truemesh import devices
from truemesh.errors import InputError
from truemesh.run.layout import check_machine
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve


def compile_default(**keys):
    return resolve(read_recipe(None, {"train.device": "cuda"} | keys))[0].train.compile


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "blocks"),
        ({"train.compile": "none"}, "none"),
        ({"train.device": "cpu"}, "none"),
        ({"model.name": "examples.gated_bigram:build"}, "none"),
    ],
)
def test_a_gpu_compiles_the_families_blocks(monkeypatch, keys, expected):
    monkeypatch.setattr(devices, "gpu_count", lambda: 0)
    assert compile_default(**keys) == expected


@pytest.mark.parametrize("missing", ["Triton is not", "C compiler", "Python.h", None])
def test_a_gpu_that_cannot_compile_says_why(monkeypatch, tmp_path, capfd, missing):
    monkeypatch.setattr(devices, "gpu_count", lambda: 1)
    monkeypatch.setattr(devices, "fastest_dtype", lambda device_type: "bfloat16")
    monkeypatch.setattr(devices, "memory_of_a_rank", lambda *_: 2**30)
    monkeypatch.setattr(devices, "find_spec", lambda name: None if missing == "Triton is not" else name)
    monkeypatch.setattr(shutil, "which", lambda name: None if missing == "C compiler" else name)
    monkeypatch.setattr(devices, "get_path", lambda name: tmp_path)
    (tmp_path / ("other.h" if missing == "Python.h" else "Python.h")).touch()
    assert compile_default() == ("none" if missing else "blocks")
    assert (said := capfd.readouterr().err).count("not compiled") == bool(missing) and (missing or "") in said
    if missing:
        with pytest.raises(InputError, match=missing):
            check_machine(read_recipe(None, {"train.device": "cuda", "train.compile": "blocks"}))
