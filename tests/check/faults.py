"""Bugs that real trainers have shipped, each planted by editing the source of a real layer or of the loop.

A fault is also a model, `tests.check.faults:NAME`, so that every rank plants it as it builds.
"""

# ruff: noqa: E501  (the table has a line for each fault)

import functools
import importlib
import inspect
import linecache
import types
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.fixtures import build_model
from truemesh.layers import Layer, Model, own_tokens, whole_rows
from truemesh.spmd import I, P, R, S, redistribute

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 31,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "layer_types": ["full_attention"],
    "attention_bias": True,
    "tie_word_embeddings": True,
    "pad_token_id": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0},
}
MOE_CONFIG = {
    **CONFIG,
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_local_experts": 12,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.1,
    "swiglu_alpha": 1.7,
    "swiglu_limit": 7.0,
}


@dataclass(frozen=True)
class Fault:
    # "module:Class.function" under truemesh, or under tests.check.
    where: str
    old: str
    new: str
    layout: str
    finder: str
    # A pattern for what the finder says.
    message: str
    # The same edit done right, where the original line is not that already.
    twin: str | None = None
    # The sound model that it is planted in.
    model: str = "sound"


MoeFault = functools.partial(Fault, model="sound_moe")


TP, DP, NO_SP = "tp=2", "dp_shard=2", "tp=2,sequence_parallel=false"
CP, PP = "cp=2", "pp=2"
ROW, MLP, ATTENTION = (
    "layers.linear:RowLinear.forward",
    "layers.mlp:GatedMLP.forward",
    "layers.attention:Attention.forward",
)
LOSS, ACCUMULATE = "layers.head:_cross_entropy", "engine:Trainer._accumulate"
ROW_SUM = "redistribute(self._product(x), self.mesh.tp, P, self.mesh.stream)"
GATHER = "redistribute(x, self.mesh.tp, self.mesh.stream, R)"
GATED = "self.activation(gate) * up"
EP, MOE, EXPERTS = "dp_shard=2,ep=2", "layers.moe:MoE.forward", "layers.moe:Experts.forward"
BALANCING, FINISH = "layers.router:Router._balancing_term", "optim.balance:Balancer.finish_step"
FIRST_ROW = "first = (step - 1) * batch + mesh.dp.rank * count"

FAULTS = {
    # A missing sum
    "row_output_not_summed": Fault(ROW, ROW_SUM, "self._product(x)", NO_SP, "check", r"joins a pending sum over tp(?s:.*)linear\.py"),
    "embedding_not_summed": Fault("layers.embedding:Embedding.forward", "redistribute(x, self.mesh.tp, P, self.mesh.stream)", "x", NO_SP, "check", r"embed_tokens \(Embedding\) should be I on tp, but is P"),
    "norm_gradient_not_summed": Fault("layers.norm:RMSNorm.__init__", "I if on is I else R", "R if on != mesh.stream else I", TP, "check", r"gradient of model\.norm\.weight should be I on tp, but is P"),
    "qk_norm_gradient_not_summed": Fault("layers.norm:RMSNorm.__init__", "I if on is I else R", "I", NO_SP, "check", r"gradient of .*[qk]_norm\.weight should be I on tp, but is P"),
    "step_skips_the_tp_sum": Fault("engine:Trainer.step", "gradients.sum_over_tp(self.shards.values(), self.mesh)", "pass", TP, "check", r"gradient of .*norm\.weight should be I on tp, but is P"),
    "loss_hidden_gradient_not_summed": Fault("layers.head:Head.forward", GATHER, GATHER.replace("R)", "I)"), TP, "check", r"backward of redistribute\(tp, S\(1\), I\) should be I on tp, but is P(?s:.*)head\.py"),
    "softmax_total_not_summed": Fault(LOSS, "redistribute(torch.stack([odds.sum(1), picked]), tp, P, I)", "torch.stack([odds.sum(1), picked])", TP, "check", r"pending sum over tp(?s:.*)odds\.sum"),
    "gradient_not_summed_over_replicas": Fault("parallel.graph:GatherPlan.reduce", "redistribute(grad, self.replicas, P, I)", "grad", "dp_replicate=2,train.weights=graph", "check", r"gradient of .* should be I on dp_replicate, but is P"),
    "clip_norm_not_summed": Fault("optim.gradients:global_norm", "redistribute(total, axis, P, I)", "total", DP, "check", r"sqrt is not linear .* pending sum over dp_shard"),
    "router_gradient_not_summed": MoeFault("layers.router:Router.__init__", "(experts, width), init, R", "(experts, width), init, I", TP, "check", r"gradient of .*router\.weight should be I on tp, but is P"),
    "row_counts_not_summed": MoeFault(BALANCING, "redistribute(counts, tp, P, R)", "counts", TP, "check", r"pending sum over tp(?s:.*)router\.py"),
    "step_counts_not_summed": MoeFault(FINISH, "redistribute(totals, self.mesh.tp, P, I)", "totals", TP, "check", r"sign is not linear .* pending sum over tp"),
    "expert_output_not_summed": MoeFault(MOE, "mesh.expert_tp, P, S(TOKENS)", "mesh.expert_tp, R, S(TOKENS)", TP, "check", r"should be R on tp, but is P(?s:.*)moe\.py"),
    "expert_gradient_not_summed": MoeFault("parallel.graph:GatherPlan.reduce", "self.axis, P, S(self.dim)", "self.axis, P if self.axis.name == 'shard' else I, S(self.dim)", "dp_shard=4,ep=2,train.weights=graph,train.hold_weights=false", "check", r"should be I on dp_shard, but is P(?s:.*)mlp\.experts"),
    "experts_left_out_of_the_clip_norm": MoeFault("optim.gradients:global_norm", "for axis in axes:", "for axis in (each for each in axes if each.name != 'ep'):", EP, "check", r"pending sum over dp_shard(?s:.*)gradients\.py"),
    "gradient_not_summed_over_cp": Fault("parallel.graph:GatherPlan.reduce", "self.axis, P, S(self.dim)", "self.axis, I, S(self.dim)", "cp=2,train.weights=graph", "check", r"should be I on cp, but is P"),
    "key_gradients_not_summed_over_cp": Fault("layers.context:_summed", "own_tokens(grad, cp, P)", "own_tokens(grad, cp, R)", CP, "check", r"should be R on cp, but is P(?s:.*)context\.py"),
    "row_counts_not_summed_over_cp": MoeFault(BALANCING, "self.mesh.cp, P, R)", "self.mesh.cp, R, R)", CP, "check", r"should be R on cp, but is P(?s:.*)router\.py"),
    "clip_norm_not_summed_over_stages": Fault("optim.gradients:global_norm", "redistribute(torch.stack(totals).sum(), mesh.pp, P, I)", "torch.stack(totals).sum()", PP, "check", r"sqrt is not linear .* pending sum over pp"),
    "tied_gradient_not_summed_over_stages": Fault("engine:Trainer._through_pipeline", "schedule.pipeline.sum_tied_gradients()", "pass", PP, "check", r"should be I on pp, but is P"),
    "load_not_summed_over_stages": MoeFault(FINISH, "redistribute(totals, self.mesh.pp, P, I)", "totals", PP, "check", r"pending sum over pp(?s:.*)balance\.py"),
    # An extra sum
    "expert_bias_before_the_sum": MoeFault(EXPERTS, "redistribute(self.down_proj_bias, self.mesh.expert_tp, I, P)", "self.down_proj_bias", TP, "check", r"counted once for each rank(?s:.*)mlp\.experts"),
    "same_tokens_sent_by_every_rank": MoeFault(MOE, "mesh.expert_tp, S(TOKENS), R) for t in (own, gates, choices))", "mesh.tp, S(TOKENS), R) for t in (own, gates, choices)); mesh = type('M', (), vars(mesh) | {'expert_tp': mesh.tp, 'stream': mesh.stream})", "tp=2,ep=2", "check", r"an expert would get each token once from each"),
    "summed_twice": Fault(ROW, ROW_SUM, f"redistribute({ROW_SUM}, self.mesh.tp, P, I)", NO_SP, "check", r"should be P on tp, but is I: a sum would count"),
    "bias_before_the_sum": Fault(ROW, f"y = {ROW_SUM}", f"return {ROW_SUM.replace('(x)', '(x, self.bias)')}", NO_SP, "check", r"counted once for each rank(?s:.*)o_proj"),
    "copy_counted_in_the_clip_norm": Fault("optim.gradients:global_norm", "squares[shard.split_over]", "squares[shard.mesh.shard, shard.mesh.tp]", TP, "check", r"counted once for each rank(?s:.*)gradients\.py"),
    "gather_to_r_before_the_same_work": Fault(ROW, "P, self.mesh.stream)", "P, R).clone()", NO_SP, "check", r"should be I on tp, but is R"),
    # A wrong scale
    "mean_of_the_ranks_means": Fault("engine:count_targets", "redistribute(own, mesh.dp_cp, P, I)", "own * mesh.dp_cp.size", DP, "check", r"not linear in its operand, which is a pending sum over dp_shard"),
    "mean_of_micro_batch_means": Fault(ACCUMULATE, "/ targets", "/ count_targets([batch], self.mesh) / len(batches)", DP, "verify", r"in the loss(?s:.*)the step itself"),
    "loss_times_tp": Fault(ACCUMULATE, "loss.backward()", "(loss * self.mesh.tp.size).backward()", TP, "verify", r"step 1 .* gradient"),
    "loss_times_cp": Fault(ACCUMULATE, "loss.backward()", "(loss * self.mesh.cp.size).backward()", CP, "verify", r"step 1 .* gradient"),
    "schedule_divides_again": Fault("parallel.schedules:Schedule._build", "scale_grads=False", "scale_grads=True", PP, "verify", r"step 1 .* gradient"),
    "fsdp_averages": Fault("parallel.fsdp2:apply_fsdp2", "set_gradient_divide_factor(1.0)", "set_gradient_divide_factor(2.0)", DP, "verify", r"step 1 .* gradient"),
    "attention_scaled_by_local_width": Fault(ATTENTION, "attend_across(q,", "attend_across(q * q.shape[2] / self.heads,", TP, "verify", r"forward of model\.layers\.0\.self_attn\b"),
    "expert_gradients_off_by_ep": MoeFault("parallel.fsdp2:apply_fsdp2", "set_gradient_divide_factor(1.0)", "set_gradient_divide_factor(float(mesh.ep.size if axis == 'expert_shard' else 1))", "dp_shard=4,ep=2", "verify", r"step 1 .* gradient \(.*experts"),
    "aux_loss_scaled_by_local_tokens": MoeFault(BALANCING, "shares / tokens", "shares / scores.shape[TOKENS]", TP, "verify", r"step 1 .* \(aux_loss\)"),
    "aux_loss_pooled_over_the_micro_batch": MoeFault(BALANCING, "redistribute(counts, tp, P, R)", "redistribute(counts.sum(0, keepdim=True), tp, P, R)", DP, "check", r"pending sum over dp_shard(?s:.*)router\.py"),
    # A wrong piece
    "expert_rows_not_put_back": MoeFault(MOE, "combine(rows, route)", "rows.view(*choices.shape, -1).sum(2)", DP, "check", r"route 1(?s:.*)combine\(rows, route\)"),
    "rows_combined_by_another_route": MoeFault(MOE, "combine(rows, route)", "combine(rows, plan_route(choices.roll(1, 0), self.count, mesh.ep))", TP, "check", r"does not hold the rows of route 2"),
    "gates_not_sent_with_their_rows": MoeFault(MOE, "dispatch(gates.unsqueeze(-1), route)", "gates.reshape(-1, 1)", DP, "check", r"route 1(?s:.*)mlp\.experts"),
    "order_right_only_for_one_row": MoeFault(MOE, "plan_route(choices,", "plan_route(choices.transpose(0, 1).reshape(choices.shape),", DP, "check", r"dp_shard(?s:.*)moe\.py"),
    "top_k_of_a_slice": MoeFault("layers.router:Router._choose", "scores.topk(self.top_k).indices", "redistribute(redistribute(scores, self.mesh.tp, S(1), S(2)).topk(self.top_k).indices[..., :1], self.mesh.tp, S(2), S(1))", TP, "check", r"topk needs all of dimension 2, which is split over tp"),
    "maximum_of_a_slice": Fault(LOSS, "maximum(logits, tp, dim=1)", "logits.amax(1, keepdim=True)", TP, "check", r"amax needs all of dimension 1, which is split over tp"),
    "softmax_of_a_slice": Fault(MLP, "self.activation(gate)", "gate.softmax(-1)", TP, "check", r"softmax needs all of dimension 2, which is split over tp", twin="redistribute(redistribute(gate, self.mesh.tp, S(2), R).softmax(-1), self.mesh.tp, R, S(2))"),
    "norm_of_a_slice": Fault(ATTENTION, "self._own_kv_heads(v)", "self._own_kv_heads(F.normalize(v, dim=-1))", TP, "check", r"needs all of dimension 2, which is split over tp", twin="F.normalize(self._own_kv_heads(v), dim=-1)"),
    "labels_not_offset": Fault("layers.head:_ChunkedLoss.forward", "own_token_ids(head.mesh, head.vocab_size)", "torch.arange(len(weight))", TP, "check", r"pairs up different elements on tp"),
    "positions_not_offset": Fault("layers.block:Block.forward", "self.input_layernorm(x)", "self.input_layernorm(x + torch.arange(x.shape[1])[:, None].cos())", TP, "check", r"pairs up different elements on tp(?s:.*)block\.py", twin="self.input_layernorm(x + redistribute(torch.arange(batch.tokens.shape[1]), self.mesh.tp, R, S(0))[:, None].to(x.dtype).cos())"),
    "positions_not_offset_under_cp": Fault(ATTENTION, "batch.rope_positions()", "torch.arange(x.shape[1])[None]", CP, "check", r"pairs up different elements on cp(?s:.*)rope\.py"),
    "causal_mask_not_offset": Fault(ATTENTION, "v, batch.places,", "v, torch.arange(x.shape[1]).expand(len(x), -1),", CP, "check", r"should be S\(1\) on cp, but is the same on every rank"),
    "attention_to_own_keys_alone": Fault("layers.context:attend_across", "cp.size > 1", "False", CP, "check", r"attention needs all of dimension 1, which is split over cp"),
    "tokens_left_in_the_ranks_order": Fault("layers.block:Block.forward", "self.input_layernorm(x)", "self.input_layernorm(redistribute(redistribute(x, self.mesh.cp, S(1), R).cumsum(1), self.mesh.cp, R, S(1)))", CP, "verify", r"forward of model\.layers\.0\b", twin="self.input_layernorm(own_tokens(whole_rows(x, self.mesh.cp).cumsum(1), self.mesh.cp))"),
    "offset_by_the_wrong_length": Fault("layers.embedding:own_token_ids", "torch.arange(padded, device=mesh.device)", "torch.arange(padded) - mesh.tp.rank", TP, "check", r"numbers \[0, 1\] on rank 0 .* \[1, 1\] on rank 1"),
    "bias_of_the_first_rank_alone": Fault(MLP, "return self.down_proj(", "x = x + 1 if self.mesh.tp.rank == 0 else x; return self.down_proj(", TP, "check", r"runs 1 times on rank 0 .* and 0 on rank 1"),
    "fused_projection_cut_across_its_parts": Fault(MLP, GATED, "torch.mul(*up.chunk(2, -1)).repeat(1, 1, 2) + gate", TP, "check", r"cuts or joins along dimension 2, which is split over tp", twin="up.unflatten(-1, (-1, 2)).flip(-1).flatten(2) * gate"),
    "gather_on_the_wrong_axis": Fault(MLP, GATHER, GATHER.replace("mesh.tp", "mesh.dp"), "dp_shard=2,tp=2", "check", r"should be S\(1\) on dp_shard, but is S\(0\)"),
    "gather_on_the_wrong_dimension": Fault(ATTENTION, GATHER, "redistribute(x, self.mesh.tp, S(0), R).view(len(x), -1, x.shape[2])", TP, "check", r"should be S\(0\) on tp, but is S\(1\)"),
    "vocabulary_padding_not_masked": Fault(LOSS, "head.vocab_size % tp.size", "False", TP, "verify", r"forward of lm_head"),
    # A wrong backward
    "backward_slices_and_does_not_sum": Fault(MLP, GATHER, "SlicingGather.apply(x, self.mesh.tp, I)", TP, "check", r"should be I on tp, but is P(?s:.*)faults\.py(?s:.*)backward of model\.layers\.0\.mlp", twin="SlicingGather.apply(x, self.mesh.tp, P)"),
    # Randomness
    "shards_start_equal": Fault("parallel.initialise:initialise", "shard.piece(shard.tensor)", "shard.piece(shard.tensor)._replace(offset=(0,) * shard.tensor.ndim)", TP, "verify", r"initial weights .* on rank 1"),
    "replicas_start_apart": Fault("parallel.initialise:initialise", "name, seed)", "name, seed + shard.mesh.rank)", "dp_replicate=2", "verify", r"initial weights .* on rank 1"),
    "dropout_on_a_replicated_value": Fault("layers.block:Block.forward", "self.input_layernorm(x)", "F.dropout(self.input_layernorm(x), 0.5)", NO_SP, "check", r"random numbers that differ between the ranks of tp(?s:.*)block\.py"),
    # Recomputation
    "counted_again_when_recomputed": Fault("faults:Counter.forward", "not recomputing()", "True", "dp_shard=2,train.recompute=full", "verify", r"buffer \(counter\.steps_seen\)"),
    "count_not_summed": Fault("faults:Counter.forward", "redistribute(count, self.mesh.dp_cp, P, I)", "count", DP, "check", r"joins a pending sum over dp_shard(?s:.*)steps_seen"),
    "routing_counted_twice": MoeFault(BALANCING, "return (tally * reported).sum() +", "tally.grad = reported + (0 if tally.grad is None else tally.grad); return", "dp_shard=2,ep=2,train.recompute=full", "verify", r"step 1 .* \(aux_loss\)"),
    "other_experts_when_recomputed": MoeFault("layers.router:Router.forward", "self._choose(scores.detach() + self.e_score_correction_bias)", "(scores.detach() + self.e_score_correction_bias * (not recomputing())).argsort(descending=True)[..., : self.top_k]", "dp_shard=2,train.recompute=full", "verify", r"step 1 "),
    # A hang
    "a_rank_with_no_token_skips_combine": MoeFault(MOE, "combine(rows, route)", "(combine(rows, route) if len(rows) else tokens * 0)", EP, "check", r"would hang(?s:.*)its experts get no token"),
    "a_branch_on_the_expert_load": MoeFault(MOE, "combine(rows, route)", "(combine(rows, route) if route.sizes.sum() > 0 else tokens * 0)", EP, "check", r"pending sum over dp_shard|differs between the ranks"),
    "a_rank_skips_a_collective": Fault("engine:Trainer.step", "targets = count_targets(batches, self.mesh)", "targets = [count_targets(batches, self.mesh) for _ in range(2 - self.mesh.dp.rank)][0]", DP, "check", r"would hang(?s:.*)rank 1 \(dp_shard 1\) is next in an all-gather"),
    # Lost state
    "position_lost_at_the_second_resume": Fault("run.job:Job.micro_batches", FIRST_ROW, f"{FIRST_ROW} - (2 * batch if self.checkpoint and self.checkpoint.step > 2 else 0)", DP, "verify", r"step 4 .* rows"),
    "epoch_lost_at_a_resume": Fault("run.job:Job.micro_batches", FIRST_ROW, f"{FIRST_ROW}; first = first % len(self.rows) if self.checkpoint else first", DP, "verify", r"step [34] .* rows"),
    "a_held_back_row_is_lost": Fault("run.job:Job.micro_batches", FIRST_ROW, f"{FIRST_ROW} + bool(self.checkpoint)", DP, "verify", r"step 3 .* rows"),
    "schedule_restarts": Fault("engine:Trainer.update", "lr_scale(optim, number,", "lr_scale(optim, number + 1 - vars(self).setdefault('first', number),", DP, "verify", r"step 3 .* updated weights"),
    "moments_not_loaded": Fault("checkpoint.reading:Checkpoint.load", "state.pieces()", "State(state.model, state.mesh, state.shards).pieces()", DP, "verify", r"state after resuming \(exp_avg/"),
    "buffer_not_loaded": Fault("checkpoint.reading:Checkpoint.load", "state.pieces()", "{k: v for k, v in state.pieces().items() if 'seen' not in k}", DP, "verify", r"state after resuming \(weights/counter"),
    "tied_copy_not_refreshed": Fault("engine:Trainer._through_pipeline", "schedule.pipeline.send_tied_weights()", "schedule.batches or schedule.pipeline.send_tied_weights()", PP, "verify", r"step 2 .* loss"),
    "routing_bias_not_loaded": MoeFault("checkpoint.reading:Checkpoint.load", "state.pieces()", "{k: v for k, v in state.pieces().items() if 'e_score' not in k}", EP, "verify", r"state after resuming \(.*e_score_correction_bias"),
    "tied_weights_untied": Fault("engine:Trainer.__init__", "freeze(model, recipe)", "if mesh.size > 1: model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())", DP, "verify", r"initial weights \(lm_head\.weight\)"),
    # A wrong model: the same on every mesh
    "rope_scaling_ignored": Fault("layers.rope:Rope.__init__", 'SCALINGS[settings["rope_type"]]', 'SCALINGS["default"]', TP, "transformers", ""),
    "attention_across_documents": Fault(ATTENTION, "v, batch.places,", "v, batch.positions * 0 + torch.arange(x.shape[1]),", TP, "transformers", ""),
    "experts_sorted_as_strings": MoeFault("models.forms:experts_apart_or_stacked", "{owner}.{e}.down_proj", "{owner}.{sorted(experts, key=str)[e]}.down_proj", EP, "transformers", ""),
    "routing_bias_not_exported": MoeFault("hf.export:exported_tensors", "family and not family.has_routing_bias:", "stored := {name: entry for name, entry in stored.items() if ROUTING_BIAS not in name}:", EP, "transformers", ""),
}  # fmt: skip

DELTA_NET, ONE_DOCUMENT = "layers.delta_net:GatedDeltaNet", "batch.places * 0 + torch.arange(batch.places.shape[1])"
HYBRID_FAULTS = {
    "delta_net_norm_gradient_not_summed": Fault("layers.norm:RMSNorm.__init__", "I if on is I else R", "I if on is I or width == 5 else R", NO_SP, "check", r"gradient of .*linear_attn\.norm\.weight should be I on tp, but is P"),
    "image_gradient_not_summed": Fault("layers.embedding:EmbeddingWithImages.forward", "on_stream(mesh)", "I", TP, "check", r"should be I on tp, but is P(?s:.*)embedding\.py"),
    "delta_net_on_own_tokens_alone": Fault(f"{DELTA_NET}.forward", "self.mesh.cp, whole_rows(batch.places, self.mesh.cp)", "Mesh().cp, batch.places; self.conv1d.q.mesh = self.conv1d.k.mesh = self.conv1d.v.mesh = type('M', (), vars(self.mesh) | {'cp': cp})", CP, "check", r"convolve needs all of dimension 1, which is split over cp"),
    "patch_positions_not_offset": Fault("layers.vision:_VisionUnit.own", "redistribute(x, self.mesh.tp, R, self.mesh.stream)", "x[:, : x.shape[1] // self.mesh.tp.size]", TP, "check", r"should be S\(1\) on tp(?s:.*)patch_embed"),
    "a_rank_with_no_image_skips_the_tower": Fault("data.patches:lay_out_images", "count = 0", "count = 0\n    if not placed: return None", DP, "check", r"would hang(?s:.*)when it has no image"),
    "convolution_across_documents": Fault(f"{DELTA_NET}.forward", "S(HEADS)), places)", f"S(HEADS)), {ONE_DOCUMENT})", "", "transformers", ""),
    "state_across_documents": Fault(f"{DELTA_NET}.forward", "places, self.kernels", f"{ONE_DOCUMENT}, self.kernels", "", "transformers", ""),
    "attention_across_images": Fault("layers.vision:_ImageAttention.forward", "v, patches.places,", "v, torch.arange(patches.places.shape[1])[None],", "", "transformers", ""),
    "images_take_the_positions_of_text": Fault(ATTENTION, "batch.rope_positions()", "batch.positions", "", "transformers", ""),
}  # fmt: skip


class SlicingGather(torch.autograd.Function):
    """A hand-written gather whose backward takes the gradient as `kind`: P is right, and I only slices."""

    @staticmethod
    def forward(ctx, x, axis, kind):
        ctx.axis, ctx.kind = axis, kind
        return redistribute(x, axis, S(1), R).clone()

    @staticmethod
    def backward(ctx, grad):
        return redistribute(grad, ctx.axis, ctx.kind, S(1)), None, None


def recomputing():
    return torch._C._current_autograd_node() is not None


class Counter(Layer):
    """Keeps a statistic in a buffer, as a router keeps its experts' load."""

    def __init__(self, mesh):
        super().__init__(mesh)
        self.register_buffer("steps_seen", torch.zeros((), dtype=torch.int64))

    def forward(self, x, batch):
        if not recomputing():
            count = (batch.targets >= 0).sum()
            self.steps_seen += redistribute(count, self.mesh.dp_cp, P, I)
        return x.tanh()


def sound(mesh, small):
    model = build_model(CONFIG, mesh)
    *body, head = model.units.items()
    return Model(dict([*body, ("counter", Counter(mesh)), head]), model.vocab_size)


def sound_moe(mesh, small):
    """In the first block, no token chooses the last half of the experts."""
    model = build_model(MOE_CONFIG, mesh)
    model.routers[0].e_score_correction_bias[6:] = -10
    model.routers[0].balancing = model.routers[0].balancing._replace(bias_rate=0.02)
    return model


_originals = {}


def plant(fault, new):
    module_name, _, path = fault.where.partition(":")
    module = importlib.import_module(__name__ if module_name == "faults" else f"truemesh.{module_name}")
    function = module
    for name in path.split("."):
        function = getattr(function, name)
    if function in _originals:
        return
    lines, start = inspect.getsourcelines(function)
    body, whole = "".join(lines), inspect.getsource(module).splitlines(keepends=True)
    assert body.count(fault.old) == 1, f"{fault.where} no longer has {fault.old!r} once"
    edited = "".join([*whole[: start - 1], body.replace(fault.old, new), *whole[start - 1 + len(lines) :]])
    # A file of its own, so that messages quote the edited line.
    file = str(Path("planted") / Path(module.__file__).name)
    linecache.cache[file] = (len(edited), None, edited.splitlines(keepends=True), file)
    _originals[function] = function.__code__
    function.__code__ = _find_code(compile(edited, file, "exec"), path)
    spmd = importlib.import_module("truemesh.spmd")
    names = {
        "torch": torch,
        "F": torch.nn.functional,
        "SlicingGather": SlicingGather,
        "recomputing": recomputing,
        "own_tokens": own_tokens,
        "whole_rows": whole_rows,
    }
    for name, value in (names | {name: getattr(spmd, name) for name in spmd.__all__}).items():
        vars(module).setdefault(name, value)


def edit(where, old, new):
    plant(Fault(where, old, new, layout="", finder="", message=""), new)


def _find_code(code, qualname):
    if code.co_qualname == qualname:
        return code
    inner = (_find_code(each, qualname) for each in code.co_consts if isinstance(each, types.CodeType))
    return next(filter(None, inner), None)


def restore():
    while _originals:
        function, code = _originals.popitem()
        function.__code__ = code


def __getattr__(name):
    if name.removesuffix("_twin") not in FAULTS:
        raise AttributeError(name)
    fault = FAULTS[name.removesuffix("_twin")]

    def build(mesh, small):
        plant(fault, fault.twin if name.endswith("_twin") else fault.new)
        return globals()[fault.model](mesh, small)

    return build
