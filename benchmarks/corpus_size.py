"""The time and the peak memory of `truemesh train` for one step, on 10^12 tokens as a multiple of those on 10^8.

The files are sparse. A real index of 10^9 documents would take 20 GB, so all but its last 10^6 are empty, which is the
worst case for the search. Time is the CPU's and the clock's, of the whole command, with a new cache.
"""

import argparse
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SMALL, LARGE = 10**8, 10**12


def write_megatron(prefix, tokens, documents, empty=0):
    lengths = np.diff(np.linspace(0, tokens, documents + 1).astype(np.int64))
    tables = lengths.astype("<i4"), 2 * (np.cumsum(lengths) - lengths), np.arange(empty, empty + documents + 1)
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, empty + documents, empty + documents + 1))
        for table in tables:
            file.seek(empty * table.itemsize, os.SEEK_CUR)
            file.write(table.tobytes())
    with Path(f"{prefix}.bin").open("wb") as file:
        file.truncate(2 * tokens)


def write_array(path, tokens):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<u2", "fortran_order": False, "shape": (tokens,)})
        file.truncate(file.tell() + 2 * tokens)


def one_pair(folder, tokens):
    write_megatron(folder / "corpus", tokens, min(tokens // 1000, 10**6))


def huge_index(folder, tokens):
    write_megatron(folder / "corpus", tokens, min(tokens // 1000, 10**6), empty=(10**9 - 10**6) * (tokens == LARGE))


def shards(folder, tokens):
    count = 4000 if tokens == LARGE else 1
    for number in range(count):
        write_megatron(folder / f"{number:04}", tokens // count, 1000)


def one_array(folder, tokens):
    write_array(folder / "corpus.npy", tokens)


CASES = {
    ".bin and .idx": (one_pair, []),
    "10^9 documents": (huge_index, []),
    "4,000 shards": (shards, []),
    ".npy": (one_array, []),
    ".npy, hold_out 1%": (one_array, ["--data.hold-out", "0.01"]),
}


def one_step(data, flags):
    """Seconds of CPU and of the clock, and the MiB of the largest process."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "truemesh", "train", "--data.train", data, "--train.steps", "1", *flags]
        command += ["--data.seq-len", "64", "--train.device", "cpu", "--out", f"{folder}/run", "--data.cache", folder]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
            errors = run.stderr.read()
            _, status, usage = os.wait4(run.pid, 0)
        if status:
            raise SystemExit(errors)
        return usage.ru_utime + usage.ru_stime, time.perf_counter() - started, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of which the median counts")
    runs = parser.parse_args().runs
    print(f"{'':20}{'CPU seconds':>24}{'seconds':>24}{'MiB':>24}")
    for name, (write, flags) in CASES.items():
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            write(Path(small), SMALL), write(Path(large), LARGE)
            found = [(*one_step(small, flags), *one_step(large, flags)) for _ in range(runs)]
        medians = [*map(statistics.median, zip(*found, strict=True))]
        pairs = zip(medians[:3], medians[3:], strict=True)
        print(f"{name:20}" + "".join(f"{f'{a:.1f} to {b:.1f}: {b / a:.2f}x':>24}" for a, b in pairs), flush=True)


if __name__ == "__main__":
    main()
