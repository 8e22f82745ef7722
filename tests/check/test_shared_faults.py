"""Faults that `verify`'s run on one device has as the layout does, so that no comparison of the two shows them."""

import copy
import json
import operator
import re
import sys
from collections import Counter, deque
from contextlib import nullcontext
from dataclasses import replace
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.integrations import hub_kernels

from tests import fixtures
from tests.check.test_verify import instead, recipe_of
from truemesh import engine
from truemesh._torch.interop import pretended_world
from truemesh.batch import Batch
from truemesh.checkpoint import saving
from truemesh.checkpoint.pieces import PieceReader
from truemesh.checkpoint.saving import Saver
from truemesh.checkpoint.state import State
from truemesh.data import collate, images, packing, patches, tokenising
from truemesh.data.mixture import Phase
from truemesh.data.rows import Rows
from truemesh.engine import RankEngine
from truemesh.hf import adapter, adapter_reading, export, pretrained, tensors
from truemesh.hf.trained import Trained
from truemesh.kernels import convolution, cpu_attention, delta_chunks, four_bit, tiled, vocabulary
from truemesh.kernels.attention import attend
from truemesh.kernels.grouped import grouped_linear
from truemesh.kernels.wide_sums import widen_sums
from truemesh.layers import cache, head, linear, lora, picking, rope, router, score, vision
from truemesh.layers.branched_block import BranchedBlock
from truemesh.layers.linear import Linear
from truemesh.layers.mtp import MtpLayer
from truemesh.layers.parameter import Declaration
from truemesh.layers.reporting import MtpLoss
from truemesh.layers.router import Router
from truemesh.layers.stacked import StackAdapter, StackedExperts
from truemesh.models import gpt_oss
from truemesh.models import source as model_source
from truemesh.models.source import find_model
from truemesh.optim import muon, newton_schulz
from truemesh.optim.adamw import AdamW
from truemesh.optim.options import OptimOptions
from truemesh.optim.schedule import LrSchedule
from truemesh.parallel import blocks
from truemesh.parallel.graph import Gathered
from truemesh.parallel.metrics import Metrics
from truemesh.parallel.repeatable import UnitSeeds
from truemesh.run import data, eval_job, evaluation, loop, skipping, stopping
from truemesh.run import lora as run_lora
from truemesh.run import mixture as run_mixture
from truemesh.run.folder import read_lines
from truemesh.run.recipe import MeshTable
from truemesh.run.resolving import resolve_any_batch
from truemesh.run.saves import Saves
from truemesh.run.setup import Setup
from truemesh.run.tasks import reference, rewards
from truemesh.run.tasks.distill import Distill
from truemesh.run.tasks.grpo import Grpo
from truemesh.run.tasks.kto import Kto
from truemesh.run.tasks.packed import Answers
from truemesh.run.tasks.reference import Reference
from truemesh.run.tasks.reward import Reward
from truemesh.run.tasks.rewards import Judging
from truemesh.run.tasks.rollouts import Group, Rollouts
from truemesh.sampling import choice, sampler
from truemesh.sampling.drafts import Draft
from truemesh.verifier import against_transformers
from truemesh.verifier.dropout import Draw, fault_in
from truemesh.verifier.narrowing import Narrowing
from truemesh.verifier.random_weights import as_pretrained
from truemesh.verifier.true_settings import fault_in_settings
from truemesh.verifier.verify import verify


def routers_get_each_others_counts(monkeypatch):
    def finish_step(real, *given):
        metrics, counts = real(*given)
        return metrics, counts[::-1]

    instead(monkeypatch, Metrics, "finish_step", finish_step)


def only_adapters_are_drawn_on_a_pretrained_model(monkeypatch):
    def build_engine(real, own, *given, **keys):
        if own.pretrained:
            locations = {"score.weight": []} | own.pretrained.locations
            own = replace(own, pretrained=replace(own.pretrained, locations=locations))
        return real(own, *given, **keys)

    instead(monkeypatch, Setup, "build_engine", build_engine)


def a_graph_is_recomputed_with_new_masks(monkeypatch):
    instead(
        monkeypatch, blocks, "checkpoint", lambda real, *given, **keys: real(*given, **keys, preserve_rng_state=False)
    )


def eval_measures_the_start(monkeypatch):
    instead(monkeypatch, eval_job, "Job", lambda real, *given: replace(real(*given), checkpoint=None))


def adapters_leave_the_model_in_eval_mode(monkeypatch):
    instead(monkeypatch, Linear, "add_adapter", lambda real, layer, *given: real(layer.eval(), *given))


def adapters_are_written_and_read_at_half_their_size(monkeypatch):
    def scaled(tensors, factor):
        return {key: each * factor if ".lora_A" in key else each for key, each in tensors.items()}

    instead(monkeypatch, adapter, "save", lambda real, tensors, *rest: real(scaled(tensors, 0.5), *rest))
    instead(monkeypatch, adapter_reading, "_scale", lambda real, *given: 2 * real(*given))


def the_export_lacks_the_tokenizer(monkeypatch):
    def write_files(real, folder, files):
        real(folder, {name: content for name, content in files.items() if name != "tokenizer.json"})

    instead(monkeypatch, export, "write_files", write_files)


def rounded_picks_are_one_too_early(monkeypatch):
    def pick(real, x, picks):
        return real(x, picks.roll(1, 1) if x.dtype == torch.bfloat16 else picks)

    instead(monkeypatch, picking, "_pick", pick)


def an_empty_step_counts_as_a_loss(monkeypatch):
    def count(real, own, line):
        own.losses.extend([0.0] * (not line["tokens"]))
        return real(own, line)

    instead(monkeypatch, skipping.Skipping, "count", count)


def weights_are_rounded_twice(monkeypatch):
    def fill(real, piece, parts):
        values = real(piece, parts)
        return values.div_(3).mul_(3) if values.dtype == torch.bfloat16 else values

    instead(monkeypatch, pretrained, "_fill", fill)


def a_rehearsal_has_seeds_of_its_own(monkeypatch):
    def rehearse(real, own, batches):
        with patch.object(own, "seed", own.seed + 1):
            return real(own, batches)

    instead(monkeypatch, RankEngine, "rehearse", rehearse)


def only_training_has_the_routing_bias(monkeypatch):
    def choose(real, own, scores):
        return real(own, scores if own.training else scores - own.e_score_correction_bias)

    instead(monkeypatch, Router, "_choose", choose)


def a_busy_writer_skips_a_save(monkeypatch):
    def save(real, own, background=False):
        if not (background and own.saver.is_writing):
            real(own, background)

    instead(monkeypatch, Saves, "save", save)


def the_first_token_is_padding_in_bfloat16(monkeypatch):
    def backward(real, grad, tokens, ids):
        return real(grad * (tokens != 0)[..., None] if grad.dtype == torch.bfloat16 else grad, tokens, ids)

    instead(monkeypatch, vocabulary, "lookup_backward", backward)


def the_sampler_is_off_in_bfloat16(monkeypatch):
    def attend_cached(real, queries, *rest):
        return real(queries, *rest) * (-1 if queries.dtype == torch.bfloat16 else 1)

    instead(monkeypatch, cache, "attend_cached", attend_cached)


def a_draws_numbers_run_together(monkeypatch):
    def next_uniform(real, draft, seed):
        return real(Draft(0, int(f"1{draft.prompt}{draft.number}"), draft.ids), seed)

    instead(monkeypatch, sampler, "next_uniform", next_uniform)


def positions_wrap_round(monkeypatch):
    instead(monkeypatch, rope.Rope, "_angles", lambda real, own, positions: real(own, positions % 64))


def the_keys_gradient_is_too_small(monkeypatch):
    def backward(real, *given):
        of_queries, of_keys, of_values = real(*given)
        return of_queries, of_keys * 0.999, of_values

    instead(monkeypatch, tiled, "backward", backward)


def wide_heads_are_scaled_twice(monkeypatch):
    def rotate(real, own, x, *rest):
        return real(own, x, *rest) * (0.9 if x.shape[-1] > 64 else 1)

    instead(monkeypatch, rope.Rope, "_rotate", rotate)


def the_export_has_another_config(monkeypatch):
    def files(real, *given):
        found = real(*given)
        return found | {"config.json": found["config.json"].replace(b'"silu"', b'"gelu"')}

    instead(monkeypatch, export, "_with_dtype", files)


def every_epoch_has_one_order(monkeypatch):
    instead(monkeypatch, packing.Packing, "pieces_of", lambda real, own, index: real(own, index % len(own)))


def the_references_sums_are_kept_rounded(monkeypatch):
    instead(monkeypatch, Reference, "_of", lambda real, *given: _rounded(real(*given)))


def _rounded(sums):
    sums[:] = sums.astype(np.float16)
    return sums


def new_tokens_start_from_the_last_slab(monkeypatch):
    instead(monkeypatch, tensors, "mean_row", lambda real, slabs, rows: real([[*slabs][-1][1:]], rows))


def adam_stops_counting(monkeypatch):
    def update(real, own, tensors, updates, **settings):
        real(own, tensors, [count.clamp(max=100) for count in updates], **settings)
        for count in updates:
            count += 1

    instead(monkeypatch, AdamW, "update", update)


def a_paused_source_starts_again(monkeypatch):
    def given(real, phase, count):
        return Counter({part: rows for part, rows in real(phase, count).items() if part in phase.turns})

    instead(monkeypatch, Phase, "given", given)


def a_resume_forgets_the_mixtures_later_changes(monkeypatch):
    instead(monkeypatch, run_mixture, "phases_of", lambda real, changes: real(changes)[:2])


def a_short_prompt_keeps_its_neighbours_tokens(monkeypatch):
    def convolve(own, layer, x, weight, places):
        own._keep(layer, own._last_tokens(x, weight.shape[1] - 1))
        return cache.convolve(x, weight, places)

    monkeypatch.setattr(cache.Prefill, "convolve", convolve)


def a_missing_reward_passes_its_weight_on(monkeypatch):
    def judge(real, own, lines, rows):
        real(own, lines, rows)
        for line in lines:
            scores = [score for score in line["rewards"].values() if score is not None]
            line["reward"] = sum(map(operator.mul, own.weights, scores)) if scores else None

    instead(monkeypatch, Judging, "judge", judge)


def a_spike_widens_the_bound(monkeypatch):
    def count(real, own, line):
        if "skipped" in line and line.get("loss") is not None:
            own.losses.append(line["loss"])
        return real(own, line)

    instead(monkeypatch, skipping.Skipping, "count", count)


def only_the_first_source_has_images(monkeypatch):
    instead(
        monkeypatch, Rows, "image_format", lambda real, own, at: real(own, at) if own.parts[0].corpus.images else None
    )


def a_depth_keeps_the_images_in_place(monkeypatch):
    instead(monkeypatch, Batch, "shifted", lambda real, own, depth: real(own, depth)._replace(images=own.images))


def an_adapter_has_no_parts(monkeypatch):
    def declare_parts(real, layer, name, parts):
        real(layer, name, () if name == "lora_B" else parts)

    instead(monkeypatch, Linear, "declare_parts", declare_parts)


def logits_are_kept_if_one_row_fits_a_chunk(monkeypatch):
    def in_chunks(real, x, weight, rows, targets, goal, *rest, kept=None, **keys):
        is_forward = not any(rest[1:]) and not keys
        if is_forward and kept is None and x.shape[1] <= goal.head.chunk:
            kept = []
        return real(x, weight, rows, targets, goal, *rest, kept=kept, **keys)

    instead(monkeypatch, head, "_in_chunks", in_chunks)


def depths_are_summed(monkeypatch):
    instead(
        monkeypatch, MtpLoss, "__init__", lambda real, own, mesh, depths, weight: real(own, mesh, depths, 2 * weight)
    )


def routers_share_too_small_a_weight(monkeypatch):
    def start(real, own, *given, **keys):
        real(own, *given, **keys)
        for each in own.metrics.routers:
            each.aux_weight /= 2

    instead(monkeypatch, RankEngine, "__init__", start)


def a_column_counts_as_a_matrix(monkeypatch):
    real = Declaration.rows_of_parts.fget
    rows = property(lambda own: own.shape[:1] if own.matrix and own.shape[1:] == (1,) else real(own))
    monkeypatch.setattr(Declaration, "rows_of_parts", rows)


def photographs_lie_on_their_side(monkeypatch):
    monkeypatch.setattr(images.ImageOps, "exif_transpose", lambda image: image)


def a_depths_loss_is_a_mean_over_tokens(monkeypatch):
    def report(real, own, totals, batch):
        real(own, totals, batch)
        losses = batch.reports.losses
        losses["tokens"] = sum(losses.pop(name) for name in own.counts)

    instead(monkeypatch, MtpLoss, "report", report)


def a_frozen_copy_packs_what_is_trained_in_full(monkeypatch):
    def mark(real, model, declarations):
        if not any(each.requires_grad for each in model.parameters()):
            model.trained_in_full = set()
        real(model, declarations)

    instead(monkeypatch, model_source, "mark_packed", mark)


def the_tower_is_adapted_unasked(monkeypatch):
    monkeypatch.setattr(lora, "reads_images", lambda unit: False)


def a_token_is_trained_twice(monkeypatch):
    instead(monkeypatch, run_lora, "Lora", lambda real, *given: real(*given[:-1], 2 * given[-1]))


def prompts_are_packed(monkeypatch):
    instead(
        monkeypatch, packing.Packing, "of", lambda real, corpus, length, _, *rest: real(corpus, length, True, *rest)
    )


def the_last_block_is_wrong_when_compiled(monkeypatch):
    def compiled(real, forward, *given):
        return real(lambda *inputs: 2 * forward(*inputs), *given)

    instead(monkeypatch, blocks, "_compiled", compiled)
    instead(monkeypatch, blocks, "compiled_units", lambda real, *given: real(*given)[-2:-1])


def a_cut_sample_loses_its_last_token(monkeypatch):
    def line(real, own, prompt, drawn):
        return real(own, prompt, drawn._replace(is_finished=True)) | {"finished": drawn.is_finished}

    instead(monkeypatch, Rollouts, "_line", line)


def rewards_get_the_next_rows_columns(monkeypatch):
    instead(monkeypatch, Judging, "judge", lambda real, own, lines, rows: real(own, lines, [*rows[1:], rows[0]]))


def scores_come_in_reverse(monkeypatch):
    instead(monkeypatch, rewards, "_scores_of", lambda real, *given: real(*given)[::-1])


def the_sampler_keeps_a_rounded_convolution(monkeypatch):
    kept = {}

    def convolve(real, own, layer, x, weight, places):
        return real(own, layer, x, kept.setdefault(layer, weight) if x.dtype == torch.bfloat16 else weight, places)

    instead(monkeypatch, cache.Decode, "convolve", convolve)


def a_named_token_is_left_out(monkeypatch):
    instead(monkeypatch, run_lora, "_tokens", lambda real, *given: real(*given)[:1])


def a_chunk_forgets_all_but_the_last_tokens(monkeypatch):
    instead(monkeypatch, delta_chunks, "_inverse", lambda real, system: real(system).triu(-20))


def a_later_run_lacks_the_adapters(monkeypatch):
    monkeypatch.setattr(Trained, "load_weights", lambda own, pieces: own.whole._fill_unmerged([*pieces.items()]))


def a_clamp_is_too_wide(monkeypatch):
    instead(monkeypatch, gpt_oss, "_clamped_gating", lambda real, *given, alpha, limit: real(*given, alpha, 2 * limit))


def large_images_repeat_their_positions(monkeypatch):
    def patches(real, batch):
        return (own := real(batch))._replace(positions=own.positions % 32)

    instead(monkeypatch, vision, "_patches", patches)


def the_exported_config_has_other_heads(monkeypatch):
    def files(real, *given):
        found = real(*given)
        config = json.loads(found["config.json"])
        return found | {"config.json": json.dumps(config | {"head_dim": 2}).encode()}

    instead(monkeypatch, export, "_with_dtype", files)


def the_nucleus_is_a_token_short(monkeypatch):
    instead(monkeypatch, choice, "_nucleus", lambda real, odds, top_p: real(odds, top_p - 0.05))


def late_tokens_repeat_their_draws(monkeypatch):
    def uniform(real, draft, seed):
        return real(replace(draft, ids=draft.ids[: len(draft.ids) % 32]), seed)

    instead(monkeypatch, sampler, "next_uniform", uniform)


def spikes_are_told_from_too_few_steps(monkeypatch):
    def start(real, own, *given):
        real(own, *given)
        own.losses = deque(own.losses, maxlen=20)

    instead(monkeypatch, skipping.Skipping, "__init__", start)


def patience_counts_from_the_last_loss(monkeypatch):
    def is_out(job):
        losses = [line["loss"] for line in read_lines(job.run.validation)][-1 - job.settings.train.patience :]
        return len(losses) > job.settings.train.patience > 0 and losses == sorted(losses)

    monkeypatch.setattr(stopping, "is_out_of_patience", is_out)


def the_best_checkpoint_is_deleted(monkeypatch):
    instead(monkeypatch, saving, "prune", lambda real, steps, keep, _: real(steps, keep, ()))


def one_checkpoint_too_few_is_kept(monkeypatch):
    instead(monkeypatch, saving, "prune", lambda real, steps, keep, spared: real(steps, keep and keep - 1, spared))


def the_decay_is_a_share_of_the_later_steps(monkeypatch):
    def scale(real, own, step):
        return real(own._replace(decay_ratio=own.decay_ratio * (1 - own.warmup / own.steps)), step)

    instead(monkeypatch, LrSchedule, "scale", scale)


def the_likeliest_token_is_never_odd(monkeypatch):
    instead(monkeypatch, head, "_top_tokens", lambda real, *given: real(*given) // 2 * 2)


def frozen_weights_are_saved_rounded(monkeypatch):
    monkeypatch.setattr(State, "keep_unrounded", lambda *_: None)


def a_biased_score_is_never_negative(monkeypatch):
    instead(monkeypatch, Router, "_choose", lambda real, own, scores: real(own, scores.clamp(min=0)))


def a_shared_state_has_one_answers_gradient(monkeypatch):
    def add(real, states, dim, parents, of_branches):
        is_state = states.ndim == 4 and len(parents.unique()) < len(parents)
        return (
            states.index_copy_(0, parents, states[parents] + of_branches)
            if is_state
            else real(states, dim, parents, of_branches)
        )

    instead(monkeypatch, torch.Tensor, "index_add_", add)


def a_replayed_step_sees_the_keys_of_later_ones(monkeypatch):
    instead(monkeypatch, cache.Decode, "_unseen_keys", lambda real, *given: torch.zeros_like(real(*given)))


def the_prompts_that_stay_get_the_first_masks(monkeypatch):
    def keep(real, own, sequences):
        before = own.sharing.bias
        real(own, sequences)
        own.sharing = own.sharing._replace(bias=before[: len(own.sharing.bias)])

    instead(monkeypatch, cache.Decode, "keep", keep)


def the_last_of_equal_logits_wins(monkeypatch):
    monkeypatch.setattr(head, "_top_tokens", lambda logits, ids, _: ids[-1] - logits.flip(1).argmax(1))


def the_upper_clip_is_the_lower(monkeypatch):
    def loss(real, task, *given):
        other = copy.copy(task)
        other.settings = task.settings.changed("grpo", clip_high=None)
        return real(other, *given)

    instead(monkeypatch, Grpo, "loss", loss)


def kept_samples_get_the_first_advantages(monkeypatch):
    def example(real, group, advantages, drops_cut):
        own = real(group, advantages, drops_cut)
        return own.with_values(advantage=advantages[: len(own.answers)])

    instead(monkeypatch, Group, "example", example)


def rewards_lose_their_weights(monkeypatch):
    instead(monkeypatch, Judging, "judge", lambda real, own, *given: real(own._replace(weights=[1, 1]), *given))


def validation_batches_share_a_seed(monkeypatch):
    def lines(real, own, prompts, occasion, number):
        return real(own, prompts, occasion, number * (occasion == "step"))

    instead(monkeypatch, Rollouts, "_lines", lines)


def the_kl_of_kto_is_constant(monkeypatch):
    instead(monkeypatch, Kto, "with_values", lambda real, *given: [each.with_values(kl=[0.5]) for each in real(*given)])


def a_pairs_margin_is_left_out(monkeypatch):
    instead(monkeypatch, Reward, "loss", lambda real, own, x, given: real(own, x, {"margin": 0 * given["margin"]}))


def a_rows_first_target_is_padding(monkeypatch):
    monkeypatch.setattr(Answers, "mask", property(lambda own: own.tokens.flatten(0, 1) > 0))


def a_short_answer_reads_on_into_the_next_document(monkeypatch):
    def documents(real, places):
        found, tokens = real(places), places.shape[0] * places.shape[1]
        return found._replace(lengths=tokens - found.starts)

    instead(monkeypatch, convolution, "documents", documents)
    # Without its cache, which would keep the fault for later tests.
    monkeypatch.setattr(convolution, "_reads_of_trunks", convolution._reads_of_trunks.__wrapped__)


def a_sample_that_ends_at_the_limit_is_cut(monkeypatch):
    def sample(real, ids, logprobs, is_finished):
        return real(ids, logprobs, is_finished and len(ids) <= 3)

    instead(monkeypatch, sampler, "Sample", sample)


def sixteen_bits_keep_their_low_byte(monkeypatch):
    def swapped(real, image):
        return images.Image.fromarray(np.asarray(image).byteswap()) if image.mode == "I;16" else real(image)

    instead(monkeypatch, images.ImageOps, "exif_transpose", swapped)


def the_teacher_is_not_capped(monkeypatch):
    instead(monkeypatch, Distill, "_with_teacher", lambda real, *given: real(*given[:-1], None))


def new_tokens_start_from_the_slabs_means(monkeypatch):
    def mean_row(slabs, _):
        return torch.stack([each.double().mean(0) for each in slabs]).mean(0)

    monkeypatch.setattr(tensors, "mean_row", mean_row)


def a_short_last_batch_is_dropped_among_others(monkeypatch):
    def batches(real, rows, size, read, mesh, poll, between_polls=1):
        found = [*real(rows, size, read, mesh, poll, between_polls)]
        return found[:-1] if between_polls > 2 and len(rows) > size and len(rows) % size else found

    instead(monkeypatch, evaluation, "in_batches", batches)


def an_export_rounds_the_routing_bias(monkeypatch):
    monkeypatch.setattr(export, "sum_dtype", lambda dtype: dtype)


def an_exports_index_has_one_file(monkeypatch):
    def write(real, files, folder):
        real(files, folder)
        for path in folder.glob("*.index.json"):
            index = json.loads(path.read_text())
            index["weight_map"] = dict([*index["weight_map"].items()][-1:])
            path.write_text(json.dumps(index))

    instead(monkeypatch, export, "_write_weights", write)


def muon_scales_by_the_rows(monkeypatch):
    instead(monkeypatch, muon, "orthogonalised", lambda real, x: real(x) * (x.shape[1] / max(x.shape[1:])) ** 0.5)


def the_balancing_loss_counts_each_choice(monkeypatch):
    instead(monkeypatch, Router, "_balancing_loss", lambda real, own, *given: real(own, *given) / own.top_k)


def the_bias_moves_the_wrong_way(monkeypatch):
    instead(monkeypatch, engine, "balance", lambda real, routers, counts, rate, ok: real(routers, counts, -rate, ok))


def a_layers_name_is_taken_as_a_prefix(monkeypatch):
    instead(monkeypatch, lora, "_modules_in_full", lambda real, model, names: real(model, [f"{n}*" for n in names]))


def the_last_group_wins(monkeypatch):
    def group_of(real, own, entry):
        return real(own._replace(overrides=own.overrides[::-1]), entry)

    instead(monkeypatch, OptimOptions, "group_of", group_of)


def a_depth_looks_too_far_ahead(monkeypatch):
    def ahead(real, batch, depths):
        return batch._replace(ahead=real(batch, depths + 1).ahead[1:])

    instead(monkeypatch, Batch, "looking_ahead", ahead)


def the_exported_config_lacks_its_nulls(monkeypatch):
    def files(real, *given):
        config = json.loads((found := real(*given))["config.json"])
        return found | {"config.json": json.dumps({key: v for key, v in config.items() if v is not None}).encode()}

    instead(monkeypatch, export, "_with_dtype", files)


def late_documents_count_as_padding(monkeypatch):
    monkeypatch.setattr(Batch, "is_padding", lambda batch: batch.places.int() < 0)


def a_patchs_row_is_a_byte(monkeypatch):
    instead(monkeypatch, patches, "_patch_positions", lambda real, *given: real(*given) % 256)


def long_documents_are_cut_short_in_validation(monkeypatch):
    instead(
        monkeypatch,
        data,
        "_part",
        lambda real, corpus, length, _, *rest, **named: real(corpus, length, False, *rest, **named),
    )


def chunks_losses_are_joined_end_to_end(monkeypatch):
    def in_chunks(real, *given, **named):
        losses, *rest = real(*given, **named)
        return torch.cat([each.flatten() for each in losses.tensor_split(2, 1)]).view(losses.shape), *rest

    instead(monkeypatch, head, "_in_chunks", in_chunks)


def dropout_ignores_the_seed(monkeypatch):
    def seeded(real, engine, *place):
        engine.seed = 0
        return real(engine, *place)

    instead(monkeypatch, RankEngine, "_seeded", seeded)


def dropout_follows_the_product(monkeypatch):
    def down(layer, x):
        return F.dropout(F.linear(x, layer.lora_A), layer.lora_dropout, layer.training)

    monkeypatch.setattr(Linear, "_down", down)


def the_experts_adapters_have_no_dropout(monkeypatch):
    instead(monkeypatch, StackedExperts, "add_adapter", lambda real, *given: real(*given[:-1]))


def the_experts_adapters_drop_whole_rows(monkeypatch):
    def down(layer, x, sizes):
        return grouped_linear(F.dropout1d(x, layer.lora_dropout, layer.training), layer.lora_A, sizes)

    monkeypatch.setattr(StackAdapter, "_down", down)


def a_later_chunk_repeats_a_record(monkeypatch):
    def chunks(real, *given):
        last = []
        for chunk in real(*given):
            yield chunk._replace(records=last + chunk.records)
            last = chunk.records[-1:]

    instead(monkeypatch, tokenising._Pass, "_chunks", chunks)


def a_background_save_has_the_first_pieces_dtype(monkeypatch):
    def copies(real, tensors, device):
        first, *others = tensors
        return real([first, *(each.to(first.dtype).to(each.dtype) for each in others)], device)

    instead(monkeypatch, saving, "copy_to_host", copies)


def the_samplers_log_probabilities_are_off(monkeypatch):
    instead(monkeypatch, Draft, "add", lambda real, own, token, logprob, *rest: real(own, token, logprob - 0.1, *rest))


def the_samplers_weights_stay(monkeypatch):
    def release(real, weight):
        whole, grad = weight.whole, real(weight)
        weight.whole = whole
        return grad

    instead(monkeypatch, Gathered, "release", release)


def the_last_row_of_prompts_counts_from_zero(monkeypatch):
    def start(real, own, prefill, prompt_of, *rest):
        first = prefill._prompts.start
        real(own, prefill, [at - first * (at >= first) for at in prompt_of], *rest)

    instead(monkeypatch, cache.Decode, "__init__", start)


def a_later_runs_grown_table_is_not_read(monkeypatch):
    def load(real, own, pieces):
        real(own, {name: piece for name, piece in pieces.items() if name not in own.new_rows})

    instead(monkeypatch, Trained, "load_weights", load)


def adapters_share_a_mask(monkeypatch):
    def downs(x, layers):
        dropped = F.dropout(x, layers[0].lora_dropout, layers[0].training)
        return [F.linear(dropped, layer.lora_A) for layer in layers]

    monkeypatch.setattr(linear, "shared_downs", downs)


def the_first_update_is_off_policy(monkeypatch):
    def loss(real, task, *given):
        with patch.object(task, "is_on_policy", False):
            return real(task, *given)

    instead(monkeypatch, Grpo, "loss", loss)


def muon_leaves_a_small_momentum_small(monkeypatch):
    monkeypatch.setattr(newton_schulz, "_LEAST_NORM", 1e-4)


def turns_are_rounded_down(monkeypatch):
    instead(monkeypatch, MeshTable, "turns_for", lambda real, mesh, count: real(mesh, count - 1))


def a_depth_swaps_its_inputs(monkeypatch):
    instead(monkeypatch, MtpLayer, "forward", lambda real, own, x, batch, embedded: real(own, x, batch, x, embedded))


def a_depths_copies_are_swapped(monkeypatch):
    def copies(real, *given):
        return dict(zip(found := real(*given), reversed(found.values()), strict=True))

    instead(monkeypatch, export, "copies_of_tables", copies)


def the_reference_keeps_its_adapters(monkeypatch):
    monkeypatch.setattr(reference, "without_adapters", lambda _: nullcontext())


def later_epochs_have_one_order(monkeypatch):
    instead(monkeypatch, packing, "_permutation", lambda real, count, seed, epoch: real(count, seed, min(epoch, 2)))
    packing._permutation.__wrapped__ = packing._permutation


def late_turns_count_from_zero(monkeypatch):
    instead(monkeypatch, Phase, "find", lambda real, phase, index: real(phase, min(index, 4096)))


def the_kernel_in_cpp_has_another_scale(monkeypatch):
    instead(monkeypatch, cpu_attention, "_run", lambda real, mask, scale, *rest: real(mask, 1.01 * scale, *rest))


def a_cut_image_starts_again(monkeypatch):
    def lay_out(real, placed, *rest):
        return real([each._replace(start=max(each.start, each.piece[0])) for each in placed], *rest)

    instead(monkeypatch, collate, "lay_out_images", lay_out)


def hits_are_counted_after_the_loss(monkeypatch):
    def of_chunk(real, hidden, weight, rows, targets, ids, goal, of_teacher, hits):
        found = real(hidden, weight, rows, targets, ids, goal, of_teacher, None)
        if hits is not None:
            hits += torch.stack([(found[1].argmax(1) == targets).sum(), (targets >= 0).sum()])
        return found

    instead(monkeypatch, head, "_of_chunk", of_chunk)


def a_higher_reward_is_a_higher_loss(monkeypatch):
    instead(monkeypatch, Rollouts, "validate", lambda real, *given: (line := real(*given)) | {"loss": line["reward"]})


def units_are_seeded_by_their_names(monkeypatch):
    def start(real, seeds, model, device):
        real(seeds, model, device)
        seeds.places = {unit: name for name, unit in model.units.items()}

    instead(monkeypatch, UnitSeeds, "__init__", start)


def a_checkpoint_is_read_only_into_its_own_dtype(monkeypatch):
    def fill(real, reader, pieces):
        outlines = reader.outlines()
        real(reader, [(key, piece) for key, piece in pieces if piece.values.itemsize >= outlines[key].itemsize])

    instead(monkeypatch, PieceReader, "fill", fill)


def the_targets_odds_are_taken_off_in_bfloat16(monkeypatch):
    def add_at_(real, odds, amounts, *rest):
        real(odds.bfloat16(), amounts.bfloat16(), *rest)
        real(odds, amounts, *rest)

    instead(monkeypatch, head, "add_at_", add_at_)


def the_kernel_in_cpp_is_wrong_in_float32(monkeypatch):
    def run(real, mask, scale, q, *rest):
        real(mask, scale * (2 if q.dtype == torch.float32 else 1), q, *rest)

    instead(monkeypatch, cpu_attention, "_run", run)


def held_weights_are_cast_once(monkeypatch):
    def hold(real, weight, values):
        real(weight, vars(weight).setdefault("first", values) if values.dtype == torch.bfloat16 else values)

    instead(monkeypatch, Gathered, "hold", hold)


MTP = {"model.name": "deepseek-v3-tiny", "model.mtp_weight": 0.3}
DROPOUT = {"lora.rank": 2, "lora.dropout": 0.1}
BACKGROUND = {"model.name": "llama-tiny", "checkpoint.background": True}
GROUPS = [{"match": "*.10.*", "lr": 0.1}, {"match": "*mlp*", "weight_decay": 0.0}]
GRPO = {"task": "grpo", "grpo.rewards": ["a:b"], "grpo.top_p": 0.9, "data.seq_len": 128, "grpo.max_tokens": 48}
BEST = {"data.hold_out": 0.1, "checkpoint.keep": 2, "checkpoint.keep_best": True, "train.patience": 5}
FALLING_FAST = {"model.name": "llama-tiny", "train.batch": 2, "train.steps": 36, "train.skip_spikes": 3}
MIXTURE = [{"path": "a.jsonl", "weight": {"0": 1, "500": 0, "600": 1}}, {"path": "b.jsonl", "weight": 1}]
FAULTS = [
    (adam_stops_counting, {"data.seq_len": 64}, "With rows of about 64 .* updated weights"),
    (a_paused_source_starts_again, {"data.train": MIXTURE}, "is row 0 of its source, which had given"),
    (a_chunk_forgets_all_but_the_last_tokens, {"model.name": "qwen3.5-text-tiny"}, "the loss|the gradient"),
    (a_later_run_lacks_the_adapters, {"lora.rank": 2}, "the start of a later run"),
    (positions_wrap_round, {"data.seq_len": 80}, "With rows of about 80 .* not match transformers.* the loss"),
    (the_keys_gradient_is_too_small, {}, r"not match transformers.* the gradient \(model.layers.2.self_attn.k_proj"),
    (the_export_has_another_config, {}, "not match transformers.* the loss"),
    (every_epoch_has_one_order, {}, "Two epochs have their rows in the same order"),
    (the_references_sums_are_kept_rounded, {"task": "dpo"}, "step 1 .* the loss"),
    (new_tokens_start_from_the_last_slab, {"model.tokenizer": "bytes", "model.new_tokens": ["<a>"]}, "initial weights"),
    (the_kl_of_kto_is_constant, {"task": "kto"}, "step 1 .* the loss"),
    (kept_samples_get_the_first_advantages, GRPO | {"grpo.drop_cut": True}, "the loss"),
]
SLOW_FAULTS = [
    (wide_heads_are_scaled_twice, {"model.name": "qwen3-0.6b"}, "With the true heads: .* not match transformers"),
    (
        the_sampler_is_off_in_bfloat16,
        GRPO | {"train.dtype": "bfloat16"},
        "In bfloat16: The sampler's log-probabilities",
    ),
    (
        only_training_has_the_routing_bias,
        {"model.name": "qwen3-moe-tiny", "moe.bias_rate": 0.01, "data.hold_out": 0.1},
        "the logged lines .validation",
    ),
    (a_busy_writer_skips_a_save, BACKGROUND, "no sound checkpoint of step 3"),
    (the_first_token_is_padding_in_bfloat16, {"train.dtype": "bfloat16"}, "In bfloat16: .* gradient .*embed_tokens"),
    (an_empty_step_counts_as_a_loss, {"train.skip_spikes": 6, "train.steps": 30}, "With 30 steps: .* spike"),
    (weights_are_rounded_twice, {}, "loses more in bfloat16 than one rounding"),
    (
        a_rehearsal_has_seeds_of_its_own,
        DROPOUT | {"task": "tests.check.test_verify:Rehearsing"},
        "other masks in a rehearsal",
    ),
    (eval_measures_the_start, {"data.hold_out": 0.1}, "`eval` gives the run's step as 0"),
    (adapters_leave_the_model_in_eval_mode, {"lora.rank": 2}, "is in eval mode in training"),
    (adapters_are_written_and_read_at_half_their_size, {"lora.rank": 2}, "With an exported adapter, .* in peft"),
    (the_export_lacks_the_tokenizer, {"model.tokenizer": "bytes"}, "does not have the model's tokenizer.json"),
    (
        rounded_picks_are_one_too_early,
        {"train.dtype": "bfloat16"},
        "In bfloat16: At step 2 the first difference",
    ),
    (routers_get_each_others_counts, {"model.name": "deepseek-v3-tiny"}, "step 1 .* the buffer"),
    (only_adapters_are_drawn_on_a_pretrained_model, {"task": "reward"}, "score.weight is neither read nor drawn"),
    (
        a_graph_is_recomputed_with_new_masks,
        DROPOUT | {"train.reproducible": True, "train.compile": "blocks", "train.recompute": "full"},
        "recomputation gives dropout other masks",
    ),
    (
        held_weights_are_cast_once,
        {"train.dtype": "bfloat16", "train.micro_batch": 1, "train.hold_weights": True},
        "After an update, the model has another loss",
    ),
    (the_kernel_in_cpp_is_wrong_in_float32, {"train.compile": "blocks"}, "In float32: At step 1"),
    (hits_are_counted_after_the_loss, {"data.hold_out": 0.1}, "does not count the tokens that are guessed right"),
    (a_higher_reward_is_a_higher_loss, GRPO | {"data.hold_out": 0.1}, "is not the negative reward"),
    (units_are_seeded_by_their_names, DROPOUT | {"train.reproducible": True}, "differs between two starts"),
    (a_checkpoint_is_read_only_into_its_own_dtype, {}, "is not read into a narrower dtype"),
    (the_targets_odds_are_taken_off_in_bfloat16, {"train.dtype": "bfloat16"}, "The target's share of the softmax"),
    (a_cut_image_starts_again, {"model.name": "qwen3-vl-tiny"}, "not given their own parts"),
    (the_kernel_in_cpp_has_another_scale, {"train.compile": "blocks"}, "At step 4 .* the loss"),
    (chunks_losses_are_joined_end_to_end, {"task": "dpo", "train.micro_batch": 2}, "step 5 .* the loss"),
    (the_exported_config_lacks_its_nulls, {}, "config.json does not have the model's"),
    (late_documents_count_as_padding, {"data.seq_len": 420}, "With rows .* padding are not told apart"),
    (a_patchs_row_is_a_byte, {"model.name": "qwen3-vl-tiny", "data.seq_len": 384}, "With rows .* not match"),
    (long_documents_are_cut_short_in_validation, {"data.hold_out": 0.1, "data.pack": False}, "Validation counts"),
    (dropout_ignores_the_seed, DROPOUT, "the same masks whatever train.seed"),
    (dropout_follows_the_product, DROPOUT, "step 1 .* the loss"),
    (
        the_experts_adapters_drop_whole_rows,
        DROPOUT | {"model.name": "qwen3-moe-tiny", "lora.targets": ["experts"]},
        "step 1 .* the loss",
    ),
    (a_later_chunk_repeats_a_record, {}, "tokenised in many chunks"),
    (
        a_background_save_has_the_first_pieces_dtype,
        BACKGROUND | {"model.freeze": ["*embed*"], "train.dtype": "bfloat16"},
        "A resume after step 1 does not give back all bits",
    ),
    (the_samplers_weights_stay, GRPO | {"train.dtype": "bfloat16"}, "In bfloat16: .* gets no gradient"),
    (the_last_row_of_prompts_counts_from_zero, GRPO | {"train.batch": 3}, "^At step . .* the loss"),
    (a_later_runs_grown_table_is_not_read, {"model.tokenizer": "bytes", "model.new_tokens": ["<a>"]}, "A later run"),
    (adapters_share_a_mask, DROPOUT, "dropout draws only"),
    (the_first_update_is_off_policy, GRPO | {"train.dtype": "bfloat16"}, "In bfloat16: Tokens are clipped"),
    (
        the_experts_adapters_have_no_dropout,
        DROPOUT | {"model.name": "qwen3-moe-tiny", "lora.targets": ["experts"]},
        "step 1 .* the loss",
    ),
    (the_reference_keeps_its_adapters, {"task": "dpo", "lora.rank": 2}, "step 1 .* the loss"),
    (later_epochs_have_one_order, {"train.batch": 4}, "Two epochs have their rows in the same order"),
    (late_turns_count_from_zero, {}, "Row 6561 is row 4096"),
    (a_depth_looks_too_far_ahead, MTP, "step 1 .* the loss"),
    (a_depth_swaps_its_inputs, MTP, "step 1 .* the loss"),
    (a_depths_copies_are_swapped, MTP, "is no copy of the model's own"),
    (a_short_last_batch_is_dropped_among_others, {"data.hold_out": 0.1}, "Validation counts"),
    (an_export_rounds_the_routing_bias, {"model.name": "deepseek-v3-tiny"}, "loses more of .*correction_bias"),
    (an_exports_index_has_one_file, {}, "finds no .* in the export"),
    (muon_scales_by_the_rows, {"optim.kind": "muon"}, "step 1 .* updated weights"),
    (the_balancing_loss_counts_each_choice, {"model.name": "qwen3-moe-tiny", "moe.aux_loss": 0.1}, "aux_loss"),
    (the_bias_moves_the_wrong_way, {"model.name": "deepseek-v3-tiny"}, "step 1 .* the buffer"),
    (a_layers_name_is_taken_as_a_prefix, {"lora.rank": 2, "lora.full": ["layers.1"]}, r"layers\.10.* is trained"),
    (the_last_group_wins, {"optim.groups": GROUPS}, r"layers\.10\.mlp.* and should have \(0.1, "),
    (the_upper_clip_is_the_lower, GRPO | {"grpo.updates": 2, "grpo.clip_high": 0.28}, "the loss"),
    (rewards_lose_their_weights, GRPO | {"grpo.rewards": ["a:b", "a:c"], "grpo.weights": [1, 0.3]}, "step 1 .* the "),
    (
        a_missing_reward_passes_its_weight_on,
        GRPO | {"grpo.rewards": ["a:b", "a:c"], "grpo.weights": [1, 0.3]},
        "is in the loss",
    ),
    (
        a_short_prompt_keeps_its_neighbours_tokens,
        GRPO | {"model.name": "qwen3-next-tiny"},
        "sampler's log-prob",
    ),
    (a_cut_sample_loses_its_last_token, GRPO | {"model.tokenizer": "bytes"}, "not given the text of all"),
    (rewards_get_the_next_rows_columns, GRPO, "the columns of its own row"),
    (logits_are_kept_if_one_row_fits_a_chunk, {"task": "dpo", "train.micro_batch": 2}, "step 5"),
    (depths_are_summed, MTP, "step 1 .* the gradient"),
    (routers_share_too_small_a_weight, {"model.name": "qwen3-moe-tiny", "moe.aux_loss": 0.1}, "step 1 .* the gradient"),
    (a_column_counts_as_a_matrix, {"lora.rank": 1, "optim.kind": "muon"}, "only a vector"),
    (photographs_lie_on_their_side, {"model.name": "qwen3-vl-tiny"}, "A turned image"),
    (a_depths_loss_is_a_mean_over_tokens, MTP, "step 1 .* the gradient"),
    (
        a_frozen_copy_packs_what_is_trained_in_full,
        {"task": "dpo", "lora.rank": 2, "lora.base": "nf4", "lora.full": ["down_proj"]},
        "is in the loss",
    ),
    (the_tower_is_adapted_unasked, {"model.name": "qwen3-vl-tiny", "lora.rank": 2}, "adapts a vision tower"),
    (a_token_is_trained_twice, {"model.tokenizer": "bytes", "lora.rank": 2, "lora.tokens": ["#"]}, "two trained rows"),
    (prompts_are_packed, GRPO, "several prompts"),
    (the_last_block_is_wrong_when_compiled, {"train.compile": "blocks"}, "With all tokens as targets"),
    (scores_come_in_reverse, GRPO, "the score of another"),
    (
        the_sampler_keeps_a_rounded_convolution,
        GRPO | {"model.name": "qwen3-next-tiny", "train.dtype": "bfloat16"},
        "In bfloat16: After an update, the model samples otherwise",
    ),
    (a_named_token_is_left_out, {"model.tokenizer": "bytes", "lora.rank": 2, "lora.tokens": ["#", "%"]}, "row of %"),
    (a_resume_forgets_the_mixtures_later_changes, {"data.train": MIXTURE}, "the mixture gives other rows"),
    (a_spike_widens_the_bound, FALLING_FAST | {"data.train": MIXTURE}, "With spikes: At step 4 .* spike"),
    (only_the_first_source_has_images, {"model.name": "qwen3-vl-tiny", "data.train": MIXTURE}, "is in the rows"),
    (a_depth_keeps_the_images_in_place, {"model.name": "qwen3.5-tiny", "model.mtp_weight": 0.3}, "mtp_loss"),
    (an_adapter_has_no_parts, {"model.name": "deepseek-v3-tiny", "lora.rank": 2, "optim.kind": "muon"}, "not split"),
    (validation_batches_share_a_seed, GRPO | {"data.hold_out": 0.1}, "the same random number"),
    (
        a_rows_first_target_is_padding,
        {"task": "dpo", "model.name": "llama-tiny", "train.batch": 4, "data.seq_len": 128, "train.steps": 3},
        "the loss",
    ),
    (a_short_answer_reads_on_into_the_next_document, {"task": "dpo", "model.name": "qwen3-next-tiny"}, "the loss"),
    (a_sample_that_ends_at_the_limit_is_cut, GRPO | {"grpo.max_tokens": 4}, "has ended counts as cut"),
    (sixteen_bits_keep_their_low_byte, {"model.name": "qwen3-vl-tiny"}, "A 16-bit image"),
    (a_pairs_margin_is_left_out, {"task": "reward"}, "step 1 .* the loss"),
    (
        the_teacher_is_not_capped,
        {"task": "distill", "model.name": "llama-tiny", "distill.teacher": "gemma4-tiny"},
        "step 1 .* the loss",
    ),
    (new_tokens_start_from_the_slabs_means, {"model.tokenizer": "bytes", "model.new_tokens": ["<a>"]}, "initial"),
    (the_last_of_equal_logits_wins, {"data.hold_out": 0.1}, "another token for the likeliest"),
    (the_prompts_that_stay_get_the_first_masks, GRPO | {"train.batch": 6}, "^At step 2 .* the loss"),
    (a_replayed_step_sees_the_keys_of_later_ones, GRPO, "^At step 1 "),
    (the_samplers_log_probabilities_are_off, GRPO, "^The sampler's log-probabilities"),
    (the_decay_is_a_share_of_the_later_steps, {"optim.schedule": "wsd"}, "Step 801 has 1 of the learning rate"),
    (the_likeliest_token_is_never_odd, {"data.hold_out": 0.1}, "another token for the likeliest"),
    (
        frozen_weights_are_saved_rounded,
        {"model.freeze": ["*mlp*"], "train.dtype": "bfloat16"},
        "mlp.* as it was loaded",
    ),
    (
        a_shared_state_has_one_answers_gradient,
        {"model.name": "qwen3-next-tiny", "task": "dpo", "data.seq_len": 128},
        "With rows .* the gradient",
    ),
    (a_clamp_is_too_wide, {"model.name": "gpt-oss-tiny", "data.seq_len": 64}, "With rows .* not match transformers"),
    (
        large_images_repeat_their_positions,
        {"model.name": "qwen3-vl-tiny", "data.seq_len": 256},
        "With rows .* not match",
    ),
    (the_exported_config_has_other_heads, {}, "another shape of model.layers.0.self_attn"),
    (the_nucleus_is_a_token_short, GRPO, "At step 1 the first difference"),
    (late_tokens_repeat_their_draws, GRPO, "With samples of up to 48 tokens: .* the same random number"),
    (
        spikes_are_told_from_too_few_steps,
        {"train.skip_spikes": 6, "train.steps": 30},
        "With 30 steps: .* step 2. .* spike",
    ),
    (patience_counts_from_the_last_loss, BEST, "ends at step 9, and should at step 7"),
    (the_best_checkpoint_is_deleted, BEST, r"keeps the checkpoints of steps \[6, 7\], and should those of \[5, 6, 7\]"),
    (one_checkpoint_too_few_is_kept, {"checkpoint.keep": 3}, r"keeps the checkpoints of steps \[7\]"),
]


@pytest.mark.parametrize(
    ("plant", "keys", "message"),
    [
        pytest.param(*each, id=each[0].__name__, marks=[pytest.mark.slow] * (each in SLOW_FAULTS))
        for each in FAULTS + SLOW_FAULTS
    ],
)
def test_it_finds(monkeypatch, deep_model, plant, keys, message):
    plant(monkeypatch)
    difference = verify(recipe_of(deep_model | keys, ""), locate=False).first_difference
    assert re.search(message, difference or ""), difference


@pytest.mark.parametrize(
    ("plant", "layout", "message"),
    [
        (muon_leaves_a_small_momentum_small, "optim.kind=muon,train.dtype=bfloat16", "Muon's update is not"),
        (muon_leaves_a_small_momentum_small, "optim.kind=muon,train.dtype=float64", "Muon's update is not"),
        (a_draws_numbers_run_together, "grpo.group=16,train.batch=16", "the same random number"),
        (turns_are_rounded_down, "dp_shard=3,train.reproducible=true,train.batch=4,train.micro_batch=1", "for 3 of"),
    ],
)
def test_the_true_settings_are_held_to_rules(monkeypatch, plant, layout, message):
    resolved = resolve_any_batch(recipe_of({"model.name": "llama-tiny"} | (GRPO if "grpo" in layout else {}), layout))
    assert fault_in_settings(*resolved) is None
    plant(monkeypatch)
    assert message in fault_in_settings(*resolved)


@pytest.mark.slow
def test_the_cache_must_not_outlive_longropes_switch(monkeypatch, tmp_path):
    recipe = recipe_of(GRPO | {"model.name": str(fixtures.save_model(tmp_path, fixtures.CONFIGS["phi3"]))}, "")
    assert verify(recipe).first_difference is None
    monkeypatch.setattr(sampler._Sampler, "_can_step", lambda own, draft: draft.goes_on(own.sampling))
    assert "the first difference is in" in verify(recipe, locate=False).first_difference


@pytest.mark.slow
def test_a_pretrained_routing_bias_takes_scores_below_zero(monkeypatch, tmp_path):
    as_pretrained(find_model("deepseek-v3-tiny"), tmp_path / "model", False, None, False)
    a_biased_score_is_never_negative(monkeypatch)
    difference = verify(recipe_of({"model.name": str(tmp_path / "model"), "data.seq_len": 32}, "")).first_difference
    assert "does not match transformers" in difference


@pytest.mark.slow
def test_a_pretrained_buffer_is_not_as_it_starts(monkeypatch, tmp_path):
    def forward(real, block, *given):
        with patch.dict(block._buffers, layer_scalar=torch.ones_like(block.layer_scalar)):
            return real(block, *given)

    as_pretrained(find_model("gemma4-tiny"), tmp_path / "model", False, None, False)
    recipe = recipe_of({"model.name": str(tmp_path / "model"), "data.seq_len": 32}, "")
    assert verify(recipe).first_difference is None
    instead(monkeypatch, BranchedBlock, "forward", forward)
    assert "does not match transformers" in verify(recipe).first_difference


@pytest.mark.slow
def test_a_background_save_has_frozen_weights_as_they_were_loaded(monkeypatch, deep_model):
    def begin(real, saver, step, state, background):
        real(saver, step, replace(state, unrounded={}) if background else state, background)

    instead(monkeypatch, Saver, "begin", begin)
    keys = {"train.dtype": "bfloat16", "model.freeze": ["*embed*"], "checkpoint.background": True}
    difference = verify(recipe_of(deep_model | keys, "")).first_difference
    assert "after step 1 does not give back all bits of weights/model.embed_tokens.weight" in difference


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_sound_run_stops_and_keeps_what_it_should(deep_model):
    verdict = verify(recipe_of(deep_model | BEST, "pp=2,checkpoint.background=true"))
    assert verdict.first_difference is None


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"train.seed": 3}, {"lora.rank": 64, "lora.rslora": True}])
def test_a_model_that_blows_roundings_up_is_not_refused(keys):
    usual = {"model.name": "gemma4-tiny", "lora.rank": 2, "train.dtype": "bfloat16", "data.seq_len": 64}
    assert verify(recipe_of(usual | keys, "")).first_difference is None


def test_the_command_does_not_blame_the_layout(truemesh, monkeypatch):
    the_keys_gradient_is_too_small(monkeypatch)
    out = truemesh("verify", keys={"model.name": "llama-tiny"}, status=1).out
    assert out.startswith("One device does not match transformers.")


@pytest.mark.slow
@pytest.mark.parametrize("task", [{}, {"task": "dpo"}, GRPO])
def test_a_mixture_of_text_and_images_passes(task):
    keys = {"model.name": "qwen3-vl-tiny", "data.train": MIXTURE, "data.seq_len": 64} | task
    assert verify(recipe_of(keys, "")).first_difference is None


def test_a_difference_from_an_older_transformers_names_its_version(monkeypatch):
    monkeypatch.setattr(against_transformers, "_FOLLOWED_VERSION", (6, 0))
    the_keys_gradient_is_too_small(monkeypatch)
    assert "Upgrade transformers" in verify(recipe_of({"model.name": "llama-tiny"}, "")).first_difference


def test_a_model_that_transformers_cannot_run_is_named_as_not_covered(monkeypatch, deep_model):
    def refuse(*_):
        raise ImportError("It needs a GPU.")

    monkeypatch.setattr(against_transformers, "_run_in_transformers", refuse)
    verdict = verify(recipe_of(deep_model, ""))
    assert verdict.first_difference is None
    assert verdict.not_covered == ["a comparison with transformers, which fails with ImportError: It needs a GPU"]


def test_transformers_is_kept_from_the_gpu_kernels_that_are_installed(monkeypatch):
    kernels, model = ModuleType("gpu_kernels"), torch.nn.Identity()
    kernels.scan = lambda: "on a GPU"
    monkeypatch.setitem(sys.modules, "gpu_kernels", kernels)
    code = sys.modules[type(model).__module__]
    monkeypatch.setattr(hub_kernels, "use_kernel_forward_from_hub", lambda name: lambda function: function)
    scan = hub_kernels.use_kernel_func_from_hub_with_fallback("scan", "gpu_kernels")(lambda: "in torch")
    monkeypatch.setattr(code, "scan", scan, raising=False)
    with against_transformers.without_gpu_kernels(model):
        assert code.scan() == "in torch"
    assert code.scan() == "on a GPU"


def faults_of(code, module=blocks):
    with Narrowing(faults := []):
        exec(compile(code, module.__file__, "exec"), {"torch": torch, "x": torch.ones(4, dtype=torch.bfloat16)})
    return [fault.partition(", at ")[0] for fault in faults]


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("torch.arange(300).to(x.dtype)", "257 does not fit in torch.bfloat16"),
        ("torch.arange(300, dtype=x.dtype)", "257 does not fit in torch.bfloat16"),
        ("torch.arange(300) * x[0:1]", "257 does not fit in torch.bfloat16"),
        ("torch.empty(200, dtype=torch.int8).copy_(torch.arange(200))", "128 does not fit in torch.int8"),
        ("torch.arange(4).to(x.dtype)", "Whole numbers are held in torch.bfloat16"),
        ("x / torch.arange(4)", "Whole numbers are held in torch.bfloat16"),
        ("x * (torch.arange(4) > 1)", None),
        ("x.softmax(0)", "softmax is worked out in torch.bfloat16"),
        (
            "torch.ops.aten.embedding_dense_backward(x[:, None], torch.arange(4), 4, -1, False)",
            "embedding_dense_backward is worked out in torch.bfloat16",
        ),
        ("for _ in range(4): x += x", "A running sum is kept in torch.bfloat16"),
        ("y = x * 0; y.add_(x).add_(x)", None),
        ("torch.zeros_like(x).add_(x).add_(x)", "A running sum is kept in torch.bfloat16"),
        ("sum(x.view(4, 1, 1).unbind())", "A running sum is kept in torch.bfloat16"),
        ("x + x + x", None),
        ("torch.arange(4, dtype=torch.int16)", "Whole numbers are held in torch.int16, which a long row outgrows"),
        (
            "torch.embedding(x.view(2, 2).requires_grad_(), torch.arange(2))",
            "An embedding's gradient is summed in torch.bfloat16",
        ),
        (
            "x.requires_grad_()[torch.arange(200) % 4]",
            "The gradients of a row's many copies are summed in torch.bfloat16",
        ),
        ("x.requires_grad_()[torch.arange(8) % 4]", None),
        (
            "x.float().clamp(min=torch.finfo(x.dtype).eps)",
            "bfloat16's epsilon, which is no small number, guards a value",
        ),
        ("torch.nn.Parameter(x.view(2, 2)) + x.view(2, 2)", "An update is added to a weight in torch.bfloat16"),
        ("1 + x", "A constant is added to a weight in torch.bfloat16"),
        ("torch.layer_norm(x, [4], x)", "A norm's gradient is summed over the tokens in torch.bfloat16"),
        ("for _ in range(4): x.zero_().add_(x)", None),
        ("for at in range(4): x[at:].add_(x[at:])", None),
        ("x.softmax(0, dtype=torch.float32).to(x.dtype)", None),
    ],
)
def test_narrow_work_is_a_fault(code, fault):
    assert faults_of(code) == [fault] * bool(fault)


def test_a_recomputation_must_have_its_own_micro_batchs_mask():
    forwards = [Draw(0, 1, "forward", 0.1, masked=1.0), Draw(0, 1, "forward", 0.2, masked=2.0)]
    assert fault_in([[*forwards, Draw(0, 1, "recomputation", 0.1, masked=1.0)]]) is None
    assert "other masks than the forward" in fault_in([[*forwards, Draw(0, 1, "recomputation", 0.2, masked=1.0)]])


@pytest.mark.parametrize("module", [loop, sampler])
def test_the_loop_and_the_sampler_round_nothing(module):
    for code in ("torch.ones(1).to(x.dtype)", "torch.arange(2).to(x.dtype)"):
        assert faults_of(code, module)[0].startswith("A sample, a loss, a metric or the optimizer's state")


def test_the_head_takes_only_products_in_bfloat16():
    assert faults_of("x * x", head) == []
    assert faults_of("x.tanh()", head) == ["tanh is worked out in torch.bfloat16"]


def test_the_head_rounds_only_for_a_product():
    assert faults_of("(torch.ones(4).bfloat16() @ x).float()", head) == []
    assert faults_of("torch.ones(4).bfloat16().view(2, 2).float()", head) == [
        "A value is rounded to torch.bfloat16 and widened again"
    ]


def test_a_layer_must_not_write_into_a_cast_that_it_drops():
    assert faults_of("x.float().mul_(2).sum()", linear) == faults_of("x.float()", linear) == []
    assert faults_of("x.float()[1:].mul_(2).add_(1)", linear) == ["A widened copy is written and never read"]


def test_a_layer_must_not_round_what_it_sums_over_ranks_and_widens_again():
    def through(collective):
        with pretended_world(2):
            group = torch.distributed.group.WORLD.group_name
            sent = f"ops.wait_tensor(ops.{collective}, '{group}'))"
            return faults_of(f"ops, y = torch.ops._c10d_functional, torch.ones(4).bfloat16(); {sent}.float()", linear)

    assert through("all_gather_into_tensor(y, 2") == []
    assert through("all_reduce(y, 'sum'") == ["A value is rounded to torch.bfloat16 and widened again"]


@pytest.mark.parametrize(("module", "whose"), [(router, "router"), (score, "reward model")])
def test_scores_are_in_float32(module, whose):
    assert faults_of("x[None] @ x[:, None]", module) == [f"A {whose}'s scores are worked out in torch.bfloat16"]


def test_a_packed_weight_is_rounded_once():
    assert faults_of("x * x", four_bit) == ["A packed weight is scaled in torch.bfloat16"]


def test_muon_may_round_its_matrices_and_not_its_factors():
    assert faults_of("torch.ones(2).to(x.dtype) * 0.999", muon) == []
    assert faults_of("x[0] * 0.999", muon) == ["A factor of the optimizer's is worked out in torch.bfloat16"]


def test_it_looks_into_a_kernels_backward(monkeypatch):
    monkeypatch.setattr(tiled, "summed_back", eval(compile("lambda x, *_: x.bfloat16().exp()", tiled.__file__, "eval")))
    q = torch.ones(1, 4, 1, 8, dtype=torch.bfloat16, requires_grad=True)
    with Narrowing(faults := []):
        attend(q, q, q, *[torch.arange(4)[None]] * 2).sum().backward()
    assert faults == [f"exp is worked out in torch.bfloat16, at {tiled.__file__}:1"]


def test_a_kernel_must_not_write_into_a_cast(monkeypatch):
    def backward():
        x, weight = torch.ones(1, 4, 2).bfloat16(), torch.ones(2, 3).bfloat16()
        with Narrowing(faults := []):
            eval(compile("f(*given)", convolution.__file__, "eval"), {"f": kernel, "given": (x, x, weight, places)})
        return faults

    def taps(real, weight):
        weight.float().mul_(2)
        return real(weight)

    kernel, places = convolution.convolve_backward, torch.arange(4)[None]
    assert backward() == []
    instead(monkeypatch, convolution, "_taps", taps)
    assert backward()[0].startswith("The kernel convolve_backward is far")


def test_other_code_is_warned_once_and_only_of_whole_numbers(capfd):
    with Narrowing(faults := []):
        torch.arange(257).bfloat16().exp(), torch.ones(255, dtype=torch.bool).sum(dtype=torch.uint8)
        assert not capfd.readouterr().err
        torch.ones(256, dtype=torch.bool).sum(dtype=torch.uint8), torch.arange(300).bfloat16()
    said = capfd.readouterr().err
    assert "256 does not fit in torch.uint8" in said and "257" not in said and not faults


def test_a_users_norm_stays_the_users_when_its_sums_are_widened():
    class ZeroCentred(torch.nn.LayerNorm):
        def forward(self, x):
            return torch.nn.functional.layer_norm(x, [4], self.weight + 1, self.bias)

    widen_sums(norm := ZeroCentred(4).bfloat16())
    with Narrowing(faults := []):
        norm(torch.ones(2, 4).bfloat16())
    assert faults == []
