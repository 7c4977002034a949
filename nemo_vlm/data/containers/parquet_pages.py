"""The sizes of a Parquet file's pages, which pyarrow does not tell.

A page is unpacked whole, and no header gives the size of a row. Page headers are structs in
Thrift's compact protocol.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow.parquet as pq

_HARMLESS_BYTES = 64e6
_ORDINARY_RATIO = 10  # pages of many ordinary rows are large only with media, which hardly pack

_UNPACKED, _PACKED = 2, 3  # a page header's fields
_KINDS_OF_PAGE, _VALUES = (5, 7, 8), 1  # its struct for each kind, and the count in that
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12


def oversized_page(path: Path, group: pq.RowGroupMetaData, limit: float) -> int:
    """The size of a page of this row group that must not be unpacked, or 0."""
    large = max(limit, _HARMLESS_BYTES)
    if group.total_byte_size <= large:
        return 0
    for column in map(group.column, range(group.num_columns)):
        if column.total_uncompressed_size <= large:
            continue
        for size, packed, values in _pages(path, column):
            if size > large and size > min(limit * values, _ORDINARY_RATIO * packed):
                return size
    return 0


def _pages(path: Path, column: pq.ColumnChunkMetaData) -> Iterator[tuple[int, int, int]]:
    """Each page's size unpacked and packed, and its number of values."""
    start = column.dictionary_page_offset or column.data_page_offset
    with path.open("rb") as stream:
        stream.seek(start)
        while stream.tell() < start + column.total_compressed_size:
            try:
                header = _struct(stream)
                (kind,) = (header[field] for field in _KINDS_OF_PAGE if field in header)
                page = int(header[_UNPACKED]), int(header[_PACKED]), int(kind[_VALUES])
            except (LookupError, TypeError, RecursionError):
                raise ValueError("a page has no header") from None
            yield page
            stream.seek(page[1], 1)


def _struct(stream: BinaryIO) -> dict[int, Any]:
    """Its whole numbers, none of them negative, and its structs."""
    fields: dict[int, Any] = {}
    field = 0
    while byte := stream.read(1)[0]:
        step, kind = divmod(byte, 16)
        field = field + step if step else _varint(stream) // 2
        if kind in _INTEGERS:
            fields[field] = _varint(stream) // 2
        elif kind == _STRUCT:
            fields[field] = _struct(stream)
        elif kind == _BINARY:
            stream.seek(_varint(stream), 1)
        elif kind not in _BOOLEANS:
            raise LookupError(kind)
    return fields


def _varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return number
