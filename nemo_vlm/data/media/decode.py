"""From files to upright RGB pictures."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
import PIL.Image
from PIL.Image import Resampling, Transpose

from nemo_vlm.data.conversation import BadSample, File, Image, Video
from nemo_vlm.data.media.pictures import name_of, opened, orientation, upright_size

_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


def read_image(image: Image) -> PIL.Image.Image:
    return _decode(image.file, (image.width, image.height))


def read_frames(
    video: Video, indexes: Sequence[int], size: tuple[int, int], resample: Resampling | int
) -> Iterator[PIL.Image.Image]:
    """The frames at sorted `indexes`, which may repeat, each resized to (width, height)."""
    counts = Counter(int(index) for index in indexes)
    if isinstance(video.file, tuple):
        frames: Iterator[PIL.Image.Image] = (_decode(video.file[index]) for index in counts)
    else:
        frames = _decode_clip(video.file, video, list(counts))
    for frame, count in zip(frames, counts.values(), strict=True):
        yield from repeat(frame.resize(size, resample), count)


def _decode(file: File, expected: tuple[int, int] | None = None) -> PIL.Image.Image:
    with opened(file, math.inf) as picture:
        if expected and upright_size(picture) != expected:
            raise _changed(file)
        turn = _UPRIGHT.get(orientation(picture))
        picture.load()
        rgb = _to_rgb(picture)
    return rgb if turn is None else rgb.transpose(turn)


def _decode_clip(file: File, video: Video, indexes: list[int]) -> Iterator[PIL.Image.Image]:
    from nemo_vlm.data.media.clips import pictures_at, timeline_of

    timeline = timeline_of(file, math.inf)
    if len(timeline.times) != len(video.times):
        raise _changed(file)
    yield from pictures_at(file, timeline, indexes)


def _changed(file: File) -> BadSample:
    return BadSample(f"the file changed after its header was read ({name_of(file)})")


def _to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith(("I", "F")):
        picture = _to_eight_bits(picture)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _to_eight_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Scales from 16 bits, or from 0..1 for floats. Values beyond those stretch the range."""
    values = np.nan_to_num(np.asarray(picture, dtype=np.float32), posinf=0, neginf=0)
    low = min(float(values.min()), 0)
    high = max(float(values.max()), 1 if picture.mode == "F" else 65535)
    grey = np.rint((values - low) * (255 / (high - low))).astype(np.uint8)
    if "transparency" in picture.info:
        grey[values == picture.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)
