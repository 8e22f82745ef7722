"""Tensor parallelism with torch.distributed alone, as a user of Megatron writes it. It knows nothing of truemesh."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Parallel:
    """A group, and how many times each named sum is taken: once, unless a test says otherwise."""

    def __init__(self, group=None, **times):
        self.group, self.times = group, times
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def all_reduce(self, x, name):
        x = x.contiguous()
        for _ in range(self.times.get(name, 1)):
            dist.all_reduce(x, group=self.group)
        return x

    def all_gather(self, x):
        out = x.new_empty(len(x) * self.size, *x.shape[1:])
        dist.all_gather_into_tensor(out, x.contiguous(), group=self.group)
        return out

    def reduce_scatter(self, x, name):
        length, times = len(x) // self.size, self.times.get(name, 1)
        if times == 0:
            return x[self.rank * length : (self.rank + 1) * length].contiguous()
        if times == 2:
            dist.all_reduce(x := x.clone(), group=self.group)
        out = x.new_empty(length, *x.shape[1:])
        dist.reduce_scatter_tensor(out, x.contiguous(), group=self.group)
        return out


class CopyToRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, tp):
        ctx.tp = tp
        return x

    @staticmethod
    def backward(ctx, grad):
        return ctx.tp.all_reduce(grad, "backward"), None


class ReduceFromRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, tp):
        return tp.all_reduce(x, "forward")

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class GatherFromSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, tp):
        ctx.tp = tp
        return tp.all_gather(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.tp.reduce_scatter(grad, "backward"), None


class ReduceScatterToSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, tp):
        ctx.tp = tp
        return tp.reduce_scatter(x, "forward")

    @staticmethod
    def backward(ctx, grad):
        return ctx.tp.all_gather(grad), None


class MLP(nn.Module):
    def __init__(self, tp, sequence_parallel):
        super().__init__()
        self.tp, self.sequence_parallel = tp, sequence_parallel
        self.up, self.down = nn.Linear(8, 24 // tp.size), nn.Linear(24 // tp.size, 8)

    def forward(self, x):
        x = (GatherFromSequence if self.sequence_parallel else CopyToRegion).apply(x, self.tp)
        y = F.linear(F.gelu(self.up(x)), self.down.weight)
        y = (ReduceScatterToSequence if self.sequence_parallel else ReduceFromRegion).apply(y, self.tp)
        return y + self.down.bias

    def finish_gradients(self):
        if self.sequence_parallel:
            self.tp.all_reduce(self.down.bias.grad, "bias")


class Embedding(nn.Module):
    def __init__(self, tp, mistake=None):
        super().__init__()
        self.tp, self.mistake, rows = tp, mistake, 12 // tp.size
        self.start = tp.rank * (rows - (mistake == "start"))
        self.end = self.start + rows
        self.weight = nn.Parameter(torch.randn(rows, 8))

    def forward(self, ids):
        mask = (ids < self.start) | (ids > self.end if self.mistake == "bound" else ids >= self.end)
        local = ids.clone() - (0 if self.mistake == "offset" else self.start)
        local[mask] = 0
        out = F.embedding(local, self.weight)
        if self.mistake != "mask":
            out[mask, :] = 0.0
        return ReduceFromRegion.apply(out, self.tp)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, tp):
        largest = torch.max(logits, dim=-1)[0]
        if tp.times.get("maximum", 1):
            dist.all_reduce(largest, op=dist.ReduceOp.MAX, group=tp.group)
        logits = logits - largest.unsqueeze(-1)
        width = logits.shape[-1]
        start, end = tp.rank * width, (tp.rank + 1) * width
        mask = (target < start) | (target >= end)
        local = target.clone() - start
        local[mask] = 0
        rows, local = torch.arange(target.numel()), local.view(-1)
        picked = logits.view(-1, width)[rows, local].clone().contiguous().view_as(target)
        picked[mask] = 0.0
        tp.all_reduce(picked, "picked")
        softmax = torch.exp(logits, out=logits)
        total = tp.all_reduce(softmax.sum(-1), "total")
        softmax.div_(total.unsqueeze(-1))
        ctx.save_for_backward(softmax, mask, local)
        return torch.log(total) - picked

    @staticmethod
    def backward(ctx, grad):
        softmax, mask, local = ctx.saved_tensors
        flat = softmax.view(-1, softmax.shape[-1])
        flat[torch.arange(len(flat)), local] -= 1.0 - mask.view(-1).float()
        return softmax.mul_(grad.unsqueeze(-1)), None, None
