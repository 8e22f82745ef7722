"""State that starts wrong, that recomputation changes, or that is lost."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import torch.nn.functional as F
from torch import nn

from tests.check.faults import models
from tests.check.faults.models import recomputing
from tests.check.faults.planting import after_building, watched, wrap
from tests.check.faults.table import DP, EP, NO_SP, PP, TP, fault, moe_fault
from truemesh.checkpoint import pieces
from truemesh.checkpoint.reading import Checkpoint
from truemesh.engine import RankEngine
from truemesh.hf import export
from truemesh.layers import Block, Router
from truemesh.layers.router import ROUTING_BIAS
from truemesh.optim import muon
from truemesh.parallel import initialise
from truemesh.parallel.metrics import Metrics
from truemesh.parallel.pipeline import Pipeline
from truemesh.run import setup
from truemesh.run.job import Job


@fault(TP, "verify", r"initial weights .* on rank 1")
def shards_start_equal():
    wrap(initialise, "draw", lambda real, piece, *rest: real(piece._replace(offset=(0,) * len(piece.shape)), *rest))


@fault(TP, "verify", r"initial weights .* on rank 1")
def blocks_counted_from_the_shards_start():
    def draw(real, piece, *rest):
        real(piece._replace(offset=(*piece.offset[:-1], piece.offset[-1] % initialise._BLOCK[-1])), *rest)

    wrap(initialise, "draw", draw)


@fault(TP, "verify", "read on another mesh")
def long_slices_read_as_contiguous():
    def in_runs(real, wanted):
        is_long = wanted.stop - wanted.start > pieces._READ_BYTES
        return real(wanted._replace(strides=wanted.values.contiguous().stride()) if is_long else wanted)

    wrap(pieces._Wanted, "in_runs", in_runs)


@fault("dp_replicate=2", "verify", r"initial weights .* on rank 1")
def replicas_start_apart():
    def seeded_by_rank(real, shards, seed, *rest):
        real(shards, seed + next(iter(shards.values())).mesh.rank, *rest)

    wrap(setup, "initialise", seeded_by_rank)


@fault(NO_SP, "check", r"random numbers that differ between the ranks of tp(?s:.*)block\.py")
def dropout_on_a_replicated_value():
    dropout = watched("Block.input_layernorm", lambda norm, args, y: F.dropout(y, 0.5))
    after_building(Block, lambda block: block.input_layernorm.register_forward_hook(dropout))


@fault("dp_shard=2,train.recompute=full", "verify", r"buffer \(counter\.steps_seen\)")
def counted_again_when_recomputed():
    wrap(models, "recomputing", lambda real: False, when=recomputing)


@moe_fault("dp_shard=2,ep=2,train.recompute=full", "verify", r"step 1 .* \(aux_loss\)")
def routing_counted_twice():
    recomputed = []

    def report(real, router, scores, choices, is_real, reports):
        real(router, scores, choices, is_real, reports)
        recomputed.append(({router.counts_key: router}, reports))

    def finish_step(real, metrics, *totals):
        metrics.of_forward += recomputed
        recomputed.clear()
        metrics.count_forward()
        return real(metrics, *totals)

    wrap(Router, "_report", report, when=lambda *args: recomputing())
    wrap(Metrics, "finish_step", finish_step)


@moe_fault("dp_shard=2,train.recompute=full", "verify", r"step 1 ")
def other_experts_when_recomputed():
    def choose(real, router, scores):
        # Without topk, whose result a recomputation is handed again.
        scores = scores - router.e_score_correction_bias * recomputing()
        return scores.argsort(descending=True)[..., : router.top_k]

    wrap(Router, "_choose", choose)


def misplace_rows(first_row, resumed_after=0):
    """In a run that was resumed past that step, a step's rows start at `first_row(job, the right one)`."""

    def share_of(real, job, rows, indices, *rest):
        first = first_row(job, indices.start)
        return real(job, rows, range(first, first + len(indices)), *rest)

    wrap(Job, "share_of", share_of, when=lambda job, *args: job.steps_done > resumed_after)


@fault(DP, "verify", r"step 5 .* rows")
def position_lost_at_the_second_resume():
    misplace_rows(lambda job, first: first - 2 * job.settings.train.batch, resumed_after=3)


@fault(DP, "verify", r"step [45] .* rows")
def epoch_lost_at_a_resume():
    misplace_rows(lambda job, first: first % len(job.rows))


@fault(DP, "verify", r"step 4 .* rows")
def a_held_back_row_is_lost():
    misplace_rows(lambda job, first: first + 1)


@fault(DP, "verify", r"step 4 .* updated weights")
def schedule_restarts():
    def step(real, engine, *also):
        resumed_after = vars(engine).setdefault("resumed_after", engine.steps_done)
        engine.steps_done -= resumed_after
        metrics = real(engine, *also)
        engine.steps_done += resumed_after
        return metrics

    wrap(RankEngine, "step", step)


@fault(DP, "verify", r"state after resuming \(exp_avg/")
def moments_not_loaded():
    wrap(Checkpoint, "load", lambda real, checkpoint, state: real(checkpoint, replace(state, optimizer=None)))


@fault(f"{DP},optim.kind=muon", "verify", r"step 1 .* updated weights")
def muon_on_each_shard():
    def on_owners(real, work, held, axes, dtype):
        for each in held:
            each.values.copy_(muon.orthogonalised(each.values[None].clone())[0])

    wrap(muon, "on_owners", on_owners, when=lambda work, held, axes, dtype: axes)


def load_all_but(leaf):
    def load(real, checkpoint, state):
        pieces = {name: piece for name, piece in state.pieces().items() if not name.endswith(leaf)}
        real(checkpoint, SimpleNamespace(pieces=lambda: pieces))

    wrap(Checkpoint, "load", load)


@fault(DP, "verify", r"state after resuming \(weights/counter")
def buffer_not_loaded():
    load_all_but("steps_seen")


@moe_fault(EP, "verify", r"state after resuming \(.*e_score_correction_bias")
def routing_bias_not_loaded():
    load_all_but(ROUTING_BIAS)


@fault(PP, "verify", r"step 2 .* loss")
def tied_copy_not_refreshed():
    @contextmanager
    def gathered(real, pipeline, for_backward):
        # The weights are sent on entry, and the gradients summed on exit.
        ties = pipeline.ties
        pipeline.ties = [] if hasattr(pipeline, "has_sent") else ties
        with real(pipeline, for_backward):
            pipeline.ties, pipeline.has_sent = ties, True
            yield

    wrap(Pipeline, "gathered", gathered)


@fault(DP, "verify", r"initial weights \(lm_head\.weight\)")
def tied_weights_untied():
    def untie(real, engine, model, *rest, **options):
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
        real(engine, model, *rest, **options)

    wrap(RankEngine, "__init__", untie, when=lambda engine, model, mesh, *rest, **options: mesh.size > 1)


@moe_fault(EP, "verify", rf"in the export \(.*{ROUTING_BIAS}")
def routing_bias_not_exported():
    def without_it(real, *args):
        for file, tensors in real(*args):
            yield file, {key: tensor for key, tensor in tensors.items() if not key.endswith(ROUTING_BIAS)}

    wrap(export, "exported_tensors", without_it)
