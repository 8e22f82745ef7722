"""How fast text is prepared on one core and on all, beside the bare tokenizer. Linux only.

The text is Python's documentation with its sentences drawn at random, in documents of about 2 kB, as one JSONL file.
Preparing is all from the file to its packed rows. The bare tokenizer is `encode_batch` on texts that are in memory.
Both are timed in one process for each number of cores, after its imports.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
SMALL_FILES = 10_000


def write_text(path, size):
    sentences, draw = " ".join(" ".join(topics.values()).split()).split(". "), random.Random(0)
    with path.open("w") as file:
        while file.tell() < size:
            file.write(json.dumps({"text": ". ".join(draw.choices(sentences, k=draw.randint(1, 24)))}) + "\n")


def timed(work):
    """Its seconds, and the CPU-seconds of this process and its workers."""

    def clocks():
        used = (resource.getrusage(who)[:2] for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return time.perf_counter(), sum(map(sum, used))

    before, _ = clocks(), work()
    return [after - earlier for after, earlier in zip(clocks(), before, strict=True)]


def measure(folder, with_small_files):
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer as Backend

    from truemesh.data.corpus import open_corpus
    from truemesh.data.packing import Packing
    from truemesh.data.sources import DataSource
    from truemesh.data.tokenizer import Tokenizer
    from truemesh.files import read_files

    files = read_files(Path(snapshot_download(TOKENIZER, allow_patterns=["*.json", "*.txt"])), ("*.json", "*.txt"))
    tokenizer, backend = Tokenizer(files), Backend.from_buffer(files["tokenizer.json"])
    tokenizer.encode(["opened"])
    cache = Path(tempfile.mkdtemp(dir=folder))

    def prepare(name):
        return Packing.of(open_corpus([DataSource(str(folder / name))], tokenizer, 49152, cache), 2048, True, 0)

    found = {"prepare": timed(lambda: prepare("text.jsonl")), "again": timed(lambda: prepare("text.jsonl"))}
    found["bytes"] = sum(path.stat().st_size for path in cache.rglob("*")) / prepare("text.jsonl").corpus.tokens
    if with_small_files:
        found["small"] = timed(lambda: prepare("small"))
    texts = [json.loads(line)["text"] for line in (folder / "text.jsonl").open()]
    batches = [texts[at : at + 1000] for at in range(0, len(texts), 1000)]
    found["bare"] = timed(lambda: sum(len(backend.encode_batch(batch)) for batch in batches))
    print(json.dumps(found))


def on_cores(cores, *arguments):
    command = [sys.executable, __file__, "--measure", *map(str, arguments)]
    run = subprocess.run(command, preexec_fn=lambda: os.sched_setaffinity(0, cores), capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(run.stderr)
    return json.loads(run.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=40)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--small-files", action="store_true", help=argparse.SUPPRESS)
    arguments, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if arguments.measure:
        return measure(arguments.measure, arguments.small_files)
    with tempfile.TemporaryDirectory() as name:
        write_text(text := Path(name, "text.jsonl"), arguments.megabytes * 1e6)
        lines = text.read_text().splitlines(keepends=True)[:SMALL_FILES]
        Path(name, "small").mkdir()
        for number, line in enumerate(lines):
            Path(name, "small", f"{number}.jsonl").write_text(line)
        one, every = on_cores(cores[:1], name), on_cores(cores, name, "--small-files")
    print(f"{'cores':>5}{'MB/s':>8}{'prepare s':>11}{'CPU s':>7}{'bare s':>9}{'CPU s':>7}{'prepare / bare':>16}")
    for count, found in ((1, one), (len(cores), every)):
        (own, own_cpu), (bare, bare_cpu) = found["prepare"], found["bare"]
        speed = arguments.megabytes / own
        print(f"{count:5}{speed:8.1f}{own:11.1f}{own_cpu:7.1f}{bare:9.1f}{bare_cpu:7.1f}{own / bare:16.2f}")
    print(f"{len(cores)} cores are {one['prepare'][0] / every['prepare'][0]:.2f} times as fast as one.")
    print(f"The cache has {every['bytes']:.2f} bytes a token, and opens again in {every['again'][0]:.3f} s.")
    as_one = every["prepare"][1] * sum(map(len, lines)) / (arguments.megabytes * 1e6)
    print(f"{len(lines):,} small files take {every['small'][1]:.1f} CPU s, and their bytes in one file {as_one:.1f}.")


if __name__ == "__main__":
    main()
