"""Reads and writes the image processor settings that all families have in common."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_vlm.config.parts import VisionConfig
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.llama.architecture import hf_value

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu2": "squared_relu",
}
# Each processor's separate file. transformers 5 nests both in processor_config.json instead.
PROCESSOR_FILES = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
_RESAMPLE = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers


def image_processor(folder: Path) -> HFConfig:
    """Returns a checkpoint's image processor config, from whichever file holds it."""
    nested = HFConfig.read(folder / "processor_config.json").section("image_processor")
    return nested if nested.values else HFConfig.read(folder / PROCESSOR_FILES["image_processor"])


def read_pixels(
    processor: HFConfig, mean: list[float], std: list[float], resample: int = 3
) -> dict[str, Any]:
    """Reads how pixels are resized and normalized. The arguments are the processor's defaults."""
    processor.require(do_resize=True, do_rescale=True, do_center_crop=False)
    if not math.isclose(processor.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
        processor.raise_unsupported("rescale_factor", "only 1/255 is supported")
    processor = processor.with_defaults(image_mean=mean, image_std=std, resample=resample)
    normalized = processor.get("do_normalize", True)
    return {
        "image_mean": processor["image_mean"] if normalized else [0.0] * 3,
        "image_std": processor["image_std"] if normalized else [1.0] * 3,
        "resample": processor.choose("resample", _RESAMPLE),
    }


def write_pixels(vision: VisionConfig) -> dict[str, Any]:
    """Returns the image processor keys that `read_pixels` reads."""
    return {
        "image_mean": list(vision.image_mean),
        "image_std": list(vision.image_std),
        "resample": hf_value(vision.resample, _RESAMPLE),
    }


def read_square(processor: HFConfig, **defaults: Any) -> dict[str, Any]:
    """Reads how a processor stretches or crops images to a square, and normalizes them.

    Args:
        processor: The image processor's config.
        **defaults: What its class uses for `size`, `image_mean`, `image_std` and `resample`, and
            for `crop_size` if it crops by default.
    """
    kind = str(processor.get("image_processor_type", ""))
    crops_by_default = "crop_size" in defaults and not kind.startswith(("ViT", "Siglip"))
    processor = processor.with_defaults(**defaults)
    crops = processor.get("do_center_crop", crops_by_default)
    side = _square_side(processor, "crop_size" if crops else "size")
    settings = {"image_size": side, "center_crop": 0.0}
    if crops and processor.get("size") != {"height": side, "width": side}:
        size = processor.get("size")
        if isinstance(size, dict) and not size.get("longest_edge"):
            size = size.get("shortest_edge")
        if type(size) is not int or size < side:
            processor.raise_unsupported("size", f"expected a shortest_edge of {side} or more")
        settings["center_crop"] = side / size
    uncropped = replace(processor, values=processor.values | {"do_center_crop": False})
    pixels = (defaults[key] for key in ("image_mean", "image_std", "resample"))
    return settings | read_pixels(uncropped, *pixels)


def _square_side(processor: HFConfig, key: str) -> int:
    """Returns the side of the square in a processor's `size` or `crop_size`."""
    side = processor.get(key)
    if isinstance(side, dict) and side.get("height") == side.get("width"):
        side = side.get("height")
    if type(side) is not int or side < 1:
        processor.raise_unsupported(key, "expected an equal height and width")
    return side


def write_square(vision: VisionConfig) -> dict[str, Any]:
    """Returns the config of an image processor that makes the squares that `vision` takes."""
    square = {"height": vision.image_size, "width": vision.image_size}
    return write_pixels(vision) | {
        "image_processor_type": "CLIPImageProcessor",  # it can both stretch and crop
        "size": {"shortest_edge": vision.side_before_crop} if vision.center_crop else square,
        "do_center_crop": bool(vision.center_crop),
        "crop_size": square,
    }
