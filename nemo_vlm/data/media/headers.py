"""Reads the sizes of images and pages and the times of a video's frames, without decoding them."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import PIL.Image

from nemo_vlm.config.run import DataLimits
from nemo_vlm.data.conversation import File, Image, Pages, SampleError, Video
from nemo_vlm.data.media.images import (
    PdfFileError,
    describe_file,
    image_errors,
    open_picture,
    open_stream,
    upright_size,
)
from nemo_vlm.data.media.pages import PageSelection, select_pages
from nemo_vlm.data.media.pdfs import read_pdf_pages


def read_pages(
    file: File,
    limits: DataLimits,
    selection: PageSelection | None = None,
    max_pixels: int | None = None,
) -> Pages:
    """Reads the header of an image, or of a document's pages, or raises `SampleError`.

    Args:
        file: An image, a TIFF of several pages, or a PDF.
        limits: `data.limits`.
        selection: The pages of a document to read, or None for all. An image ignores it.
        max_pixels: `data.max_pixels`, which sets the size of a PDF's pages.
    """
    try:
        first, may_have_pages = _read_header(file, limits)
    except PdfFileError:
        return read_pdf_pages(file, selection, limits.pages, max_pixels)
    if not may_have_pages or _count_tiff_pages(file, 2) == 1:
        return (first,)
    numbers = select_pages(file, selection, limits.pages, partial(_count_tiff_pages, file))
    return tuple(_read_header(file, limits, number)[0] for number in numbers)


def read_image_header(file: File, limits: DataLimits) -> Image:
    """Reads an image's header. Raises `SampleError` if it is unsupported or over `limits`."""
    return only_image(read_pages(file, limits))


def only_image(pages: Pages) -> Image:
    """Returns the image of a file that must be a plain image, or raises `SampleError`."""
    if pages[0].page:
        raise SampleError(f"expected an image, not a document ({describe_file(pages[0].file)})")
    return pages[0]


def _read_header(file: File, limits: DataLimits, page: int | None = None) -> tuple[Image, bool]:
    """Returns an image or a TIFF's page, and whether the file may have several pages."""
    with open_picture(file, limits.image_megapixels * 1e6, page) as picture:
        if not isinstance(picture, PIL.Image.Image) and (content := picture.unsupported_content):
            raise SampleError(
                f"a TIFF of {content} ({describe_file(file)}); save it as grey or RGB"
            )
        may_have_pages = picture.format == "TIFF" and getattr(picture, "is_animated", True)
        return Image(file, *upright_size(picture), page=page), may_have_pages


def _count_tiff_pages(file: File, at_most: int) -> int:
    from nemo_vlm.data.media.tiffs import page_indexes

    with image_errors(file), open_stream(file) as stream:
        return len(page_indexes(stream, at_most))


def read_video_header(file: File | Sequence[File], limits: DataLimits, fps: float) -> Video:
    """Reads the size and timing of a video file, or of a list of frames shown at `fps`."""
    if isinstance(file, list | tuple):
        return video_from_frames([read_image_header(frame, limits) for frame in file], fps)
    from nemo_vlm.data.media.videos import cached_timeline  # FFmpeg loads only if there is video

    assert isinstance(file, File)
    timeline = cached_timeline(file, limits.image_megapixels * 1e6)
    return Video(file, timeline.width, timeline.height, timeline.times, timeline.duration)


def video_from_frames(
    frames: Sequence[Image], fps: float, timestamps: Sequence[float] | None = None
) -> Video:
    """Builds a video from images. Every frame is later resized to the size of the first.

    Args:
        frames: The images, in order.
        fps: The frame rate, used if there are no timestamps.
        timestamps: The time of each frame in seconds, in increasing order.
    """
    if not frames:
        raise SampleError("a video has an empty list of frames")
    if timestamps is None:
        times = tuple(index / fps for index in range(len(frames)))
    elif len(timestamps) != len(frames):
        raise SampleError(f"{len(timestamps)} timestamps for {len(frames)} frames")
    elif any(later <= earlier for earlier, later in pairwise(timestamps)):
        raise SampleError("the frames' timestamps do not increase")
    else:
        times = tuple(time - timestamps[0] for time in timestamps)
    last_duration = times[-1] / (len(times) - 1) if timestamps and len(times) > 1 else 1 / fps
    files = tuple(frame.file for frame in frames)
    return Video(files, frames[0].width, frames[0].height, times, times[-1] + last_duration)
