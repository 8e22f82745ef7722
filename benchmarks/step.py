"""Time a training step beside transformers': the same model, weights, rows, threads and optimizer, in turns.

    python benchmarks/step.py [--models llama-small qwen3-small] [--modes eager compiled] [--rounds 20]

Both sides run forward, backward, clipping and a fused AdamW. Compiled means torch.compile on the whole model for
transformers, and `compile = "blocks"` for truemesh. A ratio above 1 means that truemesh is faster.
"""

import argparse
import statistics
import time

from truemesh.parallel.memory import prefer_huge_pages

prefer_huge_pages()

import torch  # noqa: E402
import transformers  # noqa: E402

from truemesh.data.batch import NO_TARGET, Batch  # noqa: E402
from truemesh.models.config import read_config  # noqa: E402
from truemesh.models.registry import PRESETS, build_model  # noqa: E402
from truemesh.parallel.process import set_up_process  # noqa: E402
from truemesh.spmd import Mesh  # noqa: E402
from truemesh.state.initialise import initialise  # noqa: E402
from truemesh.train.recipe_file import read_recipe  # noqa: E402
from truemesh.train.step import Trainer  # noqa: E402

WARM_UP_ROUNDS = 2


def make_steps(config, tokens, compiled):
    """A step function for each side. Each returns its loss."""
    device = tokens.device
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    keys = {"train.compile": "blocks" if compiled else "none", "train.dtype": dtype, "optim.schedule": "constant"}
    recipe = read_recipe(None, {**keys, "optim.groups": [{"match": "*", "weight_decay": 0.1}]})
    mesh = Mesh(device=device)
    trainer = Trainer(build_model(config, mesh), mesh, recipe)
    initialise(trainer.shards, seed=0)
    positions = torch.arange(tokens.shape[1], device=device).expand_as(tokens).contiguous()
    targets = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=NO_TARGET)
    batch = Batch(tokens, targets, positions, positions.clone())

    peer = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).to(device).train()
    peer.load_state_dict({name: shard.tensor for name, shard in trainer.shards.items()}, strict=False)
    optim = recipe.optim
    optimizer = torch.optim.AdamW(peer.parameters(), optim.lr, tuple(optim.betas), optim.eps, 0.1, fused=True)
    forward = torch.compile(peer) if compiled else peer

    def ours(number):
        return trainer.step(number, [batch]).loss.item()

    def theirs(number):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = forward(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), optim.clip, foreach=True)
        optimizer.step()
        return loss.item()

    return ours, theirs


def time_in_turns(steps, rounds):
    seconds = {step: [] for step in steps}
    for number in range(1, WARM_UP_ROUNDS + rounds + 1):
        losses = []
        for step in steps if number % 2 else steps[::-1]:
            started = time.perf_counter()
            losses.append(step(number))
            seconds[step].append(time.perf_counter() - started)
        if number <= WARM_UP_ROUNDS and abs(losses[0] - losses[1]) > 1e-2:
            raise SystemExit(f"The two sides do not compute the same step: their losses are {losses}.")
    return [times[WARM_UP_ROUNDS:] for times in seconds.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--models", nargs="+", choices=PRESETS, default=["llama-small", "qwen3-small"], metavar="PRESET"
    )
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--vocab-size", type=int, default=8192)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()

    device = set_up_process("cuda" if torch.cuda.is_available() else "cpu", 0, 1)
    threads = torch.get_num_threads()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {device}, {threads} threads")
    print(f"{'model':14}{'mode':10}{'truemesh tok/s':>16}{'transformers tok/s':>20}  median ratio (quartiles)")
    tokens = torch.randint(options.vocab_size, (options.rows, options.seq_len), generator=torch.manual_seed(0))
    for name in options.models:
        config = read_config({**PRESETS[name], "vocab_size": options.vocab_size}, name)
        for mode in options.modes:
            torch.compiler.reset()
            ours, theirs = time_in_turns(make_steps(config, tokens.to(device), mode == "compiled"), options.rounds)
            low, median, high = statistics.quantiles([t / o for o, t in zip(ours, theirs, strict=True)], n=4)
            rates = [tokens.numel() / statistics.median(times) for times in (ours, theirs)]
            print(
                f"{name:14}{mode:10}{rates[0]:16,.0f}{rates[1]:20,.0f}  {median:.2f} ({low:.2f}-{high:.2f})", flush=True
            )


if __name__ == "__main__":
    main()
