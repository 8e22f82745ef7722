"""Wall time and peak memory of `truemesh check` and `truemesh verify`, as whole commands with their start-up.

python benchmarks/audit.py [--families]
"""

import os
import subprocess
import sys
import time

CHECK = "check --mesh.tp 8 --data.seq-len 8192 --train.dtype bfloat16 --train.recompute selective"
# One row a pass in every check, so that only the model and the number of ranks differ.
CHECK += " --train.micro-batch 1"
EVERY_AXIS = "--mesh.pp 8 --mesh.dp-shard 32 --mesh.cp 2 --mesh.ep 64 --mesh.schedule dualpipe"
ON_GPUS = "verify --train.device cuda --train.batch 64 --mesh.tp 2"
CASES = {
    "check, Llama 1B (16 layers), 16 ranks": f"{CHECK} --model.name llama-3.2-1b --mesh.dp-shard 2",
    "check, Llama 405B (126 layers), 16 ranks": f"{CHECK} --model.name llama-3.1-405b --mesh.dp-shard 2",
    "check, Llama 405B, 4,096 ranks": f"{CHECK} --model.name llama-3.1-405b --mesh.dp-shard 512",
    "check, DeepSeek-V3 671B, 4,096 ranks": f"{CHECK} --model.name deepseek-v3-671b {EVERY_AXIS}",
    "check, Qwen3.5 397B, 4,096 ranks": f"{CHECK} --model.name qwen3.5-397b-a17b {EVERY_AXIS}",
    "verify, Qwen3 8B, 8 ranks": "verify --model.name qwen3-8b --mesh.dp-replicate 2 --mesh.dp-shard 2 --mesh.tp 2",
    "verify, Qwen3 8B, 8 GPUs": f"{ON_GPUS} --model.name qwen3-8b --mesh.pp 2 --mesh.dp-shard 2",
    "verify, Qwen3 30B-A3B, 8 GPUs": f"{ON_GPUS} --model.name qwen3-30b-a3b --mesh.dp-shard 4 --mesh.ep 4",
}
# The largest of each other family.
DENSE = (
    "qwen1.5-110b qwen3-32b mistral-large-123b phi-4-14b olmo-3-32b granite-3.3-8b smollm3-3b gemma-3-27b gemma-4-31b"
)
DENSE += " gemma-4-e4b"
SPARSE = "qwen3-235b-a22b qwen3-next-80b-a3b qwen3-vl-235b-a22b gpt-oss-120b mixtral-8x22b glm-4.5-355b-a32b"
SPARSE += " nemotron-3-ultra-550b"
FAMILIES = {
    f"check, {name}, 512 ranks": f"{CHECK} --model.name {name} --mesh.pp 4 --mesh.dp-shard 8 --mesh.cp 2 --mesh.ep {ep}"
    for names, ep in ((DENSE, 1), (SPARSE, 8))
    for name in names.split()
}


def main():
    for name, arguments in (FAMILIES if "--families" in sys.argv else CASES).items():
        command = [sys.executable, "-m", "truemesh", *arguments.split()]
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"This failed: {' '.join(command)}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{name:44}{time.perf_counter() - started:6.1f} s {peak / 2**30:6.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
