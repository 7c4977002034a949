"""Opens images and reads their orientation, the same way for headers as for decoding."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import PIL.Image
import PIL.ImageOps
import PIL.PngImagePlugin

from nemo_vlm.data.conversation import File, SampleError

if TYPE_CHECKING:
    from nemo_vlm.data.media.tiffs import DeepTiff

# Pillow reads many more formats, and runs other programs for some of them.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
DEFAULT_MAX_PIXELS = 2048**2  # the most that a model is assumed to see, without data.max_pixels
_PDF_HEADER_BYTES = 1024  # viewers accept junk before "%PDF-", up to here
_ORIENTATION_TAG, _BITS_TAG, _SAMPLE_FORMAT_TAG = 274, 258, 339
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Photoshop stores a file's edit history in PNG text chunks, far beyond Pillow's default limit.
PIL.PngImagePlugin.MAX_TEXT_CHUNK = PIL.PngImagePlugin.MAX_TEXT_MEMORY = 256 * 10**6

# Pillow warns of damaged metadata that we do not use, and of sizes that we limit ourselves.
warnings.filterwarnings("ignore", module=r"PIL\.")


class PdfFileError(SampleError):
    """Signals that a file which was opened as an image is a PDF."""


def describe_file(file: File) -> str:
    """Returns how an error message refers to a media file."""
    return str(file) if isinstance(file, Path) else "embedded in the record"


def file_changed_error(file: File) -> SampleError:
    return SampleError(f"the file changed after its header was read ({describe_file(file)})")


def too_many_pixels_error(file: File, max_pixels: float) -> SampleError:
    return SampleError(
        f"an image or video frame of more than {max_pixels / 1e6:g} megapixels "
        f"({describe_file(file)}); shrink it, or raise data.limits.image_megapixels"
    )


def open_stream(file: File) -> BinaryIO:
    return file.open("rb") if isinstance(file, Path) else io.BytesIO(file)


@contextmanager
def open_picture(
    file: File, max_pixels: float, page: int | None = None
) -> Iterator["PIL.Image.Image | DeepTiff"]:
    """Opens an image without decoding it. Any error in the block becomes a `SampleError`.

    Args:
        file: The image. A PDF raises `PdfFileError`.
        max_pixels: A larger image raises `SampleError`.
        page: The page of a TIFF, from 1.
    """
    # Pillow's limit is lower than ours. Decoding passes no limit, as the header was checked before.
    if (PIL.Image.MAX_IMAGE_PIXELS or math.inf) < max_pixels < math.inf:
        PIL.Image.MAX_IMAGE_PIXELS = math.ceil(max_pixels)
    with image_errors(file), open_stream(file) as stream:
        start = stream.read(_PDF_HEADER_BYTES)
        if not start:
            raise SampleError(f"empty image file ({describe_file(file)})")
        try:
            picture = _open_page(stream, page) if page and page > 1 else _open(stream, start)
            pixels = picture.width * picture.height
            if (pixels if isinstance(picture, PIL.Image.Image) else picture.pixels) > max_pixels:
                raise too_many_pixels_error(file, max_pixels)
            yield picture
        except PIL.Image.DecompressionBombError:
            raise too_many_pixels_error(file, max_pixels) from None
        except PIL.UnidentifiedImageError:
            if b"%PDF-" in start:
                raise PdfFileError(f"a PDF is not an image ({describe_file(file)})") from None
            cause = f"corrupt image, or not an image of a supported type ({describe_file(file)})"
            raise SampleError(f"{cause}; if a viewer shows it, save it as PNG") from None


@contextmanager
def image_errors(file: File) -> Iterator[None]:
    """Turns any error from reading an image file into a `SampleError`."""
    try:
        yield
    except SampleError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise SampleError(f"cannot open {file!s}: {error.strerror}") from None
    except Exception as error:  # on damaged files, Pillow's decoders raise errors of every type
        raise SampleError(f"corrupt image ({describe_file(file)}): {error}") from None


def _open(stream: BinaryIO, start: bytes) -> "PIL.Image.Image | DeepTiff":
    """Opens an image with Pillow, importing the HEIF and TIFF libraries only when needed."""
    try:
        picture = PIL.Image.open(stream, formats=FORMATS)
        if picture.format != "TIFF" or _has_eight_bits(picture):
            return picture
    except PIL.UnidentifiedImageError:
        if start[4:8] == b"ftyp":
            import pillow_heif

            pillow_heif.register_heif_opener(decode_threads=1)  # the workers run in parallel
            return PIL.Image.open(stream, formats=["HEIF"])
        if not start.startswith(_TIFF_MAGIC):
            raise
    from nemo_vlm.data.media.tiffs import DeepTiff

    return DeepTiff(stream)


def _open_page(stream: BinaryIO, page: int) -> "PIL.Image.Image | DeepTiff":
    """Opens a later page of a TIFF, which may differ from the first in size and in bit depth."""
    from nemo_vlm.data.media.tiffs import DeepTiff, page_indexes

    index = page_indexes(stream, page)[page - 1]
    with suppress(PIL.UnidentifiedImageError, SyntaxError):  # Pillow has no mode for its pixels
        picture = PIL.Image.open(stream, formats=["TIFF"])
        picture.seek(index)
        if _has_eight_bits(picture):
            return picture
    return DeepTiff(stream, index)


def _has_eight_bits(tiff: Any) -> bool:
    """Returns whether a TIFF's samples are unsigned integers of at most 8 bits."""
    tags = tiff.tag_v2
    return max(tags.get(_BITS_TAG, [1])) <= 8 and max(tags.get(_SAMPLE_FORMAT_TAG, [1])) == 1


def orientation(picture: "PIL.Image.Image | DeepTiff") -> int:
    """Returns the EXIF orientation, 1 to 8, that Pillow does not apply itself."""
    if not isinstance(picture, PIL.Image.Image):
        return picture.orientation
    if picture.format == "TIFF":  # Pillow rotates these itself, and reports the rotated size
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


def upright_size(picture: "PIL.Image.Image | DeepTiff") -> tuple[int, int]:
    """Returns the (width, height) that the image has once its orientation is applied."""
    sideways = orientation(picture) in (5, 6, 7, 8)
    return (picture.height, picture.width) if sideways else picture.size


def image_bytes(image: PIL.Image.Image) -> bytes:
    """Encodes a PIL image as the bytes of a lossless file, with its EXIF orientation applied."""
    contents = io.BytesIO()
    file_type = "TIFF" if image.mode in ("CMYK", "F") else "PNG"
    PIL.ImageOps.exif_transpose(image).save(contents, file_type)
    return contents.getvalue()
