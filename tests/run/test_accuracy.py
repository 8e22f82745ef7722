"""Token accuracy, and validation by source."""

import json

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.fixtures import VOCABULARY, documents, mesh_keys, opened, with_slow, write_jsonl
from truemesh.batch import Batch
from truemesh.launch.local import launch
from truemesh.layers import Embedding, Head, Layer, Model, constant, normal
from truemesh.run.folder import read_lines
from truemesh.spmd import Mesh

COMPILED = "train.compiler=aot_eager,train.compile"


@pytest.fixture(scope="module")
def sources(awkward, tmp_path_factory):
    """Two files, in which many targets are the model's own choice, and transformers' figures for each."""
    model, folder = opened(awkward()["model.name"], dtype=torch.float64), tmp_path_factory.mktemp("sources")
    expected = []
    for count, every in (9, 2), (4, 3):
        rows, loss, hits, targets = documents(count, seed=count), 0.0, 0, 0
        for row in rows:
            logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1].detach()
            row["labels"][1::every] = logits.argmax(1)[::every].tolist()
            labels = torch.tensor(row["labels"][1:])
            loss += F.cross_entropy(logits, labels, reduction="sum").item()
            hits += int((logits.argmax(1) == labels).sum())
            targets += int((labels != -100).sum())
        name = str(write_jsonl(folder / f"{count}.jsonl", rows))
        expected.append({"name": name, "loss": loss / targets, "tokens": targets, "accuracy": hits / targets})
    return expected


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("layout",),
    with_slow(
        [("",), ("tp=2,pp=2",)],
        [
            ("dp_shard=2,cp=2",),
            (f"tp=2,{COMPILED}=full",),
            ("pp=2,schedule=dualpipe",),
            (f"dp_shard=2,{COMPILED}=blocks",),
        ],
    ),
)
def test_eval_matches_transformers_overall_and_by_source(truemesh, awkward, sources, tmp_path, layout):
    keys = awkward() | mesh_keys(layout) | {"data.validation": [source["name"] for source in sources]}
    result = json.loads(truemesh("eval", "--json", "--out", tmp_path, keys=keys).out)
    assert result["sources"] == [pytest.approx(source) for source in sources]
    assert result["tokens"] == sum(source["tokens"] for source in sources)
    for key in ("loss", "accuracy"):
        mean = sum(source[key] * source["tokens"] for source in sources) / result["tokens"]
        assert result[key] == pytest.approx(mean)
    assert 0.3 < result["accuracy"] < 0.9


def test_training_gives_each_source_to_the_file_the_screen_and_the_trackers(truemesh, awkward, sources, tmp_path):
    first, second = (source["name"] for source in sources)
    keys = awkward() | {"data.validation": [first, second, second], "report.tensorboard": True, "train.steps": 1}
    shown = truemesh("train", "--out", tmp_path, keys=keys).err
    lines = read_lines(tmp_path / "validation.jsonl")
    assert lines[0]["sources"][:2] == [pytest.approx(source) for source in sources]
    assert f"loss {sources[0]['loss']:.4f}  accuracy {sources[0]['accuracy']:.2%}" in shown
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag, expected in {
        "validation_accuracy": [line["accuracy"] for line in lines],
        f"validation_loss/{first}": [line["sources"][0]["loss"] for line in lines],
        f"validation_accuracy/{second} (3)": [line["sources"][2]["accuracy"] for line in lines],
    }.items():
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(expected)


def _hits_among_ties():
    """The top logit is shared within each rank's slice and between them, and the padding's would beat it."""
    mesh = Mesh.connect(tp=2, sequence_parallel=False)
    weight = torch.tensor([-2.0, -1, -1, -1, -1, 0]).unsqueeze(1)
    head = Head(mesh, 5, 1, constant(0))
    head.weight = torch.nn.Parameter(weight.chunk(2)[mesh.tp.rank])
    counts = []
    for token in range(5):
        targets, hits = torch.tensor([[token, -100]]), torch.zeros(2, dtype=torch.int64)
        with torch.no_grad():
            head(torch.ones(1, 2, 1), Batch(targets, targets, targets, targets, hits=hits))
        counts.append(hits.tolist())
    return counts


def test_of_equal_logits_the_lowest_id_wins():
    assert launch(_hits_among_ties, 2, "cpu") == [[0, 1], [1, 1], [0, 1], [0, 1], [0, 1]]


class SquaredLoss(Layer):
    def forward(self, x, batch):
        return x.square().sum()


def without_a_head(mesh, small):
    return Model({"embed": Embedding(mesh, VOCABULARY, 4, normal(1)), "loss": SquaredLoss(mesh)}, VOCABULARY)


def test_a_model_without_a_head_has_no_accuracy(truemesh, awkward, tmp_path):
    keys = awkward() | {"model.name": f"{__name__}:without_a_head", "data.hold_out": 0.2, "train.steps": 1}
    assert "accuracy" not in truemesh("train", "--out", tmp_path, keys=keys).err.replace(str(tmp_path), "").split()
    assert "accuracy" not in read_lines(tmp_path / "validation.jsonl")[0]
