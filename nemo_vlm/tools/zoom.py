"""Implements `zoom`, the built-in tool that crops a prompt's image at its full resolution."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import PIL.Image

from nemo_vlm.data.conversation import Image
from nemo_vlm.data.encoding.media_overrides import rules_with_overrides
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.models.media.rules import MediaRules


def zoom(
    images: Sequence[Image], rules: MediaRules, /, box: Any, image: Any = 0
) -> PIL.Image.Image:
    """Returns a part of an original image, or raises a `ValueError` for the model to read.

    Args:
        images: The prompt's images.
        rules: The model's media rules, which give the units of its boxes.
        box: From the model: x1, y1, x2, y2. What lies outside the image is left out.
        image: From the model: an index into `images`.
    """
    if type(image) is not int or not 0 <= image < len(images):
        raise ValueError(f"image must be at least 0 and less than {len(images)}.")
    if not (isinstance(box, list) and len(box) == 4 and all(map(_is_number, box))):
        raise ValueError("box must be four numbers: [x1, y1, x2, y2].")
    original = images[image]
    size = original.width, original.height
    extent = rules_with_overrides(rules, original.settings).box_extent(size)
    left, top, right, bottom = (
        min(max(number, 0), end) * side / end
        for number, side, end in zip(box, size * 2, extent * 2, strict=True)
    )
    if left >= right or top >= bottom:
        raise ValueError(f"box must have x1 < x2 and y1 < y2, within {[0, 0, *extent]}.")
    lock, read = _reader(original)
    with lock:
        pixels = read()
    return pixels.crop((math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


@lru_cache(maxsize=8)
def _reader(image: Image) -> tuple[threading.Lock, Callable[[], PIL.Image.Image]]:
    """Returns a lock and a cached decoder, so that a prompt's rollouts decode its image once."""
    return threading.Lock(), cache(partial(read_image, image))
