"""What `verify` finds beyond a step's arithmetic. One device has these faults too, so most need no second rank."""

import json
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.fixtures import CONFIGS, mesh_keys
from truemesh.checkpoint import saving
from truemesh.engine import RankEngine
from truemesh.hf import pretrained
from truemesh.hf.whole_weights import WholeWeights
from truemesh.kernels import tiles
from truemesh.layers import Embedding, Head, Layer, Model, normal
from truemesh.optim import gradients
from truemesh.parallel import blocks, graph, initialise
from truemesh.run import evaluation
from truemesh.run.job import Job
from truemesh.run.recipe_file import read_recipe
from truemesh.run.tasks.task import Task, Worked
from truemesh.spmd import I
from truemesh.verifier import formulas, gaps
from truemesh.verifier.dropout import Draw, Dropout, fault_in
from truemesh.verifier.verify import verify


def instead(monkeypatch, owner, name, wrong):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **keys: wrong(real, *arguments, **keys))


def later_tiles_miss_a_key(monkeypatch):
    def parts(real, *arguments):
        for index, tile in enumerate(real(*arguments)):
            fewer = tile.keys._replace(start=tile.keys.start + 1, length=tile.keys.length - 1)
            yield tiles.Tile(tile.queries, fewer, tile.count) if index else tile

    instead(monkeypatch, tiles, "_parts", parts)


def validation_drops_its_last_batch(monkeypatch):
    def batches(real, job, rows, *rest):
        return [*real(job, rows, *rest)][: max(1, len(rows) // job.settings.train.micro_batch)]

    instead(monkeypatch, evaluation, "_micro_batches", batches)


def validation_has_a_loss_of_its_own(monkeypatch):
    instead(monkeypatch, evaluation, "_means", lambda real, scores: real(scores._replace(loss=scores.loss * 1.01)))


def one_save_is_damaged(monkeypatch):
    def commit(real, staged, folder, *rest):
        if folder.match("layout/*/step-*3"):
            next(staged.glob("*.safetensors")).write_bytes(b"")
        real(staged, folder, *rest)

    instead(monkeypatch, saving, "commit", commit)


def a_background_save_copies_nothing(monkeypatch):
    monkeypatch.setattr(saving, "copy_to_host", lambda tensors, device: ([*tensors], lambda: None))


def the_tenth_layer_is_read_from_the_first(monkeypatch):
    def load(real, files, pieces):
        real(files, {name.replace(".10.", ".1."): piece for name, piece in pieces.items() if ".10." in name})
        real(files, {name: piece for name, piece in pieces.items() if ".10." not in name})

    instead(monkeypatch, pretrained.Pretrained, "load_weights", load)


def slices_are_read_from_the_corner(monkeypatch):
    def read(real, part, tensor, box):
        return real(part, tensor, (*box[:-1], slice(0, box[-1].stop - box[-1].start)))

    instead(monkeypatch, pretrained, "_read", read)


def the_export_leaves_out_the_adapters(monkeypatch):
    monkeypatch.setattr(WholeWeights, "fill", lambda weights, pieces: weights._fill_unmerged([*pieces]))


def gradients_are_summed_in_bfloat16(monkeypatch):
    def add(real, weight, sink):
        real(weight, sink)
        weight.summed = weight.summed.bfloat16().float()

    instead(monkeypatch, graph.Gathered, "_add_gradient", add)


def recomputation_draws_again(monkeypatch):
    instead(
        monkeypatch, blocks, "checkpoint", lambda real, *given, **keys: real(*given, **keys, preserve_rng_state=False)
    )


def every_step_has_one_seed(monkeypatch):
    monkeypatch.setattr(RankEngine, "_seeded", lambda engine, *place: torch.random.fork_rng([]))


def blocks_of_initial_weights_repeat(monkeypatch):
    instead(monkeypatch, initialise.np.random, "SeedSequence", lambda real, key, spawn_key: real(key))


def a_spike_is_applied(monkeypatch):
    instead(monkeypatch, RankEngine, "step", lambda real, engine, also, highest_loss: real(engine, also))


def the_norm_leaves_out_far_rows(monkeypatch):
    instead(monkeypatch, gradients, "sum_of_squares", lambda real, grad: real(grad[: 1 << 16]))


def late_micro_batches_are_dropped(monkeypatch):
    instead(monkeypatch, Job, "share_of", lambda real, *given: real(*given)[:20])


LORA = "lora.rank=2,lora.dropout=0.1"
HELD = "train.dtype=bfloat16,train.weights=graph,train.micro_batch=1"
FAULTS = [
    (later_tiles_miss_a_key, "", "step 1 .* loss"),
    (validation_drops_its_last_batch, "data.hold_out=0.1,train.micro_batch=3,train.batch=3", r"\(validation"),
    (validation_has_a_loss_of_its_own, "data.hold_out=0.1", r"\(validation 0 sources 0 loss"),
    (a_background_save_copies_nothing, "checkpoint.background=true", "step 4 .* state after resuming"),
    (one_save_is_damaged, "", "step-0*3 is damaged"),
    (the_tenth_layer_is_read_from_the_first, "", r"With 11 layers: .* initial weights \(model.layers.10"),
    (slices_are_read_from_the_corner, "", "the slice of .* is not read as the whole is"),
    (the_export_leaves_out_the_adapters, "lora.rank=2", "in the export"),
    (gradients_are_summed_in_bfloat16, HELD, "In bfloat16: The sum of the gradient of .* less than float32's"),
    (recomputation_draws_again, f"{LORA},train.recompute=full", "recomputation gives dropout other masks"),
    (every_step_has_one_seed, LORA, "a mask that it already had at step 1"),
    (a_spike_is_applied, "train.skip_spikes=6", "With spikes: Step 3 is not to be applied"),
    (late_micro_batches_are_dropped, "train.batch=24,train.micro_batch=1", "With 24 micro-batches"),
    (blocks_of_initial_weights_repeat, "model.pretrained=false", "repeat their random numbers"),
]


def recipe_of(model, layout):
    return read_recipe(None, model | mesh_keys(layout))


@pytest.mark.parametrize(("plant", "layout", "message"), FAULTS, ids=[plant.__name__ for plant, *_ in FAULTS])
def test_it_finds(monkeypatch, deep_model, plant, layout, message):
    plant(monkeypatch)
    difference = verify(recipe_of(deep_model, layout), locate=False).first_difference
    assert re.search(message, difference or ""), difference


@pytest.mark.slow
def test_it_tries_a_large_vocabulary(monkeypatch):
    the_norm_leaves_out_far_rows(monkeypatch)
    difference = verify(recipe_of({"model.name": "qwen3-0.6b"}, "data.seq_len=32"), locate=False).first_difference
    assert "With a vocabulary of 70,000: The gradient norm" in difference


@pytest.mark.timeout(120)
def test_the_mesh_is_not_blamed_for_what_one_device_has_too(monkeypatch):
    # The plain formula, since the ranks' processes would not have a patch.
    instead(monkeypatch, formulas, "_adamw_step", lambda real, adamw, scale, *rest: real(adamw, scale / 2, *rest))
    verdict = verify(recipe_of({"model.name": "llama-tiny"}, "dp_shard=2"))
    assert re.search(r"updated weights.*\nThe mesh is not the cause", verdict.first_difference)
    assert not verdict.blames_layout


@pytest.mark.slow
def test_dropout_that_is_partly_compiled_is_not_refused():
    keys = {"model.name": "qwen3-vl-tiny", "data.seq_len": 128, "train.compile": "blocks"}
    assert verify(recipe_of(keys, LORA)).first_difference is None


@pytest.mark.timeout(300)
def test_all_of_that_passes_without_a_fault(deep_model):
    layout = f"{LORA},{HELD},dp_shard=2,train.batch=4,train.recompute=full,data.hold_out=0.1,checkpoint.background=true"
    verdict = verify(recipe_of(deep_model, layout))
    assert (verdict.first_difference, verdict.not_covered) == (None, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"lora.rank": 2, "model.tokenizer": "bytes", "model.new_tokens": ["<a>"]},
        {"lora.rank": 2, "lora.base": "bfloat16"},
        {"lora.rank": 2, "task": "reward", "model.tokenizer": "bytes", "model.new_tokens": ["<a>"]},
        {
            "model.name": "llama-tiny",
            "lora.rank": 2,
            "lora.tokens": ["w"],
            "task": "distill",
            "distill.teacher": "llama-tiny",
        },
        {"model.name": "qwen3-vl-tiny", "task": "distill", "distill.teacher": "qwen3-vl-tiny"},
    ],
    ids=["new tokens", "rounded base", "reward model", "taught tokens", "teacher with a tower"],
)
def test_what_a_miniature_must_keep_in_step_is_sound(deep_model, keys):
    assert verify(recipe_of(deep_model | keys, "")).first_difference is None


@pytest.mark.slow
def test_samples_that_end_at_long_ropes_context_are_trained_as_they_were_drawn(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["phi3"]))
    keys = {"model.name": str(tmp_path), "model.pretrained": False, "task": "grpo", "grpo.rewards": ["a:b"]}
    assert verify(recipe_of(keys, "data.seq_len=32,grpo.max_tokens=10")).first_difference is None


def test_dropout_in_place_still_changes_its_input():
    x = torch.tensor([-1.0, 1.0], requires_grad=True) * 1
    with Dropout().replaced():
        apart = torch.nn.functional.dropout(x, 0.5)
        assert x.tolist() == [-1, 1]
        torch.nn.functional.dropout(x, 0.5, inplace=True).sum().backward()
    assert x.tolist() == apart.tolist() != [-1, 1]


def test_ranks_must_not_share_their_masks():
    own, other = ([Draw(0, 1, "forward", value)] for value in (0.25, 0.5))
    assert fault_in([own, other]) is None
    assert "on rank 1, dropout has a mask that it already had at step 1, on rank 0" in fault_in([own, own])
    assert "other masks after a resume" in fault_in([[*own, Draw(1, 1, "forward", 0.5)]])
    assert fault_in([[*own, *other, Draw(1, 1, "forward", 0.25)]]) is None


class Scaled(Layer):
    def forward(self, x, batch):
        if x.shape[-1] > 100:
            return x * 2
        return x


def wider_than_its_miniature(mesh, small):
    width = 4 if small else 128
    units = {
        "embed": Embedding(mesh, 8, width, normal(1)),
        "scaled": Scaled(mesh),
        "head": Head(mesh, 8, width, normal(1)),
    }
    return Model(units, 8)


class Positions(Layer):
    def __init__(self, mesh, length):
        super().__init__(mesh)
        self.declare("weight", (length, 4), normal(1), I)

    def forward(self, x, batch):
        x = x + self.weight[batch.positions]
        return checkpoint(lambda y: torch.nn.functional.dropout(y.tanh(), 0.1, self.training), x, use_reentrant=True)


def with_a_short_table(mesh, small):
    units = {"embed": Embedding(mesh, 8, 4, normal(1)), "positions": Positions(mesh, 24 if small else 512)}
    return Model(units | {"head": Head(mesh, 8, 4, normal(1))}, 8)


class InSeveralCalls(Task):
    def forward_backward(self, step, loaded):
        for batch in loaded:
            self.engine.forward_backward([batch], lambda _, logprobs: -logprobs.sum())
        return Worked(loaded)


class Rehearsing(Task):
    def forward_backward(self, step, loaded):
        seen = self.engine.rehearse([batch._replace(wants_logprobs=True) for batch in loaded])
        self.engine.forward_backward(loaded, lambda index, logprobs: (seen[index] * logprobs).sum())
        return Worked(loaded)


@pytest.mark.parametrize("task", ["InSeveralCalls", "Rehearsing"])
def test_a_task_may_make_its_step_of_several_calls(task):
    keys = {"model.name": f"{__name__}:with_a_short_table", "task": f"{__name__}:{task}", "data.seq_len": 32}
    assert verify(recipe_of(keys, "train.batch=2,train.micro_batch=1")).first_difference is None


@pytest.mark.slow
def test_a_users_teacher_gives_the_miniature_its_vocabulary_and_drops_nothing(monkeypatch, deep_model):
    recipe = read_recipe(None, deep_model | {"task": "distill", "distill.teacher": f"{__name__}:own_teacher"})
    assert verify(recipe).first_difference is None
    monkeypatch.setattr(RankEngine, "_evaluating", lambda _: torch.no_grad())
    assert "Dropout is on in validation or in a teacher" in verify(recipe).first_difference


def own_teacher(mesh, small):
    size = 17 if small else 40
    units = {"embed": Embedding(mesh, size, 4, normal(1)), "positions": Positions(mesh, 64)}
    return Model(units | {"head": Head(mesh, size, 4, normal(1))}, size)


def test_a_users_short_table_and_own_recomputation_are_sound(capfd):
    verdict = verify(read_recipe(None, {"model.name": f"{__name__}:with_a_short_table", "data.seq_len": 512}))
    assert verdict.first_difference is None
    assert "tokens past the first 23 of a row" in verdict.not_covered
    assert "draws random numbers" not in capfd.readouterr().err


@pytest.mark.slow
def test_weights_that_a_step_does_not_move_are_not_taken_for_rounded(deep_model):
    keys = deep_model | {"optim.groups": [{"match": "*layers.0*", "lr": 0.0}]}
    assert verify(read_recipe(None, keys)).first_difference is None


def test_a_package_that_pip_put_elsewhere_is_not_taken_for_the_users_code(tmp_path, monkeypatch):
    for folder in ("packages/einops-0.8.dist-info", "project"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr("sys.path", [str(tmp_path / "packages"), str(tmp_path / "project")])
    with gaps._tracing() as branches:
        for file in ("packages/einops.py", "project/model.py"):
            exec(compile("pass", tmp_path / file, "exec"))
    assert {file for file, *_ in branches if file.startswith(str(tmp_path))} == {str(tmp_path / "project/model.py")}


def test_it_says_what_it_did_not_cover(truemesh, monkeypatch):
    monkeypatch.setattr(gaps, "_fits_this_machine", lambda mesh: True)
    keys = {"model.name": f"{__name__}:wider_than_its_miniature", "mesh.dp_shard": 16, "data.seq_len": 32}
    result = json.loads(truemesh("verify", "--json", "--ranks", 2, keys=keys).out)
    mesh, code = result["not_covered"]
    assert result["ok"]
    assert "the true mesh (dp_shard=16), and with it that dp_shard > 2. --ranks 16 runs it here" in mesh
    assert code.endswith(f"tests/check/test_verify.py:{Scaled.forward.__code__.co_firstlineno + 2}")
