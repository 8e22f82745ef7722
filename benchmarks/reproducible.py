"""What a step costs with `train.reproducible`, over the plain step of the same recipe.

    python benchmarks/reproducible.py [--models dense moe hybrid] [--tokens 128 512 2048] [--layouts "" dp_shard=2]

Both engines live in the same ranks, on one thread each, and take steps in turn. A step has 4,096 tokens in float32. The
plain run has its default micro-batch unless --micro-batch is given. Each figure is the median ratio of a pair of steps:
by the clock, and by the CPU time of all ranks.
"""

import argparse
import contextlib
import io
import json
import os
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from truemesh.launch.local import launch
from truemesh.models.registry import PRESETS
from truemesh.parallel.ranks import gather_objects
from truemesh.run.job import prepare_training
from truemesh.run.loop import take_step
from truemesh.run.recipe_file import read_recipe

VOCABULARY = 2048
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 64, "intermediate_size": 1024, "max_position_embeddings": 4096}
_HYBRID = PRESETS["qwen3.5-tiny"].get("text_config", PRESETS["qwen3.5-tiny"])
MODELS = {
    "dense": {**PRESETS["llama-tiny"], **_SIZES},
    "moe": {**PRESETS["qwen3-moe-tiny"], **_SIZES, "moe_intermediate_size": 256},
    "hybrid": {**_HYBRID, **_SIZES, "model_type": "qwen3_5_text"},
}


def keys_of(folder, model, tokens, layout, step_tokens):
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(VOCABULARY), k=tokens)} for _ in range(2 * step_tokens // tokens)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "config.json").write_text(json.dumps(MODELS[model]))
    keys = {"model.name": str(folder), "model.pretrained": False, "data.train": str(folder / "rows.jsonl")}
    keys |= {"data.seq_len": tokens, "data.cache": str(folder / "cache"), "train.batch": step_tokens // tokens}
    sizes = (item.split("=") for item in layout.split(",") if item)
    return keys | {"train.device": "cpu"} | {f"mesh.{axis}": int(size) for axis, size in sizes}


def time_steps(jobs, steps):
    """For each step but the first: [plain, reproducible], each in seconds by the clock and of the CPUs."""
    mesh = jobs[0].connect()
    engines, times = [job.build_engine(mesh) for job in jobs], []
    for step in range(1, steps + 2):
        times.append([])
        for job, engine in zip(jobs, engines, strict=True):
            batches = job.micro_batches(step, mesh)
            gather_objects(None)
            clock, cpu = time.perf_counter(), time.process_time()
            engine.forward_backward(batches)
            take_step(engine)
            clocks, cpus = zip(*gather_objects((time.perf_counter() - clock, time.process_time() - cpu)), strict=True)
            times[-1].append((max(clocks), sum(cpus)))
    return times[1:]


def measure(model, tokens, layout, options):
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as held:
        keys = keys_of(Path(name), model, tokens, layout, options.step_tokens)
        plain = {"train.micro_batch": options.micro_batch} if options.micro_batch else {}
        with contextlib.redirect_stderr(io.StringIO()):
            jobs = [
                prepare_training(read_recipe(None, keys | own | {"out": f"{name}/{number}"}), held)
                for number, own in enumerate((plain, {"train.reproducible": True}))
            ]
        settings = jobs[0].settings
        times = launch(partial(time_steps, jobs, options.steps), settings.mesh.ranks, "cpu")
    clock, cpu = (statistics.median(ours[at] / plain[at] for plain, ours in times) for at in (0, 1))
    seconds = statistics.median(plain[0] for plain, _ in times)
    cells = [model, tokens, settings.mesh, settings.train.micro_batch, f"{seconds:.2f}", f"{clock:.2f}", f"{cpu:.2f}"]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 512, 2048], help="of a row")
    parser.add_argument("--layouts", nargs="+", default=["", "dp_shard=2"])
    parser.add_argument("--micro-batch", type=int, help="of the plain run")
    parser.add_argument("--step-tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Model | Row | Mesh | Plain micro-batch | Plain step, s | Ratio by the clock | Ratio of CPU time |")
    print("|---" * 7 + "|")
    for model in options.models:
        for layout in options.layouts:
            for tokens in options.tokens:
                measure(model, tokens, layout, options)


if __name__ == "__main__":
    main()
