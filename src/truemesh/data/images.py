"""Image files, and how a model wants them cut into patches."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from truemesh.errors import InputError

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_FORMATS = ("PNG", "JPEG", "WEBP")
# Decoding more takes gigabytes, and is far past what any model reads.
_MOST_PIXELS = 80_000_000


@dataclass(frozen=True)
class ImageFormat:
    """transformers' settings as plain numbers, so that the ranks need not import it."""

    token: int
    # What stands on either side of an image's tokens.
    brackets: tuple[int, int]
    patch_size: int
    # A token stands for a square of this many patches a side.
    merge_size: int
    # The model reads video, so a still image is repeated this often.
    frames: int
    min_pixels: int
    max_pixels: int
    resample: int
    # A channel's byte becomes (byte * rescale - mean) / std.
    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, config: Mapping[str, Any], files: Mapping[str, bytes], max_pixels: int | None) -> "ImageFormat":
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        vision = config["vision_config"]
        try:
            settings = json.loads(files.get("processor_config.json", b"{}")).get("image_processor")
            processor: Any = Qwen2VLImageProcessorPil(**(settings or json.loads(files["preprocessor_config.json"])))
            own = {
                "patch_size": "patch_size",
                "merge_size": "spatial_merge_size",
                "temporal_patch_size": "temporal_patch_size",
            }
            for key in (key for key in own if getattr(processor, key) != vision[own[key]]):
                raise ValueError(f"{key} is {getattr(processor, key)}, and the model's is {vision[own[key]]}")
            limits = (processor.size["shortest_edge"], processor.size["longest_edge"])
            low, high = map(int, limits) if processor.do_resize else (1, _MOST_PIXELS)
            mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
            return cls(
                config["image_token_id"],
                (config["vision_start_token_id"], config["vision_end_token_id"]),
                processor.patch_size,
                processor.merge_size,
                processor.temporal_patch_size,
                min(low, max_pixels or low),
                max_pixels or high,
                int(processor.resample),
                float(processor.rescale_factor) if processor.do_rescale else 1.0,
                *(tuple(np.broadcast_to(np.asarray(each, float), 3).tolist()) for each in (mean, std)),
            )
        except Exception as error:  # its validators raise many kinds
            raise InputError(f"The model's image processor settings cannot be used: {error}.") from None

    @property
    def patch_features(self) -> int:
        return 3 * self.frames * self.patch_size**2

    def grid(self, image: Image.Image, path: Path) -> tuple[int, int]:
        """The rows and columns of tokens that the image becomes."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side = self.patch_size * self.merge_size
        try:
            height, width = smart_resize(image.height, image.width, side, self.min_pixels, self.max_pixels)
        except ValueError as error:
            raise InputError(f"the image {path} cannot be resized: {error}.") from None
        return height // side, width // side

    def patches(self, path: Path, grid: tuple[int, int]) -> np.ndarray:
        """[patches, features], with the patches of each token together."""
        patch, merge = self.patch_size, self.merge_size
        if not self.patch_features:
            return np.empty((grid[0] * grid[1] * merge**2, 0), np.float32)
        resized = open_image(path).resize((grid[1] * merge * patch, grid[0] * merge * patch), self.resample)
        values = (np.asarray(resized) * self.rescale).astype(np.float32)
        values = (values - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        values = values.reshape(grid[0], merge, patch, grid[1], merge, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        return values.reshape(-1, 3, 1, patch * patch).repeat(self.frames, 2).reshape(-1, self.patch_features)


def default_processor_files(config: Mapping[str, Any]) -> dict[str, bytes]:
    """Qwen3.5's published settings, but that a small image is not enlarged."""
    vision = config["vision_config"]
    settings = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
        "patch_size": vision["patch_size"],
        "merge_size": vision["spatial_merge_size"],
        "temporal_patch_size": vision["temporal_patch_size"],
        "size": {"shortest_edge": (vision["patch_size"] * vision["spatial_merge_size"]) ** 2, "longest_edge": 1 << 24},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return {"preprocessor_config.json": json.dumps(settings, indent=2).encode()}


def open_image(path: Path) -> Image.Image:
    """Upright and in RGB, with what is transparent shown on white."""
    try:
        if not path.is_file():
            raise InputError(f"the image {path} does not exist. Give a path relative to the data file.")
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as stored:
            if stored.width * stored.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16 bits of grey, which a plain conversion would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"the image {path} is too large: it has over {_MOST_PIXELS:,} pixels. Shrink it.") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"the image {path} is broken, or is not PNG, JPEG or WebP.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the image {path} cannot be read: {error}.") from None
