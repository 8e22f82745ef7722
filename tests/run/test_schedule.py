import pytest

from tests.fixtures import build_model
from truemesh.models.config import read_config
from truemesh.models.registry import PRESETS
from truemesh.optim.options import Group
from truemesh.run.recipe import Recipe
from truemesh.run.resolving import resolve
from truemesh.spmd import Mesh


def options_of(steps=1, **optim):
    return resolve(Recipe(train={"steps": steps}, optim=optim))[0].optim_options


@pytest.mark.parametrize(
    ("keys", "scales"),
    [
        ({"schedule": "constant", "warmup": 2}, [0.5, 1, 1, 1, 1]),
        ({"schedule": "constant", "warmup": 10}, [0.1, 0.2, 0.3]),
        ({"schedule": "cosine", "warmup": 0}, [1, 0.55, 0.1]),
        ({"schedule": "cosine", "warmup": 0}, [1]),
        ({"schedule": "cosine", "warmup": 2, "final_lr_ratio": 0}, [0.5, 1, 0.75, 0.25, 0]),
        ({"schedule": "linear", "warmup": 2, "final_lr_ratio": 0}, [0.5, 1, 0.75, 0.5, 0.25, 0]),
        ({"schedule": "linear", "warmup": 0}, [1, 0.7, 0.4, 0.1]),
        ({"schedule": "linear", "warmup": 0}, [1]),
        ({"schedule": "wsd", "warmup": 2, "decay_ratio": 0.3}, [0.5, 1, 1, 1, 0.55, 0.1]),
    ],
)
def test_schedules(keys, scales):
    schedule = options_of(len(scales), **keys).schedule
    assert [schedule.scale(step + 1) for step in range(len(scales))] == pytest.approx(scales)
    assert schedule.scale(100) == pytest.approx(1 if keys["schedule"] == "constant" else scales[-1])


def test_the_first_matching_group_wins_and_a_tied_weight_has_both_names():
    declared = build_model(read_config(PRESETS["llama-3.2-1b"], "preset"), Mesh()).declared()
    rules = [{"match": "lm_head*", "lr": 2.0}, {"match": "*.0.*", "weight_decay": 0.5}, {"match": "*mlp*", "lr": 3.0}]
    options = options_of(lr=1.0, groups=rules)
    groups = {name: options.group_of(entry) for name, entry in declared.items()}
    assert groups["model.embed_tokens.weight"] == Group(2.0, 0.1)
    assert (
        groups["model.layers.0.mlp.up_proj.weight"]
        == groups["model.layers.0.input_layernorm.weight"]
        == Group(1.0, 0.5)
    )
    assert groups["model.layers.1.mlp.up_proj.weight"] == Group(3.0, 0.1)
    assert groups["model.norm.weight"] == Group(1.0, 0.0)
