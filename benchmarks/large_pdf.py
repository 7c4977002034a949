"""Measures the time and the memory that long, huge and endless PDFs take to be read or rejected.

    python -m benchmarks.large_pdf

Each case runs in a new process. The memory is the peak of that process plus the peak of PDFium's.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil

from nemo_vlm.config.run import DataLimits
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.data.media.headers import read_pages
from nemo_vlm.data.media.pages import PageSelection
from tests.support.pdfs import endless, pdf, scan

MAX_PIXELS = 1_003_520  # Qwen2.5-VL's default
FONT = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
TEXT = (
    "BT /F 10 Tf 50 800 Td 12 TL " + f"({'Invoice 2024-017, total 1,234.50. ' * 3})' " * 60 + "ET"
)


def grey_scan(side: int) -> bytes:
    """Returns an image object of `side` by `side` pixels, without holding them all in memory."""
    packer, row = zlib.compressobj(1), b"\x80" * side
    data = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = b"/Subtype/Image/Width %d/Height %d/ColorSpace/DeviceGray/BitsPerComponent 8"
    entries = header % (side, side) + b"/Filter/FlateDecode/Length %d" % len(data)
    return b"<<%b>>stream\n%b\nendstream" % (entries, data)


def cases() -> Iterator[tuple[str, bytes, int, str | None]]:
    """Yields each case's name, PDF, `data.limits.pages` and pages."""
    long = pdf([TEXT] * 500, page=FONT)
    yield "500 pages of text", long, 100, None
    yield "The same, pages 499 and 500", long, 100, "499-500"
    yield "The same, with data.limits.pages=500", long, 500, None
    huge = pdf([f"1000 0 0 1000 0 0 cm {TEXT}"], (595_000, 842_000), page=FONT)
    yield "A page of 210 by 297 metres", huge, 100, None
    yield "A scan of 900 megapixels", scan(grey_scan(30_000)), 100, None
    yield "3 KB that draw a trillion rectangles", endless(), 100, None


def measure(name: str, file: Path, limit: int, pages: str | None) -> None:
    """Reads and renders the pages, and prints a row of the table."""
    peaks: dict[int, int] = {}

    def watch() -> None:
        """Records the kernel's high-water mark of each process's memory."""
        for process in [psutil.Process(), *psutil.Process().children()]:
            with suppress(OSError, IndexError):  # it has just ended
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks[process.pid] = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    def keep_watching() -> None:
        while True:
            time.sleep(0.01)
            watch()

    Thread(target=keep_watching, daemon=True).start()
    limits = DataLimits(image_megapixels=250, record_mb=256, nesting=64, pages=limit)
    began = time.perf_counter()
    try:
        selection = PageSelection(pages) if pages else None
        greys = [
            read_image(p).getextrema()[0][0]
            for p in read_pages(file, limits, selection, MAX_PIXELS)
        ]
        assert max(greys) < 255, "a page is blank"
        outcome = f"{len(greys)} page(s) rendered"
    except SampleError as cause:
        outcome = f"Rejected: {str(cause).partition(' (')[0]}"
    seconds = time.perf_counter() - began
    watch()
    print(f"| {name} | {outcome} | {seconds:.2f} s | {sum(peaks.values()) / 1e6:,.0f} MB |")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| PDF | Outcome | Time | Memory |\n|---|---|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "large.pdf")
        for name, contents, *settings in cases():
            file.write_bytes(contents)
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(name, file, *settings)
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main()
