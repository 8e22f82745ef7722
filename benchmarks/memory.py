"""Each rank's peak resident memory through loading, training and saving a real model. Linux only.

python benchmarks/memory.py [more flags for truemesh train]
"""

import contextlib
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

JOB = (
    "--model.name HuggingFaceTB/SmolLM2-135M --mesh.dp-shard 2 --data.seq-len 128 --train.batch 2 --train.steps 12 "
    "--checkpoint.every 4 --optim.lr 5e-5 --train.device cpu"
)


def main():
    peaks = {}
    with tempfile.TemporaryDirectory() as out:
        launcher = psutil.Popen([sys.executable, "-m", "truemesh", "train", *JOB.split(), "--out", out, *sys.argv[1:]])
        while launcher.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                ranks = [rank for server in launcher.children() for rank in server.children()]
                for name, process in [("launcher", launcher), *((f"rank {i}", rank) for i, rank in enumerate(ranks))]:
                    # The kernel's own high-water mark, which misses no peak between two looks.
                    if mark := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                        peaks[name] = max(peaks.get(name, 0), int(mark[1]) * 1024)
            time.sleep(0.05)
    for name, peak in peaks.items():
        print(f"{name:10}{peak / 1e9:.2f} GB")
    return launcher.returncode


if __name__ == "__main__":
    sys.exit(main())
