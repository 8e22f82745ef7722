import re
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.check import faults
from tests.check.faults import FAULTS
from tests.check.faults.planting import skip_move
from tests.fixtures import mesh_keys
from tests.models.test_transformers import LOSS_TOLERANCE, compare_packed_evaluation
from truemesh.batch import Batch
from truemesh.check.step_types import check
from truemesh.engine import RankEngine
from truemesh.launch.local import launch
from truemesh.layers import linear
from truemesh.parallel.initialise import initialise
from truemesh.parallel.options import Options
from truemesh.parallel.ranks import gather_objects
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve_any_batch
from truemesh.spmd import I, Mesh, P
from truemesh.verifier.verify import verify


def recipe_for(model, layout):
    keys = {"model.name": f"tests.check.faults:{model}", "data.seq_len": 24, "train.micro_batch": 2}
    return read_recipe(None, keys | mesh_keys(layout))


def checked(model, layout):
    return check(*resolve_any_batch(recipe_for(model, layout))[:2])


DROPOUT = "dropout_on_a_replicated_value"
HANGS = ("a_rank_skips_a_collective", "a_rank_with_no_token_skips_combine", "a_branch_on_the_expert_load")


def found_by(finder):
    return [name for name, fault in FAULTS.items() if fault.finder == finder]


@pytest.mark.parametrize("name", found_by("check"))
def test_check_names_the_cause(name):
    report = checked(name, FAULTS[name].layout)
    assert report.verdict == "bug", report.errors
    assert re.search(FAULTS[name].message, report.errors[0]), report.errors[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in found_by("check") if name != DROPOUT])
def test_what_check_refuses_changes_the_numbers_or_hangs(name):
    verdict = verify(recipe_for(name, FAULTS[name].layout), seconds=30, locate=False)
    if name in (*HANGS, "attention_to_own_keys_alone"):  # which asks for keys that a rank lacks
        assert "the layout does not" in verdict.first_difference
    else:
        assert verdict.max_error > 1e-4, verdict.first_difference


@pytest.mark.parametrize("name", found_by("verify"))
def test_verify_finds_what_types_cannot_see(name):
    assert checked(name, FAULTS[name].layout).errors == []
    difference = verify(recipe_for(name, FAULTS[name].layout)).first_difference
    assert re.search(FAULTS[name].message, difference or ""), difference


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("row_output_not_summed", "the forward of model.layers.0.self_attn.o_proj"),
        ("qk_norm_gradient_not_summed", "the backward of model.layers.0.self_attn.k_norm"),
        ("backward_slices_and_does_not_sum", "the backward of model.layers.0.mlp,"),
    ],
)
def test_verify_names_the_module_and_the_pass(name, place):
    assert place in verify(recipe_for(name, FAULTS[name].layout)).first_difference


TWINS = [(f"{name}_twin", fault.layout) for name, fault in FAULTS.items() if fault.twin]
SOUND = sorted({(fault.model, fault.layout) for fault in FAULTS.values()})


@pytest.mark.parametrize(("model", "layout"), TWINS + SOUND)
def test_no_correct_twin_is_refused(model, layout):
    assert checked(model, layout).errors == []


@pytest.mark.slow
@pytest.mark.parametrize(("model", "layout"), TWINS + SOUND)
def test_the_twins_are_correct(model, layout):
    assert verify(recipe_for(model, layout)).first_difference is None


def _copies_stay_equal(model):
    mesh = Mesh.connect(tp=2, sequence_parallel=False)
    engine = RankEngine(getattr(faults, model)(mesh, small=True), mesh, Options())
    initialise(engine.shards, seed=0)
    engine.forward_backward([Batch(*[torch.arange(8)[None]] * 4)])
    return torch.equal(*gather_objects(engine.shards["model.layers.0.input_layernorm.weight"].grad))


def test_dropout_on_a_replicated_value_parts_the_copies():
    """`verify` applies no masks, so this one is shown by itself."""
    assert [launch(partial(_copies_stay_equal, model), 2, "cpu") for model in ("sound", DROPOUT)] == [True, False]


def test_dropout_is_accepted_where_the_value_is_split():
    assert checked("dropout_on_a_replicated_value", "dp_shard=2,tp=2").errors == []


@pytest.mark.parametrize("name", found_by("transformers"))
def test_a_wrong_model_passes_both_and_differs_from_transformers(truemesh, awkward, tmp_path, name):
    fault, model = FAULTS[name], "qwen3" if FAULTS[name].model == "sound" else "deepseek"
    assert_the_loss_goes_wrong(fault, truemesh, awkward, tmp_path, model)
    assert checked(name, fault.layout).errors == []
    assert verify(recipe_for(name, fault.layout)).first_difference is None


def assert_the_loss_goes_wrong(fault, truemesh, awkward, tmp_path, model):
    compare_packed_evaluation(truemesh, awkward, tmp_path, model, "")
    faults.plant(fault.bug)
    with pytest.raises(AssertionError, match=fault.message) as raised:
        compare_packed_evaluation(truemesh, awkward, tmp_path, model, "")
    # The tolerance is itself dozens of float32's roundings.
    assert float(re.search(fault.message, str(raised.value))[1]) > 20 * LOSS_TOLERANCE


def test_a_planting_that_never_fires_is_an_error():
    with pytest.raises(AssertionError, match=r"linear\.redistribute never fired"), faults.watching():
        skip_move(linear, "cp", P, I)
        assert checked("sound", "tp=2").errors == []


def test_the_manual_lists_every_fault_under_its_finder():
    manual = (Path(__file__).parents[2] / "docs" / "checking.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \|.*\| (\w+) \|$", manual, re.MULTILINE))
    assert rows == {name: fault.finder for name, fault in (FAULTS | faults.HYBRID_FAULTS).items()}
