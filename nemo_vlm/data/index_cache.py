"""Defines the index of a data file, and caches it between runs."""

import hashlib
import json
import os
import time
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from nemo_vlm import __version__
from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.cache import Cache
from nemo_vlm.data.formats.user_format import format_fingerprint
from nemo_vlm.data.media.files import ABSENT, stamp
from nemo_vlm.data.notices import Notices
from nemo_vlm.data.readers.base import FileFormat
from nemo_vlm.data.record_files import format_output_changed, media_root

# One usable sample. The last four fields are those of the encoder's `Measure`.
ROW = np.dtype(
    [
        ("start", "i8"),  # `start` and `size` locate the record for the file's reader
        ("size", "i8"),
        ("line", "u4"),
        ("end", "u4"),  # which of the record's samples: the argument of `Conversation.sample`
        ("checksum", "u4"),
        ("draw", "f8"),  # from 0 to 1; a data.val_fraction above this holds the sample out
        ("tokens", "i4"),
        ("patches", "i4"),
        ("cost", "f8"),
        ("media_cost", "f8"),
    ]
)
# Says that the sample with this `line` and `end` uses the image or video with the id `media`.
LINK = np.dtype([("line", "u4"), ("end", "u4"), ("media", "i8")])

_INDEX_VERSION = 11  # increase it when a code change alters the index of an unchanged file
_MEDIA_CHECKED = 50_000  # about how many media files of an index are checked at each start


@dataclass(frozen=True)
class MediaStamps:
    """The media files that an index depends on, each with a stamp that changes if it is edited."""

    names: NDArray[np.uint8]  # the paths, each followed by a zero byte
    stamps: NDArray[np.int64]

    @classmethod
    def of(cls, stamps: dict[str, int]) -> Self:
        """Packs a dict from path to stamp into arrays."""
        names = os.fsencode("\0".join([*stamps, ""]))
        return cls(np.frombuffer(names, np.uint8), np.fromiter(stamps.values(), np.int64))

    def changed(self) -> bool:
        """Returns whether a media file has appeared, changed or gone since it was indexed.

        With very many files, only those that were missing and a subset of the others are checked.
        The subset rotates daily and is not random, because all ranks must get the same result.
        """
        num_subsets = len(self.stamps) // _MEDIA_CHECKED + 1
        to_check = self.stamps == ABSENT
        to_check[int(time.time() // 86400) % num_subsets :: num_subsets] = True
        edges = np.concatenate([[-1], np.flatnonzero(self.names == 0)])
        return any(
            stamp(self.names[edges[number] + 1 : edges[number + 1]].tobytes())
            != self.stamps[number]
            for number in np.flatnonzero(to_check)
        )


@dataclass(frozen=True)
class FileIndex:
    """The usable samples and the bad records of one data file, or of a slice of it."""

    path: Path
    file_format: FileFormat
    rows: NDArray[np.void]  # ROW: the usable samples, in file order
    links: NDArray[np.void]  # LINK, in the order in which the media appear
    bad_records: list[tuple[int, str]]  # the line and the cause of each
    notes: list[str]  # the reader's warnings about the whole file
    media: MediaStamps
    read_error: str | None = None  # why the whole file cannot be read
    notices: Notices = field(default_factory=Notices)
    first: int = 0  # the number of the first record, if this is a slice of the file

    @property
    def key(self) -> tuple[Path, int]:
        """Returns a key that is equal for a file listed twice, but not for two slices of a file."""
        return self.path, self.first

    @property
    def records(self) -> int:
        """Returns the number of records, good or bad. One record may have several samples."""
        return len(np.union1d(self.rows["line"], [line for line, _ in self.bad_records]))

    @classmethod
    def unreadable(cls, path: Path, read_error: str) -> Self:
        """Returns the empty index of a file that cannot be read."""
        rows, links = np.empty(0, ROW), np.empty(0, LINK)
        return cls(
            path,
            FileFormat("", []),
            rows,
            links,
            [(1, read_error)],
            [],
            MediaStamps.of({}),
            read_error,
        )


class IndexCache:
    """Loads and saves the cached index and the working copies of one data file.

    Their names are three hashes, `<path>-<version of the file>-<settings>`, so an edit or a changed
    setting is a cache miss.
    """

    def __init__(
        self,
        path: Path,
        data: DataConfig,
        encoder_identity: str,
        cache: Cache,
        window: range | None = None,
    ) -> None:
        """Computes the cache keys, and protects this version's files from removal by other runs.

        Args:
            path: The data file.
            data: The data config.
            encoder_identity: `SampleEncoder.identity`.
            cache: The folder to use.
            window: The range of records that is indexed, or None for the whole file.
        """
        self.path = path
        self.cache = cache
        self.path_key = _short_hash(str(path))
        self.version_key = f"{self.path_key}-{_short_hash(stamp(path), _INDEX_VERSION)}"
        cache.hold(self.version_key)
        self.data = data
        settings = (data.prompt, data.system, data.columns, data.encoding, data.limits, data.fps)
        selection = (data.ignore, window, format_fingerprint(data.format))
        name = _short_hash(
            __version__, encoder_identity, media_root(path, data), *settings, *selection
        )
        self.name = f"{self.version_key}-{name}.npz"

    def spool(self, suffix: str, write: Callable[[BinaryIO], object]) -> Path:
        """Returns the path of a working copy of the file, and calls `write` if it is missing."""
        return self.cache.get_or_write(
            f"{self.version_key}-{_short_hash(self.data.encoding)}{suffix}", write
        )

    def load(self) -> FileIndex | None:
        """Returns the cached index, or None if it is missing, damaged or out of date."""
        try:
            with (self.cache.folder / self.name).open("rb") as stream, np.load(stream) as saved:
                metadata = json.loads(saved["facts"].tobytes())
                file_format = FileFormat(**metadata["file_format"])
                media = MediaStamps(saved["names"], saved["stamps"])
                if not all(Path(path).is_file() for path in file_format.paths) or media.changed():
                    return None
                bad_records = [(line, cause) for line, cause in metadata["problems"]]
                rows, links = saved["rows"], saved["links"]
                notices = Notices.from_json(metadata["notices"])
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None
        if format_output_changed(self.path, file_format, rows, self.data):
            return None
        return FileIndex(
            self.path,
            file_format,
            rows,
            links,
            bad_records,
            metadata["notes"],
            media,
            notices=notices,
        )

    def save(self, index: FileIndex) -> None:
        """Caches the index, and removes the entries for earlier versions of the file."""
        if any(
            Path(path).is_relative_to(self.cache.temp_folder) for path in index.file_format.paths
        ):
            return  # the index points into a working copy that is removed when the run ends
        metadata = {
            "file_format": asdict(index.file_format),
            "problems": index.bad_records,
            "notes": index.notes,
        }
        metadata["notices"] = asdict(index.notices)
        self.cache.try_write(
            self.name,
            lambda out: np.savez(
                out,
                facts=np.frombuffer(json.dumps(metadata).encode(), np.uint8),
                rows=index.rows,
                links=index.links,
                names=index.media.names,
                stamps=index.media.stamps,
            ),
        )
        self.cache.remove(f"{self.path_key}-*", keep_prefix=self.version_key)


def _short_hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
