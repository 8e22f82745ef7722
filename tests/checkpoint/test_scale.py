"""What a rank opens, reads and exchanges to save and to resume does not grow with the world."""

import os
import shutil

import pytest

from tests.checkpoint import worlds
from tests.checkpoint.test_checkpoint import flip_a_byte
from tests.fixtures import with_slow
from truemesh.checkpoint import pieces
from truemesh.errors import InputError
from truemesh.layers.parameter import Declaration
from truemesh.spmd import I, S

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize(("small", "large"), with_slow([(16, 48)], [(16, 4096)]))
def test_a_rank_costs_the_same_in_any_world(tmp_path, small, large):
    worlds.costs_of(8, tmp_path / "imports")
    few, many = (worlds.costs_of(size, tmp_path / str(size)) for size in (small, large))
    for phase, cost in many.items():
        assert 0 < cost["files"] <= few[phase]["files"], phase
        # Offsets and ranks take more digits.
        assert 0 < cost["bytes"] < 1.1 * few[phase]["bytes"], phase
        assert cost["exchanged"] < 1.1 * few[phase]["exchanged"], phase


# None divides evenly, and some ranks have nothing.
UNEVEN = {
    "0.heads": Declaration((10, 7), None, S(0), multiple_of=2),
    "0.scale": Declaration((1,), None, I),
    "0.experts": Declaration((6, 9, 5), None, S(2), per_expert=True),
    "1.out": Declaration((11, 5), None, S(1)),
    "1.experts": Declaration((12, 5, 8), None, S(1), per_expert=True),
}
MESHES = [
    {},
    {"pp": 2, "dp_replicate": 2, "tp": 3},
    {"dp_shard": 4, "cp": 2, "ep": 4},
    {"dp_replicate": 2, "dp_shard": 2, "cp": 3, "ep": 2},
    {"dp_shard": 3, "tp": 4, "ep": 6},
]


@pytest.mark.parametrize(
    "layout", [MESHES[-1], *(pytest.param(each, marks=pytest.mark.slow) for each in MESHES[:-1])], ids=str
)
def test_any_mesh_finds_the_pieces_of_any_other(tmp_path, monkeypatch, layout):
    for name, size in {"_FILE_BYTES": 600, "_BLOCK_BYTES": 64, "_READ_BYTES": 100}.items():
        monkeypatch.setattr(pieces, name, size)
    worlds.save(UNEVEN, tmp_path, layout)
    for other in MESHES:
        worlds.resume(UNEVEN, tmp_path, other)


def test_many_ranks_read_only_their_part_of_what_one_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_BLOCK_BYTES", 4096)
    model = {"0.large": Declaration((4096, 64), None, S(0))}
    worlds.save(model, tmp_path, {})
    assert worlds.resume(model, tmp_path, {"dp_shard": 16})[1]["bytes"] < 1.2 * (2 * 4096 * 64 * 4) / 16


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda own, other: flip_a_byte(own / "rank-00005-0000.safetensors"), "does not match"),
        (lambda own, other: flip_a_byte(own / "rank-00005.json"), "rank-00005.json"),
        (lambda own, other: flip_a_byte(own / "tensors-000.json"), "does not match"),
        (lambda own, other: (own / "rank-00005.json").unlink(), "is missing"),
        (lambda own, other: os.truncate(own / "rank-00005-0000.safetensors", 1 << 16), "does not have its"),
        (lambda own, other: [shutil.copy(path, own) for path in other.glob("rank-00005*")], "another rank or check"),
    ],
)
def test_damage_to_one_ranks_files_is_found(tmp_path, damage, cause):
    model, layout = worlds.growing_model(8), {"dp_shard": 8}
    worlds.save(model, tmp_path / "own", layout)
    worlds.save(worlds.growing_model(16), tmp_path / "other", layout)
    damage(tmp_path / "own/step-00000001", tmp_path / "other/step-00000001")
    with pytest.raises(InputError, match=cause):
        worlds.resume(model, tmp_path / "own", layout)
