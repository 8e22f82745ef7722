"""Image files of the kinds that people have, read by truemesh and by the model's image processor in transformers."""

import json
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from truemesh.data.images import open_image
from truemesh.models.source import ModelSource

# As EXIF says that a picture is to be turned clockwise.
_TURNED_RIGHT = 6


def fault_in_pixels(source: ModelSource, max_pixels: int | None, folder: Path) -> str | None:
    if not (form := source.image_format(max_pixels)):
        return None
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    settings = json.loads(source.files.get("processor_config.json", b"{}")).get("image_processor")
    settings = (settings or json.loads(source.files["preprocessor_config.json"])) | {"do_resize": True}
    processor = Qwen2VLImageProcessorPil(**settings)
    size = {"shortest_edge": form.min_pixels, "longest_edge": form.max_pixels}
    for kind, shown in _write_images(folder, form.patch_size * form.merge_size).items():
        theirs, path = processor(Image.fromarray(shown), size=size, return_tensors="np"), folder / f"{kind}.png"
        ours, wanted = form.patches(path, form.grid(open_image(path), path)), theirs["pixel_values"]
        if ours.shape != wanted.shape or not np.allclose(ours, wanted, 1e-5, 1e-5):
            return f"A {kind} image does not have the patches that transformers' image processor gives it."
    return None


def _write_images(folder: Path, side: int) -> dict[str, np.ndarray]:
    """What a person sees of each, by its file's name. No side is a whole number of tokens."""
    pixels = np.random.default_rng(0).integers(256, size=(2 * side + 3, 3 * side + side * 2 // 3, 4), dtype=np.uint8)
    colours, grey, is_opaque = pixels[..., :3], pixels[..., 0], pixels[..., 3:] > 127
    (turned := Image.Exif())[ExifTags.Base.Orientation] = _TURNED_RIGHT
    folder.mkdir()
    Image.fromarray(colours).save(folder / "plain.png")
    Image.fromarray(colours).save(folder / "turned.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 256 + pixels[..., 1] // 2).save(folder / "16-bit.png")
    Image.fromarray(np.dstack([colours, is_opaque * np.uint8(255)])).save(folder / "transparent.png")
    Image.fromarray(np.dstack([grey, is_opaque * np.uint8(255)])).save(folder / "transparent grey.png")
    shown = {"plain": colours, "turned": np.rot90(colours, -1), "16-bit": np.dstack([grey] * 3)}
    on_white = [np.where(is_opaque, shown[kind], np.uint8(255)) for kind in ("plain", "16-bit")]
    return shown | {"transparent": on_white[0], "transparent grey": on_white[1]}
