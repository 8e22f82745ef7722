"""A rank takes the wrong piece of a tensor, or takes its piece for the whole."""

from functools import partial

import torch
import torch.nn.functional as F

from tests.check.faults.planting import after_building, before_first_norm, swap_axes, watched, wrap, wrap_move
from tests.check.faults.table import CP, DP, TP, fault, moe_fault, twin
from truemesh.kernels import tiles
from truemesh.layers import (
    Batch,
    GatedMLP,
    Router,
    attention,
    context,
    embedding,
    head,
    mlp,
    moe,
    own_tokens,
    whole_rows,
)
from truemesh.spmd import I, Mesh, P, R, S, plan_route, redistribute
from truemesh.spmd.mesh import ROWS, TOKENS


@moe_fault(DP, "check", r"route 1(?s:.*)combine\(rows, route\)")
def expert_rows_not_put_back():
    wrap(moe, "combine", lambda real, rows, route: rows.view(*route.shape, -1).sum(2))


@moe_fault(TP, "check", r"does not hold the rows of route 2")
def rows_combined_by_another_route():
    others = []

    def plan_two(real, choices, *rest):
        others.append(lambda: plan_route(choices.roll(1, 0), *rest))
        return real(choices, *rest)

    wrap(moe, "plan_route", plan_two)
    wrap(moe, "combine", lambda real, rows, route: real(rows, others.pop()()))


@moe_fault(DP, "check", r"route 1(?s:.*)mlp\.experts")
def gates_not_sent_with_their_rows():
    wrap(moe, "dispatch", lambda real, gates, route: gates.reshape(-1, 1), when=lambda x, route: x.shape[-1] == 1)


@moe_fault(DP, "check", r"dp_shard(?s:.*)moe\.py")
def order_right_only_for_one_row():
    wrap(moe, "plan_route", lambda real, choices, *rest: real(choices.transpose(0, 1).reshape(choices.shape), *rest))


@moe_fault(TP, "check", r"topk needs all of dimension 2, which is split over tp")
def top_k_of_a_slice():
    def choose(real, router, scores):
        best = real(router, redistribute(scores, router.mesh.tp, S(TOKENS), S(2)))[..., :1]
        return redistribute(best, router.mesh.tp, S(2), S(TOKENS))

    wrap(Router, "_choose", choose)


@fault(TP, "check", r"amax needs all of dimension 1, which is split over tp")
def maximum_of_a_slice():
    wrap(head, "maximum", lambda real, logits, tp, dim: logits.amax(dim, keepdim=True))


def activate_by(function):
    function = watched("GatedMLP.activation", function)
    after_building(GatedMLP, lambda layer: setattr(layer, "activation", partial(function, layer.mesh.tp)))


@fault(TP, "check", r"softmax needs all of dimension 2, which is split over tp")
def softmax_of_a_slice():
    activate_by(lambda tp, gate: gate.softmax(-1))


@twin
def softmax_of_a_slice_twin():
    activate_by(lambda tp, gate: redistribute(redistribute(gate, tp, S(2), R).softmax(-1), tp, R, S(2)))


def change_last_projection(module, change):
    """That is the values in attention, and the up projection in the MLP."""

    def project(real, x, *layers):
        *others, last = real(x, *layers)
        return *others, change(last)

    wrap(module, "project", project)


@fault(TP, "check", r"needs all of dimension 2, which is split over tp")
def norm_of_a_slice():
    change_last_projection(attention, lambda v: F.normalize(v, dim=-1))


@twin
def norm_of_a_slice_twin():
    def attend(real, q, k, v, *rest, **options):
        return real(q, k, F.normalize(v, dim=-1), *rest, **options)

    wrap(context, "attend_across", attend)


@fault(TP, "check", r"pairs up different elements on tp")
def labels_not_offset():
    wrap(head, "own_token_ids", lambda real, mesh, vocab_size: torch.arange(len(real(mesh, vocab_size))))


@fault(TP, "check", r"pairs up different elements on tp(?s:.*)block\.py")
def positions_not_offset():
    before_first_norm(lambda x, mesh: x + torch.arange(x.shape[TOKENS])[:, None].cos())


@twin
def positions_not_offset_twin():
    def add_positions(x, mesh):
        positions = redistribute(torch.arange(x.shape[TOKENS] * mesh.tp.size), mesh.tp, R, S(0))
        return x + positions[:, None].to(x.dtype).cos()

    before_first_norm(add_positions)


@fault(CP, "check", r"pairs up different elements on cp(?s:.*)rope\.py")
def positions_not_offset_under_cp():
    wrap(Batch, "rope_positions", lambda real, batch: torch.arange(batch.tokens.shape[TOKENS])[None])


@fault(CP, "check", r"should be S\(1\) on cp, but is the same on every rank")
def causal_mask_not_offset():
    def attend(real, q, k, v, places, cp, **options):
        return real(q, k, v, torch.arange(places.shape[TOKENS]).expand(places.shape), cp, **options)

    wrap(context, "attend_across", attend)


@fault(CP, "check", r"attention needs all of dimension 1, which is split over cp")
def attention_to_own_keys_alone():
    def attend(real, q, k, v, places, cp, **options):
        return real(q, k, v, places, Mesh().cp, **options)

    wrap(context, "attend_across", attend)


@fault(CP, "verify", r"With documents of one token: .* the loss")
def tiles_joined_across_a_seam():
    def continues(real, previous, tile):
        return previous.queries.length == tile.queries.length and previous.keys[1:] == tile.keys[1:]

    wrap(tiles, "_continues", continues)


@fault(CP, "verify", r"forward of model\.layers\.0\b")
def tokens_left_in_the_ranks_order():
    def scan(x, mesh):
        return redistribute(redistribute(x, mesh.cp, S(TOKENS), R).cumsum(TOKENS), mesh.cp, R, S(TOKENS))

    before_first_norm(scan)


@twin
def tokens_left_in_the_ranks_order_twin():
    before_first_norm(lambda x, mesh: own_tokens(whole_rows(x, mesh.cp).cumsum(TOKENS), mesh.cp))


@fault(TP, "check", r"numbers \[0, 1\] on rank 0 .* \[1, 1\] on rank 1")
def offset_by_the_wrong_length():
    wrap_move(embedding, "tp", R, S(0), lambda real, ids, tp, *types: real(ids - tp.rank, tp, *types))


@fault(TP, "check", r"runs 1 times on rank 0 .* and 0 on rank 1")
def bias_of_the_first_rank_alone():
    wrap(mlp, "project", lambda real, x, *layers: real(x + 1 if layers[0].mesh.tp.rank == 0 else x, *layers))


@fault(TP, "check", r"cuts or joins along dimension 2, which is split over tp")
def fused_projection_cut_across_its_parts():
    change_last_projection(mlp, lambda up: torch.mul(*up.chunk(2, -1)).repeat(1, 1, 2))


@twin
def fused_projection_cut_across_its_parts_twin():
    change_last_projection(mlp, lambda up: up.unflatten(-1, (-1, 2)).flip(-1).flatten(2) * up)


@fault("dp_shard=2,tp=2", "check", r"should be S\(1\) on dp_shard, but is S\(0\)")
def gather_on_the_wrong_axis():
    after_building(GatedMLP, lambda layer: swap_axes(layer, tp=layer.mesh.dp))


@fault(TP, "check", r"should be S\(0\) on tp, but is S\(1\)")
def gather_on_the_wrong_dimension():
    def gather_rows(real, x, tp, src, dst):
        return real(x, tp, S(ROWS), dst).view(len(x), -1, x.shape[2])

    wrap_move(attention, "tp", S(TOKENS), R, gather_rows)


@fault(TP, "verify", r"forward of lm_head")
def vocabulary_padding_not_masked():
    wrap(head, "_without_padding", lambda real, logits, ids, layer: logits)


class SlicingGather(torch.autograd.Function):
    """A hand-written gather whose backward takes the gradient as `kind`: P is right, and I only slices."""

    @staticmethod
    def forward(ctx, x, axis, kind):
        ctx.axis, ctx.kind = axis, kind
        return redistribute(x, axis, S(TOKENS), R).clone()

    @staticmethod
    def backward(ctx, grad):
        return redistribute(grad, ctx.axis, ctx.kind, S(TOKENS)), None, None


@fault(TP, "check", r"should be I on tp, but is P(?s:.*)faults/pieces\.py(?s:.*)backward of model\.layers\.0\.mlp")
def backward_slices_and_does_not_sum():
    wrap_move(mlp, "tp", S(TOKENS), R, lambda real, x, tp, *types: SlicingGather.apply(x, tp, I))


@twin
def backward_slices_and_does_not_sum_twin():
    wrap_move(mlp, "tp", S(TOKENS), R, lambda real, x, tp, *types: SlicingGather.apply(x, tp, P))
