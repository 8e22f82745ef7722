import pytest

from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve


@pytest.mark.parametrize(
    ("model", "keys", "rows"),
    [
        ("qwen3-0.6b", {}, 8),
        ("qwen3-1.7b", {}, 4),
        ("qwen3-8b", {"lora.rank": 8}, 2),
        ("qwen3-0.6b", {"train.memory_gib": 24.0, "train.recompute": "none"}, 2),
        ("qwen3-0.6b", {"mesh.pp": 2}, 2),
        ("qwen3-0.6b", {"task": "dpo"}, 2),
        ("qwen3-0.6b", {"data.pack": False}, 2),
        ("qwen3-0.6b", {"train.device": "cpu"}, 2),
        ("qwen3-0.6b", {"train.micro_batch": 1}, 1),
    ],
)
def test_small_blocks_get_more_rows_on_a_gpu_that_has_the_room(model, keys, rows):
    keys = {"model.name": model, "model.tokenizer": "bytes", "train.device": "cuda", "train.batch": 64} | keys
    assert resolve(read_recipe(None, keys))[0].train.micro_batch == rows


def test_passes_stay_small_when_a_program_gives_the_rows():
    keys = {"model.name": "qwen3-0.6b", "model.tokenizer": "bytes", "train.device": "cuda", "train.batch": 64}
    assert resolve(read_recipe(None, keys), any_rows=True)[0].train.micro_batch == 2
