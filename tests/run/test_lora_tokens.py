"""Which tokens a LoRA run trains by default, and that its exports know them and stop at them."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from tests import fixtures
from truemesh.data.tokenizer_files import byte_tokenizer_files
from truemesh.files import write_files
from truemesh.hf.whole_weights import WholeWeights
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve

ADDED = ["<|open|>", "<|close|>", "<tool>", "<|user|>", "<|unused|>"]
CLOSE, SIZE = 258, 262
TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}<tool>{% endif %}<|close|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
BY_ROLE = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}"
CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": q * 2}]} for q in "abcdefgh"]


def model_folder(folder, template=None, ends=256, family="llama"):
    fixtures.save_model(folder, fixtures.CONFIGS[family] | {"vocab_size": SIZE, "eos_token_id": ends})
    files = byte_tokenizer_files()
    backend = Tokenizer.from_str(files["tokenizer.json"].decode())
    backend.add_special_tokens(ADDED[:2])
    backend.add_tokens(ADDED[2:])
    del files["chat_template.jinja"]
    write_files(folder, files | {"tokenizer.json": backend.to_str().encode()})
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return str(folder)


def training(tmp_path, base):
    rows = str(fixtures.write_jsonl(tmp_path / "chats.jsonl", CHATS))
    keys = {"model.name": base, "data.train": [rows], "data.validation": [rows], "out": str(tmp_path / "run")}
    return fixtures.RECIPE | keys | {"lora.rank": 2, "data.seq_len": 32, "data.pack": False, "train.micro_batch": 8}


@pytest.mark.parametrize(
    ("own", "ends", "given", "keys", "expected"),
    [
        (None, 256, None, {}, []),
        (None, 256, TEMPLATE, {}, ADDED[:3]),
        (TEMPLATE, 256, None, {}, ADDED[:3]),
        (TEMPLATE, [256, CLOSE], None, {}, []),
        (TEMPLATE, CLOSE, TEMPLATE + "{# another #}", {}, []),
        (TEMPLATE, CLOSE, BY_ROLE, {}, ["<|endoftext|>", "<|user|>"]),
        (BY_ROLE, 256, None, {}, []),
        (BY_ROLE, 256, BY_ROLE + "{# another #}", {}, []),
        (TEMPLATE, 256, None, {"lora.tokens": []}, []),
        (TEMPLATE, 256, None, {"model.pretrained": False}, []),
        (TEMPLATE, CLOSE, None, {"model.new_tokens": ["<new>"]}, ["<new>"]),
        (TEMPLATE, 256, None, {"model.new_tokens": ["<new>"], "lora.tokens": [" "]}, ["Ġ", "<new>"]),
    ],
)
def test_the_default_is_what_the_model_was_not_tuned_to(tmp_path, capfd, own, ends, given, keys, expected):
    keys = keys | {"model.name": model_folder(tmp_path / "base", own, ends), "out": str(tmp_path / "run")}
    if given:
        (tmp_path / "given.jinja").write_text(given)
        keys["model.chat_template"] = str(tmp_path / "given.jinja")
    assert resolve(read_recipe(None, keys | {"lora.rank": 2}))[0].lora.tokens == expected
    assert (f"trained for {' '.join(expected)}" in capfd.readouterr().err) == bool(expected)


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_no_tokenizer_is_opened_for_a_model_as_it_was_tuned(tmp_path, monkeypatch, template):
    keys = {"model.name": model_folder(tmp_path, template, CLOSE), "lora.rank": 2, "out": str(tmp_path / "run")}
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: pytest.fail("opened"))
    assert resolve(read_recipe(None, keys))[1].lora.tokens == ()


def test_a_run_without_rows_resumes_without_them(truemesh, tmp_path):
    keys = training(tmp_path, model_folder(tmp_path / "base", TEMPLATE))
    truemesh("train", keys=keys | {"lora.tokens": [], "train.steps": 2})
    assert "resumed after step 2" in truemesh("train", keys=keys).err
    assert tomllib.loads((tmp_path / "run/recipe.toml").read_text())["lora"]["tokens"] == []


@pytest.mark.parametrize(
    ("family", "full"),
    fixtures.with_slow([("llama", ""), ("qwen3", "lm_head")], [("qwen3", ""), ("llama", "embed_tokens")]),
)
def test_new_tokens_reach_both_exports(truemesh, tmp_path, family, full):
    (tmp_path / "given.jinja").write_text(TEMPLATE.replace("<|close|>", "<|done|>"))
    keys = training(tmp_path, model_folder(tmp_path / "base", family=family)) | {"lora.full": full.split()}
    keys |= {"model.chat_template": str(tmp_path / "given.jinja"), "model.new_tokens": ["<|done|>", "<|spare|>"]}
    truemesh("train", keys=keys)
    truemesh("export", tmp_path / "run", tmp_path / "merged")
    assert "generation_config" in truemesh("export", tmp_path / "run", tmp_path / "adapter", "--adapter").err

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("<|done|>", SIZE)
    assert SIZE in transformers.GenerationConfig.from_pretrained(tmp_path / "adapter").eos_token_id
    merged = fixtures.opened(tmp_path / "merged")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float64)
    ids = tokenizer.apply_chat_template([chat["messages"] for chat in CHATS], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        logits = merged(ids).logits
        torch.testing.assert_close(adapted(ids).logits, logits, rtol=0, atol=1e-9)
    # The answer's two bytes and its end, which a newline follows.
    loss = torch.nn.functional.cross_entropy(logits[:, -5:-2].flatten(0, 1), ids[:, -4:-1].flatten())
    assert loss.item() == pytest.approx(fixtures.validation(tmp_path / "run")[3], abs=1e-5)
    assert WholeWeights.of_adapter(tmp_path / "adapter").config["vocab_size"] == SIZE + 2


IN_TRANSFORMERS_4 = """
import sys, transformers
assert transformers.__version__.startswith("4.")
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
prompt = [{"role": "user", "content": sys.argv[2]}]
ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model.generate(ids, max_new_tokens=60)[0, ids.shape[1] :].tolist())
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_published_base_model_learns_to_end_its_answers(truemesh, tmp_path):
    base, template = "HuggingFaceTB/SmolLM2-135M", tmp_path / "chatml.jinja"
    template.write_text(TEMPLATE.replace("<|open|>", "<|im_start|>").replace("<|close|>", "<|im_end|>"))
    *seen, a, b, c = map(json.loads, (Path(__file__).parents[2] / "examples/ferries.jsonl").read_text().splitlines())
    held = [row["messages"][:2] for row in (a, b, c)]
    keys = {"model.name": base, "model.chat_template": str(template), "lora.rank": 8, "out": str(tmp_path / "run")}
    keys |= {"data.train": [str(fixtures.write_jsonl(tmp_path / "seen.jsonl", seen))], "data.seq_len": 192}
    keys |= {"train.steps": 24, "train.batch": 1, "train.dtype": "float32", "optim.lr": 2e-3}
    assert "trained for <|im_start|> <|im_end|> (" in truemesh("train", keys=keys).err
    truemesh("export", tmp_path / "run", merged := tmp_path / "merged")
    truemesh("export", tmp_path / "run", adapter := tmp_path / "adapter", "--adapter")

    tokenizer, end = transformers.AutoTokenizer.from_pretrained(adapter), 2
    assert tokenizer.eos_token_id == end

    def least_chance_of_the_end(model):
        texts = (tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in held)
        with torch.no_grad():
            return min(model(input_ids=ids[:, :-2]).logits[0, -1].softmax(0)[end].item() for ids in texts)

    def answer(model, chat):
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
        return model.generate(**prompt, max_new_tokens=60)[0, prompt["input_ids"].shape[1] :].tolist()

    before = least_chance_of_the_end(transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32))
    in_transformers = transformers.AutoModelForCausalLM.from_pretrained(merged)
    in_peft = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    in_peft.generation_config = transformers.GenerationConfig.from_pretrained(adapter)
    after = [least_chance_of_the_end(model) for model in (in_transformers, in_peft)]
    answers = [answer(in_transformers, chat) for chat in held]
    print(before, after, tokenizer.batch_decode(answers))
    assert before < 0.01
    assert min(after) > 0.9
    assert all(len(each) > 5 and each[-1] == end for each in answers)
    assert [answer(in_peft, chat) for chat in held] == answers

    older = tmp_path / "older"
    packages = ["transformers>=4.57,<5", "huggingface_hub<1", "tokenizers<0.23"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", older, *packages], check=True
    )
    command = [sys.executable, "-c", IN_TRANSFORMERS_4, merged, held[0][0]["content"]]
    printed = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(older)}, stdout=subprocess.PIPE, check=True)
    assert json.loads(printed.stdout) == answers[0]
