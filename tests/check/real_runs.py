"""Runs that are small enough to make for real, and far larger than their miniatures. Together they use every layer.

truemesh is imported only inside the functions, so that the mutation run can change it first.
"""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

_LORA = {"lora.rank": 4, "lora.dropout": 0.1, "lora.targets": ["*", "experts"], "lora.tokens": ["e", "t"]}
_REWARD = "truemesh.verifier.random_rows:reward_of_ids"
_GRPO = {"task": "grpo", "grpo.rewards": [_REWARD], "grpo.group": 3, "grpo.max_tokens": 6, "train.batch": 2}
# Each has a model, a layout, and other keys. The cheapest come first.
RUNS = {
    "tp": ("qwen3-tiny", "tp=3,train.recompute=selective", {}),
    "pp": ("gemma4-tiny", "pp=3,schedule=interleaved,train.batch=9,train.micro_batch=1", {}),
    "lora": ("gpt-oss-tiny", "tp=3,train.recompute=full", _LORA),
    "cp": ("nemotron-h-tiny", "cp=3,optim.kind=muon", {}),
    "graph": (
        "olmo3-tiny",
        "dp_replicate=2,dp_shard=2,train.weights=graph,train.hold_weights=false,train.batch=8,train.micro_batch=1",
        {},
    ),
    "ep": ("deepseek-v3-tiny", "dp_shard=2,tp=2,ep=4", {"model.mtp_weight": 0.2, "moe.aux_loss": 0.01}),
    "images": ("qwen3.5-moe-tiny", "cp=2,tp=2,ep=2", {}),
    "deepstack": ("qwen3-vl-moe-tiny", "pp=2,tp=2,sequence_parallel=false,schedule=zero_bubble", {}),
    "distill": ("deepseek-v3-tiny", "tp=3", {"task": "distill", "distill.teacher": "llama-tiny"}),
    "dpo": ("gemma4-moe-tiny", "pp=2,tp=2,ep=2", {"task": "dpo"}),
    "mamba": ("nemotron-h-tiny", "tp=3", _GRPO),
    "delta": ("qwen3.5-text-tiny", "tp=3", _GRPO),
    "patches": ("qwen3.5-tiny", "cp=3,train.weights=graph", {}),
    "nf4": ("llama-tiny", "dp_shard=3,tp=2", {"lora.rank": 4, "lora.base": "nf4"}),
    "replicas": (
        "mixtral-tiny",
        "dp_replicate=3,dp_shard=2,train.weights=graph,train.batch=12,train.micro_batch=1",
        {},
    ),
    "reproducible": ("qwen3-moe-tiny", "dp_shard=3,train.reproducible=true", {}),
}


def keys_of(name, folder, seq_len):
    """Writes its data into `folder`."""
    from tests.fixtures import mesh_keys
    from truemesh.models.source import find_model
    from truemesh.verifier.random_rows import RowWriter

    model, layout, others = RUNS[name]
    shape = {"grpo": "prompts", "dpo": "pairs"}.get(others.get("task"))
    writer = RowWriter(256, seq_len, find_model(model).image_format(None), shape)
    folder.mkdir(exist_ok=True)
    keys = {
        "model.name": model,
        "data.train": [writer.write(folder / "rows.jsonl", 40)],
        "data.validation": [writer.write(folder / "held.jsonl", 7)],
        "data.seq_len": seq_len,
        "data.cache": str(folder / "cache"),
        "train.steps": 3,
        "train.batch": 6,
        "train.check": False,
        "optim.warmup": 1,
        "optim.lr": 1e-3,
        "checkpoint.every": 2,
        "checkpoint.background": True,
        "report.tensorboard": False,
        "report.picture": False,
    }
    return keys | mesh_keys(layout) | others


def train(keys, out, around=lambda work, rank: work(rank)):
    """As the command does it. `around` is given each rank's work. Returns the lines that the run logged."""
    from truemesh.launch.local import LocalRanks
    from truemesh.run import loop
    from truemesh.run.job import prepare_training
    from truemesh.run.recipe_file import read_recipe

    recipe = read_recipe(None, keys | {"out": str(out)})
    with ExitStack() as held, LocalRanks(recipe.mesh.ranks, "cpu") as ranks:
        job = replace(prepare_training(recipe, held), writes=False)  # which only adds messages and a signal's handler
        ranks.call(partial(around, partial(loop.train, job)))
    return [json.loads(line) for name in ("metrics", "validation") for line in (out / f"{name}.jsonl").open()]
