"""Rotary position embeddings, and their scalings for long contexts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truemesh.kernels.precision import sum_dtype
from truemesh.kernels.rotation import cos_and_sin
from truemesh.layers.context import own_tokens, whole_rows
from truemesh.spmd import Mesh

Settings = Mapping[str, Any]


class Rope:
    """`settings` is a transformers `rope_parameters` table.

    Feature i pairs with feature i + width / 2, or if `interleaved`, feature 2i with 2i + 1. A head's features past
    `width` are left as they are. Where a position has several coordinates, `axes` says which one turns each pair.
    """

    def __init__(
        self,
        width: int,
        settings: Settings,
        device: torch.device,
        *,
        interleaved: bool = False,
        axes: Sequence[int] = (),
    ) -> None:
        self.interleaved = interleaved
        # float32 in every dtype: published weights were trained with these roundings.
        base = 1.0 / settings["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
        frequencies, self.gain = _ALL_SCALINGS[settings["rope_type"]](base, settings)
        self.frequencies = frequencies.to(device)
        self.axes = torch.tensor(axes or [0] * len(frequencies), device=device)

    @classmethod
    def axial(cls, width: int, theta: float, device: torch.device) -> "Rope":
        """For images: half of the pairs turn with the row, and half with the column, at the same frequencies."""
        rope = cls(
            width // 2,
            {"rope_type": "default", "rope_theta": theta},
            device,
            axes=[0] * (width // 4) + [1] * (width // 4),
        )
        rope.frequencies = rope.frequencies.repeat(2)
        return rope

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate [rows, tokens, heads, width]. The results have the pairs' first features first, in either layout."""
        cos, sin = self._cos_and_sin(positions, q.dtype)
        return self._rotate(q, cos, sin), self._rotate(k, cos, sin)

    def rotate(self, q: Tensor, positions: Tensor) -> Tensor:
        """For queries whose keys are rotated already."""
        return self._rotate(q, *self._cos_and_sin(positions, q.dtype))

    def _cos_and_sin(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        cos, sin = cos_and_sin(self._angles(positions).unsqueeze(-2).to(sum_dtype(dtype)))
        return (cos * self.gain).to(dtype), (sin * self.gain).to(dtype)

    def _angles(self, positions: Tensor) -> Tensor:
        positions = positions.unsqueeze(-1) if positions.ndim == 2 else positions[..., self.axes]
        return positions.float() * self.frequencies

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rest: list[Tensor] = []
        if x.shape[-1] > 2 * cos.shape[-1]:
            x, *rest = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
        first, second = x.unflatten(-1, (-1, 2)).unbind(-1) if self.interleaved else x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, *rest], dim=-1)


class LongRope(Rope):
    """A document that is longer than the original context is turned at other frequencies, from its first token on.

    transformers decides once for a batch, by its longest row. Deciding for each document gives what that document
    would get there alone, whatever it is packed with and whichever rank has it.
    """

    def __init__(self, width: int, settings: Settings, mesh: Mesh) -> None:
        super().__init__(width, {**settings, "rope_type": "default"}, mesh.device)
        self.mesh, self.context = mesh, settings["original_max_position_embeddings"]
        base = settings["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
        self.frequencies, self.long_frequencies = (
            (1.0 / (torch.tensor(settings[key], dtype=torch.float32, device="cpu") * base)).to(mesh.device)
            for key in ("short_factor", "long_factor")
        )
        gain = settings.get("attention_factor")
        self.gain = math.sqrt(1 + math.log(max(settings["factor"], 1), self.context)) if gain is None else gain

    def _angles(self, positions: Tensor) -> Tensor:
        # That is enough in a sampler's step, whose row has one token of each document, and none at `context` itself.
        cp, is_long = self.mesh.cp, positions > self.context
        if (length := positions.shape[1] * cp.size) > self.context:
            row = whole_rows(positions, cp)
            starts = torch.arange(length, device=row.device) - row
            # So far past its start, only a document that is still going on has that position.
            reached = own_tokens(row.gather(1, (starts + self.context).clamp(0, length - 1)), cp)
            is_long = is_long | (reached == self.context)
        frequencies = torch.where(is_long.unsqueeze(-1), self.long_frequencies, self.frequencies)
        return positions.unsqueeze(-1).float() * frequencies


def _stretch(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Slow each frequency down by `factor`, except for the share of it that is `kept`."""
    return torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1))


def _llama3(frequencies: Tensor, settings: Settings) -> tuple[Tensor, float]:
    turns = frequencies * (settings["original_max_position_embeddings"] / math.tau)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = (turns - low) / (high - low) if high > low else (turns >= low).float()
    return _stretch(frequencies, settings["factor"], kept), 1.0


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _yarn(frequencies: Tensor, settings: Settings) -> tuple[Tensor, float]:
    pairs, factor = len(frequencies), settings["factor"]

    def pair_that_makes(turns: float) -> float:
        """The index of the frequency that turns this often over the original context."""
        return pairs * math.log(
            settings["original_max_position_embeddings"] / (turns * math.tau), settings["rope_theta"]
        )

    fast, slow = pair_that_makes(settings.get("beta_fast") or 32), pair_that_makes(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    kept = 1 - (torch.arange(pairs, dtype=torch.float32, device="cpu") - fast) / (slow - fast or 1e-3)

    gain = settings.get("attention_factor")
    if gain is None:
        above, below = settings.get("mscale"), settings.get("mscale_all_dim")
        gain = yarn_gain(factor, above) / yarn_gain(factor, below) if above and below else yarn_gain(factor, 1)
    return _stretch(frequencies, factor, kept), gain


def _proportional(frequencies: Tensor, settings: Settings) -> tuple[Tensor, float]:
    """The pairs and their frequencies are those of the whole head, and only the fastest of them turn."""
    turning = int(settings.get("partial_rotary_factor", 1) * len(frequencies))
    return F.pad(frequencies[:turning], (0, len(frequencies) - turning)) / settings.get("factor", 1), 1.0


# Each gives the scaled frequencies, and a gain on queries and keys.
SCALINGS: dict[str, Callable[[Tensor, Settings], tuple[Tensor, float]]] = {
    "default": lambda frequencies, settings: (frequencies, 1.0),
    "linear": lambda frequencies, settings: (frequencies / settings["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
# A family must ask for the last, in which `partial_rotary_factor` means something else.
_ALL_SCALINGS = SCALINGS | {"proportional": _proportional}
