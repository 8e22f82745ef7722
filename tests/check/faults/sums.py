"""A sum that is missing, and one too many."""

from types import SimpleNamespace
from unittest.mock import ANY

from tests.check.faults import models
from tests.check.faults.planting import (
    after_building,
    leave_out,
    mistake_source,
    redeclare,
    skip_move,
    swap_axes,
    wrap,
    wrap_move,
)
from tests.check.faults.table import CP, DP, EP, NO_SP, PP, TP, fault, moe_fault
from truemesh.layers import MoE, RMSNorm, Router, RowLinear, context, embedding, head, linear, moe, router
from truemesh.layers.attention import HEADS
from truemesh.optim import gradients
from truemesh.parallel import graph, metrics
from truemesh.parallel.pipeline import Pipeline
from truemesh.spmd import I, P, R, S, redistribute
from truemesh.spmd.mesh import TOKENS


def declare_invariant(layer):
    redeclare(layer, "weight", tp=I)


@fault(NO_SP, "check", r"joins a pending sum over tp(?s:.*)linear\.py")
def row_output_not_summed():
    skip_move(linear, "tp", P, I)


@fault(NO_SP, "check", r"embed_tokens \(Embedding\) should be I on tp, but is P")
def embedding_not_summed():
    skip_move(embedding, "tp", P, I)


@fault(TP, "check", r"gradient of model\.norm\.weight should be I on tp, but is P")
def norm_gradient_not_summed():
    after_building(RMSNorm, declare_invariant, when=lambda norm: norm.contract.takes == S(TOKENS))


@fault(NO_SP, "check", r"gradient of .*[qk]_norm\.weight should be I on tp, but is P")
def qk_norm_gradient_not_summed():
    after_building(RMSNorm, declare_invariant, when=lambda norm: norm.contract.takes == S(HEADS))


@fault(TP, "check", r"gradient of .*norm\.weight should be I on tp, but is P")
def step_skips_the_tp_sum():
    leave_out(gradients, "sum_over_tp")


@fault(TP, "check", r"backward of redistribute\(tp, S\(1\), I\) should be I on tp, but is P(?s:.*)head\.py")
def loss_hidden_gradient_not_summed():
    wrap_move(head, "tp", S(TOKENS), R, lambda real, x, tp, src, dst: real(x, tp, src, I))


@fault(TP, "check", r"pending sum over tp(?s:.*)odds\.sum")
def softmax_total_not_summed():
    skip_move(head, "tp", P, I)


@fault("dp_replicate=2,train.weights=graph", "check", r"gradient of .* should be I on dp_replicate, but is P")
def gradient_not_summed_over_replicas():
    skip_move(graph, "dp_replicate", P, I)


@fault(DP, "check", r"sqrt is not linear .* pending sum over dp_shard")
def clip_norm_not_summed():
    skip_move(gradients, "shard", P, I)


@fault(DP, "check", r"joins a pending sum over dp_shard(?s:.*)steps_seen")
def count_not_summed():
    skip_move(models, "dp_cp", P, I)


@moe_fault(TP, "check", r"gradient of .*router\.weight should be I on tp, but is P")
def router_gradient_not_summed():
    after_building(Router, declare_invariant)


@moe_fault(TP, "check", r"pending sum over tp(?s:.*)router\.py")
def row_counts_not_summed():
    skip_move(router, "tp", P, R)


@moe_fault(TP, "check", r"sign is not linear .* pending sum over tp")
def step_counts_not_summed():
    skip_move(metrics, "tp", P, I)


@moe_fault(TP, "check", r"should be R on tp, but is P(?s:.*)moe\.py")
def expert_output_not_summed():
    mistake_source(moe, "expert_tp", P, S(TOKENS), taken_for=R)


@moe_fault(
    "dp_shard=4,ep=2,train.weights=graph,train.hold_weights=false",
    "check",
    r"should be I on dp_shard, but is P(?s:.*)mlp\.experts",
)
def expert_gradient_not_summed():
    mistake_source(graph, "expert_shard", P, ANY, taken_for=I)


@moe_fault(EP, "check", r"pending sum over dp_shard(?s:.*)gradients\.py")
def experts_left_out_of_the_clip_norm():
    skip_move(gradients, "ep", P, I)


@fault("cp=2,train.weights=graph", "check", r"should be I on cp, but is P")
def gradient_not_summed_over_cp():
    mistake_source(graph, "shard", P, ANY, taken_for=I)


@fault(CP, "check", r"should be R on cp, but is P(?s:.*)context\.py")
def key_gradients_not_summed_over_cp():
    mistake_source(context, "cp", P, S(TOKENS), taken_for=R)


@moe_fault(CP, "check", r"should be R on cp, but is P(?s:.*)router\.py")
def row_counts_not_summed_over_cp():
    mistake_source(router, "cp", P, R, taken_for=R)


@fault(PP, "check", r"sqrt is not linear .* pending sum over pp")
def clip_norm_not_summed_over_stages():
    skip_move(gradients, "pp", P, I)


@fault(PP, "check", r"should be I on pp, but is P")
def tied_gradient_not_summed_over_stages():
    leave_out(Pipeline, "sum_tied_gradients")


@moe_fault(PP, "check", r"pending sum over pp(?s:.*)balance\.py")
def load_not_summed_over_stages():
    skip_move(metrics, "pp", P, I)


@moe_fault(TP, "check", r"counted once for each rank(?s:.*)mlp\.experts")
def expert_bias_before_the_sum():
    skip_move(moe, "expert_tp", I, P)


@moe_fault("tp=2,ep=2", "check", r"an expert would get each token once from each")
def same_tokens_sent_by_every_rank():
    after_building(MoE, lambda layer: swap_axes(layer, expert_tp=layer.mesh.tp))


@fault(NO_SP, "check", r"should be P on tp, but is I: a sum would count")
def summed_twice():
    wrap_move(linear, "tp", P, I, lambda real, x, *move: real(real(x, *move), *move))


@fault(NO_SP, "check", r"counted once for each rank(?s:.*)o_proj")
def bias_before_the_sum():
    def forward(real, self, x):
        return redistribute(self._product(x, self.bias), self.mesh.tp, P, self.mesh.stream)

    wrap(RowLinear, "forward", forward)


@fault(TP, "check", r"counted once for each rank(?s:.*)gradients\.py")
def copy_counted_in_the_clip_norm():
    def as_if_all_were_split(real, shards, mesh):
        return real([SimpleNamespace(grad=shard.grad, split_over=(mesh.shard, mesh.tp)) for shard in shards], mesh)

    wrap(gradients, "global_norm", as_if_all_were_split)


@fault(NO_SP, "check", r"should be I on tp, but is R")
def gather_to_r_before_the_same_work():
    wrap_move(linear, "tp", P, I, lambda real, x, tp, src, dst: real(x, tp, P, R).clone())
