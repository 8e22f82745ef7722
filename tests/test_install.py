"""From each kind of installation, and outside the checkout, the demo learns and a published model is fine-tuned."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.fixtures import metrics, validation

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = f"""
out = "runs/chat"
model.name = "{MODEL}"
data = {{ train = "chats.jsonl", validation = "chats.jsonl", seq_len = 128 }}
train = {{ steps = 2, batch = 2, device = "cpu" }}
optim = {{ lr = 1e-4, schedule = "constant" }}
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_trains_and_fine_tunes(tmp_path, source):
    # The checkout must not stand in for what was installed.
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, **environment):
        result = subprocess.run(command, cwd=tmp_path, env=outside | environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        requirement = next(tmp_path.glob("*.whl"))
    run(sys.executable, "-m", "venv", "venv")
    run(tmp_path / "venv/bin/pip", "install", "--constraint", ROOT / "constraints.txt", requirement)

    truemesh = tmp_path / "venv/bin/truemesh"
    imported = run(tmp_path / "venv/bin/python", "-c", "import truemesh; print(truemesh.__file__)")
    assert Path(imported.strip()).is_relative_to(tmp_path)

    assert json.loads(run(truemesh, "train", "--json", HF_HUB_OFFLINE="1"))["ranks"] == 2
    lines = metrics(tmp_path / "runs" / "demo")
    assert lines[-1]["loss"] < 0.6 * lines[0]["loss"]

    chats = (ROOT / "examples/ferries.jsonl").read_text().splitlines(keepends=True)[:4]
    (tmp_path / "chats.jsonl").write_text("".join(chats))
    (tmp_path / "chat.toml").write_text(RECIPE)
    run(truemesh, "train", "chat.toml")
    run(truemesh, "export", "runs/chat", "tuned")
    losses = validation(tmp_path / "runs" / "chat")
    assert losses[2] < losses[0]

    # transformers opens the export, and it is the tuned model.
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    texts = [tokenizer.apply_chat_template(json.loads(chat)["messages"], tokenize=False) for chat in chats]
    documents = [tokenizer(text, return_tensors="pt").input_ids for text in texts]

    def loss_of(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        with torch.no_grad():
            return sum(model(ids, labels=ids).loss.item() for ids in documents)

    assert loss_of(tmp_path / "tuned") < loss_of(MODEL)
