"""A miniature keeps the structure of the run."""

import ast
from pathlib import Path

import pytest

import truemesh
from tests.fixtures import mesh_keys
from truemesh.models.family import text_of
from truemesh.models.fit import Fit, traits
from truemesh.models.miniature import miniature
from truemesh.models.source import find_model
from truemesh.run.recipe import MeshTable
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve_any_batch
from truemesh.spmd import Mesh
from truemesh.verifier import thresholds
from truemesh.verifier.meshes import small_meshes
from truemesh.verifier.shrink import shrink
from truemesh.verifier.trials import LOOP


def test_traits_say_which_sizes_are_above_two_differ_and_divide():
    assert traits({"a": 2, "b": 3, "c": 1}) == {"a > 1", "b > 1", "b > 2", "a < b", "a does not divide b"}
    assert {"a = b", "a divides c"} <= traits({"a": 4, "b": 4, "c": 8})


@pytest.mark.parametrize(
    "sizes", [{"pp": 4, "dp_shard": 8, "tp": 8}, {"dp_shard": 64}, {"dp_replicate": 3, "dp_shard": 8, "ep": 8}], ids=str
)
def test_the_small_meshes_together_have_the_traits_of_a_large_one(sizes):
    meshes, lost = small_meshes(large := MeshTable(**sizes), 8, lambda mesh: True)
    assert max(mesh.ranks for mesh in meshes) <= 8
    assert all(getattr(meshes[0], axis) > 1 for axis in sizes)
    assert traits(large.sizes) <= set().union(*(traits(mesh.sizes) for mesh in meshes))
    assert lost == []


def test_a_mesh_within_the_limit_stays_and_what_is_lost_is_named():
    mesh = MeshTable(pp=3, tp=5)
    assert small_meshes(mesh, 15, lambda mesh: True) == ([mesh], [])
    assert small_meshes(mesh, 4, lambda mesh: True)[1] == ["pp < tp", "pp does not divide tp"]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "tp"), [(128, 8, 16), (128, 8, 8), (9, 3, 2), (32, 32, 4), (8, 1, 8), (40, 8, 16)]
)
def test_it_keeps_how_the_heads_fall(heads, kv_heads, tp):
    config = find_model("llama-tiny").config | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    small = miniature(config, Fit(Mesh(tp=tp), Mesh(tp=(small_tp := min(tp, 4)))))
    for key in ("num_attention_heads", "num_key_value_heads"):
        assert (small[key] % small_tp == 0, small[key] < small_tp) == (config[key] % tp == 0, config[key] < tp)
    assert small["num_attention_heads"] > small_tp or heads == tp


@pytest.mark.parametrize(("vocabulary", "hidden"), [(1200, 96), (1201, 100), (1203, 98)])
def test_widths_are_padded_where_the_originals_are(vocabulary, hidden):
    config, mesh = find_model("llama-tiny").config, Mesh(dp_shard=2, tp=3)
    small = miniature(config := config | {"vocab_size": vocabulary, "intermediate_size": hidden}, Fit(mesh, mesh))
    for key in ("vocab_size", "intermediate_size"):
        assert [small[key] % n == 0 for n in (2, 3, 6)] == [config[key] % n == 0 for n in (2, 3, 6)]
        assert small[key] < 80


@pytest.mark.parametrize("vocabulary", [50257, 50259])
def test_a_padded_slice_is_padded_again_between_data_ranks_if_the_originals_is(vocabulary):
    small = Fit(mesh := Mesh(dp_shard=2, tp=2), mesh).vocabulary(vocabulary)
    assert small % 4 == vocabulary % 4


@pytest.mark.parametrize("preset", ["deepseek-v3-671b", "gemma-4-e2b", "nemotron-3-ultra-550b", "qwen3-next-80b-a3b"])
def test_a_deep_model_keeps_twelve_layers_of_all_its_kinds(preset):
    def kinds(model):
        return {frozenset(name for name, _ in block.named_parameters()) for block in model.blocks}

    source = find_model(preset)
    config = miniature(source.config, Fit(Mesh(), Mesh()))
    small = source.builder.build(config, Mesh())
    assert text_of(config)["num_hidden_layers"] == 12
    assert kinds(small) == kinds(source.build(Mesh()))


@pytest.mark.parametrize(("batch", "passes"), [(6, 1), (30, 5), (384, 6), (378, 9)])
def test_the_passes_stay_odd_and_stand_to_the_stages_as_they_did(tmp_path, batch, passes):
    keys = mesh_keys(f"pp=3,dp_shard=2,schedule=gpipe,train.batch={batch},train.micro_batch=3")
    settings, source, _ = resolve_any_batch(read_recipe(None, keys))
    small, _ = shrink(settings, source, settings.mesh, LOOP.scale, tmp_path)
    ratio = {"passes": small.micro_batches, "pp": 3}
    assert traits(ratio) == traits(ratio | {"passes": settings.micro_batches})
    assert small.micro_batches % 2 == settings.micro_batches % 2
    assert small.micro_batches <= passes


def test_as_many_ranks_have_an_empty_micro_batch_as_in_the_run(tmp_path):
    keys = mesh_keys("dp_shard=3,train.reproducible=true,train.batch=40,train.micro_batch=1")
    settings, source, _ = resolve_any_batch(read_recipe(None, keys))
    small, _ = shrink(settings, source, settings.mesh, LOOP.scale, tmp_path)
    assert 3 * small.micro_batches - small.train.batch == 2


def test_trained_tokens_lie_on_both_sides_of_a_slices_edge(tmp_path):
    keys = mesh_keys("tp=3,lora.rank=2") | {"lora.tokens": ["w"]}
    settings, source, _ = resolve_any_batch(read_recipe(None, keys))
    _, small = shrink(settings, source, settings.mesh, LOOP.scale, tmp_path)
    edge = len(small.build(Mesh(tp=3)).get_parameter("model.embed_tokens.weight"))
    assert {edge - 1, edge} <= {*small.lora.tokens}


# Their values are a GPU's or inductor's, the format's or the model's own, or sizes of no tensor.
_NO_THRESHOLDS = {
    "kernels": "peak cudnn plain_attention delta_fla cpu_scan four_bit grouped places trials",
    "layers": "mamba attention vision stacked",
    "parallel": "partition column_sums exact repeatable",
    "optim": "newton_schulz muon repeatable",
    "checkpoint": "reading",
    "spmd": "mesh",
    "sampling": "",
}


def test_every_threshold_of_size_is_scaled():
    """A new one must be added to `thresholds`, or its file to the list above."""
    root, unscaled = Path(truemesh.__file__).parent, set()
    for package, others in _NO_THRESHOLDS.items():
        for path in (path for path in (root / package).glob("*.py") if path.stem not in others.split()):
            for node in ast.parse(path.read_text()).body:
                parts = [*ast.walk(node.value)] if isinstance(node, ast.Assign) else []
                is_number = all(
                    isinstance(part, ast.Constant | ast.BinOp | ast.LShift | ast.Tuple | ast.Load) for part in parts
                )
                if is_number and any(type(getattr(part, "value", None)) is int for part in parts):
                    names = (each.id for each in ast.walk(node.targets[0]) if isinstance(each, ast.Name))
                    unscaled |= {f"{package}.{path.stem}.{name}" for name in names}
    assert unscaled - {*thresholds.MOST, *thresholds.OF_BOTH} == {
        "kernels.accumulate._GPU_FEWEST",
        "kernels.accumulate._GPU_ROW",
        "layers.head._GPU_CHUNK",
        "parallel.blocks._GPU_CHOICES",
        "parallel.ordered._GPU_BUCKET",
        "sampling.setting._GPU_STRETCH",
    }
