"""The sampling loop. Every rank learns each token as it is drawn, so all make the same decisions and collectives."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.batch import Batch
from truemesh.data.collate import collate, spans
from truemesh.data.documents import Document
from truemesh.data.images import ImageFormat
from truemesh.devices import send
from truemesh.engine import RankEngine
from truemesh.errors import InputError, SharedRunError
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.cache import Decode, Prefill
from truemesh.layers.context import whole_rows
from truemesh.layers.head import Head
from truemesh.parallel.ranks import summed
from truemesh.sampling.choice import choose, next_uniform
from truemesh.sampling.drafts import Draft, Group, Sample, Sampling
from truemesh.sampling.replay import ReplayedSteps
from truemesh.sampling.setting import Setting, cp_as_data, transposed_weights
from truemesh.sampling.waves import Rows, waves
from truemesh.spmd import Mesh

# Dropping rows copies the cache, so it waits until this share of them has finished.
_FINISHED_SHARE = 1 / 8
# Logits that exist at a time.
_MOST_LOGITS = 1 << 25


def sample(
    engine: RankEngine, prompts: Sequence[Document], n: int, sampling: Sampling, form: ImageFormat | None = None
) -> list[list[Sample]]:
    """`n` samples of each prompt. Every rank calls this with the same prompts, and gets all the samples."""
    setting, drafts = (
        Setting.of(engine),
        [[Draft(index, number) for number in range(n)] for index in range(len(prompts))],
    )
    with (
        cp_as_data(engine.model, engine.mesh) if setting.has_cache else nullcontext(engine.mesh) as mesh,
        engine.inferring(setting.holds_weights) as forward,
        transposed_weights(engine, setting, n * len(prompts), sampling.max_tokens),
    ):
        _Sampler(engine, forward, mesh, setting, sampling, prompts, form).complete(drafts)
    wide = sum_dtype(engine.options.dtype)
    return [
        [Sample(each.ids, torch.tensor(each.logprobs, dtype=wide, device="cpu"), each.is_finished) for each in group]
        for group in drafts
    ]


@dataclass
class _Sampler:
    engine: RankEngine
    forward: Callable[[Batch], Tensor | None]
    mesh: Mesh
    setting: Setting
    sampling: Sampling
    prompts: Sequence[Document]
    form: ImageFormat | None
    # What this rank has drawn since the ranks last told each other: [drafts, 2] of tokens and log-probabilities.
    drawn: list[Tensor] = field(default_factory=list)

    def complete(self, drafts: list[list[Draft]]) -> None:
        groups, every = list(map(Group, self.prompts, drafts)), [draft for group in drafts for draft in group]
        while groups:
            for wave in self._waves(groups):
                self._run(wave)
            # Those that could not go on from a cache start again, with all their text as the prompt.
            groups = [self._alone(draft) for draft in every if draft.goes_on(self.sampling)]
        context = self.setting.short_context
        for wave in self._waves([self._alone(each) for each in every if self._has_passed(each, context)]):
            self._score_again(wave)

    def _run(self, wave: list[Rows]) -> None:
        own = [group for row in wave[self.mesh.dp.rank] for group in row]
        prefill = None
        if own and self.setting.has_cache:
            stages = [stage.weights.model for stage in self.engine.pipeline.stages]
            prefill = Prefill([len(group.text.tokens) for group in own], stages, self.mesh)
        for row, batch in self._batches(wave):
            if prefill:
                prefill.next_row(len(row))
            lasts = [span.stop - 1 for span in spans([group.text for group in row])]
            self._draw(batch._replace(cache=prefill if row else None), lasts, [group.drafts for group in row])
        running = [[draft for row in rows for group in row for draft in group.drafts] for rows in wave]
        cached, cache = running[self.mesh.dp.rank], None
        running = self._share(running)
        if prefill and running[self.mesh.dp.rank]:
            prompt_of = [index for index, group in enumerate(own) for _ in group.drafts]
            cache = Decode(
                prefill, prompt_of, self.sampling.max_tokens - 1, self.engine.options.dtype, self.setting.stretch
            )
        replayed = ReplayedSteps(self.engine, self.forward, cache) if cache and cache.stretch > 1 else None
        while any(running):
            cached = self._step(cache, replayed, cached, running[self.mesh.dp.rank])
            running = self._share(running)

    def _step(
        self, cache: Decode | None, replayed: ReplayedSteps | None, cached: list[Draft], running: list[Draft]
    ) -> list[Draft]:
        """One more token for each of `running`. Returns the drafts that the cache has from now on."""
        row_of = {draft: row for row, draft in enumerate(cached)}
        if cache and running:
            if cache.ends_a_stretch and len(running) <= (1 - _FINISHED_SHARE) * len(cached):
                cache.keep([row_of[draft] for draft in running])
                cached, row_of = running, {draft: row for row, draft in enumerate(running)}
            cache.next_step()
        # A rank that has finished still runs the model, on padding, for the sake of the collectives.
        length, tp = len(cached) if running else 1, self.mesh.tp.size
        tokens, positions = ([0] * (-(-length // tp) * tp) for _ in range(2))
        for draft in running:
            tokens[row_of[draft]], positions[row_of[draft]] = draft.ids[-1], self._position(draft)
        given = send(torch.tensor([[tokens], [positions]], device="cpu"), self.mesh.device)
        rows, groups = [row_of[draft] for draft in running], [[draft] for draft in running]
        if not running:
            self._draw(collate([[]], 2, self.mesh, None), rows, groups)
        elif replayed:
            self._choose(*replayed.hidden_states(given), rows, groups)
        else:
            self._draw(Batch(given[0], given[0], given[1], given[1], cache=cache), rows, groups)
        return cached

    def _draw(self, batch: Batch, at: list[int], groups: list[list[Draft]]) -> None:
        """Runs the model. The token at each of these places in the row gives the logits for a group's next tokens."""
        last_unit, calls = next(reversed(self.engine.model.units.values()), None), []

        def instead_of_loss(head: Any, x: Tensor) -> Tensor:
            calls.append(head)
            x = whole_rows(x, self.mesh.cp)[0]
            if groups:
                self._choose(head, x, at, groups)
            return x.new_zeros(())

        def after_head(head: Head, arguments: Any, _: Tensor) -> None:
            if not calls:  # a subclass that works its loss out by itself
                Head.forward(head, *arguments[:2])

        # In front of FSDP2's hook, which frees the weight.
        with (
            last_unit.register_forward_hook(after_head, prepend=True) if isinstance(last_unit, Head) else nullcontext()
        ):
            is_last_stage = self.forward(batch._replace(instead_of_loss=instead_of_loss)) is not None
        if is_last_stage and not calls:
            raise InputError("The model's last unit never calls its Head, so there are no logits to choose from.")

    def _choose(self, head: Any, x: Tensor, at: list[int], groups: list[list[Draft]]) -> None:
        x = x.index_select(0, send(torch.tensor(at), x.device))
        seats, rows = max(map(len, groups)), max(1, _MOST_LOGITS // head.vocab_size)
        uniforms = [[next_uniform(draft, self.sampling.seed) for draft in group] for group in groups]
        padded = send(
            torch.tensor([row + [1.0] * (seats - len(row)) for row in uniforms], dtype=torch.float64), x.device
        )
        chunks = zip(x.split(rows), padded.split(rows), strict=True)
        chosen = [choose(head.whole_logits(part), draws, self.sampling) for part, draws in chunks]
        pairs = torch.stack([torch.cat(parts).double() for parts in zip(*chosen, strict=True)], -1)
        if min(map(len, groups)) == seats:
            self.drawn.append(pairs.flatten(0, 1))
        else:
            self.drawn.extend(row[: len(group)] for row, group in zip(pairs, groups, strict=True))

    def _share(self, drafts: list[list[Draft]]) -> list[list[Draft]]:
        """Gives each rank's drafts what it has drawn for them. Returns those that can go on from the cache."""
        every = [draft for of_rank in drafts for draft in of_rank]
        for draft, (token, logprob) in zip(every, self._from_all_ranks(list(map(len, drafts)), 2), strict=True):
            if math.isnan(logprob):
                raise SharedRunError(
                    f"The logits for prompt {draft.prompt} are not finite: nor are the model's weights or activations."
                )
            draft.add(int(token), logprob, self.sampling)
        return [[draft for draft in of_rank if self._can_step(draft)] for of_rank in drafts]

    def _from_all_ranks(self, counts: list[int], width: int) -> list[list[float]]:
        """Takes `drawn`, in which each data rank has so many rows. Here the host waits for the device."""
        mesh, drawn, self.drawn = self.mesh, self.drawn, []
        # Of the ranks that share a row, one speaks: they must agree even if a GPU has rounded otherwise.
        if drawn and mesh.tp.rank == mesh.cp.rank == 0:
            whole = F.pad(torch.cat(drawn), (0, 0, sum(counts[: mesh.dp.rank]), sum(counts[mesh.dp.rank + 1 :])))
        else:
            whole = torch.zeros(sum(counts), width, dtype=torch.float64, device=mesh.device)
        return (summed(whole) if mesh.size > 1 else whole).tolist()

    def _score_again(self, wave: list[Rows]) -> None:
        """Under LongRoPE, the first tokens were drawn from a short text, and training will see them in a long one."""
        for row, batch in self._batches(wave):
            logprobs = self.forward(batch._replace(wants_logprobs=True, temperature=self.sampling.temperature or 1.0))
            if logprobs is not None:
                logprobs = whole_rows(logprobs, self.mesh.cp)[0].double().unsqueeze(1)
                for group, span in zip(row, spans([group.text for group in row]), strict=True):
                    self.drawn.append(logprobs[span][-1 - len(group.drafts[0].ids) : -1])
        drafts = [[group.drafts[0] for row in rows for group in row] for rows in wave]
        values = iter(self._from_all_ranks([sum(len(draft.ids) for draft in of_rank) for of_rank in drafts], 1))
        for draft in itertools.chain(*drafts):
            draft.logprobs = [next(values)[0] for _ in draft.ids]

    def _waves(self, groups: list[Group]) -> Iterator[list[Rows]]:
        # A layer of the user's own need not keep documents apart, if the recipe does not pack them.
        row_tokens = self.engine.options.seq_len if self.engine.options.packs or self.setting.has_cache else 0
        return waves(groups, self.mesh.dp.size, self.setting.room, self.sampling.max_tokens, row_tokens)

    def _batches(self, wave: list[Rows]) -> Iterator[tuple[list[Group], Batch]]:
        """This rank's rows, and empty ones until all ranks have run theirs."""
        for rows in itertools.zip_longest(*wave, fillvalue=list[Group]()):
            texts = [[group.text for group in row] for row in rows]
            length = max(2, *(sum(len(text.tokens) for text in row) for row in texts))
            form = self.form if any(text.images for row in texts for text in row) else None
            yield rows[self.mesh.dp.rank], collate([texts[self.mesh.dp.rank]], length, self.mesh, form)

    def _alone(self, draft: Draft) -> Group:
        return Group(draft.after(self.prompts[draft.prompt]), [draft])

    def _length(self, draft: Draft) -> int:
        return len(self.prompts[draft.prompt].tokens) + len(draft.ids)

    def _position(self, draft: Draft) -> int:
        """Of its last token, for rotary embeddings. An image takes as many positions as its longer side has tokens."""
        grids = (image.grid for image in self.prompts[draft.prompt].images)
        return self._length(draft) - 1 - sum(math.prod(grid) - max(grid) for grid in grids)

    def _can_step(self, draft: Draft) -> bool:
        is_valid = self.setting.has_cache and self._length(draft) != self.setting.short_context + 1
        return is_valid and draft.goes_on(self.sampling)

    def _has_passed(self, draft: Draft, length: int) -> bool:
        read = self._length(draft) - (not self.sampling.reads_last_token)
        return len(self.prompts[draft.prompt].tokens) <= length < read
