"""Faults of the delta net and the vision tower. They need a config and images, so they are planted in a real family."""

import re

import pytest

from tests.check import faults
from tests.check.faults import HYBRID_FAULTS
from tests.check.test_faults import assert_the_loss_goes_wrong
from tests.fixtures import mesh_keys
from truemesh.check.step_types import check
from truemesh.models.source import ModelSource
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve_any_batch
from truemesh.verifier.verify import verify


class Planting(ModelSource):
    """Carries the fault to the ranks, as part of the model's name."""

    def build(self, mesh):
        faults.plant(HYBRID_FAULTS[self.name].bug)
        return super().build(mesh)


@pytest.fixture
def planted(awkward, monkeypatch):
    def recipe_with(name):
        fault = HYBRID_FAULTS[name]
        # A pretrained model's miniature is read from files, as a plain source that plants nothing.
        recipe = read_recipe(None, awkward(fault.model) | mesh_keys(fault.layout) | {"model.pretrained": False})
        recipe, source = resolve_any_batch(recipe)[:2]
        source = Planting(**vars(source) | {"name": name})
        monkeypatch.setattr("truemesh.verifier.verify.resolve_any_batch", lambda _: (recipe, source, None))
        return recipe, source

    return recipe_with


def found_by(finder):
    return [name for name, fault in HYBRID_FAULTS.items() if fault.finder == finder]


@pytest.mark.parametrize("name", found_by("check"))
def test_check_names_the_cause(planted, name):
    report = check(*planted(name))
    assert report.verdict == "bug", report.errors
    assert re.search(HYBRID_FAULTS[name].message, report.errors[0]), report.errors[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", found_by("check"))
def test_what_check_refuses_changes_the_numbers_or_hangs(planted, name):
    verdict = verify(planted(name)[0], seconds=40, locate=False)
    assert "the layout does not" in verdict.first_difference if "skips" in name else verdict.max_error > 1e-4


@pytest.mark.parametrize("name", found_by("transformers"))
def test_a_wrong_model_differs_from_transformers(truemesh, awkward, tmp_path, name):
    fault = HYBRID_FAULTS[name]
    assert_the_loss_goes_wrong(fault, truemesh, awkward, tmp_path, fault.model)
