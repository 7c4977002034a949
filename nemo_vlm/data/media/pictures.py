"""What reading an image's header and decoding it must agree on."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import PIL.Image

from nemo_vlm.data.conversation import BadSample, File

# Pillow knows many more, and runs other programs for some of them.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
LIST_THE_PAGES = "save each page as an image, and list the pages as the record's images"
_ORIENTATION_TAG = 0x0112

# Pillow warns of damaged metadata that we do not use, and of sizes that we limit ourselves.
warnings.filterwarnings("ignore", module=r"PIL\.")


def name_of(file: File) -> str:
    return str(file) if isinstance(file, Path) else "embedded in the record"


def too_many_pixels(file: File, max_pixels: float) -> BadSample:
    return BadSample(
        f"a picture of more than {max_pixels / 1e6:g} megapixels ({name_of(file)}); "
        "shrink it, or raise data.limits.image_megapixels"
    )


@contextmanager
def opened(file: File, max_pixels: float) -> Iterator[PIL.Image.Image]:
    """The image, not yet decoded. Whatever goes wrong with it in the block is a BadSample."""
    # Pillow's own limit is lower than ours. Decoding has none, as it follows a checked header.
    if (PIL.Image.MAX_IMAGE_PIXELS or math.inf) < max_pixels < math.inf:
        PIL.Image.MAX_IMAGE_PIXELS = math.ceil(max_pixels)
    try:
        with file.open("rb") if isinstance(file, Path) else io.BytesIO(file) as stream:
            start = stream.read(12)
            if not start:
                raise BadSample(f"empty image file ({name_of(file)})")
            if start.startswith(b"%PDF"):
                raise BadSample(f"a PDF is not an image ({name_of(file)}); {LIST_THE_PAGES}")
            if start[4:] in (b"ftypheic", b"ftypheix"):
                raise BadSample(f"HEIC is not supported ({name_of(file)}); save it as JPEG")
            with PIL.Image.open(stream, formats=FORMATS) as picture:
                if picture.width * picture.height > max_pixels:
                    raise too_many_pixels(file, max_pixels)
                yield picture
    except BadSample:
        raise
    except PIL.Image.DecompressionBombError:
        raise too_many_pixels(file, max_pixels) from None
    except PIL.UnidentifiedImageError:
        raise BadSample(f"corrupt image, or not an image ({name_of(file)})") from None
    except (FileNotFoundError, PermissionError) as error:
        raise BadSample(f"cannot open {file!s}: {error.strerror}") from None
    except Exception as error:  # on damaged files, Pillow's decoders raise errors of every type
        raise BadSample(f"corrupt image ({name_of(file)}): {error}") from None


def orientation(picture: PIL.Image.Image) -> int:
    """The EXIF orientation that is left for us to apply, found without decoding."""
    if picture.format == "TIFF":  # Pillow turns these itself, their size too
        return 1
    try:
        if picture.format == "PNG":  # getexif() would decode it
            exif = PIL.Image.Exif()
            exif.load(picture.info.get("exif", b""))
        else:
            exif = picture.getexif()
        return int(exif.get(_ORIENTATION_TAG, 1))
    except Exception:  # viewers show an image with damaged metadata as it is stored
        return 1


def upright_size(picture: PIL.Image.Image) -> tuple[int, int]:
    sideways = orientation(picture) in (5, 6, 7, 8)
    return (picture.height, picture.width) if sideways else picture.size
