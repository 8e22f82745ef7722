"""One model's training step on one GPU: MFU beside compiled transformers, peak memory beside `plan`, and a profile.

Both sides have the same weights and rows, bfloat16 with float32 masters, clipping and fused AdamW. There is no room
for both at once, so one follows the other.
"""

import argparse
import contextlib
import gc
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from truemesh.launch.memory import allocator_settings

os.environ.update(allocator_settings())
# Offline, transformers could not fetch its kernels from the hub.
os.environ.update(USE_HUB_KERNELS="0", TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from contenders import Transformers, Truemesh, config_of, save_config, save_random_model
from torch.profiler import ProfilerActivity, profile

from tests.plan.measuring import estimate
from truemesh import devices
from truemesh.errors import first_line
from truemesh.kernels.peak import matmul_peak
from truemesh.kernels.places import DOCUMENT_STRIDE
from truemesh.plan.hardware import known_hardware
from truemesh.spmd import Mesh


class Case(NamedTuple):
    model: str
    tiny: str
    # In a pass.
    rows: int
    passes: int
    # So many hold each kind of block, and so compile all that there is.
    layers_of_each_kind: int = 1
    vocab_size: int | None = None
    lora_rank: int = 0


CASES = {
    "dense": Case("qwen3-1.7b", "qwen3-tiny/1", rows=2, passes=8),
    # A twelfth of the layers, and of the vocabulary, so that the loss has its true share of the work.
    "moe": Case("qwen3-30b-a3b/4", "qwen3-moe-tiny/2", rows=4, passes=4, vocab_size=12_672),
    "hybrid": Case("qwen3.5-2b", "qwen3.5-text-tiny/1", rows=2, passes=8, layers_of_each_kind=4),
    "lora": Case("qwen3-8b", "llama-tiny/1", rows=2, passes=2, lora_rank=16),
}
SEQ_LEN, STEPS, MEAN_DOCUMENT = 4096, 3, 600
# The first match wins.
PARTS = {
    "Attention": r"flash|cudnn|sdpa|fmha",
    "Delta rule": r"^(chunk_|recompute_w_u|prepare_wy|l2norm|merge_16)",
    "Matmuls": r"nvjet|gemm|cutlass|Cijk|cublas",
    "Compiled passes over activations": r"^triton_",
    "AdamW": r"[Aa]dam",
    "Other: casts, sums of gradients, clipping": r"",
}


class Timing(NamedTuple):
    # Of the first step.
    loss: float | None
    seconds: list[float]
    peak_bytes: int


def timed_steps(contender, gpus):
    loss, seconds = contender.step(), []
    gpus.reset_peak_memory_stats()
    for _ in range(STEPS):
        contender.drop_gradients()
        started = time.perf_counter()
        contender.step()
        seconds.append(time.perf_counter() - started)
    return Timing(loss, seconds, gpus.max_memory_allocated())


def packed_places(shape):
    """Documents of log-normal lengths."""
    draw, rows = random.Random(0), []
    for _ in range(shape[:-1].numel()):
        lengths = []
        while (left := shape[-1] - sum(lengths)) > 0:
            lengths.append(min(left, 1 + int(draw.lognormvariate(-0.5, 1) * MEAN_DOCUMENT)))
        rows.append(torch.cat([number * DOCUMENT_STRIDE + torch.arange(n) for number, n in enumerate(lengths)]))
    return torch.stack(rows).view(shape)


def profile_of(contender, simulated):
    """Milliseconds in each kernel of one step."""
    with profile(activities=[ProfilerActivity.CPU if simulated else ProfilerActivity.CUDA]) as recorded:
        contender.step()
    kernels = Counter()
    for event in recorded.profiler.kineto_results.events():
        if simulated or event.device_type() == torch.autograd.DeviceType.CUDA:
            kernels[event.name()] += event.duration_ns() / 1e6
    return kernels


class Benchmark:
    def __init__(self, case, simulated, folder):
        self.case, self.simulated, self.folder = case, simulated, folder
        self.mesh, self.gpus = Mesh(device=devices.current_device("cuda")), torch.get_device_module(devices.GPU_TYPE)
        self.config = config_of(case.tiny, None) if simulated else config_of(case.model, case.vocab_size)
        shape = (2, 1, 64) if simulated else (case.passes, case.rows, SEQ_LEN)
        self.tokens = torch.randint(self.config["vocab_size"], shape, generator=torch.manual_seed(0))
        self.sides = [Truemesh] if case.lora_rank else [Truemesh, Transformers]

    def build(self, side, folder, plainly=False):
        gc.collect()
        self.gpus.empty_cache()
        # As the whole models would choose, so that their first layers compile the same graphs.
        keys = {"lora.rank": self.case.lora_rank, "train.hold_weights": not self.case.lora_rank}
        keys = keys if side is Truemesh else {}
        tokens = self.tokens.view(-1, 1, self.tokens.shape[-1]) if plainly else self.tokens
        # Inductor has no code for the simulated GPU, and the tests trace the blocks for it.
        return side(folder, self.mesh, tokens, "eager" if self.simulated or plainly else "blocks", **keys)

    def prepare(self):
        """All that needs no GPU to itself. A few layers compile the code that all will run."""
        if not self.simulated:
            few = config_of(
                f"{self.case.model.partition('/')[0]}/{self.case.layers_of_each_kind}", self.case.vocab_size
            )
            self.build(Truemesh, folder := save_config(few, self.folder / "few")).step()
            # A failure here must not cost truemesh's figures. It comes again, and is reported, after those.
            if Transformers in self.sides:
                with contextlib.suppress(Exception):
                    self.build(Transformers, folder).step()
        save_config(self.config, self.folder)
        if Transformers in self.sides:
            save_random_model(self.config, self.folder, self.mesh.device)
        gc.collect()
        self.gpus.empty_cache()

    def time_transformers(self):
        """Its label and its timing. It may not compile for a model, or have no room for truemesh's passes."""
        try:
            return "transformers", timed_steps(self.build(Transformers, self.folder), self.gpus)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
        label = f"transformers, not compiled and with one row a pass, after {cause}"
        return label, timed_steps(self.build(Transformers, self.folder, plainly=True), self.gpus)

    def measure(self):
        ours = self.build(Truemesh, self.folder)
        peak = matmul_peak(self.mesh.device, torch.bfloat16)

        def row(label, timing, flops):
            seconds = statistics.median(timing.seconds)
            spread = (max(timing.seconds) - min(timing.seconds)) / seconds
            cells = f"{self.tokens.numel() / seconds:,.0f} | {spread:.1%} | {flops / seconds / peak:.1%}"
            loss = "" if timing.loss is None else f"{timing.loss:.4f}"
            print(f"| {label} | {cells} | {timing.peak_bytes / 2**30:.1f} | {loss} |", flush=True)

        passes, rows, length = self.tokens.shape
        model = self.case.tiny if self.simulated else self.case.model
        print(f"\n## {model}{', LoRA' * bool(self.case.lora_rank)}: {passes} passes of {rows} x {length} tokens\n")
        print("| Trainer | Tokens/s | Spread | MFU | Peak GiB | First loss |\n|---|---|---|---|---|---|")
        row("truemesh", own := timed_steps(ours, self.gpus), flops := ours.flops())
        kernels, keys = profile_of(ours, self.simulated), ours.keys
        ours.use_places(packed_places(self.tokens.shape))
        # Its loss compares with nothing, since the steps before have trained on these tokens.
        row("truemesh, packed documents", timed_steps(ours, self.gpus)._replace(loss=None), ours.flops())
        del ours
        if Transformers in self.sides:
            label, theirs = self.time_transformers()
            row(label, theirs, flops)
            ratio = statistics.median(theirs.seconds) / statistics.median(own.seconds)
            print(f"\ntruemesh is {ratio:.2f} times as fast.")
            assert abs(own.loss - theirs.loss) < 2**-8 * theirs.loss, "the two sides have different losses"
        planned = estimate(keys, known_hardware()["h100"])
        memory = f"{planned.memory / 2**30:.1f} GiB ({planned.memory / own.peak_bytes - 1:+.0%})"
        print(f"\nFor an H100, `plan` gives {memory} and {planned.tokens_per_s:,.0f} tokens/s.")
        print_profile(kernels)


def print_profile(kernels):
    parts = Counter()
    for name, milliseconds in kernels.items():
        parts[next(part for part, pattern in PARTS.items() if re.search(pattern, name))] += milliseconds
    print("\n| In a step of truemesh | Milliseconds | Share |\n|---|---|---|")
    rows = [*parts.most_common(), *((f"`{name[:110]}`", each) for name, each in kernels.most_common(24))]
    for name, milliseconds in rows:
        print(f"| {name} | {milliseconds:.1f} | {milliseconds / kernels.total():.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--simulated", action="store_true", help="run on the tests' simulated GPU, at tiny sizes")
    parser.add_argument("--wait", action="store_true", help="print a line once compiled, and read one before timing")
    options = parser.parse_args()
    if options.simulated:
        from tests.gpu import simulated

        simulated.install()
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(CASES[options.case], options.simulated, Path(folder))
        benchmark.prepare()
        if options.wait:
            input("ready\n")
        benchmark.measure()


if __name__ == "__main__":
    main()
