"""With `train.reproducible`, `verify` holds the mesh to one device's bits."""

import pytest

from tests.check.test_verify import recipe_of
from truemesh.launch import local
from truemesh.parallel.repeatable import UnitSeeds
from truemesh.verifier.verify import verify

KEYS = {"model.name": "llama-tiny", "data.seq_len": 32, "train.reproducible": True, "lora.rank": 2, "lora.dropout": 0.1}


def seeding_by_the_stage(*arguments):
    """Each mask is still new, and the same after a resume."""
    seed_unit = UnitSeeds._seed_unit

    def seeded(seeds, unit, args):
        seeds.places[unit] += 1000 * unit.mesh.pp.rank * (seeds.places[unit] < 1000)
        seed_unit(seeds, unit, args)

    UnitSeeds._seed_unit = seeded
    local._run_rank(*arguments)


@pytest.mark.timeout(120)
def test_masks_that_follow_the_mesh_are_found(monkeypatch):
    monkeypatch.setattr(local, "_run_rank", seeding_by_the_stage)
    verdict = verify(recipe_of(KEYS, "pp=2"), locate=False)
    assert verdict.blames_layout
    assert "For the same bits: train.reproducible is on, and one device has other bits of" in verdict.first_difference


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("model", "task", "layout"),
    [
        ("llama-tiny", "lm", "pp=2,dp_shard=3,train.batch=8,train.dtype=bfloat16"),
        (
            "llama-tiny",
            "lm",
            "pp=2,schedule=zero_bubble,train.recompute=selective,data.hold_out=0.1,train.dtype=bfloat16",
        ),
        ("qwen3-moe-tiny", "lm", "dp_shard=4,ep=2"),
        ("qwen3-moe-tiny", "lm", "dp_shard=2,pp=2,lora.targets=experts"),
        ("gpt-oss-tiny", "lm", "dp_shard=2,ep=2,lora.targets=experts,lora.dropout=0.0,train.dtype=bfloat16"),
        ("deepseek-v3-tiny", "lm", "dp_replicate=2,dp_shard=2,lora.rank=0,lora.dropout=0.0,optim.kind=muon"),
        ("qwen3.5-tiny", "lm", "dp_shard=2,pp=2,train.compile=blocks,train.dtype=bfloat16"),
        ("llama-tiny", "dpo", "dp_shard=3,lora.dropout=0.0,train.dtype=bfloat16"),
        ("llama-tiny", "kto", "pp=2,lora.dropout=0.0"),
        ("qwen3-tiny", "reward", "dp_shard=2,lora.dropout=0.0"),
        ("llama-tiny", "distill", "dp_shard=2,distill.teacher=qwen3-tiny,lora.base=nf4"),
    ],
)
def test_a_sound_run_has_them(capfd, model, task, layout):
    assert verify(recipe_of(KEYS | {"model.name": model, "task": task}, layout)).first_difference is None
    assert "Running again for the same bits" in capfd.readouterr().err
