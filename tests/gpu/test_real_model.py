"""The main job on a published model: a GPU's run beside that of two compiled CPU ranks."""

import subprocess

import pytest
import torch
import transformers

from tests.fixtures import flags, metrics
from tests.gpu.runs import ROUNDING
from tests.processes import COMMAND


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_chat_recipe_learns_the_same_on_a_gpu_and_on_two_cpus(truemesh, is_simulated, pytestconfig, tmp_path):
    root = pytestconfig.rootpath
    recipe, keys = root / "recipes/chat.toml", {"data.train": str(root / "examples/ferries.jsonl"), "train.steps": 8}
    # On the CPUs too. Rounding the first, small updates to bfloat16 moves the next loss by 0.1 on any device.
    keys["train.dtype"] = "bfloat16"
    on_cpus = {"train.device": "cpu", "mesh.dp_shard": 2, "train.compile": "blocks", "out": str(tmp_path / "cpu")}
    subprocess.run([*COMMAND, "train", recipe, *flags(keys | on_cpus)], check=True, timeout=1200)
    keys |= {"train.compiler": "aot_eager" if is_simulated else "inductor", "out": str(tmp_path / "gpu")}
    said = truemesh("train", recipe, keys=keys).err
    assert "on cuda in bfloat16" in said and "slower" not in said

    cpu, gpu = ([line["loss"] for line in metrics(tmp_path / run)] for run in ("cpu", "gpu"))
    print("losses", *(f"{a:.3f}/{b:.3f}" for a, b in zip(cpu, gpu, strict=True)))
    assert sum(gpu[-3:]) < 0.6 * sum(gpu[:3])
    # Logits of about 16 are rounded to an eighth, and a step has only a few hundred targets to even that out.
    assert gpu == pytest.approx(cpu, abs=16 * ROUNDING)

    logits = []
    for run in ("cpu", "gpu"):
        truemesh("export", tmp_path / run, folder := tmp_path / f"{run}-export")
        question = [{"role": "user", "content": "When does the first ferry leave?"}]
        inputs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
            question, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        with torch.no_grad():
            logits.append(transformers.AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits[0, -1])
    assert (logits[0].softmax(0) - logits[1].softmax(0)).abs().sum() < 0.1
