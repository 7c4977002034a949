"""Decodes image and video files into upright RGB pictures."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
from PIL.Image import Resampling, Transpose

from nemo_vlm.data.augment.function import augment
from nemo_vlm.data.conversation import File, Image, Video
from nemo_vlm.data.media.bit_depth import strips, to_eight_bits
from nemo_vlm.data.media.images import (
    describe_file,
    file_changed_error,
    open_picture,
    orientation,
    upright_size,
)
from nemo_vlm.data.media.pdfs import render_page

if TYPE_CHECKING:
    from nemo_vlm.data.media.tiffs import DeepTiff

logger = logging.getLogger(__name__)

_EXIF_TRANSPOSES = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_ORIENTATION_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")  # in `info`
_BLANK_LEVELS = 16  # out of 255: the widest range of a channel in a blank picture
_MAX_WARNINGS = 5
_BLOCK_PIXELS = 2**29  # a block of Pillow's memory holds at most 2 GiB

_warned_blank_images: set[str] = set()  # in this process


def read_image(image: Image) -> PIL.Image.Image:
    """Decodes an image or a page to 8-bit RGB at the size in `image`, or raises `SampleError`.

    The image's augmentation is applied, if it has one.
    """
    size = image.width, image.height
    picture = render_page(image) if image.points else _decode(image.file, size, image.page)
    return augment(picture, image.augmentation)[0] if image.augmentation else picture


def read_frames(
    video: Video, indexes: Sequence[int], size: tuple[int, int], resample: Resampling | int
) -> Iterator[PIL.Image.Image]:
    """Decodes some of a video's frames to RGB, or raises `SampleError`.

    Args:
        video: The video.
        indexes: The frames to yield, in ascending order. An index may repeat.
        size: The (width, height) to resize each frame to.
        resample: Pillow's resampling filter.
    """
    counts = Counter(int(index) for index in indexes)
    if isinstance(video.file, tuple):
        frames: Iterator[PIL.Image.Image] = (_decode(video.file[index]) for index in counts)
    else:
        from nemo_vlm.data.media.videos import cached_timeline, decode_frames

        timeline = cached_timeline(video.file, math.inf)
        if len(timeline.times) != len(video.times):
            raise file_changed_error(video.file)
        frames = decode_frames(video.file, timeline, list(counts))
    for frame, count in zip(frames, counts.values(), strict=True):
        yield from repeat(frame.resize(size, resample), count)


def _decode(
    file: File, expected: tuple[int, int] | None = None, page: int | None = None
) -> PIL.Image.Image:
    """Decodes an image file, and checks that it still has the `expected` (width, height)."""
    with open_picture(file, math.inf, page) as picture:
        if expected and upright_size(picture) != expected:
            raise file_changed_error(file)
        transpose = _EXIF_TRANSPOSES.get(orientation(picture))
        if isinstance(picture, PIL.Image.Image) and _is_opaque_eight_bit(picture):
            picture.load()
            rgb = picture if picture.mode == "RGB" else picture.convert("RGB")
        else:
            rgb = _to_rgb(picture, file)
    for key in _ORIENTATION_KEYS:  # or whatever reads them would rotate the picture again
        rgb.info.pop(key, None)
    return rgb if transpose is None else rgb.transpose(transpose)


def _is_opaque_eight_bit(picture: PIL.Image.Image) -> bool:
    """Returns whether the picture is 8-bit and opaque. Pillow calls a 16-bit PNG's mode RGB too."""
    is_deep = picture.mode.startswith(("I", "F")) or (
        picture.format == "PNG" and ";16" in str(picture.tile[0].args)  # type: ignore[attr-defined]
    )
    return not (is_deep or picture.has_transparency_data)


def _to_rgb(source: "PIL.Image.Image | DeepTiff", file: File) -> PIL.Image.Image:
    """Converts a picture to 8-bit RGB on white, and warns if the result is blank."""
    with _in_one_block(source.width * source.height < _BLOCK_PIXELS):
        picture = (
            _load_eight_bits(source) if isinstance(source, PIL.Image.Image) else source.decode()
        )
        is_transparent = picture.has_transparency_data
        if picture.mode != (mode := "RGBA" if is_transparent else "RGB"):
            picture = picture.convert(mode)
        if is_transparent:
            picture, is_transparent = _on_white(picture)
            if not is_transparent:
                return picture
    if (
        len(_warned_blank_images) < _MAX_WARNINGS
        and describe_file(file) not in _warned_blank_images
        and _is_blank(picture)
    ):
        _warned_blank_images.add(describe_file(file))
        logger.warning(
            "An image (%s) is blank or nearly so %s.",
            describe_file(file),
            "on white, where its transparency goes. Save it on a background that shows it"
            if is_transparent
            else "in 8 bits. Save it in 8 bits, with the contrast that shows it",
        )
    return picture


@contextmanager
def _in_one_block(fits: bool) -> Iterator[None]:
    """Makes Pillow allocate each image as one block if it `fits`, for `_on_white` to reuse."""
    before = PIL.Image.core.get_use_block_allocator()
    PIL.Image.core.set_use_block_allocator(fits)
    try:
        yield
    finally:
        PIL.Image.core.set_use_block_allocator(before)


def _load_eight_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    picture.load()
    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.asarray(picture)
    grey = to_eight_bits(values[..., None], "L", 1 if picture.mode == "F" else 65535)
    if "transparency" in picture.info:
        grey.putalpha(PIL.Image.fromarray(values != picture.info["transparency"]))
    return grey


def _on_white(rgba: PIL.Image.Image) -> tuple[PIL.Image.Image, bool]:
    """Composites onto white in place. Returns the RGB picture, and whether any was transparent."""
    was_transparent = False
    for rows in strips(*rgba.size):
        strip = rgba.crop((0, rows.start, rgba.width, rows.stop))
        if strip.getchannel("A").getextrema() != (255, 255):
            white = PIL.Image.new("RGBA", strip.size, "white")
            rgba.paste(PIL.Image.alpha_composite(white, strip), (0, rows.start))
            was_transparent = True
    if rgba.readonly or not rgba.im.isblock():  # its pixels cannot be reused without a copy
        return rgba.convert("RGB"), was_transparent
    return PIL.Image.fromarrow(rgba, "RGB", rgba.size), was_transparent


def _is_blank(rgb: PIL.Image.Image) -> bool:
    """Returns whether the picture is nearly uniform. A small thumbnail rules out almost all."""
    return all(
        np.ptp(picture.getextrema(), axis=1).max() <= _BLANK_LEVELS
        for picture in (rgb.resize((16, 16), Resampling.NEAREST), rgb)
    )
