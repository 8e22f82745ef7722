"""What context parallelism saves a rank, for each kind of sequence mixer, in a forward and backward of one long row.

    python benchmarks/context.py [--seq-len 8192] [--usual 2048]

Memory is that of the tensors of four such layers: those kept when the forward ends, and the peak. FLOPs are those
of the matmuls and attention kernels that really run, masked parts included. Both are of the busier rank.
"""

import argparse
import weakref
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from truemesh.batch import Batch
from truemesh.launch.local import launch
from truemesh.layers import Model
from truemesh.models.config import read_config
from truemesh.models.registry import FAMILIES, PRESETS
from truemesh.parallel.initialise import initialise
from truemesh.parallel.options import Options
from truemesh.parallel.ranks import gather_objects
from truemesh.parallel.weights import Weights
from truemesh.spmd import Mesh

# A preset and which of its layers.
MIXERS = {
    "full attention": ("llama-tiny", 0),
    "window and sinks": ("gpt-oss-tiny", 0),
    "full and sinks": ("gpt-oss-tiny", 1),
    "latent attention": ("deepseek-v3-tiny", 0),
    "gated attention": ("qwen3.5-text-tiny", 3),
    "Gated DeltaNet": ("qwen3.5-text-tiny", 0),
}
DEPTH = 4


def flops_of(event):
    if "flash_attention" not in event.name:
        return event.flops if event.name.endswith("mm") else 0
    is_backward = "backward" in event.name
    (count, heads, queries, width), (_, _, keys, _) = event.input_shapes[is_backward : is_backward + 2]
    is_causal = any(each is True for each in event.concrete_inputs)
    return (10 if is_backward else 4) * count * heads * queries * keys * width // (2 if is_causal else 1)


class LiveTensors(TorchDispatchMode):
    """Follows the memory of every tensor that an op returns. It does not see what a kernel uses inside itself."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    @property
    def now(self):
        return sum(self.sizes.values())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, self.now)
        return result


def measure(config, layer, cp, tokens, count_flops=False):
    mesh, units = Mesh.connect(cp=cp), {}
    for index in range(DEPTH):
        block = FAMILIES[config["model_type"]].build(config, mesh).blocks[layer]
        units[f"mixer{index}"] = getattr(block, block.mixer_name)
    model = Model(units, vocab_size=1)
    initialise(Weights(model, mesh, Options(weights="fsdp2")).shards, seed=0)
    batch = Batch(*[torch.arange(tokens)[None]] * 4).share_of(mesh.cp.rank, cp)
    shape, flops = (1, tokens // cp, config["hidden_size"]), 1
    with LiveTensors() as live:
        loss = model(batch, torch.randn(shape, requires_grad=True)).sum()
        kept = live.now
        loss.backward()
    if count_flops:  # in a pass of its own, since the profiler holds on to tensors
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True, with_flops=True) as recorded:
            model(batch, torch.randn(shape, requires_grad=True)).sum().backward()
        flops = sum(map(flops_of, recorded.events()))
    return [max(each) for each in zip(*gather_objects((kept, live.peak, flops)), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seq-len", type=int, default=8192)
    parser.add_argument("--usual", type=int, default=2048)
    options = parser.parse_args()
    print(f"{'':18}one rank / cp=2: kept  peak  FLOPs   cp=2, 10 times the row: kept  peak")
    for name, (preset, layer) in MIXERS.items():
        config = read_config(PRESETS[preset], preset)
        runs = [(1, options.seq_len, True), (2, options.seq_len, True), (2, 10 * options.usual), (2, options.usual)]
        one, two, long, usual = (launch(partial(measure, config, layer, *run), run[0], "cpu") for run in runs)
        saved, grown = ([a / b for a, b in zip(*pair, strict=True)] for pair in ((one, two), (long, usual)))
        print(f"{name:18}{saved[0]:21.2f}{saved[1]:6.2f}{saved[2]:7.2f}{grown[0]:31.1f}{grown[1]:6.1f}", flush=True)


if __name__ == "__main__":
    main()
