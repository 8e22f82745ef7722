import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.fixtures import CONFIGS, documents, flags, mesh_keys, metrics, opened, save_model, write_jsonl
from tests.processes import started, wait_for_step
from truemesh.checkpoint import saving
from truemesh.checkpoint.pieces import write_pieces
from truemesh.checkpoint.reading import saved_steps
from truemesh.parallel.shard import Piece

# 40 documents make about 22 rows, so the run crosses many epochs, and it is stopped while the rate decays.
LONG = {"train.steps": 30, "checkpoint.every": 4}


def weights_of(truemesh, run):
    truemesh("export", run, run / "export", "--overwrite")
    return load_file(run / "export" / "model.safetensors")


def rewind(run, step):
    """As if the run had been killed some time after saving `step`."""
    for folder in (run / "checkpoints").iterdir():
        if int(folder.name.removeprefix("step-")) > step:
            shutil.rmtree(folder)


def test_safetensors_reads_what_is_written_without_it(tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.float16, torch.int32, torch.float32, torch.int64, torch.float64]
    tensors = {f"\u00e9 {dtype}": torch.arange(15).view(3, 5).T.to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.0), "cut": torch.arange(9.0)[4::9], "trained": torch.ones(2).requires_grad_()}
    (path,) = write_pieces({name: Piece.whole(tensor) for name, tensor in tensors.items()}, tmp_path, rank=0)
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)


@pytest.mark.slow
def test_killed_twice_gives_the_same_bits(truemesh, awkward, tmp_path):
    keys = awkward() | LONG | {"mesh.dp_shard": 2, "train.dtype": "float32"}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    truemesh("train", "--out", whole, keys=keys)
    for step in (6, 16):  # between two saves, and as one begins
        with started("train", "--out", broken, *flags(keys)) as process:
            wait_for_step(process, broken, step)
            process.kill()
        assert len(metrics(broken)) < 30
    assert "resumed after step" in truemesh("train", "--out", broken, keys=keys).err
    assert metrics(broken) == metrics(whole)
    torch.testing.assert_close(weights_of(truemesh, broken), weights_of(truemesh, whole), rtol=0, atol=0)
    assert not list((broken / "checkpoints").glob(".*"))


@pytest.mark.parametrize("model", [pytest.param("llama", marks=pytest.mark.slow), "nine-heads"])
def test_resumes_on_any_mesh(truemesh, awkward, tmp_path, model):
    keys = awkward(model) | {"train.steps": 8, "checkpoint.every": 2}
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    truemesh("train", "--out", whole, keys=keys)
    for stop, layout in [
        (2, "dp_shard=2,tp=2"),
        (4, "tp=3"),
        (6, "dp_replicate=2,dp_shard=2,train.weights=graph"),
        (8, ""),
    ]:
        truemesh("train", "--out", moved, keys=keys | mesh_keys(layout))
        rewind(moved, stop)
    assert metrics(moved) == [pytest.approx(line, abs=1e-9) for line in metrics(whole)]
    torch.testing.assert_close(weights_of(truemesh, moved), weights_of(truemesh, whole), rtol=0, atol=1e-9)


@pytest.fixture
def keys(awkward, tmp_path):
    return awkward() | {"out": str(tmp_path / "run"), "checkpoint.every": 2}


@pytest.fixture
def run(truemesh, keys, tmp_path):
    """Saved at steps 2 and 3."""
    truemesh("train", keys=keys)
    return tmp_path / "run"


def test_a_checkpoint_is_safetensors_and_json(run):
    folder = run / "checkpoints" / "step-00000003"
    assert {path.suffix for path in folder.rglob("*") if path.is_file()} == {".safetensors", ".json"}
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 2


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped": lambda folder: flip_a_byte(next(folder.glob("*.safetensors"))),
    "short": lambda folder: next(folder.glob("*.safetensors")).write_bytes(b"short"),
    "missing": lambda folder: next(folder.glob("*.safetensors")).unlink(),
    "stray": lambda folder: shutil.copy(next(folder.glob("*.safetensors")), folder / "copy.safetensors"),
    "manifest": lambda folder: flip_a_byte(folder / "manifest.json"),
    "version": lambda folder: (path := folder / "manifest.json").write_text(
        path.read_text().replace('"format_version": 2', '"format_version": 3')
    ),
    "config": lambda folder: flip_a_byte(folder / "model" / "config.json"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_found_and_the_run_falls_back(truemesh, keys, run, damage):
    before = metrics(run)
    damage(run / "checkpoints" / "step-00000003")
    assert "damaged" in truemesh("export", run / "checkpoints" / "step-00000003", run / "export", status=2).err
    assert "Falling back to step 2" in truemesh("train", keys=keys).err
    assert metrics(run) == before

    for step in (2, 3):
        damage(run / "checkpoints" / f"step-{step:08}")
    assert "no sound checkpoint" in truemesh("train", keys=keys, status=2).err
    assert metrics(run) == before and list(saved_steps(run / "checkpoints")) == [2, 3]


def test_a_newer_format_is_refused(truemesh, keys, run):
    path = run / "checkpoints" / "step-00000003" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3, "sha256": "of another kind"}))
    assert "Upgrade truemesh" in truemesh("train", keys=keys, status=2).err


def test_a_failed_save_leaves_the_last_checkpoint(truemesh, keys, run, monkeypatch):
    def disk_full(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(saving, "commit", disk_full)
        assert "No space left" in truemesh("train", keys=keys | {"train.steps": 4}, status=1).err
    assert "resumed after step 3" in truemesh("train", keys=keys | {"train.steps": 4}).err
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4]


def test_a_finished_run_is_left_as_it_is(truemesh, keys, run):
    before = metrics(run)
    assert json.loads(truemesh("train", "--json", keys=keys).out)["loss"] == before[-1]["loss"]
    assert metrics(run) == before


def test_another_run_in_the_folder_is_refused_and_untouched(truemesh, keys, run, tmp_path):
    other = save_model(tmp_path / "other", CONFIGS["llama"] | {"rms_norm_eps": 1e-3})
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for change, cause in [
        ({"model.name": str(other)}, "rms_norm_eps was 1e-06 and is now 0.001"),
        ({"model.name": "qwen3-tiny"}, "another model"),
        ({"model.pretrained": False}, "other weights"),
        ({"data.train": [str(write_jsonl(tmp_path / "new.jsonl", documents(40, seed=1)))]}, "new.jsonl is new; "),
        ({"data.hold_out": 0.5}, "data.hold_out was 0.0 and is now 0.5"),
        ({"lora.rank": 2}, "lora.rank was 0 and is now 2"),
        ({"train.batch": 4}, "train.batch was 8 and is now 4"),
        ({"train.steps": 2}, "already at step 3"),
    ]:
        assert cause in truemesh("train", keys=keys | change, status=2).err
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_export_in_shards_and_another_dtype(truemesh, run, tmp_path):
    truemesh("export", run, tmp_path / "small", "--dtype", "bfloat16", "--shard-gb", 1e-5)
    assert len(list((tmp_path / "small").glob("*.safetensors"))) > 1
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, tensor in weights_of(truemesh, run).items():
        assert tensor.dtype == torch.float64
        assert torch.equal(model.get_parameter(name), tensor.bfloat16())
    config = json.loads((tmp_path / "small" / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["rope_type"]) == (50, "llama3")


def test_export_replaces_a_model_only_when_asked(truemesh, run, tmp_path):
    dest = tmp_path / "dest"
    truemesh("export", run, dest, "--shard-gb", 1e-5)
    (dest / "README.md").write_text("mine")
    assert "--overwrite" in truemesh("export", run, dest, status=2).err
    result = truemesh("export", run / "checkpoints" / "step-00000002", dest, "--overwrite", "--json")
    assert json.loads(result.out)["step"] == 2
    assert {path.name for path in dest.iterdir()} == {
        "README.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }


@pytest.mark.parametrize("preset", ["llama-tiny", "qwen3-tiny"])
def test_export_carries_the_tokenizer_and_its_chat_template(truemesh, tmp_path, preset):
    short = {"train.steps": 1, "data.seq_len": 16}
    truemesh("train", "--model.name", preset, "--out", tmp_path / "first", keys=short)
    truemesh("export", tmp_path / "first", tmp_path / "base")
    (tmp_path / "base" / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    truemesh("train", "--model.name", tmp_path / "base", "--out", tmp_path / "second", keys=short)
    shutil.rmtree(tmp_path / "base")
    truemesh("export", tmp_path / "second", tmp_path / "tuned")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<hi>"
    prompt = tokenizer("héllo", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=2)[0]).startswith("héllo")
    assert model.config.eos_token_id == tokenizer.eos_token_id


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_reader_opens_a_checkpoint(truemesh, awkward, tmp_path):
    import torch.distributed.checkpoint as dcp

    truemesh("train", "--out", tmp_path / "run", keys=awkward() | {"mesh.tp": 2, "mesh.dp_shard": 2, "train.steps": 1})
    truemesh("export", tmp_path / "run", tmp_path / "export")
    exported = {f"weights/{name}": each.detach() for name, each in opened(tmp_path / "export").named_parameters()}
    read = {name: torch.empty_like(tensor) for name, tensor in exported.items()}
    folder = tmp_path / "run/checkpoints/step-00000001"
    dcp.load(read, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    torch.testing.assert_close(read, exported, rtol=0, atol=0)
