"""What a model from outside the package can do: losses and metrics, named tensors, plain modules, and families."""

import json
import sys

import pytest
import torch
from torch import nn

from examples import long_skip
from tests import fixtures
from tests.api.engines import ROWS, assert_close, engine_on, exercise
from tests.fixtures import mesh_keys, with_slow
from tests.tracing import assert_same, trace
from truemesh import InputError, register_family
from truemesh.layers import AuxLoss, ColumnLinear, Embedding, Head, Layer, Metric, Model, RowLinear, normal, whole
from truemesh.models import registry
from truemesh.spmd import R, S, redistribute

AOT = "train.compiler=aot_eager,train.compile"
INIT = normal(0.5)


def around(mesh, *units, width=8):
    body = {f"unit{index}": unit for index, unit in enumerate(units)}
    return Model({"embed": Embedding(mesh, 67, 8, INIT), **body, "head": Head(mesh, 67, width, INIT)}, 67)


class Heads(Layer):
    """Reports values that are split over tp by features, and by none, and has a plain module on its own heads."""

    def __init__(self, mesh):
        super().__init__(mesh)
        self.up, self.down = ColumnLinear(mesh, 8, 12, INIT, multiple_of=3), RowLinear(mesh, 12, 8, INIT, multiple_of=3)
        self.norm = whole(nn.LayerNorm(3), tp=R)
        self.size, self.whole_size = AuxLoss(mesh, "size", 0.1, on=S(2)), AuxLoss(mesh, "whole", 0.1, on=R)
        self.peak, self.mean = Metric(mesh, "peak", "max", on=S(2)), Metric(mesh, "mean")

    def forward(self, x, batch):
        self.mean(x, batch)
        gathered = redistribute(x, self.mesh.tp, self.mesh.stream, R)
        heads = self.up(gathered).unflatten(-1, (-1, 3))
        self.whole_size(gathered.square(), batch)
        self.size(heads.square(), batch)
        self.peak(heads, batch)
        return x + self.down(self.norm(heads).flatten(2))


class Splitting(Layer):
    def forward(self, x, batch):
        return x.tanh(), {"wide": torch.cat([x, x.sin()], -1), "best": x.argmax(-1), "unused": x + 1}


class Merging(Layer):
    def __init__(self, mesh):
        super().__init__(mesh)
        self.linear = nn.Linear(8, 16)

    def forward(self, x, batch):
        x, rest = x
        return self.linear(x) * rest["wide"] + rest["best"].unsqueeze(-1) / 8


def heads(mesh, small):
    return around(mesh, Heads(mesh), Heads(mesh), Heads(mesh))


def nested(mesh, small):
    return around(mesh, Splitting(mesh), Merging(mesh), width=16)


def skipping(mesh, small):
    return around(mesh, long_skip.Fork(mesh), Heads(mesh), Heads(mesh), long_skip.Join(mesh, 8))


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("model", "layout"),
    with_slow(
        [
            ("heads", "dp_shard=2,tp=2,sequence_parallel=false,train.recompute=full"),
            ("nested", "pp=4"),
            ("skipping", "pp=2,cp=2,tp=2,schedule=dualpipe"),
            ("skipping", f"pp=2,train.recompute=selective,{AOT}=blocks"),
        ],
        [
            *(("skipping", f"pp=2,dp_shard=2,schedule={name}") for name in ("gpipe", "interleaved", "zero_bubble")),
            ("skipping", "pp=3,dp_replicate=2,train.weights=graph"),
            ("skipping", f"pp=2,dp_shard=2,tp=2,train.recompute=full,{AOT}=full"),
            ("skipping", "dp_shard=2,tp=2,train.compile=blocks"),
            ("nested", f"pp=2,tp=2,schedule=interleaved,train.recompute=full,{AOT}=blocks"),
        ],
    ),
)
def test_it_is_well_typed_and_matches_one_device(awkward, model, layout):
    keys = awkward() | {"model.name": f"{__name__}:{model}", "train.check": True}
    assert_same(trace(keys | mesh_keys(layout)), trace(keys | {"train.micro_batch": 8}), 1e-9)


def test_an_engine_sends_named_tensors_of_any_length():
    with engine_on(f"{__name__}:skipping") as one, engine_on(f"{__name__}:skipping", "pp=2,tp=2") as several:
        assert_close(exercise(several), exercise(one))


def one_join(mesh, small):
    return around(mesh, long_skip.Fork(mesh), long_skip.Join(mesh, 8))


def test_the_loss_the_metrics_and_the_gradient_are_those_worked_out_by_hand():
    with engine_on(f"{__name__}:one_join") as engine:
        weights = {name: tensor.requires_grad_() for name, tensor in engine.weights()}
        loss, metrics = engine.forward_backward(ROWS), engine.step()
    tokens = torch.tensor([token for row in ROWS for token in row["input_ids"]])
    targets = torch.tensor([label for row in ROWS for label in [*row["labels"][1:], -100]])
    x = weights["embed.weight"][tokens]
    normed = nn.functional.layer_norm(x, (8,), weights["unit1.norm.weight"], weights["unit1.norm.bias"])
    logits = nn.functional.linear(normed, weights["unit1.chooser.weight"], weights["unit1.chooser.bias"])
    z_loss, entropy = (
        logits.logsumexp(-1).square().mean(),
        nn.functional.cross_entropy(x @ weights["head.weight"].T, targets),
    )
    norm = torch.cat(
        [grad.flatten() for grad in torch.autograd.grad(entropy + 1e-2 * z_loss, [*weights.values()])]
    ).norm()
    got = [loss, metrics["z_loss"], metrics["largest_logit"], metrics["grad_norm"]]
    assert got == pytest.approx([each.item() for each in (entropy, z_loss, logits.max(), norm)], abs=1e-12)


def test_the_example_passes_both_plans_and_logs(truemesh, tmp_path):
    keys = {"model.name": "examples.long_skip:build", "mesh.pp": 2, "mesh.tp": 2, "data.seq_len": 16}
    assert "well typed" in truemesh("check", keys=keys).out
    assert "matches one device" in truemesh("verify", keys=keys).out
    assert "pp=2" in truemesh("plan", "--mesh.cp", 1, "--mesh.schedule", "1f1b", keys=keys).out
    truemesh("train", keys=keys | {"out": str(tmp_path), "train.steps": 1, "train.device": "cpu"})
    assert fixtures.metrics(tmp_path)[0].keys() > {"z_loss", "largest_logit"}
    truemesh("generate", tmp_path, "Hi", "--max-tokens", 2, "--model", keys["model.name"])


class Probe(Layer):
    """Only its auxiliary loss trains it, and its first result is never used."""

    def __init__(self, mesh):
        super().__init__(mesh)
        self.linear, self.size = nn.Linear(8, 2), AuxLoss(mesh, "size", 1.0)
        self.dropout = nn.Dropout(0.5).eval()

    def forward(self, x, batch):
        self.size((guess := self.linear(self.dropout(x.detach()))).square(), batch)
        return guess, x


class Second(Layer):
    def forward(self, x, batch):
        return x[1]


def probed(mesh, small):
    return around(mesh, Probe(mesh), Second(mesh))


def test_an_auxiliary_loss_trains_what_nothing_else_does():
    def after_a_step(layout):
        with engine_on(f"{__name__}:probed", layout, **{"optim.groups": []}) as engine:
            before = dict(engine.weights())
            engine.logprobs(ROWS)  # which must leave the dropout off
            engine.forward_backward(ROWS)
            engine.step()
            return {name: tensor - before[name] for name, tensor in engine.weights()}

    moved = after_a_step("")
    assert moved["unit0.linear.bias"].all()
    assert_close(after_a_step("pp=2,dp_shard=2"), moved)


def zeroed(mesh, small):
    merging = Merging(mesh)
    nn.init.zeros_(merging.linear.bias)
    return around(mesh, Splitting(mesh), merging, width=16)


def test_a_plain_module_starts_as_it_was_made_and_follows_the_seed():
    first, second = (dict(engine_on(f"{__name__}:zeroed", **{"train.seed": seed}).weights()) for seed in (0, 1))
    assert not first["unit1.linear.bias"].any()
    assert 0 < first["unit1.linear.weight"].abs().max() <= 8**-0.5
    assert not torch.equal(first["unit1.linear.weight"], second["unit1.linear.weight"])


class Reporting(Layer):
    def __init__(self, mesh, metric, values):
        super().__init__(mesh)
        self.metric, self.values = metric, values

    def forward(self, x, batch):
        self.metric(self.values(x), batch)
        return x


def not_by_token(mesh, small):
    return around(mesh, Reporting(mesh, Metric(mesh, "size"), torch.sum))


def taken_name(mesh, small):
    return around(mesh, Reporting(mesh, AuxLoss(mesh, "loss", 1), torch.sin))


def no_fork(mesh, small):
    return around(mesh, long_skip.Join(mesh, 8))


def scalar(mesh, small):
    return around(mesh, nn.ParameterList([torch.tensor(1.0)]))


def plain_on_heads(mesh, small):
    layer = Heads(mesh)
    layer.norm = nn.LayerNorm(3)
    return around(mesh, layer)


@pytest.mark.parametrize(
    ("model", "status", "message"),
    [
        ("not_by_token", 2, "size takes a value for each token"),
        ("taken_name", 2, "already has a metric called loss"),
        ("no_fork", 2, 'unit0 reads "early"'),
        ("scalar", 2, "Give it the shape (1,)"),
        ("plain_on_heads", 1, "gradient of unit0.norm."),
    ],
)
def test_a_mistake_is_named(truemesh, model, status, message):
    keys = {"model.name": f"{__name__}:{model}", "data.seq_len": 8} | mesh_keys("tp=2,sequence_parallel=false")
    assert message in "".join(truemesh("check", keys=keys, status=status))


FAMILY = """
from torch import nn

from truemesh import register_family
from truemesh.layers import Layer
from truemesh.models.decoder import attention, decoder
from truemesh.models.family import TINY, Family


class Plain(Layer):
    def __init__(self, mesh, width, gain):
        super().__init__(mesh)
        self.linear, self.gain = nn.Linear(width, width), gain

    def forward(self, x, batch):
        return self.gain * self.linear(x).tanh()


def build(config, mesh):
    width, gain = config["hidden_size"], config["gain"]
    return decoder(config, mesh, lambda index: (attention(config, mesh), Plain(mesh, width, gain)))


FAMILY = Family("homemade", "HomemadeForCausalLM", build, {"homemade-tiny": {**TINY, "gain": 0.5}})
register_family(FAMILY)
"""


@pytest.fixture
def family_module(tmp_path, monkeypatch):
    (tmp_path / "homemade.py").write_text(FAMILY)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("homemade", None)
    registry.FAMILIES.pop("homemade", None)
    registry.PRESETS.pop("homemade-tiny", None)


def test_a_family_that_transformers_lacks_goes_through_every_command(truemesh, family_module):
    keys = {"model.name": "homemade-tiny", "mesh.tp": 2, "data.seq_len": 16, "train.steps": 1, "train.device": "cpu"}
    assert "not a folder, a preset" in truemesh("check", keys=keys, status=2).err
    assert "matches one device" in truemesh("verify", "--import", "homemade", keys=keys).out
    truemesh("train", "--out", "run", keys=keys)
    family = registry.FAMILIES.pop("homemade")
    assert "--import" in truemesh("export", "run", "export", status=2).err
    register_family(family)
    truemesh("export", "run", "export")
    said = (
        json.loads(truemesh("generate", name, "Hi", "--no-chat", "--max-tokens", 3, "--json").out)
        for name in ("run", "export")
    )
    assert next(said) == next(said)
    with pytest.raises(InputError, match="takes a"):
        register_family("homemade")


def test_an_installed_package_offers_a_family(truemesh, family_module, tmp_path, monkeypatch):
    (tmp_path / "homemade.py").write_text(FAMILY.replace("register_family(FAMILY)", ""))
    (info := tmp_path / "homemade-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: homemade\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[truemesh.families]\nhomemade = homemade:FAMILY\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry.register_installed_families.cache_clear()
    assert "well typed" in truemesh("check", "--model.name", "homemade-tiny", "--data.seq-len", 8).out
