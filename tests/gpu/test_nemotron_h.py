"""Nemotron-H on a GPU: its gradients beside float32's, and a run from start to end."""

import pytest

from tests.gpu import runs, test_families
from truemesh import register_family
from truemesh.models.nemotron_h import NEMOTRON_H


@pytest.fixture(autouse=True)
def _family(monkeypatch):
    register_family(NEMOTRON_H)
    monkeypatch.setitem(runs.FAMILIES, "nemotron-h", {"flash", "grouped_mm"})

    def scale(right, name, real=runs._scale):
        """A head's rate gets its gradient as in the delta net."""
        layer = name.rpartition(".")[0]
        return real(right | {f"{layer}.in_proj_a.weight": right.get(f"{layer}.in_proj.dt.weight")}, name)

    monkeypatch.setattr(runs, "_scale", scale)


@pytest.mark.parametrize("options", ["", "cp=2,tp=2,ep=2", "train.compile=blocks,train.recompute=selective"])
def test_gradients(gpu, is_simulated, tmp_path, record_property, options):
    keys = runs.keys_of("nemotron-h", tmp_path, options)
    keys["train.compiler"] = "aot_eager" if is_simulated else "inductor"
    assert runs.compare_with_float32(keys, tmp_path, record_property) == runs.expected_kernels("nemotron-h", gpu)


@pytest.mark.parametrize("rank", [0, 4], ids=["full", "lora"])
def test_a_run_from_start_to_end(truemesh, tmp_path, rank):
    test_families.test_a_run_validates_saves_resumes_exports_and_generates(truemesh, tmp_path, "nemotron-h", rank)
