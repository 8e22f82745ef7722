"""The two sides of `step.py`: the same whole training step in truemesh and in transformers."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
import transformers

from truemesh.data.batch import NO_TARGET, Batch
from truemesh.kernels.blas import fastest_matmul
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
    """On several ranks, with DistributedDataParallel.

    In bfloat16 it has float32 weights for the optimizer, as truemesh has. Autocast would leave its experts in float32.
    """

    name = "transformers"

    @staticmethod
    def modes(config):
        has_experts = "num_experts_per_tok" in config
        return ["eager", *["expert loop"] * has_experts, "compiled"]

    def __init__(self, folder, mesh, tokens, mode):
        self.mode, self.mesh, self.tokens, dtype = mode, mesh, tokens, dtype_on(mesh.device)
        options = {"experts_implementation": "eager"} if mode == "expert loop" else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
        self.model = self.forward = model.to(mesh.device).train()
        self.masters = {each: each.detach().float() for each in model.parameters() if each.dtype != torch.float32}
        self.updated = [self.masters.get(each, each) for each in model.parameters()]
        self.optimizer = torch.optim.AdamW(self.updated, LR, tuple(BETAS), EPS, WEIGHT_DECAY, fused=True)
        self.without_sums = nullcontext
        if mesh.size > 1:
            self.forward = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            self.without_sums = self.forward.no_sync
        if mode == "compiled":
            self.forward = torch.compile(self.forward, dynamic=False)

    def step(self):
        total = 0
        if self.mesh.size > 1:
            self.model.zero_grad(set_to_none=False)  # they are views of the buckets
        for number, tokens in enumerate(self.tokens.to(self.mesh.device), 1):
            with self.without_sums() if number < len(self.tokens) else nullcontext():
                loss = self.forward(input_ids=tokens, labels=tokens, use_cache=False).loss / len(self.tokens)
                loss.backward()
            total += loss.detach() / self.mesh.size
        self._update()
        if self.mesh.size > 1:
            torch.distributed.all_reduce(total)
        return total.item()

    @torch.no_grad()
    def _update(self):
        for weight, master in self.masters.items():
            master.grad = None if weight.grad is None else weight.grad.float()
        torch.nn.utils.clip_grad_norm_(self.updated, CLIP, foreach=True)
        self.optimizer.step()
        for weight, master in self.masters.items():
            weight.copy_(master)
            master.grad = None

    def drop_gradients(self):
        if self.mesh.size == 1:
            self.model.zero_grad()

    def bytes_between_steps(self):
        """The weights and their two moments, and on several ranks, the buckets of the gradients."""
        narrow = sum(each.nbytes for each in self.masters)
        buckets = sum(each.nbytes for each in self.model.parameters()) * (self.mesh.size > 1)
        return 3 * sum(each.nbytes for each in self.updated) + narrow + buckets


class TransformersInOurBlas(Transformers):
    """Shows how much of a ratio is the choice of library for matmuls."""

    def step(self):
        with fastest_matmul(self.mesh.device, dtype_on(self.mesh.device)):
            return super().step()


def save_random_model(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).save_pretrained(folder)
