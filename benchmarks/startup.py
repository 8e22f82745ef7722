"""Seconds from `truemesh train` to the end of its first step, eager, on one rank and on two. Nothing is cached."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = {
    "the demo, on two ranks": "",
    "llama-small, one rank": "--model.name llama-small --data.seq-len 512 --train.batch 2",
    "llama-small, dp_shard=2": "--model.name llama-small --data.seq-len 512 --train.batch 2 --mesh.dp-shard 2",
    "qwen3.5-moe-text-small, dp_shard=2": "--model.name qwen3.5-moe-text-small --data.seq-len 512 --train.batch 2 "
    "--mesh.dp-shard 2",
}
RUNS = 3


def seconds_to_first_step(flags):
    with tempfile.TemporaryDirectory() as folder:
        metrics, started = Path(folder, "run", "metrics.jsonl"), time.perf_counter()
        command = [sys.executable, "-m", "truemesh", "train", *flags.split(), "--train.steps", "1"]
        command += ["--out", metrics.parent, "--data.cache", Path(folder, "cache")]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
            while run.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                time.sleep(0.05)
            seconds, (_, errors) = time.perf_counter() - started, run.communicate()
        if run.returncode:
            raise SystemExit(errors)
    return seconds


def main():
    for name, flags in JOBS.items():
        times = [seconds_to_first_step(flags) for _ in range(RUNS)]
        print(f"{name:36}{statistics.median(times):5.1f} s ({min(times):.1f}-{max(times):.1f})", flush=True)


if __name__ == "__main__":
    main()
