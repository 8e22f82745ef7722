"""Draws the data of recipes/pictures.toml into ./pictures: a shape on a noisy ground, and a question about its colour.

The question is always the same, so only the picture can answer it.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "purple", "white")
QUESTION = [{"type": "image"}, {"type": "text", "text": "Colour?"}]


def draw_row(folder: Path, name: str, draw: random.Random) -> dict:
    colour, width, height = draw.choice(COLOURS), draw.randint(16, 32), draw.randint(16, 32)
    image = Image.frombytes("RGB", (width, height), draw.randbytes(3 * width * height)).point(lambda value: value // 4)
    side = draw.randint(10, 15)
    left, top = draw.randint(0, width - side), draw.randint(0, height - side)
    pen = ImageDraw.Draw(image)
    draw.choice([pen.ellipse, pen.rectangle])((left, top, left + side, top + side), fill=colour)
    image.save(folder / name)
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": colour}]
    return {"messages": messages, "images": [name]}


def main() -> None:
    folder, draw = Path("pictures"), random.Random(0)
    folder.mkdir(exist_ok=True)
    for split, count in (("train", 2000), ("held", 100)):
        rows = (draw_row(folder, f"{split}-{index}.png", draw) for index in range(count))
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
