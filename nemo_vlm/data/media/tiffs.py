"""Finds a TIFF's pages with tifffile, and reads those that Pillow misreads: all but 8-bit ones."""

import logging
from itertools import islice
from typing import BinaryIO

import numpy as np
import tifffile
from PIL.Image import Image as Picture
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from nemo_vlm.data.media.bit_depth import to_eight_bits

_MODES = {
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
_ALPHAS = {EXTRASAMPLE.UNASSALPHA: "A", EXTRASAMPLE.ASSOCALPHA: "a"}

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs damaged tags that we do not use


def page_indexes(stream: BinaryIO, at_most: int) -> list[int]:
    """Returns where a TIFF's first pages are among its images.

    The other images are thumbnails, pyramid levels and masks.
    """
    images = (image.aspage() for image in _images(stream))
    indexes = (
        n for n, image in enumerate(images) if not (n and (image.is_reduced or image.is_mask))
    )
    return list(islice(indexes, at_most))


def _images(stream: BinaryIO) -> tifffile.TiffPages:
    stream.seek(0)
    return tifffile.TiffFile(stream, name="picture.tif").pages


class DeepTiff:
    """Holds an undecoded page of a TIFF with 16-bit, signed or floating-point values."""

    format = "TIFF"

    def __init__(self, stream: BinaryIO, index: int = 0) -> None:
        self._page = page = _images(stream)[index].aspage()
        self.size = self.width, self.height = page.imagewidth, page.imagelength
        if not (self.width and self.height and page.dtype):
            raise ValueError("it has no pixels")
        self.orientation = int(page.tags.valueof("Orientation", 1))
        self._colours = _MODES.get(PHOTOMETRIC(page.photometric), "")
        self._alpha = _ALPHAS.get(EXTRASAMPLE(next(iter(page.extrasamples), 0)), "")

    @property
    def pixels(self) -> int:
        """Returns how many pixels decoding holds at once. A tile may exceed the picture."""
        return max(self.width * self.height, self._page.tilewidth * self._page.tilelength)

    @property
    def unsupported_content(self) -> str | None:
        """Describes the contents if they have no standard way to be shown, or returns None."""
        page = self._page
        assert page.dtype
        if page.imagedepth > 1:
            return f"a volume of {page.imagedepth} slices"
        if not self._colours:
            return f"{PHOTOMETRIC(page.photometric).name} values"
        if page.dtype.kind not in "uif":
            return f"{page.dtype} values"
        # RGB with a fourth band, such as infrared, is shown without it.
        if page.samplesperpixel - len(self._colours) not in (0, 1):
            return f"{page.samplesperpixel} bands"
        return None

    def decode(self) -> Picture:
        """Decodes the page to an 8-bit PIL image."""
        page = self._page
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [plane, row, column, sample]
        values = np.moveaxis(planes[..., 0], 0, -1) if len(planes) > 1 else planes[0]
        white = {"u": 2 ** min(page.bitspersample, 16) - 1, "f": 1, "i": 0}[values.dtype.kind]
        mode = self._colours + (self._alpha if self._colours != "CMYK" else "")
        return to_eight_bits(values, mode, white, page.photometric == PHOTOMETRIC.MINISWHITE)
