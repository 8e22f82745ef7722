"""The data that `verify` makes up."""

import json
import math
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from truemesh.batch import NO_TARGET
from truemesh.data.example_rows import Shape
from truemesh.data.images import ImageFormat

# In tokens. Its patches are more than a byte can count, and an image processor still takes its shape.
_TALLEST = 190
# A column of each prompt, by which a reward tells which row it is given.
PROMPT_SUM = "prompt_sum"


@dataclass(frozen=True)
class RowWriter:
    vocab_size: int
    seq_len: int
    form: ImageFormat | None
    # None for documents.
    shape: Shape | None
    # Without them, the image token is still no text.
    has_images: bool = True

    def write(self, path: Path, count: int, one_a_row: bool = False) -> str:
        """Documents of unequal lengths and masks. So many fill about half as many rows, or just as many."""
        draw = random.Random(path.name)
        count -= one_a_row and not self.shape  # the second document fills two rows
        rows = [self._row(draw, index, path.with_suffix(f".{index}.png"), one_a_row) for index in range(count)]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def _row(self, draw: random.Random, index: int, image: Path, is_long: bool) -> dict[str, Any]:
        room, form, images = self.seq_len, self.form, []
        if self.shape == "prompts":  # most are long, so that the sampler reads a few in more than one row
            short = (1, 1) if index % 2 else (1, room // 3)  # one token is fewer than any layer looks back
            ids = self._tokens(draw, *((room // 2 - 1, room // 2) if index % 3 else short))
        elif self.shape:
            ids = self._tokens(draw, *((room // 2, room // 2) if is_long else (1, room // 3 if index % 3 else 1)))
        else:  # one that is cut, one that fills a row, and a few short ones of one length
            usual = draw.randint(2, room * 3 // 4)
            ids = self._tokens(draw, *[{1: room + room // 3, 2: room, 4: 4, 5: 4, 7: 4}.get(index % 12, usual)] * 2)
        # In a third of the documents, so that some ranks go without. In half of those there are two.
        for number in range(1 + index % 2 if form and self.has_images and index % 3 == 0 else 0):
            assert form
            height, width, side = draw.randint(1, 2), draw.randint(1, 3 - number), form.patch_size * form.merge_size
            if index in (0, 6) and not self.shape:  # long rows have a large wide one, and a tall one
                unit = math.isqrt(room // 10)
                height, width = (min(room * 2 // 5, _TALLEST), 1) if index else (2 * unit, 3 * unit)
            images.append(path := image.with_suffix(f".{number}.png"))
            size = (width * side, height * side)
            Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1])).save(path)
            ids = [ids[0], *[form.token] * (height * width), *ids[: len(ids) if number else room // 4]]
        row: dict[str, Any]
        if self.shape:
            chosen = self._tokens(draw, 1, room // 5)
            rejected = [*self._tokens(draw, 1, room // 6), *chosen, 0][-len(chosen) - 2 :]
            if index % 4 == 1:  # shorter than a convolution's reach
                rejected = [*self._tokens(draw, 1, 1), 0][: 1 + index // 4 % 2]
            answers: dict[str, Any] = {"labelled": {"completion_ids": chosen, "label": index % 2 == 0}}
            answers["prompts"] = {PROMPT_SUM: sum(ids)}
            pair = {"chosen_ids": chosen, "rejected_ids": rejected}
            answers["scored"] = pair | {"margin": index % 3 / 2}
            row = {"prompt_ids": ids, **answers.get(self.shape, pair)}
        else:
            if is_long:
                length = 2 * room if index == 1 else draw.randint(2 * room // 3, room)
                ids = [*ids, *self._tokens(draw, length, length)][:length]
            masked = 0.6 * draw.random()
            labels = [NO_TARGET if draw.random() < masked else token for token in ids[:-1]] + ids[-1:]
            row = {"input_ids": ids, "labels": labels}
        return row | {"images": [path.name for path in reversed(images)]}

    @cached_property
    def _text_tokens(self) -> list[int]:
        return [token for token in range(self.vocab_size) if not (self.form and token == self.form.token)]

    def _tokens(self, draw: random.Random, fewest: int, most: int) -> list[int]:
        """A few are common, in different slices of the vocabulary, so that a model soon guesses some right."""
        others = self._text_tokens
        common = others[len(others) // 8 :: max(1, len(others) // 3)]
        return [draw.choice(draw.choice([common, others])) for _ in range(draw.randint(fewest, most))]


def reward_of_ids(completion_ids: list[list[int]]) -> list[int]:
    return [sum(ids) % 5 for ids in completion_ids]


def reward_of_some(completion_ids: list[list[int]]) -> list[int | None]:
    return [ids[0] % 3 or None for ids in completion_ids]


def reward_of_others(completion_ids: list[list[int]]) -> list[int | None]:
    """Every sample has this or `reward_of_some`, or the run would warn."""
    return [None if ids[0] % 3 == 1 else sum(ids) % 5 for ids in completion_ids]
