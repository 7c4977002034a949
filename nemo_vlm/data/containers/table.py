"""CSV and TSV. Every cell is text, so 007 stays 007."""

import csv
import io
import re
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nemo_vlm.config.run import DataConfig, DataLimits
from nemo_vlm.data.containers import text
from nemo_vlm.data.containers.base import (
    BadFile,
    ByteFile,
    Container,
    Entry,
    Layout,
    Located,
    Spool,
    check_size,
)
from nemo_vlm.data.conversation import BadSample
from nemo_vlm.data.formats.rows import columns_fault, known_columns
from nemo_vlm.data.formats.values import plain_name

_DELIMITERS = ",\t;|"
_LINES_ABOVE_HEADER = 50

csv.field_size_limit(2**31 - 1)  # data.limits.record_mb is the limit


class Table(Container):
    def __init__(self, layout: Layout, limits: DataLimits) -> None:
        super().__init__(layout, limits)
        self.file = ByteFile(layout.paths[0])
        self.names: list[str] = layout.details["names"]
        self.delimiter: str = layout.details["delimiter"]
        self.padded: bool = layout.details["padded"]  # the header has spaces after its delimiters

    @staticmethod
    def locate(path: Path, data: DataConfig, spool: Spool) -> Located:
        path, notes = text.as_utf8(path, data.encoding, True, spool)
        header_line, details = _find_header(text.head(path, 1 << 20), data)
        table = Table(Layout("table", [str(path)], details), data.limits)
        spans = array("q", (n for span in table._rows(path, header_line) for n in span))
        return Located(table.layout, np.array(spans, np.int64).reshape(-1, 3), notes=notes)

    def read(self, start: int, size: int) -> Entry:
        check_size(size, self.limits)
        raw = self.file.read(start, size).rstrip(b"\r\n\x1a").replace(b"\r\n", b"\n")
        line = text.decode(raw)
        try:
            cells = next(self._parse(iter([line])), [])
        except csv.Error as error:
            if self.delimiter != "\t":
                raise BadSample(f"a quote is stray or not closed ({error})") from None
            cells = line.split("\t")  # TSV is often written with no quoting at all
        if any(cell.strip() for cell in cells[len(self.names) :]):
            raise BadSample(
                f"{len(cells)} cells under a header of {len(self.names)}; "
                f"put quotes around text that holds {self.delimiter!r}"
            )
        cells += [""] * (len(self.names) - len(cells))
        values = [cell.strip() for cell in cells] if self.padded else cells
        return Entry(dict(zip(self.names, values, strict=False)), zlib.crc32(raw))

    def _parse(self, lines: Iterator[str]) -> Iterator[list[str]]:
        if self.padded:
            closing = re.compile(f'" +(?={re.escape(self.delimiter)}|\\s*$)')
            lines = (closing.sub('"', line) for line in lines)
        return csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.padded, strict=True
        )

    def _rows(self, path: Path, header_line: int) -> Iterator[tuple[int, int, int]]:
        """A row may span lines. One that cannot be parsed is taken to be its first line alone."""
        spans = text.line_spans(path)
        first = after = header_line

        def lines() -> Iterator[str]:
            nonlocal after
            while after < len(spans):
                start, size, _ = spans[after].tolist()
                check_size(start + size - int(spans[first, 0]), self.limits)
                after += 1
                yield self.file.read(start, size).decode(errors="replace").strip("\ufeff\x1a")

        while first < len(spans):
            try:
                cells = next(self._parse(lines()))
                words = [plain_name(cell) for cell in cells]
                is_row = any(words) and words != self.names  # joined files repeat the header
            except (csv.Error, BadSample):
                after, is_row = first + 1, True
            if is_row:
                start = int(spans[first, 0])
                yield start, int(spans[after - 1, :2].sum()) - start, first + 1
            first = after


def _find_header(start: bytes, data: DataConfig) -> tuple[int, dict[str, Any]]:
    """The line and the delimiter that give the most columns that we know. A title may be above."""
    known = known_columns(data.columns)
    lines = io.StringIO(start.decode(errors="replace").lstrip("\ufeff")).readlines()
    candidates: list[tuple[tuple, int, dict[str, Any]]] = []
    for number, line in enumerate(lines[:_LINES_ABOVE_HEADER], start=1):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = [plain_name(cell) for cell in cells]
            matches = len(known.intersection(names))
            rank = (not columns_fault(names, data), matches > 0, sum(map(bool, names)) > 1)
            padded = f"{delimiter} " in line and all(
                cell.startswith(" ") for cell in line.split(delimiter)[1:]
            )
            details: dict[str, Any] = {"names": names, "delimiter": delimiter, "padded": padded}
            candidates.append(((*rank, -number, matches, len(names)), number, details))
    if not candidates:
        raise BadFile("it has no header row")
    _, number, details = max(candidates, key=lambda candidate: candidate[0])
    names = list(details["names"])
    if fault := columns_fault(names, data):
        raise BadFile(f"its header has {fault}" if fault.startswith("no ") else fault)
    if twice := sorted(name for name in known if names.count(name) > 1):
        raise BadFile(f"its header has two columns named {twice[0]!r}; rename one")
    return number, details
