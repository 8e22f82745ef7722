"""The same recipe and data train to the same numbers."""

import pytest

from tests.promises.release import assert_kept, lines_of, write_rows

KEYS = {
    "data.seq_len": 16,
    "train.steps": 3,
    "train.batch": 8,
    "train.micro_batch": 2,
    "train.dtype": "float64",
    "train.device": "cpu",
    "optim.lr": 3e-3,
    # Above the rounding noise of a gradient that is zero in theory, which Adam would blow up to a full step.
    "optim.eps": 1e-4,
    "report.tensorboard": False,
    "report.picture": False,
}
EXAMPLE, OWN = "tests.promises.gated_bigram:build", "tests.promises.own_model:build"


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ("dense", {"model.name": "llama-tiny"}),
        ("experts", {"model.name": "qwen3-moe-tiny", "moe.aux_loss": 0.1, "moe.bias_rate": 0.02}),
        ("example", {"model.name": EXAMPLE}),
        ("example", {"model.name": EXAMPLE, "mesh.tp": 2}),
        ("own model", {"model.name": OWN}),
        ("own model", {"model.name": OWN, "train.recompute": "full"}),
        # Each rank draws its own dropout, so this run has numbers of its own.
        ("own model on two ranks", {"model.name": OWN, "mesh.dp_shard": 2}),
    ],
)
def test_training(truemesh, tmp_path, record, keys):
    rows, run = write_rows(tmp_path), tmp_path / "run"
    truemesh("train", keys=KEYS | keys | {"out": str(run), "data.train": rows, "data.validation": rows})
    steps = lines_of(run / "metrics.jsonl")
    found = {key: [step[key] for step in steps] for key in steps[0] if key != "seconds"}
    found["validation"] = [line["loss"] for line in lines_of(run / "validation.jsonl")]
    assert_kept("numbers", record, found)
