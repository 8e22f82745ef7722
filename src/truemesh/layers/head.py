"""The output projection and the cross-entropy in one, so that the logits never exist all at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from truemesh.batch import NO_TARGET, Batch, Teacher
from truemesh.kernels.columns import add_to_columns_, columns
from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.vocabulary import add_at_, pick
from truemesh.layers.embedding import Embedding, TokenTable, own_token_ids
from truemesh.layers.parameter import Contract, Initialiser
from truemesh.layers.picking import picked, spread
from truemesh.layers.reporting import MtpLoss
from truemesh.spmd import I, Mesh, P, R, S, maximum, redistribute
from truemesh.spmd.collectives import overall_maximum
from truemesh.spmd.mesh import TOKENS

# Each chunk reads the whole weight, so a GPU needs larger ones.
_CPU_CHUNK, _GPU_CHUNK = 512, 2048


def chunk_tokens(device_type: str) -> int:
    """How many tokens' logits exist at a time."""
    return _CPU_CHUNK if device_type == "cpu" else _GPU_CHUNK


class Head(TokenTable):
    """The last unit. The vocabulary is split over tp.

    It returns the cross-entropy summed over the batch's targets, or if the batch asks, each target's log-probability.
    The logits are multiplied by `scale`, and then kept within `softcap` by a tanh.
    """

    def __init__(
        self,
        mesh: Mesh,
        vocab_size: int,
        width: int,
        init: Initialiser,
        tied_to: Embedding | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__(mesh)
        self.contract = Contract(mesh.stream, I)
        self.vocab_size, self.width, self.scale, self.softcap = vocab_size, width, scale, softcap
        self.chunk = chunk_tokens(mesh.device.type)
        self.mtp_loss: MtpLoss | None = None
        if tied_to is None:
            self.declare("weight", (vocab_size, width), init, S(0))
        else:
            self.tie("weight", tied_to)

    def forward(self, x: Tensor, batch: Batch, *of_depths: Tensor) -> Tensor:
        """`of_depths` are the hidden states of multi-token prediction, whose loss is an auxiliary one."""
        weight, rows = self.weight, None if self.trained_ids is None else self.lora_rows
        if self.mtp_loss is not None and self.training:
            summed = batch._replace(wants_logprobs=False)
            totals = [self._loss(each, weight, rows, summed.shifted(i)) for i, each in enumerate(of_depths)]
            self.mtp_loss.report(totals, batch)
        return self._loss(x, weight, rows, batch)

    def _loss(self, x: Tensor, weight: Tensor, rows: Tensor | None, batch: Batch) -> Tensor:
        x = x if self.scale == 1 else x * self.scale  # the logits are linear in it, and far larger
        x, targets, teacher = redistribute(x, self.mesh.tp, self.mesh.stream, R), batch.targets, batch.teacher
        if batch.instead_of_loss:
            return batch.instead_of_loss(self, x)
        x, targets = picked(x, batch), picked(targets, batch)
        teacher = teacher and teacher._replace(hidden=picked(teacher.hidden, batch))
        # One graph serves any number of picks, so it has as many chunks as all tokens would need.
        tokens = (batch.targets if torch.compiler.is_compiling() else targets).numel()
        goal = _Goal(self, batch.temperature, teacher, chunks=-(-tokens // self.chunk))
        if batch.hits is not None:
            return _in_chunks(x, weight, rows, targets, goal, targets != NO_TARGET, hits=batch.hits)[0].sum()
        wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, weight, rows)]
        if not batch.wants_logprobs:
            return _CrossEntropy.apply(x, weight, rows, targets, goal, wanted)
        logprobs = _LogProbs.apply(x, weight, rows, targets, goal, wanted)
        return spread(logprobs, batch)

    def logits(self, x: Tensor) -> Tensor:
        """All of them, for a few tokens on one device."""
        return self.whole_logits(x.reshape(-1, self.width) * self.scale).view(*x.shape[:-1], -1).to(x.dtype)

    def whole_logits(self, x: Tensor) -> Tensor:
        """[tokens, vocabulary] on every rank of tp, for a few of the tokens that `instead_of_loss` is given."""
        rows = None if self.trained_ids is None else self.lora_rows
        logits = _logits(x, self.weight, rows, own_token_ids(self.mesh, self.vocab_size), self)
        logits = redistribute(logits, self.mesh.tp, S(1), R)[:, : self.vocab_size].to(sum_dtype(x.dtype))
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits

    def flops_per_token(self, seq_len: int) -> int:
        return 2 * self.vocab_size * self.width * (1 + len(self.mtp_loss.losses) if self.mtp_loss else 1)


class _Goal(NamedTuple):
    head: Head
    temperature: float
    teacher: Teacher | None
    chunks: int


class _CrossEntropy(torch.autograd.Function):
    """Takes its gradients during the forward, while a chunk's logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, rows: Tensor | None, targets: Tensor, goal: _Goal, wanted: list[bool]
    ) -> Tensor:
        losses, dx, dweight, drows = _in_chunks(x, weight, rows, targets, goal, targets != NO_TARGET, *wanted)
        ctx.dtype = x.dtype
        ctx.save_for_backward(dx, dweight, drows)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight, drows = (None if saved is None else (saved * grad).to(ctx.dtype) for saved in ctx.saved_tensors)
        return dx, dweight, drows, None, None, None


class _LogProbs(torch.autograd.Function):
    """Each token's weight in the loss is known only in the backward, which makes the logits again.

    A single chunk is kept instead. That adds nothing to the peak, unless a pipeline has other micro-batches under way.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, rows: Tensor | None, targets: Tensor, goal: _Goal, wanted: list[bool]
    ) -> Tensor:
        ctx.goal, ctx.wanted = goal, wanted
        ctx.save_for_backward(x, weight, rows, targets)
        is_kept = any(wanted) and goal.chunks == 1 and goal.head.mesh.pp.size == 1
        ctx.kept = [] if is_kept and not torch.compiler.is_compiling() else None
        return -_in_chunks(x, weight, rows, targets, goal, targets != NO_TARGET, kept=ctx.kept)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rows, targets = ctx.saved_tensors
        weights = -grad * (targets != NO_TARGET)
        grads = _in_chunks(x, weight, rows, targets, ctx.goal, weights, *ctx.wanted, kept=ctx.kept)[1:]
        dx, dweight, drows = (None if each is None else each.to(x.dtype) for each in grads)
        return dx, dweight, drows, None, None, None


def _in_chunks(
    x: Tensor,
    weight: Tensor,
    rows: Tensor | None,
    targets: Tensor,
    goal: _Goal,
    token_weights: Tensor,
    wants_dx: bool = False,
    wants_dweight: bool = False,
    wants_drows: bool = False,
    *,
    hits: Tensor | None = None,
    kept: list[tuple[Tensor, Tensor, Tensor]] | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Each token's loss, and the gradients of their weighted sum. Adds to `hits`, as Batch describes.

    Of a single chunk, a forward leaves in `kept` what its backward would make again.
    """
    head, teacher = goal.head, goal.teacher
    wide, ids = sum_dtype(x.dtype), own_token_ids(head.mesh, head.vocab_size)
    losses, dx, dweight, drows = [], [], None, None
    chunks = (_chunks(t, goal.chunks) for t in (x, targets, token_weights, *([teacher.hidden] if teacher else [])))
    for part, labels, weights, *of_teacher in zip(*chunks, strict=True):
        hidden = part.flatten(0, -2)
        loss, dlogits, total = (
            kept.pop() if kept else _of_chunk(hidden, weight, rows, labels.flatten(), ids, goal, of_teacher, hits)
        )
        if kept is not None and not (wants_dx or wants_dweight or wants_drows):
            kept.append((loss, dlogits, total))
        losses.append(loss.view(labels.shape))
        # The scale goes on the narrow operands, which saves a pass over the logits.
        dlogits, scale = dlogits.to(x.dtype), (weights.flatten() / total).unsqueeze(1)
        if wants_dx:
            dx.append((dlogits @ weight * scale).view(part.shape))
        if rows is not None and head.trained_ids is not None and (wants_dx or wants_drows):
            of_rows = columns(dlogits, head.trained_ids, ids)
            if wants_dx:
                dx[-1] = dx[-1] + (of_rows @ rows * scale).view(part.shape)
            if wants_drows:
                drows = _add_product(drows, of_rows.T, (hidden * scale).to(x.dtype), wide)
        if wants_dweight:
            dweight = _add_product(dweight, dlogits.T, (hidden * scale).to(x.dtype), wide)
        del dlogits  # before the next chunk's are made
    whole_dx = torch.cat(dx, TOKENS + 1).view(x.shape) if wants_dx else None
    return torch.cat(losses, TOKENS + 1).view(targets.shape), whole_dx, dweight, drows


def _chunks(x: Tensor, count: int) -> list[Tensor]:
    """A leading dimension of size 1 carries the tokens' sharding, so that the checker can type the split."""
    tokens, by_rank = x.shape[TOKENS], x.unflatten(TOKENS, (1, -1))
    count = min(count, tokens)
    return [by_rank[:, :, tokens * index // count : tokens * (index + 1) // count] for index in range(count)]


def _of_chunk(
    hidden: Tensor,
    weight: Tensor,
    rows: Tensor | None,
    targets: Tensor,
    ids: Tensor,
    goal: _Goal,
    of_teacher: list[Tensor],
    hits: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `_cross_entropy`."""
    (head, temperature, teacher, _), wide = goal, sum_dtype(hidden.dtype)
    logits, slope = _capped(_logits(hidden, weight, rows, ids, head).to(wide), head.softcap)
    logits = _without_padding(logits if temperature == 1 else logits.div_(temperature), ids, head)
    if hits is not None:
        hits += torch.stack([(_top_tokens(logits, ids, head) == targets).sum(), (targets != NO_TARGET).sum()])
    if teacher:
        taught = _capped((of_teacher[0].flatten(0, -2) @ teacher.weight.T).to(wide), teacher.softcap)[0]
        loss, dlogits, total = _divergence(logits, taught, targets, ids, head, teacher)
    else:
        loss, dlogits, total = _cross_entropy(logits, targets, ids, head)
    return loss, dlogits if slope is None else dlogits.mul_(slope), total if temperature == 1 else total * temperature


def _logits(hidden: Tensor, weight: Tensor, rows: Tensor | None, ids: Tensor, head: Head) -> Tensor:
    logits = hidden @ weight.T
    if rows is not None and head.trained_ids is not None:
        add_to_columns_(logits, hidden @ rows.T, head.trained_ids, ids)
    return logits


def _capped(logits: Tensor, softcap: float | None) -> tuple[Tensor, Tensor | None]:
    """In place. Also the cap's derivative at each."""
    if not softcap:
        return logits, None
    slope = logits.div_(softcap).tanh_().square().neg_().add_(1)
    return logits.mul_(softcap), slope


def _without_padding(logits: Tensor, ids: Tensor, head: Head) -> Tensor:
    is_padded = head.vocab_size % head.mesh.tp.size
    return logits.masked_fill_(ids >= head.vocab_size, -torch.inf) if is_padded else logits


def _top_tokens(logits: Tensor, ids: Tensor, head: Head) -> Tensor:
    """The argmax over the whole vocabulary. Of equal logits the lowest id wins, as it does on one device."""
    own_top, index = logits.max(1)
    candidates = (ids[0] + index).where(own_top == overall_maximum(own_top, head.mesh.tp), head.vocab_size)
    return -overall_maximum(-candidates, head.mesh.tp)


def _cross_entropy(logits: Tensor, targets: Tensor, ids: Tensor, head: Head) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, and its gradient as a matrix (in the logits' memory) over the softmax's denominator."""
    tp = head.mesh.tp
    logits -= maximum(logits, tp, dim=1)
    of_target = pick(logits, targets, ids)
    odds = logits.exp_()
    total, of_target = redistribute(torch.stack([odds.sum(1), of_target]), tp, P, I).unbind()
    add_at_(odds, -total, targets, ids)
    return (total.log() - of_target) * (targets != NO_TARGET), odds, total


def _divergence(
    logits: Tensor, taught: Tensor, targets: Tensor, ids: Tensor, head: Head, teacher: Teacher
) -> tuple[Tensor, Tensor, Tensor]:
    """As `_cross_entropy`, of KL(teacher, student) with a share of the cross-entropy."""
    tp, heat, hard = head.mesh.tp, teacher.temperature, teacher.hard_share
    own, theirs = logits / heat, _without_padding(taught.div_(heat), ids, head)
    own, theirs = own.sub_(maximum(own, tp, dim=1)), theirs.sub_(maximum(theirs, tp, dim=1))
    gap = (theirs - own).nan_to_num_(0)  # both are -inf in the vocabulary's padding
    own, theirs = own.exp_(), theirs.exp_()
    sums = torch.stack([own.sum(1), theirs.sum(1), gap.mul_(theirs).sum(1)])
    own_total, their_total, mean_gap = redistribute(sums, tp, P, I).unbind()
    loss = (1 - hard) * (mean_gap / their_total + (own_total / their_total).log()) * (targets != NO_TARGET)
    dlogits = own.sub_(theirs.mul_((own_total / their_total).unsqueeze(1)))
    if not hard:
        return loss, dlogits, own_total * heat
    hard_loss, of_hard, total = _cross_entropy(logits, targets, ids, head)
    dlogits.mul_(((1 - hard) * total / (own_total * heat)).unsqueeze(1)).add_(of_hard, alpha=hard)
    return loss + hard * hard_loss, dlogits, total


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return (left @ right).to(dtype)
    return total.addmm_(left, right) if left.dtype == dtype else total.add_(left @ right)
