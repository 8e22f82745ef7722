import json
import random
import struct
import zlib

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image, ImageOps

from tests import fixtures
from tests.data.reading import batch_of
from truemesh.data.corpus import open_corpus
from truemesh.data.images import open_image
from truemesh.data.packing import Packing
from truemesh.data.rows import Rows
from truemesh.data.sources import DataSource
from truemesh.data.tokenizer import Tokenizer
from truemesh.errors import InputError
from truemesh.models.source import find_model

START, END, IMAGE = 257, 258, 259


@pytest.fixture(scope="module")
def source():
    return find_model("qwen3.5-tiny")


@pytest.fixture
def read(source, tmp_path):
    def rows_of(*rows, seq_len=200, max_pixels=None, files=source.files):
        path = fixtures.write_jsonl(tmp_path / "rows.jsonl", rows)
        corpus = open_corpus(
            [DataSource(str(path))], Tokenizer(files), 261, tmp_path / "cache", source.image_format(max_pixels)
        )
        return Rows.of(Packing.of(corpus, seq_len, pack=True, seed=None))

    return rows_of


def noise(path, size=(16, 8), mode="RGB", seed=0, **options):
    image = Image.frombytes("RGBA", size, random.Random(seed).randbytes(4 * size[0] * size[1]))
    (image if mode in ("RGBA", "LA", "P") else image.convert("RGB")).convert(mode).save(path, **options)
    return path.name


def chat(content, **others):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "a"}], **others}


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *((f"{mode}.png", mode, {}) for mode in ("RGB", "L", "1", "P", "RGBA", "LA")),
        ("cmyk.JPG", "CMYK", {}),
        ("turned.jpeg", "RGB", {"exif": rotated()}),
        ("turned.webp", "RGBA", {"exif": rotated()}),
    ],
)
@pytest.mark.parametrize("max_pixels", [None, 300])
def test_pixels_are_those_of_transformers(source, read, tmp_path, name, mode, options, max_pixels):
    noise(tmp_path / name, (43, 21), mode, **options)
    batch = batch_of(read(chat("?", images=[name]), max_pixels=max_pixels), [0], with_images=True)
    settings = json.loads(source.files["preprocessor_config.json"]) | ({"max_pixels": max_pixels} if max_pixels else {})
    processor = transformers.Qwen2VLImageProcessorPil(**settings)
    expected = processor(ImageOps.exif_transpose(Image.open(tmp_path / name)), return_tensors="pt")
    count, patches = len(expected["pixel_values"]), batch.images.patches
    torch.testing.assert_close(patches.pixels[0, :count], expected["pixel_values"], rtol=0, atol=1e-6)
    assert patches.grids[0, 0].tolist() == expected["image_grid_thw"][0, 1:].tolist()
    assert (batch.tokens == IMAGE).sum() == (batch.images.slots >= 0).sum() == count // 4


def test_every_way_to_place_an_image_gives_the_same_tokens(source, read, tmp_path):
    name = noise(tmp_path / "a.png")
    rows = read(chat("<image>?", images=[name]))
    tokens, targets = (rows.parts[0].corpus.array(kind).tolist() for kind in ("tokens", "targets"))
    assert tokens[6:10] == [START, IMAGE, IMAGE, END]
    assert len([target for target in targets if target >= 0]) == 2
    text = {"type": "text", "text": "?"}
    for row in (
        chat("?", images=name),
        chat([{"type": "image"}, text], images=[str(tmp_path / name)]),
        chat([{"type": "image", "image": name}, text]),
        chat("<|vision_start|><|image_pad|><|vision_end|>?", images=[name]),
        {"input_ids": tokens, "labels": [-100, *targets[:-1]], "images": [name]},
    ):
        assert read(row).parts[0].corpus.fingerprint == rows.parts[0].corpus.fingerprint
    strings_only = b"{% for m in messages %}{{ m.role + ': ' + m.content }}<|endoftext|>{% endfor %}"
    files = source.files | {"chat_template.jinja": strings_only + b"{{ 'assistant: ' if add_generation_prompt }}"}
    assert read(chat("?", images=[name]), files=files).parts[0].corpus.fingerprint == rows.parts[0].corpus.fingerprint


def test_an_image_inside_a_table_and_llavas_spelling(read, source, tmp_path):
    name = noise(tmp_path / "a.png")
    expected = read(chat("<image>?", images=[name])).parts[0].corpus.fingerprint
    assert read(chat("<image>?", image=name)).parts[0].corpus.fingerprint == expected
    row = chat("<image>?", images=[{"bytes": (tmp_path / name).read_bytes(), "path": "gone.png"}])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    options = Tokenizer(source.files), 261, tmp_path / "cache", source.image_format(None)
    assert open_corpus([DataSource(str(tmp_path / "a.parquet"))], *options).fingerprint == expected


def test_a_changed_image_is_not_read_from_a_stale_cache(read, tmp_path):
    row = chat("?", images=[noise(tmp_path / "a.png")])
    first = read(row).parts[0].corpus
    noise(tmp_path / "a.png", seed=1)
    assert read(row).parts[0].corpus.fingerprint != first.fingerprint
    noise(tmp_path / "a.png", (16, 16))
    assert read(row).parts[0].corpus.tokens == first.tokens + 2


def test_a_document_cut_inside_an_image_keeps_all_of_it(read, tmp_path):
    rows = read({"input_ids": [1, 1, *[IMAGE] * 6, 2, 3], "images": [noise(tmp_path / "a.png", (24, 16))]}, seq_len=6)
    images = batch_of(rows, [0, 1], with_images=True).images
    assert images.slots.tolist() == [[-1, -1, 0, 1, 2, 3], [10, 11, -1, -1, -1, -1]]
    assert images.coordinates[1, :4].tolist() == [[0, 1, 1], [0, 1, 2], [3, 3, 3], [4, 4, 4]]


def test_an_image_longer_than_a_row_is_refused_with_a_size_that_fits(read, tmp_path):
    row = chat("?", images=[noise(tmp_path / "a.png", (80, 80))])
    with pytest.raises(InputError, match=r"a\.png makes 100 tokens.*--data\.max-pixels 1920"):
        read(row, seq_len=60)
    assert len(read(row, seq_len=60, max_pixels=1920)) == 1


def test_sixteen_bit_grey_is_scaled(tmp_path):
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save(tmp_path / "a.png")
    assert np.asarray(open_image(tmp_path / "a.png"))[0, :, 0].tolist() == [0, 128, 255]


def claims_to_be(path, width, height):
    noise(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "does not exist"),
        (lambda path: path.write_text("<html>"), "is broken"),
        (lambda path: noise(path, format="BMP"), "not PNG, JPEG or WebP"),
        (lambda path: (noise(path, (64, 64)), path.write_bytes(path.read_bytes()[:2000])), "cannot be read"),
        (lambda path: claims_to_be(path, 10_000, 9000), "too large"),
        (lambda path: claims_to_be(path, 100_000, 100_000), "too large"),
        (lambda path: noise(path, (900, 2)), "aspect ratio"),
    ],
)
def test_a_bad_image_is_refused_with_its_file_and_row(read, tmp_path, make, cause):
    make(tmp_path / "bad.png")
    with pytest.raises(InputError, match=rf"rows\.jsonl:2: the image .*bad\.png .*{cause}"):
        read({"text": "fine"}, chat("?", images=["bad.png"]))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("<image><image>", images=["a.png"]), "places for 2 images, and 1"),
        (chat([{"type": "image"}]), "places for 1 images, and 0"),
        ({"text": "no place", "images": ["a.png"]}, "places for 0 images"),
        ({"input_ids": [1, IMAGE, 2], "images": ["a.png"]}, r"1 image tokens .* runs of \[2\]"),
        ({"input_ids": [IMAGE, 1, IMAGE], "images": ["a.png"]}, "runs of"),
        ({"input_ids": [1, IMAGE]}, "0 images"),
        (chat("?", images=[{"bytes": ""}]), "list of file names"),
    ],
)
def test_images_that_do_not_fit_their_row_are_refused(read, tmp_path, row, cause):
    noise(tmp_path / "a.png")
    with pytest.raises(InputError, match=rf"rows\.jsonl:1: .*{cause}"):
        read(row)


def test_rows_without_images_are_known_before_any_is_read(read, tmp_path):
    rows = read(
        {"input_ids": [1] * 4}, {"input_ids": [1, IMAGE, IMAGE, 2], "images": [noise(tmp_path / "a.png")]}, seq_len=4
    )
    assert [bool(rows.image_format(range(index, index + 1))) for index in (0, 1)] == [False, True]
    assert np.all(batch_of(rows, [0], with_images=True).images.slots.numpy() == -1)
