"""Builds the index of a data file: where each usable sample is, its length and its cost."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import DataConfig
from nemo_vlm.data import readers
from nemo_vlm.data.cache import Cache
from nemo_vlm.data.conversation import Conversation, File, SampleError
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.index_cache import LINK, ROW, FileIndex, IndexCache, MediaStamps
from nemo_vlm.data.notices import Notices
from nemo_vlm.data.parallel_map import parallel_map, split_work
from nemo_vlm.data.readers.base import DataFileError, FileFormat, RecordOffsets
from nemo_vlm.data.record_files import RecordFiles


@dataclass
class _PartialIndex:
    """The index of a range of one file's records. The fields are as in `FileIndex`."""

    rows: NDArray[np.void]
    links: NDArray[np.void]
    bad_records: list[tuple[int, str]]
    stamps: dict[str, int]
    notices: Notices


def index_files(
    paths: Sequence[Path],
    data: DataConfig,
    encoder: SampleEncoder,
    cache: Cache,
    *,
    quiet: bool,
    refresh: bool = False,
    windows: Sequence[range | None] = (),
) -> list[FileIndex]:
    """Returns the index of each file, from the cache if it is up to date.

    Args:
        paths: The data files.
        data: The data config. Reading stops after `data.max_samples` records, so the result may be
            shorter than `paths`.
        encoder: Measures each sample, and rejects those that the model cannot train on.
        cache: Where indexes and decompressed copies are kept.
        quiet: Whether to hide the progress bars.
        refresh: Whether to ignore cached indexes.
        windows: For each file, the range of records to read, or None for all of them.
    """
    if data.max_samples is None and not any(windows):
        return _load_or_build(paths, data, encoder, cache, quiet, refresh, None)
    indexes: list[FileIndex] = []
    remaining = data.max_samples or sys.maxsize
    for path, window in zip_longest(paths, windows):
        if remaining > 0:
            window = (window or range(sys.maxsize))[:remaining] if data.max_samples else window
            (index,) = _load_or_build([path], data, encoder, cache, quiet, refresh, window)
            indexes.append(replace(index, first=window.start) if window else index)
            remaining -= index.records
    return indexes


def count_records(path: Path, data: DataConfig, cache: Cache) -> int:
    """Counts a file's records, good or bad, without parsing them."""
    try:
        return readers.count(path, data, IndexCache(path, data, "", cache).spool)
    except DataFileError as error:
        raise UserError(f"Cannot read {path}: {error}.") from None


def _load_or_build(
    paths: Sequence[Path],
    data: DataConfig,
    encoder: SampleEncoder,
    cache: Cache,
    quiet: bool,
    refresh: bool,
    window: range | None,
) -> list[FileIndex]:
    """Loads the cached indexes, and builds and caches the missing ones in parallel."""
    caches = {path: IndexCache(path, data, encoder.identity, cache, window) for path in paths}
    indexes = {} if refresh else {path: index for path in caches if (index := caches[path].load())}
    uncached = [path for path in caches if path not in indexes]

    def locate(path: Path) -> RecordOffsets | DataFileError:
        """Finds the offsets of a file's records. An error is returned, not raised."""
        try:
            return readers.locate(path, data, caches[path].spool)
        except DataFileError as error:
            return error

    sizes = [path.stat().st_size for path in uncached]
    located = {}
    results = parallel_map(locate, uncached, sizes, None if quiet else "Finding records", "bytes")
    for path, offsets in zip(uncached, results, strict=True):
        if isinstance(offsets, DataFileError):
            indexes[path] = FileIndex.unreadable(path, str(offsets))
        else:
            located[path] = offsets

    files = RecordFiles(data)
    selection = slice(window.start, window.stop) if window else slice(None)
    tasks = [
        (path, part)
        for path, offsets in located.items()
        for part in split_work(offsets.spans[selection])
    ]
    parts = parallel_map(
        lambda task: _index_records(files, encoder, task[0], located[task[0]].file_format, task[1]),
        tasks,
        [len(part) for _, part in tasks],
        None if quiet else "Reading records",
    )
    for path, pairs in groupby(zip(tasks, parts, strict=True), key=lambda pair: pair[0][0]):
        indexes[path] = _merge_parts(path, located[path], (part for _, part in pairs))
        caches[path].save(indexes[path])
    cache.warn_if_temp_folder_used()
    return [indexes[path] for path in paths]


def _index_records(
    files: RecordFiles,
    encoder: SampleEncoder,
    path: Path,
    file_format: FileFormat,
    spans: NDArray[np.int64],
) -> _PartialIndex:
    """Reads and measures the records at `spans`, whose rows are (start, size, line)."""
    rows: list[tuple] = []
    links, bad_records = [], []
    stamps: dict[str, int] = {}
    files.media.stamps = stamps
    notices, name = Notices(), str(path)

    @contextmanager
    def recording_errors(line: int, end: int = 0) -> Iterator[None]:
        """Records a `SampleError` from the block as a bad record, and carries on."""
        try:
            yield
        except SampleError as error:
            rejected = f"rejected answer {end + (files.data.holds == 'pairs')}"
            sample_name = rejected if files.data.holds_preferences else f"up to turn {end}"
            bad_records.append((line, f"{sample_name}: {error}" if end else str(error)))
        except MemoryError:  # not a bad sample, because another rank may have enough memory
            raise UserError(
                f"{path}:{line}: the record does not fit in memory. "
                "Lower data.limits.record_mb to leave it out."
            ) from None

    def add(sample: Conversation, start: int, size: int, line: int, end: int, crc: int) -> None:
        """Adds one sample to the index, or raises `SampleError`."""
        measure, all_media = encoder.measure(sample), sample.media
        warnings, reasoning = list(encoder.warnings(sample)), encoder.reasoning_spans(sample)
        for warning in (*warnings, *(span.warning for span in reasoning)):
            if warning in encoder.fatal_warnings:
                raise SampleError(warning)
        notices.add(name, line, sample.unread, warnings, reasoning, is_text_only=not all_media)
        if files.data.holds == "prompts":
            notices.add_columns(sample)
        for files_of_media, _ in groupby(media.file for media in all_media):  # pages share a file
            for file in files_of_media if isinstance(files_of_media, tuple) else (files_of_media,):
                links.append((line, end, _media_key(file)))
        draw = _hash64(sample.split_key) / 2**64 % 1
        rows.append((start, size, line, end, crc, draw, *measure))

    for start, size, line in spans.tolist():
        with recording_errors(line):
            conversation, checksum = files.read(path, file_format, start, size)
            for end in encoder.samples_of(conversation):
                with recording_errors(line, end):
                    add(conversation.sample(end), start, size, line, end, checksum)
    return _PartialIndex(np.array(rows, ROW), np.array(links, LINK), bad_records, stamps, notices)


def _media_key(file: File) -> int:
    """Returns the id of an image or video: a hash of its path, or of its embedded bytes."""
    return _hash64(file) if isinstance(file, bytes) else _path_key(file)


@lru_cache(maxsize=4096)
def _path_key(path: Path) -> int:
    """Returns a 64-bit hash of the normalized path."""
    return _hash64(os.fsencode(os.path.normpath(path)))


def _hash64(contents: bytes) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], signed=True)


def _merge_parts(path: Path, offsets: RecordOffsets, parts: Iterable[_PartialIndex]) -> FileIndex:
    """Concatenates the partial indexes of one file, in order."""
    rows, links, bad_records, stamps, notices = [], [], [], {}, []
    causes: dict[str, str] = {}  # interns repeated causes, to save memory
    for part in parts:
        rows.append(part.rows)
        links.append(part.links)
        bad_records += [(line, causes.setdefault(cause, cause)) for line, cause in part.bad_records]
        stamps.update(part.stamps)
        notices.append(part.notices)
    return FileIndex(
        path=path,
        file_format=offsets.file_format,
        rows=np.concatenate(rows),
        links=np.concatenate(links),
        bad_records=bad_records,
        notes=offsets.notes,
        media=MediaStamps.of(stamps),
        notices=Notices.merge(notices),
    )
