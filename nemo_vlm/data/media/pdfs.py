"""Reads the sizes of a PDF's pages and renders them, within a limit on time and memory."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import PIL.Image

from nemo_vlm.data.conversation import File, Image, Pages, SampleError
from nemo_vlm.data.media.images import DEFAULT_MAX_PIXELS, describe_file, file_changed_error
from nemo_vlm.data.media.pages import PageSelection, select_pages

MAX_SECONDS, MAX_BYTES = 20, 10**9  # of CPU time and memory, to open a file and render one page
_MAX_PIXELS_PER_POINT = 300 / 72  # more than 300 dpi would cost tokens and show nothing new


def read_pdf_pages(
    file: File, selection: PageSelection | None, limit: int, max_pixels: int | None
) -> Pages:
    """Returns a PDF's pages, without rendering them, or raises `SampleError`.

    Args:
        file: The PDF.
        selection: The pages to read, or None for all.
        limit: `data.limits.pages`.
        max_pixels: `data.max_pixels`, which each page's size fills.
    """
    numbers = select_pages(file, selection, limit, lambda _: _call("count", file))
    return tuple(
        Image(file, *_pixel_size(size, max_pixels or DEFAULT_MAX_PIXELS), page=number, points=size)
        for number, size in zip(numbers, _call("sizes", file, numbers), strict=True)
    )


def render_page(page: Image) -> PIL.Image.Image:
    """Renders a PDF's page to RGB at `page.width` by `page.height`, or raises `SampleError`."""
    points, pixels = _call("render", page.file, page.page, page.width, page.height)
    if points != page.points:
        raise file_changed_error(page.file)
    return PIL.Image.frombytes("RGB", (page.width, page.height), pixels)


def resized_page(page: Image, max_pixels: int) -> Image:
    """Returns a PDF's page at the largest size within `max_pixels` and 300 dpi."""
    assert page.points
    width, height = _pixel_size(page.points, max_pixels)
    return replace(page, width=width, height=height)


def _pixel_size(points: tuple[float, float], max_pixels: int) -> tuple[int, int]:
    """Returns the largest size within `max_pixels` for a page of this size in points."""
    width, height = points
    if not (0 < width < math.inf and 0 < height < math.inf):
        raise SampleError(f"corrupt PDF: a page of {width:g} by {height:g} points")
    scale = min(math.sqrt(max_pixels / (width * height)), _MAX_PIXELS_PER_POINT)
    across, down = (min(max(int(side * scale + 1e-3), 1), max_pixels) for side in (width, height))
    return across, down


class _PdfProcess:
    """Runs `pdf_process.py` for as long as this object lives."""

    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        program = Path(__file__).with_name("pdf_process.py")
        arguments = map(str, (program, theirs.fileno(), MAX_SECONDS, MAX_BYTES))
        # Terminals and schedulers signal every process of a job. This one inherits a full mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.stop = weakref.finalize(self, _stop, process, os.getpid())


def _stop(process: subprocess.Popen, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it that is exiting
        process.kill()
        process.wait()


# By the id of the process that started them, so that a forked worker never uses its parent's.
_idle: dict[int, list[_PdfProcess]] = defaultdict(list)


def _call(task: str, file: File, *arguments: Any) -> Any:
    """Runs a function of `pdf_process.py` on a PDF, and returns its result.

    A process is used again only after a success. So an interrupted call cannot leave a reply for
    the next one, and each thread has its own process.
    """
    idle = _idle[os.getpid()]
    for is_retry in False, True:  # something else may have killed the first process
        try:
            process = _PdfProcess() if is_retry else idle.pop()
        except IndexError:
            process = _PdfProcess()
        with suppress(EOFError, OSError):
            # The process may have been started in another working directory.
            process.connection.send(
                (task, file if isinstance(file, bytes) else file.absolute(), arguments)
            )
            result, cause = process.connection.recv()
            if cause is None:
                idle.append(process)
                return result
            process.stop()
            raise SampleError(f"{cause} ({describe_file(file)})")
    raise SampleError(f"a PDF that makes PDFium crash ({describe_file(file)})")
