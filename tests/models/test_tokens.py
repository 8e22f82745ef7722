"""model.tokenizer, model.chat_template and model.new_tokens."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import fixtures
from tests.fixtures import CONFIGS, mesh_keys, opened, with_slow, write_jsonl
from tests.tracing import assert_same, trace
from truemesh.data.tokenizer import Tokenizer
from truemesh.data.tokenizer_files import byte_tokenizer_files
from truemesh.errors import InputError
from truemesh.files import write_files
from truemesh.models.source import find_model

TEMPLATE = """\
{% for message in messages %}<|open|>{{ message["role"] }}
{{ message["content"] + '<|shut|>\\n' }}{% endfor %}
{% if add_generation_prompt %}<|open|>assistant
{% endif %}"""
MARKERS = ["<|open|>", "<|shut|>"]
PROMPT = "<|open|>user\nQ<|shut|>\n<|open|>assistant\n"


def base_model(folder, name="llama", rows=257):
    config, sizes = CONFIGS[name], {"vocab_size": rows, "eos_token_id": 256}
    config = config | ({"text_config": config["text_config"] | sizes} if "vision" in name else sizes)
    write_files(fixtures.save_model(folder, config), byte_tokenizer_files())
    return folder


def prompt_of(tokenizer):
    return tokenizer.apply_chat_template([{"role": "user", "content": "Q"}], tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("t.jinja", TEMPLATE.encode()),
        ("t.jinja", (TEMPLATE + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("t.txt", TEMPLATE.encode("utf-16")),
        ("t.jinja", json.dumps(TEMPLATE).encode() + b",\n"),
        ("t.jinja", json.dumps(TEMPLATE)[1:-1].encode()),
        ("t.json", json.dumps({"chat_template": TEMPLATE}).encode()),
        ("folder/chat_template.jinja", TEMPLATE.encode()),
        ("folder/chat_template.json", json.dumps({"chat_template": TEMPLATE}).encode()),
        (
            "folder/tokenizer_config.json",
            json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]}).encode(),
        ),
    ],
    ids=["plain", "windows", "utf-16", "quoted", "escaped", "json", "folder", "processor's", "named"],
)
def test_a_template_is_read_as_it_is_saved(tmp_path, file, content):
    write_files(tmp_path, {file: content})
    source = find_model("llama-tiny", chat_template=str(tmp_path / file.partition("/")[0]))
    assert prompt_of(Tokenizer(source.files).opened) == PROMPT


def test_no_other_template_stays(tmp_path):
    settings = json.loads(byte_tokenizer_files()["tokenizer_config.json"]) | {"chat_template": "stale"}
    stale = {"additional_chat_templates/tool_use.jinja": b"stale", "chat_template.json": b'{"chat_template": "stale"}'}
    write_files(base_model(tmp_path / "base"), stale | {"tokenizer_config.json": json.dumps(settings).encode()})
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    files = find_model(str(tmp_path / "base"), chat_template=str(tmp_path / "t.jinja")).files
    assert [name for name, content in files.items() if b"stale" in content] == []


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.jinja", "{% for m in messages %}\n{{ .Prompt }}", "not valid Jinja: line 2"),
        ("t.jinja", "User: {prompt}", "never reads `messages`"),
        ("t.jinja", "", "has no chat template"),
        (".", TEMPLATE, "has no chat template"),
        ("./tt.jinja", TEMPLATE, "Did you mean t.jinja"),
        ("chatml", TEMPLATE, "no file, folder or hub id"),
        (TEMPLATE, TEMPLATE, "Save it as a .jinja file"),
    ],
    ids=range(7),
)
def test_a_bad_template_is_refused(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.jinja").write_text(content)
    with pytest.raises(InputError, match=cause):
        find_model("llama-tiny", chat_template=name)


def test_markers_that_are_no_tokens_are_named(tmp_path, capfd):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    for tokens, missing in (([], MARKERS), (MARKERS[:1], MARKERS[1:])):
        find_model("llama-tiny", chat_template=str(tmp_path / "t.jinja"), new_tokens=tokens)
        assert capfd.readouterr().err.count(f"model.new_tokens: {json.dumps(missing)}") == 1
    find_model("llama-tiny", chat_template=str(tmp_path / "t.jinja"), new_tokens=MARKERS)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("rows", "after"), [(257, 259), (258, 259), (264, 264)])
def test_the_vocabulary_grows_only_if_it_lacks_room(tmp_path, rows, after):
    source = find_model(str(base_model(tmp_path, rows=rows)), new_tokens=[*MARKERS, "<|endoftext|>", MARKERS[0]])
    assert source.config["vocab_size"] == json.loads(source.files["config.json"])["vocab_size"] == after
    assert Tokenizer(source.files).opened.encode("<|shut|><|endoftext|><|open|>") == [258, 256, 257]


def test_a_model_of_ones_own_needs_the_room():
    with pytest.raises(InputError, match="has 1257 tokens"):
        find_model("examples.gated_bigram:build", new_tokens=[f"<{n}>" for n in range(1000)])


@pytest.fixture
def keys_with_new_tokens(tmp_path):
    def keys(model):
        (tmp_path / "t.jinja").write_text(TEMPLATE)
        rows = [{"prompt": "Q" * n, "completion": "A" * (3 - n)} for n in (1, 2)] * 8
        return fixtures.RECIPE | {
            "model.name": str(base_model(tmp_path / "base", model)),
            "model.chat_template": str(tmp_path / "t.jinja"),
            "model.new_tokens": MARKERS,
            "data.train": [str(write_jsonl(tmp_path / "rows.jsonl", rows))],
            "data.seq_len": 32,
        }

    return keys


@pytest.mark.parametrize(
    ("model", "layout"), with_slow([("qwen3", "dp_shard=2,tp=2")], [("llama", "pp=2,tp=2"), ("qwen3.5-vision", "tp=3")])
)
def test_new_rows_start_as_the_mean_on_every_mesh(keys_with_new_tokens, tmp_path, model, layout):
    keys = keys_with_new_tokens(model) | {"train.steps": 1}
    expected = trace(keys)
    assert_same(trace(keys | mesh_keys(layout)), expected, 1e-9)
    grown = {name: old for name, old in load_file(tmp_path / "base/model.safetensors").items() if len(old) == 257}
    assert len(grown) == (2 if model == "qwen3" else 1)
    for name, old in grown.items():
        wanted = torch.cat([old, old.double().mean(0).float().expand(2, -1)])
        torch.testing.assert_close(expected[f"initial/{name}"].float(), wanted, rtol=0, atol=1e-9)


def test_a_run_with_new_tokens_resumes_and_opens_in_transformers(truemesh, keys_with_new_tokens, tmp_path):
    keys = keys_with_new_tokens("llama") | {"optim.schedule": "constant"}
    truemesh("train", "--out", tmp_path / "whole", keys=keys)
    truemesh("train", "--out", tmp_path / "run", keys=keys | {"train.steps": 1})
    truemesh("train", tmp_path / "run/recipe.toml", "--train.steps", 3)
    assert fixtures.metrics(tmp_path / "run") == fixtures.metrics(tmp_path / "whole")

    truemesh("export", tmp_path / "run", tmp_path / "export")
    model, loading = opened(tmp_path / "export", output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert not any(loading.values())
    assert len(model.lm_head.weight) == len(tokenizer) == 259
    assert prompt_of(tokenizer) == PROMPT
    assert tokenizer.decode([257, 258], skip_special_tokens=True) == ""
    assert 258 in model.generation_config.eos_token_id


def test_another_tokenizer_keeps_the_sampling_settings_and_corrects_the_ids(tmp_path, capfd):
    other = Tokenizer(byte_tokenizer_files()).opened
    other.add_special_tokens({"eos_token": "<end>", "bos_token": "<start>", "extra_special_tokens": ["<call>"]})
    other.save_pretrained(tmp_path / "other")
    end, start, call = other.convert_tokens_to_ids(["<end>", "<start>", "<call>"])
    (tmp_path / "other/generation_config.json").write_text(json.dumps({"eos_token_id": [end, call], "top_k": 3}))
    sampling = {"do_sample": True, "temperature": 0.6}
    own = sampling | {"eos_token_id": [256, 257], "bos_token_id": 5, "pad_token_id": 6, "suppress_tokens": [258]}
    files = byte_tokenizer_files(vision=True) | {"generation_config.json": json.dumps(own).encode()}
    write_files(base_model(tmp_path / "base", rows=261), files)

    files = find_model(str(tmp_path / "base"), tokenizer=str(tmp_path / "other")).files
    ids = {"eos_token_id": [end, call, 256], "bos_token_id": start, "pad_token_id": 256}
    assert json.loads(files["generation_config.json"]) == sampling | ids
    assert "loses suppress_tokens" in capfd.readouterr().err


@pytest.mark.parametrize("is_own", [False, True])
def test_a_tokenizer_is_spelled_as_transformers_4_reads_it(tmp_path, is_own):
    saved = Tokenizer(byte_tokenizer_files()).opened
    saved.add_special_tokens({"extra_special_tokens": ["<call>"]})
    saved.save_pretrained(base_model(tmp_path, rows=258))
    files = (find_model(str(tmp_path)) if is_own else find_model("llama-tiny", str(tmp_path))).files
    settings = json.loads(files["tokenizer_config.json"])
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "extra_special_tokens" not in settings  # transformers 4 takes it for a dict
    assert "<call>" in Tokenizer(files).opened.all_special_tokens
