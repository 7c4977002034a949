"""Converts 16-bit, signed and floating-point values to the 8 bits that a model sees."""

from collections.abc import Iterator

import numpy as np
import PIL.Image

_STRIP_PIXELS = 1 << 20


def strips(width: int, height: int) -> Iterator[slice]:
    """Yields strips of rows, so that a huge picture can be processed with little extra memory."""
    rows = max(_STRIP_PIXELS // width, 1)
    return (slice(top, min(top + rows, height)) for top in range(0, height, rows))


def from_levels(
    values: np.ndarray, mode: str, white: float, inverted: bool = False
) -> PIL.Image.Image:
    """Converts `[rows, columns, bands]` values, nominally from 0 to `white`, to 8 bits."""
    height, width, _ = values.shape
    colours = len(mode.rstrip("Aa"))
    low, high = _shown_range(values[..., :colours], white)
    if inverted:
        low, high = high, low
    # An alpha band is never stretched.
    opaque = white or np.iinfo(values.dtype).max
    ranges = [(low, high)] * colours + [(0, opaque)] * (len(mode) - colours)
    zeros, ones = np.array(ranges, np.float64).T
    eight_bits = np.empty((height, width, len(mode)), np.uint8)
    for rows in strips(width, height):
        with np.errstate(all="ignore"):
            shares = (values[rows, :, : len(mode)] - zeros) / (ones - zeros)
        eight_bits[rows] = np.rint(np.nan_to_num(shares.clip(0, 1)) * 255)
    picture = PIL.Image.frombuffer(mode, (width, height), eight_bits, "raw", mode, 0, 1)  # type: ignore[arg-type]
    return picture.convert(mode.upper()) if mode.endswith("a") else picture


def _shown_range(values: np.ndarray, white: float) -> tuple[float, float]:
    """Returns the values that become black and white.

    They are the data type's limits, as in a photo viewer. A scan that would be nearly flat that
    way, such as 12 bits stored in 16, is stretched over its own range, as in a viewer of scans.
    """
    finite = np.isfinite(values)
    if not finite.any():
        return 0, 1
    low, high = _extremes(values, finite)
    # One far value outside the type's range, such as -9999, stands for "no data".
    if low < 0 and low < high:
        least, _ = _extremes(values, finite & (values > low))
        if least - low > 4 * (high - least) > 0:
            low = least - (high - least) / 8
    if high > white and low < high:
        least, most = _extremes(values, finite & (values < high) & (values >= low))
        if high - most > 4 * (most - least) > 0:
            high = most + (most - least) / 8
    black, white = min(low, 0), max(high, white)
    if 0 < high - low < (white - black) / 8:
        return low, high
    return (black, white) if black < white else (0, 1)


def _extremes(values: np.ndarray, where: np.ndarray) -> tuple[float, float]:
    some = values[np.unravel_index(where.argmax(), where.shape)]
    low, high = values.min(where=where, initial=some), values.max(where=where, initial=some)
    return float(low), float(high)
