"""Implements `zoom`, the built-in tool that crops a prompt's image at its full resolution."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import PIL.Image

from nemo_vlm.data.augment.presets import PRESETS
from nemo_vlm.data.conversation import Image
from nemo_vlm.data.encoding.media_overrides import rules_with_overrides
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.data.media.files import stamp
from nemo_vlm.data.media.pdfs import resized_page
from nemo_vlm.models.media.rules import MediaRules
from nemo_vlm.tools.results import MAX_PIXELS

_AUGMENTING = threading.Lock()  # an augmentation seeds the process's random generators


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
    shown, original = images[image], _in_full_detail(images[image])
    extent = rules_with_overrides(rules, shown.settings).box_extent((shown.width, shown.height))
    size = original.width, original.height
    left, top, right, bottom = (
        min(max(number, 0), end) * side / end
        for number, side, end in zip(box, size * 2, extent * 2, strict=True)
    )
    if left >= right or top >= bottom:
        raise ValueError(f"box must have x1 < x2 and y1 < y2, within {[0, 0, *extent]}.")
    lock, read = _reader(original, 0 if isinstance(original.file, bytes) else stamp(original.file))
    with lock:
        pixels = read()
    return pixels.crop((math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _in_full_detail(image: Image) -> Image:
    """Undoes the savings that suit only the model's own view of a PDF or an augmented image."""
    if image.points:
        image = resized_page(image, max(MAX_PIXELS, image.width * image.height))
    # A user's function might move things differently at another size.
    if (augmentation := image.augmentation) and augmentation.name in PRESETS:
        max_pixels = max(MAX_PIXELS, augmentation.max_pixels)
        image = replace(image, augmentation=replace(augmentation, max_pixels=max_pixels))
    return image


@lru_cache(maxsize=8)
def _reader(image: Image, file_stamp: int) -> tuple[threading.Lock, Callable[[], PIL.Image.Image]]:
    """Returns a lock and a cached decoder, so that a prompt's rollouts decode its image once.

    `file_stamp` is only part of the cache's key, so that a file that has changed is read again.
    """
    lock = _AUGMENTING if image.augmentation else threading.Lock()
    return lock, cache(partial(read_image, image))
