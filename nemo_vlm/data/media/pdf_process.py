"""Runs PDFium, as a program that `pdfs.py` starts and sends requests to.

A PDF of a few kilobytes can take any amount of time and memory to draw, and PDFium can be neither
interrupted nor shared between threads. So it gets its own process, which ends at a limit. The
program imports nothing of nemo-vlm, to start quickly.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import pypdfium2 as pdfium
from pypdfium2 import raw

_CHECK_SECONDS = 0.01
_ENCRYPTED = (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)


class UnreadableError(Exception):
    """Signals a PDF that cannot be shown. The message is the cause."""


def count(document: pdfium.PdfDocument) -> int:
    """Returns the number of pages."""
    return len(document)


def sizes(document: pdfium.PdfDocument, numbers: list[int]) -> list[tuple[float, float]]:
    """Returns the upright size of each of these pages in points, without reading its contents."""
    return [document.get_page_size(number - 1) for number in numbers]


def render(
    document: pdfium.PdfDocument, number: int, width: int, height: int
) -> tuple[tuple[float, float], bytes]:
    """Returns a page's size in points, and its RGB pixels with annotations and form fields."""
    document.init_forms()
    page = document[number - 1]
    bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    # `page.render` takes a scale and rounds up, so it cannot be given an exact size.
    arguments = (bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER)
    raw.FPDF_RenderPageBitmap(*arguments)
    if document.formenv:
        raw.FPDF_SetFormFieldHighlightAlpha(document.formenv, 0)
        raw.FPDF_FFLDraw(document.formenv, *arguments)
    pixels = bytes(bitmap.buffer)
    if not pixels.lstrip(b"\xff"):  # PDFium silently leaves out a scan that it cannot decode
        for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
            image.get_bitmap()
    return document.get_page_size(number - 1), pixels


_TASKS: dict[str, Any] = {task.__name__: task for task in (count, sizes, render)}


def _run(task: str, file: Path | bytes, arguments: tuple[Any, ...]) -> Any:
    """Opens a PDF and runs a task on it, or raises `UnreadableError`."""
    try:
        with pdfium.PdfDocument(file) as document:
            if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise UnreadableError("a dynamic XFA form, which must be printed to a PDF first")
            return _TASKS[task](document, *arguments)
    except pdfium.PdfiumError as error:
        if error.err_code in _ENCRYPTED:
            raise UnreadableError("an encrypted PDF, which needs a password") from None
        raise UnreadableError(f"corrupt PDF: {str(error).rstrip('.')}") from None
    except OSError:
        raise UnreadableError("cannot open the PDF") from None


def serve(connection: Connection, max_seconds: float, max_bytes: float) -> None:
    """Answers each request with (result, cause of failure), and returns after passing a limit."""
    thread, process = ThreadPoolExecutor(1), psutil.Process()
    while True:
        future = thread.submit(_run, *connection.recv())
        deadline = time.process_time() + max_seconds  # CPU time, so a busy machine changes nothing
        while wait([future], _CHECK_SECONDS).not_done:
            if time.process_time() > deadline or process.memory_info().rss > max_bytes:
                limits = f"{max_seconds:g} s or {max_bytes / 1e9:g} GB"
                connection.send((None, f"a PDF that takes more than {limits} to read"))
                return
        try:
            connection.send((future.result(), None))
        except UnreadableError as error:
            connection.send((None, str(error)))


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])), *map(float, sys.argv[2:]))
    finally:  # also when the parent has gone. A normal exit would wait for PDFium's thread
        os._exit(0)
