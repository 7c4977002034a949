"""Reads which pages of a PDF or a TIFF a record names, such as `1-3,7`."""

import re
from collections.abc import Callable
from typing import NamedTuple

from nemo_vlm.data.conversation import File, SampleError
from nemo_vlm.data.media.images import describe_file

_FRAGMENT = re.compile(r"#pages?=([^#/\\]*)\Z", re.IGNORECASE)
_LONGEST_FRAGMENT = 1000
_NUMBER = r"(\d{1,9})(?:\.0)?"  # pandas writes 2.0 in a column that has empty cells
_RANGE = re.compile(rf"\s*{_NUMBER}\s*(?:[-–]\s*{_NUMBER}\s*)?")


class PageSelection(NamedTuple):
    """Holds the pages that a record names, as text. Only a file that has pages parses it."""

    text: str
    may_be_count: bool = False  # as `"pages": 3` may


def split_fragment(name: str) -> tuple[str, PageSelection | None]:
    """Splits `report.pdf#page=2-4` into the file's name and the pages, if it names any."""
    if match := _FRAGMENT.search(name, max(len(name) - _LONGEST_FRAGMENT, 0)):
        return name[: match.start()], PageSelection(match[1])
    return name, None


def select_pages(
    file: File, selection: PageSelection | None, limit: int, count_pages: Callable[[int], int]
) -> list[int]:
    """Returns the numbers of the pages to read, from 1, or raises `SampleError`.

    Args:
        file: The document, for messages.
        selection: The pages that the record names, or None for all.
        limit: `data.limits.pages`.
        count_pages: Returns the number of pages. It may stop counting at its argument.
    """
    name = describe_file(file)
    ranges = _parse(selection.text) if selection else [range(1, count_pages(limit + 1) + 1)]
    if sum(map(len, ranges)) > limit:
        raise SampleError(
            f"more than {limit} pages of one file ({name}); name fewer, as in "
            "file.pdf#page=1-3, or raise data.limits.pages"
        )
    numbers = [number for pages in ranges for number in pages]
    if selection:
        count = count_pages(max(numbers) + 1)
        if max(numbers) > count:
            raise SampleError(f"no page {max(numbers)} in a file of {count} page(s) ({name})")
        if selection.may_be_count and numbers == [count] != [1] and "-" not in selection.text:
            raise SampleError(
                f"pages may be the number of pages or the last page ({name}); for the page, call "
                "the key page, and to read all pages set data.ignore=[pages]"
            )
    return numbers


def _parse(text: str) -> list[range]:
    """Parses numbers and ranges, which may be written as a JSON or Python list."""
    ranges = []
    for item in re.split("[,;]", re.sub(r"""[\[\]"']""", "", text)):
        match = _RANGE.fullmatch(item)
        pages = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not pages or not pages.start:
            raise SampleError(f"pages count from 1, and are written as in 1-3,7, not {text!r:.60}")
        ranges.append(pages)
    return ranges
