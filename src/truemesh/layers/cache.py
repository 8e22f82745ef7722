"""What the sequence mixers keep while sampling: the KV cache, recurrent states and convolutions' last inputs.

A mixer that finds one of these two in `batch.cache` lets it run its kernel. `Prefill` runs packed prompts with the
kernels of training, and keeps what they leave. `Decode` then takes one token of each sequence, all in one row.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truemesh.batch import Batch
from truemesh.devices import send
from truemesh.kernels import delta_rule, mamba
from truemesh.kernels.attention import attend
from truemesh.kernels.cached_attention import Keys, Sharing, attend_cached
from truemesh.kernels.convolution import convolve
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.attention import Attention
from truemesh.layers.model import Model
from truemesh.layers.mtp import MtpLayer
from truemesh.layers.parameter import Layer
from truemesh.spmd import Mesh, R, redistribute

# Tokens for which a sequence's own keys have room at first. It doubles when they are used up.
_FIRST_ROOM = 64


class Prefill:
    """For prompts of these lengths, in the order in which they are run, on a rank that has these pipeline stages."""

    def __init__(self, lengths: Sequence[int], stages: Sequence[Model], mesh: Mesh) -> None:
        self.lengths, self.mesh, self.owners = np.array(lengths), mesh, _owners_of_keys(stages)
        self._last_mixing = next(filter(None, map(_last_to_mix, stages)), None)
        self.keys: dict[nn.Module, Keys] = {}
        self.states: dict[nn.Module, Tensor] = {}
        self._prompts = slice(0, 0)

    def next_row(self, count: int) -> None:
        """The next forward has so many more of the prompts, packed in one row."""
        self._prompts = slice(self._prompts.stop, self._prompts.stop + count)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, places: Tensor, **options: Any) -> Tensor:
        if layer not in self.owners:
            count = int(min(self.lengths.max(), (options.get("window") or np.inf) - 1))
            last = [self._last_tokens(each, count).transpose(1, 2) for each in (k, v)]
            if layer not in self.keys:
                self.keys[layer] = Keys(*map(self._for_all_prompts, last))
            for whole, part in zip(self.keys[layer], last, strict=True):
                whole[self._prompts] = part
        return attend(q, k, v, places, places, **options)

    def convolve(self, layer: nn.Module, x: Tensor, weight: Tensor, places: Tensor) -> Tensor:
        count = weight.shape[1] - 1
        is_before_start = send(torch.from_numpy(np.arange(count, 0, -1) > self.lengths[self._prompts, None]), x.device)
        self._keep(layer, self._last_tokens(x, count).masked_fill(is_before_start.unsqueeze(-1), 0))
        return convolve(x, weight, places)

    def delta_rule(self, layer: nn.Module, q: Tensor, *others: Any) -> Tensor:
        self._keep(layer, delta_rule.final_states(*others))
        return delta_rule.delta_rule(q, *others)

    def selective_scan(self, layer: nn.Module, x: Tensor, decay: Tensor, B: Tensor, C: Tensor, *others: Any) -> Tensor:
        self._keep(layer, mamba.final_states(x, decay, B, *others))
        return mamba.selective_scan(x, decay, B, C, *others)

    def is_last_mixer(self, unit: nn.Module) -> bool:
        return unit is self._last_mixing

    def of_last_tokens(self, layer: Callable[[Tensor, Batch], Tensor], x: Tensor, batch: Batch) -> Tensor:
        """After the last mixer, only each prompt's last token counts. The others get zeros."""
        tp, stream, lasts = self.mesh.tp, self.mesh.stream, self.lengths[self._prompts].cumsum() - 1
        index = send(torch.from_numpy(np.pad(lasts, (0, -len(lasts) % tp.size), "edge")), x.device)
        x, few = redistribute(x, tp, stream, R), Batch(*batch[:4]).map(lambda each: each.index_select(1, index))
        y = redistribute(layer(redistribute(x.index_select(1, index), tp, R, stream), few), tp, stream, R)
        return redistribute(torch.zeros_like(x).index_copy_(1, index, y), tp, R, stream)

    def _last_tokens(self, x: Tensor, count: int) -> Tensor:
        """[prompts, count, ...]. What comes before a shorter prompt's start is another's."""
        indices = self.lengths[self._prompts].cumsum()[:, None] + np.arange(-count, 0)
        return (
            x[0].index_select(0, send(torch.from_numpy(indices.clip(0).ravel()), x.device)).unflatten(0, indices.shape)
        )

    def _keep(self, layer: nn.Module, states: Tensor) -> None:
        if layer not in self.states:
            self.states[layer] = self._for_all_prompts(states)
        # The row's padding has a state too.
        self.states[layer][self._prompts] = states[: self._prompts.stop - self._prompts.start]

    def _for_all_prompts(self, like: Tensor) -> Tensor:
        return like.new_empty(len(self.lengths), *like.shape[1:])


class Decode:
    """Takes over what `prefill` has kept. `prompt_of` is each sequence's prompt, in rising order.

    The row's first tokens are those of the sequences, and any others are padding. None takes more than `most_steps`.

    Each `stretch` of so many steps has the same kernels on the same memory, so that it can be replayed. A step reads
    all the keys that any of its stretch sees, and a count on the device says which of them to leave out.
    """

    def __init__(
        self, prefill: Prefill, prompt_of: Sequence[int], most_steps: int, dtype: torch.dtype, stretch: int
    ) -> None:
        self.owners, self.device, self.most_steps = prefill.owners, prefill.mesh.device, most_steps
        self.of_prompts, self.states, self.own = prefill.keys, prefill.states, dict[nn.Module, Keys]()
        self.steps, self.stretch = 0, stretch
        # Where the step's own key goes.
        self.slot = self._sent([-1])
        self._unseen: dict[int | None, Tensor] = {}
        is_before_start = np.arange(prefill.lengths.max(), 0, -1) > prefill.lengths[:, None, None, None]
        bias = torch.from_numpy(np.where(is_before_start, -np.inf, 0)).to(dtype)
        self.sharing = Sharing(1, None, send(bias, self.device))
        # So far each prompt is one sequence.
        self.prompt_of = np.arange(len(prefill.lengths))
        self.keep(prompt_of)

    def next_step(self) -> None:
        self.steps += 1
        self.slot += 1
        self._unseen.clear()

    @property
    def ends_a_stretch(self) -> bool:
        """Sequences may be dropped only here."""
        return self.steps % self.stretch == 0

    @property
    def has_new_shapes(self) -> bool:
        return (self.steps - 1) % self.stretch == 0

    def is_last_mixer(self, unit: nn.Module) -> bool:
        """It makes no difference here, where every token is its sequence's last."""
        return False

    def keep(self, sequences: Sequence[int]) -> None:
        """Go on with only these, in rising order. A prompt's keys go with its last sequence."""
        prompts, firsts, self.prompt_of, counts = np.unique(self.prompt_of[list(sequences)], True, True, True)
        bias, seats, index = self.sharing.bias, int(counts.max()), self._sent(sequences)
        for layer, state in self.states.items():
            self.states[layer] = state.index_select(0, index)
        _select(self.own, index)
        if len(prompts) < len(bias):
            _select(self.of_prompts, index := self._sent(prompts))
            bias = bias.index_select(0, index)
        taken = self.prompt_of * seats + np.arange(len(sequences)) - firsts[self.prompt_of]
        self.sharing = Sharing(seats, None if counts.min() == seats else self._sent(taken), bias)

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        places: Tensor,
        window: int | None = None,
        sinks: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        owner, before = self.owners.get(layer, layer), self.steps - 1 - (self.steps - 1) % self.stretch
        prompt = self.of_prompts[owner]
        # Counted from the first own key.
        start = max(-prompt.k.shape[2], before + 1 - window) if window else -prompt.k.shape[2]
        stop = min(before + self.stretch, self.most_steps)
        if owner is layer:
            self._append(layer, stop, *self._unpadded(k, v))
        own, prompt = self.own[owner].between(max(0, start), stop), prompt.between(prompt.k.shape[2] + start)
        (queries,), scale = self._unpadded(q), scale or q.shape[-1] ** -0.5
        unseen = self._unseen_keys(start, stop, window) if self.stretch > 1 else None
        return _padded(attend_cached(queries, prompt, own, self.sharing, scale, sinks, unseen), q)

    def convolve(self, layer: nn.Module, x: Tensor, weight: Tensor, places: Tensor) -> Tensor:
        inputs = torch.cat([self.states[layer], self._unpadded(x)[0].unsqueeze(1)], 1)
        self._move_on(layer, inputs[:, 1:])
        return _padded((inputs * weight.T.to(sum_dtype(x.dtype))).sum(1).to(x.dtype), x)

    def delta_rule(self, layer: nn.Module, *arguments: Any) -> Tensor:
        y, state = delta_rule.step(self.states[layer], *self._unpadded(*arguments[:-2]))
        self._move_on(layer, state)
        return _padded(y, arguments[0])

    def selective_scan(self, layer: nn.Module, *arguments: Any) -> Tensor:
        y, state = mamba.step(self.states[layer], *self._unpadded(*arguments[:-2]))
        self._move_on(layer, state)
        return _padded(y, arguments[0])

    def _move_on(self, layer: nn.Module, state: Tensor) -> None:
        self.states[layer] = self.states[layer].copy_(state) if self.stretch > 1 else state

    def _unseen_keys(self, start: int, stop: int, window: int | None) -> Tensor:
        """Made once a step for all layers with this window."""
        if window not in self._unseen:
            back = self.slot - torch.arange(start, stop, device=self.device).roll(min(0, start))
            self._unseen[window] = (back < 0) | (back >= window) if window else back < 0
        return self._unseen[window]

    def _append(self, layer: nn.Module, needed: int, *new: Tensor) -> None:
        if layer not in self.own:
            self.own[layer] = Keys(*(x.unsqueeze(2)[:, :, :0] for x in new))
        if (room := self.own[layer].k.shape[2]) < needed:
            extra = min(max(_FIRST_ROOM, 2 * room, needed), self.most_steps) - room
            self.own[layer] = Keys(*(F.pad(x, (0, 0, 0, extra)) for x in self.own[layer]))
        for whole, part in zip(self.own[layer], new, strict=True):
            whole.index_copy_(2, self.slot, part.unsqueeze(2))

    def _unpadded(self, *rows: Tensor) -> list[Tensor]:
        return [row[0, : len(self.prompt_of)] for row in rows]

    def _sent(self, indices: Any) -> Tensor:
        return send(torch.as_tensor(indices, dtype=torch.int64), self.device)


def _owners_of_keys(stages: Sequence[Model]) -> dict[nn.Module, nn.Module]:
    """The attention layers that read keys which an earlier one of their stage has in its cache, and that one."""
    owners: dict[nn.Module, nn.Module] = {}
    for stage in stages:
        latest: dict[tuple[str, ...], Attention] = {}
        for layer in (each for unit in stage.units.values() for each in unit.modules() if isinstance(each, Attention)):
            if (owner := latest.get(layer.reads_named)) and owner.window == layer.window:
                owners[layer] = owner
            elif names := layer.writes_named or layer.reads_named:
                latest[names] = layer
    return owners


def _last_to_mix(stage: Model) -> nn.Module | None:
    """The last unit that mixes tokens, if this is the stage that has the head."""
    units = [unit for unit in stage.units.values() if not isinstance(unit, MtpLayer)] if stage.has_logits() else []
    mixing = [u for u in units if any(isinstance(each, Layer) and any(each.cache_sizes()) for each in u.modules())]
    return mixing[-1] if mixing else None


def _select(of_layers: dict[nn.Module, Keys], index: Tensor) -> None:
    """A layer at a time, so that the cache never exists twice."""
    for layer, keys in of_layers.items():
        of_layers[layer] = Keys(*(each.index_select(0, index) for each in keys))


def _padded(y: Tensor, row: Tensor) -> Tensor:
    """From [sequences, ...] to a row as long as that one."""
    extra = row.shape[1] - len(y)
    return (F.pad(y, (0, 0) * (y.ndim - 1) + (0, extra)) if extra else y).unsqueeze(0)
