"""The two sides of `step.py`: the same whole training step in truemesh and in transformers."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
import transformers

from truemesh.data.batch import NO_TARGET, Batch
from truemesh.state.pretrained import find_pretrained
from truemesh.train.job import settle
from truemesh.train.recipe_file import read_recipe
from truemesh.train.step import Trainer

LR, BETAS, EPS, WEIGHT_DECAY, CLIP = 3e-4, [0.9, 0.95], 1e-8, 0.1, 1.0


def dtype_on(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


class Truemesh:
    """`tokens` is this rank's [passes, rows, tokens]. Several ranks shard the weights, and gather them once a step."""

    name = "truemesh"

    @staticmethod
    def modes(config):
        return ["eager", "compiled"]

    def __init__(self, folder, mesh, tokens, mode):
        self.mode, self.number, (passes, rows, length) = mode, 0, tokens.shape
        keys = {
            "model.name": str(folder),
            "model.tokenizer": "bytes",
            "data.seq_len": length,
            "mesh.dp_shard": mesh.size,
            "train.batch": passes * rows * mesh.size,
            "train.micro_batch": rows,
            "train.weights": "graph",
            "train.device": mesh.device.type,
            "train.dtype": str(dtype_on(mesh.device)).removeprefix("torch."),
            "train.compile": "blocks" if mode == "compiled" else "none",
            "optim.lr": LR,
            "optim.betas": BETAS,
            "optim.eps": EPS,
            "optim.clip": CLIP,
            "optim.schedule": "constant",
            "optim.warmup": 0,
            "optim.groups": [{"match": "*", "weight_decay": WEIGHT_DECAY}],
            # transformers leaves both off unless it is asked.
            "moe.aux_loss": 0.0,
            "moe.bias_rate": 0.0,
        }
        recipe, source, whole = settle(read_recipe(None, keys))
        self.trainer = Trainer(source.build(mesh), mesh, recipe)
        find_pretrained(folder, whole, source.config).load(self.trainer.state.pieces_of_weights())
        positions = torch.arange(length).repeat(rows, 1)
        targets = F.pad(tokens[..., 1:], (0, 1), value=NO_TARGET)
        self.batches = [Batch(*pair, positions, positions.clone()) for pair in zip(tokens, targets, strict=True)]

    def step(self):
        self.number += 1
        batches = [batch.to(self.trainer.mesh.device) for batch in self.batches]
        return self.trainer.step(self.number, batches).loss.item()

    def drop_gradients(self):
        self.trainer.model.zero_grad()

    def bytes_between_steps(self):
        """The weights and their two moments."""
        return 3 * sum(shard.tensor.nbytes for shard in self.trainer.shards.values())


class Transformers:
    """On several ranks, with DistributedDataParallel."""

    name = "transformers"

    @staticmethod
    def modes(config):
        has_experts = "num_experts_per_tok" in config
        return ["eager", *["expert loop"] * has_experts, "compiled"]

    def __init__(self, folder, mesh, tokens, mode):
        self.mode, self.mesh, self.tokens = mode, mesh, tokens
        options = {"experts_implementation": "eager"} if mode == "expert loop" else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
        self.model = self.forward = model.to(mesh.device).train()
        self.without_sums = nullcontext
        if mesh.size > 1:
            self.forward = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            self.without_sums = self.forward.no_sync
        if mode == "compiled":
            self.forward = torch.compile(self.forward, dynamic=False)
        self.optimizer = torch.optim.AdamW(model.parameters(), LR, tuple(BETAS), EPS, WEIGHT_DECAY, fused=True)

    def step(self):
        device, total = self.mesh.device, 0
        self.drop_gradients()
        for number, tokens in enumerate(self.tokens.to(device), 1):
            with self.without_sums() if number < len(self.tokens) else nullcontext():
                with torch.autocast(device.type, torch.bfloat16, enabled=dtype_on(device) == torch.bfloat16):
                    loss = self.forward(input_ids=tokens, labels=tokens, use_cache=False).loss / len(self.tokens)
                loss.backward()
            total += loss.detach() / self.mesh.size
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP, foreach=True)
        self.optimizer.step()
        if self.mesh.size > 1:
            torch.distributed.all_reduce(total)
        return total.item()

    def drop_gradients(self):
        self.optimizer.zero_grad()

    def bytes_between_steps(self):
        """The weights and their two moments, and on several ranks, the buckets of the gradients."""
        return (3 + (self.mesh.size > 1)) * sum(parameter.nbytes for parameter in self.model.parameters())


def save_random_model(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).save_pretrained(folder)
