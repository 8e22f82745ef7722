"""Model folders as people have them, on this machine and on a hub that the test serves."""

import hashlib
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pydoc_data.topics import topics
from urllib.parse import urlparse

import pytest
import sentencepiece
import torch

from tests import fixtures
from tests.fixtures import CONFIGS, mesh_keys, opened
from tests.models.test_source import rewrite
from tests.tracing import assert_same, trace
from truemesh.data.tokenizer import Tokenizer
from truemesh.errors import InputError
from truemesh.models.config import read_config
from truemesh.models.source import find_model


@pytest.fixture
def copy(awkward, tmp_path):
    return shutil.copytree(awkward()["model.name"], tmp_path / "model")


def as_torch_files(folder, shards=1, **options):
    """With the tied head too, as torch saves it."""
    tensors = dict(opened(folder).state_dict())
    names = (
        [f"pytorch_model-{n + 1:05}-of-{shards:05}.bin" for n in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    )
    places = {key: names[index % shards] for index, key in enumerate(tensors)}
    for name in names:
        torch.save({key: tensors[key] for key in tensors if places[key] == name}, folder / name, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()
    torch.save(range(3), folder / "training_args.bin")


@pytest.mark.parametrize(
    ("layout", "options"), [("tp=2", {"shards": 3}), ("", {}), ("", {"_use_new_zipfile_serialization": False})]
)
def test_torchs_own_files_load_alike(awkward, copy, layout, options):
    as_torch_files(copy, **options)
    keys = awkward() | {"train.steps": 1} | mesh_keys(layout)
    if "_use_new_zipfile_serialization" in options and not _opens_safely(copy / "pytorch_model.bin"):
        with pytest.raises(InputError, match="in the format from before torch"):
            trace(keys | {"model.name": str(copy)})
    else:
        assert_same(trace(keys | {"model.name": str(copy)}), trace(keys), 0)


def _opens_safely(path):
    with suppress(pickle.UnpicklingError):
        return bool(torch.load(path, weights_only=True))
    return False


class _MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_runs_no_code_and_a_damaged_one_is_refused(truemesh, awkward, copy):
    as_torch_files(copy)
    path, keys = copy / "pytorch_model.bin", awkward() | {"model.name": str(copy), "out": str(copy / "run")}
    path.write_bytes(path.read_bytes()[:1000])
    assert "Download or copy the model again" in truemesh("train", keys=keys, status=2).err
    torch.save({"weight": _MakesAFolder(copy / "ran")}, path)
    assert "could run code" in truemesh("train", keys=keys, status=2).err
    assert not (copy / "ran").exists()


def test_a_model_that_fsdp_saved():
    config = read_config(CONFIGS["llama"] | {"architectures": ["FSDPLlamaForCausalLM"]}, "config.json")
    assert config["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize("extra", [{}, {"lora.rank": 2}], ids=["full", "lora"])
def test_a_tied_config_with_a_head_of_its_own_is_untied_as_in_transformers(truemesh, awkward, copy, tmp_path, extra):
    rewrite(copy, lambda tensors: tensors.update({"lm_head.weight": torch.randn(67, 24)}))
    keys = awkward() | extra | {"model.name": str(copy), "train.steps": 1, "optim.lr": 0.0, "optim.groups": []}
    assert truemesh("train", "--out", tmp_path / "run", keys=keys).err.count("both are kept, and not tied") == 1
    truemesh("export", tmp_path / "run", tmp_path / "export", "--dtype", "float32")
    assert not json.loads((tmp_path / "export/config.json").read_text())["tie_word_embeddings"]
    ids = torch.arange(9)[None]
    assert torch.equal(opened(tmp_path / "export")(ids).logits, opened(copy)(ids).logits)
    assert find_model(str(copy), pretrained=False).config["tie_word_embeddings"]


def test_a_tokenizer_model_alone_tokenises_as_sentencepiece_does(tmp_path):
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    lines, text = iter(topics["assignment"].splitlines()), "A name, and é"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=(model := io.BytesIO()), vocab_size=400, **settings
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"] | {"vocab_size": 400}))
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(
        text, add_bos=True, add_eos=True
    )
    for source in (find_model(str(tmp_path)), find_model("llama-tiny", str(tmp_path))):
        assert Tokenizer(source.files).encode([text]) == [expected]
        assert "tokenizer.json" in source.files


def test_a_mistyped_folder_is_matched_to_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned").mkdir()
    for name in ("tunde", "./tunde", "tunde/"):
        with pytest.raises(InputError, match="Did you mean tuned"):
            find_model(name)


@pytest.mark.slow
def test_a_hub_that_cannot_list_a_commit_serves_torchs_files(awkward, copy, tmp_path):
    as_torch_files(copy, shards=2)

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path, body = urlparse(self.path).path, None
            if path == "/api/models/some/model/tree/main":
                listed = [{"type": "file", "path": each.name, "size": 1, "oid": "a" * 40} for each in copy.iterdir()]
                body = json.dumps(listed).encode()
            elif path.startswith("/some/model/resolve/"):
                body = (copy / path.rpartition("/")[2]).read_bytes()
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest()[:40])
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

    def train(name, out, **more):
        keys = fixtures.flags(awkward() | {"model.name": name, "out": str(tmp_path / out)})
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        options = {"env": os.environ | settings | more, "cwd": tmp_path, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-m", "truemesh", "train", *keys], **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            (tmp_path / "some/models").mkdir(parents=True)
            online, absent = train("some/model", "online"), train("some/modelss", "absent")
        finally:
            server.shutdown()
    offline = train("some/model", "offline", HF_HUB_OFFLINE="1")
    assert online.returncode == offline.returncode == 0, online.stderr + offline.stderr
    assert "is the one on the Hugging Face hub" in online.stderr
    assert absent.returncode == 2 and "Did you mean some/models?" in absent.stderr
    expected = trace(awkward())["1/loss"].item()
    for out in ("online", "offline"):
        assert fixtures.metrics(tmp_path / out)[0]["loss"] == pytest.approx(expected, rel=1e-12)
