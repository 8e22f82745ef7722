"""Time and memory to prepare 100 MB and 1 GB of text, and what a resume then reads. Linux only; needs 4 GB of disk.

The text is Python's documentation with its sentences drawn at random, in documents of about 2 kB, as JSONL.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"


def write_text(path, size):
    sentences, draw = " ".join(" ".join(topics.values()).split()).split(". "), random.Random(0)
    with path.open("w") as file:
        while file.tell() < size:
            file.write(json.dumps({"text": ". ".join(draw.choices(sentences, k=draw.randint(1, 24)))}) + "\n")


def measured(*arguments):
    """Its result, its seconds, its peak resident MB, and the MB that it read from files."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, "-m", "truemesh", *map(str, arguments), "--json"]
        run = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors)
        output = run.stdout.read()
        os.waitid(os.P_PID, run.pid, os.WEXITED | os.WNOWAIT)
        read = int(re.search(r"rchar: (\d+)", Path(f"/proc/{run.pid}/io").read_text())[1])
        _, run.returncode, usage = os.wait4(run.pid, 0)
        if run.returncode:
            errors.seek(0)
            raise SystemExit(errors.read())
    return json.loads(output), time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, read / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[1, 100, 1000])
    print(f"{'MB':>6}{'tokens':>14}   prepare:{'s':>7}{'peak MB':>9}   resume:{'s':>6}{'read MB':>9}")
    for size in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_text(text := Path(folder, "text.jsonl"), size * 1e6)
            flags = ["--model.name", "llama-tiny", "--model.tokenizer", TOKENIZER, "--train.batch", 1]
            flags += ["--data.train", text, "--data.cache", Path(folder, "cache"), "--out", Path(folder, "run")]
            found, seconds, peak, _ = measured("data", *flags)
            measured("train", *flags, "--train.steps", 1)
            _, again, _, read = measured("train", *flags, "--train.steps", 2)
        print(f"{size:6,.0f}{found['tokens']:14,}{seconds:18.1f}{peak:9.0f}{again:16.1f}{read:9.0f}", flush=True)


if __name__ == "__main__":
    main()
