"""Chooses which frames of a video to sample, and the size that an image is resized to."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil, floor, isqrt, prod, sqrt

import numpy as np

from nemo_vlm.models.media.placement import Size

MIN_FRAMES = 4


def count_frames(available: int, duration: float, fps: float, max_frames: int) -> int:
    """Returns how many frames to sample from a video of `duration` seconds."""
    wanted = int(duration * fps + 1e-6)  # n frames at fps last n / fps, give or take a rounding
    return min(max(wanted, MIN_FRAMES), max_frames, available)


def pick_frames(times: Sequence[float], num_frames: int) -> list[int]:
    """Returns the indexes of `num_frames` frames evenly spaced in time, from first to last."""
    indexes = np.arange(len(times))
    even_times = np.linspace(times[0], times[-1], len(times))
    jitter = np.abs(even_times - times).max()
    # Containers round times to milliseconds. That must not decide between two frames.
    if num_frames == len(times) or jitter <= 1e-3:
        picked = np.linspace(0, indexes[-1], num_frames)
    else:
        picked = np.interp(np.linspace(times[0], times[-1], num_frames), times, indexes)
    return picked.round().astype(int).tolist()


def fit_size(size: Size, multiple: int, min_pixels: int, max_pixels: int | Fraction | None) -> Size:
    """Returns the nearest size within the pixel limits whose sides are multiples of `multiple`.

    It rounds as Qwen's `smart_resize` does. A thin image can stay over `max_pixels`, as its short
    side cannot shrink: see `cap_area`.
    """
    width, height = size
    across, down = round(width / multiple), round(height / multiple)
    if max_pixels and across * down * multiple**2 > max_pixels:
        shrink = sqrt(width * height / max_pixels)
        across, down = (max(1, floor(side / shrink / multiple)) for side in size)
    elif across * down * multiple**2 < max(min_pixels, 1):
        grow = sqrt(max(min_pixels, multiple**2) / (width * height))
        across, down = (ceil(side * grow / multiple) for side in size)
    return across * multiple, down * multiple


def cover_square(size: Size, side: int, max_ratio: int) -> Size:
    """Scales a size to a shorter side of `side`, and caps its aspect ratio at `max_ratio`."""
    long = min(int(side * max(size) / min(size)), side * max_ratio)
    return (long, side) if size[0] >= size[1] else (side, long)


def fill_area(size: Size, multiple: int, max_pixels: int) -> Size:
    """Returns the largest size of about this shape within `max_pixels`, in steps of `multiple`.

    It searches for the scale exactly as SigLIP 2's NaFlex processor does.
    """

    def scaled(scale: float) -> Size:
        width, height = (max(ceil(side * scale / multiple), 1) * multiple for side in size)
        return width, height

    low, high = 1e-6, 100.0
    while high - low >= 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if prod(scaled(middle)) <= max_pixels else (low, middle)
    return scaled(low)


def cap_area(size: Size, multiple: int, max_pixels: int) -> Size:
    """Shrinks a size to at most `max_pixels`, giving up its aspect ratio as far as needed."""
    short = min(*size, isqrt(max_pixels) // multiple * multiple)
    long = min(max(size), max_pixels // short // multiple * multiple)
    return (long, short) if size[0] >= size[1] else (short, long)
