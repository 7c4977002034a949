"""Resolves a record's reference to an image, a document or a video, and reads its header."""

import base64
import os
import re
import stat
import unicodedata
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.conversation import Image, Pages, SampleError, Video
from nemo_vlm.data.media.headers import only_image, read_pages, read_video_header
from nemo_vlm.data.media.pages import PageSelection, select_pages, split_fragment

IMAGE_SUFFIXES = (  # of files that give images, so of PDFs too
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".jp2", ".avif", ".heic", ".heif", ".hif", ".pdf"),
)
VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".mov", ".avi", ".m4v", ".mpg", ".mpeg", ".flv", ".wmv")
JPEG_PNG_MAGIC = (b"\xff\xd8\xff", b"\x89PNG")  # the first bytes of JPEG and PNG
MISSING = "missing file: "  # starts the message for a missing file; the path follows
ABSENT = 0  # the stamp of a file that is not there

_WEB_ADDRESS = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
# How JPEG, PNG, GIF, WebP, TIFF, PDF, Matroska, and MP4 or HEIC begin in base64.
_BASE64 = re.compile(
    r"(?:[/_]9j[/_]|iVBORw0K|R0lGOD|UklGR|SUkqA|TU0AK|JVBERi0|GkXfo|AAAA.[GW]Z0eX)[\w+/=\s-]{32,}+",
    re.ASCII,
)
_LONGEST_PATH = 4096
_CACHED_IMAGES = 100_000
_FRAMES_PER_IMAGE = 20  # this many frame times take as much memory as one cached image header


def stamp(path: str | bytes | Path) -> int:
    """Returns a hash of a file's size and modification times, or `ABSENT` if there is no file."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
    except (OSError, ValueError):
        return ABSENT
    if not stat.S_ISREG(status.st_mode):
        return ABSENT
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns)) or 1


class _Request(NamedTuple):
    is_video: bool
    selection: PageSelection | None = None


class _CachedHeader(NamedTuple):
    result: Pages | Video | str  # the media, or the error message if the file is bad
    stamps: dict[str, int]  # of the paths that the result depends on
    cost: int  # the memory it takes, in units of one image header


class MediaFiles:
    """Reads the headers of the media that records refer to, and caches the most recent ones."""

    def __init__(self, data: DataConfig) -> None:
        self.data = data
        self.stamps: dict[str, int] | None = None  # if set, collects the stamp of each path tried
        self._headers: OrderedDict[tuple[str, str, _Request], _CachedHeader] = OrderedDict()
        self._cache_cost = 0

    def pages(self, source: Any, root: str, selection: PageSelection | None = None) -> Pages:
        """Reads the header of an image, or of a document's pages, or raises `SampleError`.

        Args:
            source: A path, a `file://` or `data:` URI, base64 text, bytes, or a dict that holds one
                of these under `bytes`, `path` or `url`. A name may end in `#page=1-3`.
            root: The folder where a relative path starts.
            selection: The pages to read if `source` names none. None reads them all.
        """
        named = None
        if isinstance(source, str):
            source, named = split_fragment(source)
        pages: Pages = self._open(source, root, _Request(False, named or selection))  # type: ignore[assignment]
        if named and not pages[0].page:  # raises unless it names the only page
            select_pages(pages[0].file, named, self.data.limits.pages, lambda _: 1)
        return pages

    def image(self, source: Any, root: str) -> Image:
        """Reads the header of a file that must be one image. The arguments are those of `pages`."""
        return only_image(self.pages(source, root))

    def video(self, source: Any, root: str) -> Video:
        """Reads a video's size and timing. The arguments are those of `pages`."""
        return self._open(source, root, _Request(is_video=True))  # type: ignore[return-value]

    def _open(self, source: Any, root: str, request: _Request) -> Pages | Video:
        """Returns the media that `source` refers to, or raises `SampleError`.

        A named file's header is cached, and the paths tried are added to `stamps` if it is set.
        """
        source = _path_or_bytes(source)
        if isinstance(source, bytes):
            return self._read_header(source, request)
        header = self._headers.get(key := (source, root, request))
        if header is None:
            header = self._headers[key] = self._look_up(source, root, request)
            self._cache_cost += header.cost
            while self._cache_cost > _CACHED_IMAGES:
                self._cache_cost -= self._headers.popitem(last=False)[1].cost
        if self.stamps is not None:
            self.stamps.update(header.stamps)
        if isinstance(header.result, str):
            raise SampleError(header.result)
        return header.result

    def _look_up(self, name: str, root: str, request: _Request) -> _CachedHeader:
        """Finds the file with this name and reads its header. An error is returned, not raised."""
        if name[:7].lower() == "file://":
            name = unquote(name[7:].removeprefix("localhost"))
        elif _WEB_ADDRESS.match(name.lstrip()):
            cause = f"web addresses are not fetched ({name[:200]}); download the files first"
            return _CachedHeader(cause, {}, 1)
        tried = {}
        for variant in _path_variants(name):
            path = Path(root, variant)
            tried[str(path)] = file_stamp = stamp(path)
            if file_stamp != ABSENT:
                break
        else:
            return _CachedHeader(MISSING + next(iter(tried)), tried, 1)
        try:
            media = self._read_header(path, request)
        except SampleError as error:
            return _CachedHeader(str(error), {str(path): file_stamp}, 1)
        cost = 1 + len(media.times) // _FRAMES_PER_IMAGE if isinstance(media, Video) else len(media)
        return _CachedHeader(media, {str(path): file_stamp}, cost)

    def _read_header(self, file: Path | bytes, request: _Request) -> Pages | Video:
        """Reads a file's header within `data.limits`, without using the cache."""
        data = self.data
        if request.is_video:
            return read_video_header(file, data.limits, data.fps)
        return read_pages(file, data.limits, request.selection, data.max_pixels)


def _path_or_bytes(source: Any) -> str | bytes:
    """Extracts a file's name or contents from `{bytes, path}`, `{url}`, a data: URI or base64."""
    if isinstance(source, dict):
        if (embedded := source.get("bytes")) and isinstance(embedded, str):
            return _from_base64(embedded)
        source = embedded or source.get("path") or source.get("url") or source
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        raise SampleError(f"expected the name of a media file, not {source!r:.60}")
    if source[:5].lower() == "data:":
        return _from_base64(source.partition(",")[2])
    if _BASE64.fullmatch(source):
        return _from_base64(source)
    if len(source) > _LONGEST_PATH or "\0" in source:
        raise SampleError(f"not a file name: {source!r:.60}; embed an image as a data: URI")
    try:
        os.fsencode(source)
    except UnicodeEncodeError:
        raise SampleError(f"not a file name: {source!r:.60}") from None
    return source


def _from_base64(text: str) -> bytes:
    """Decodes standard or URL-safe base64, with or without padding, or raises `SampleError`."""
    try:
        return base64.b64decode(unquote(text) + "==", altchars=b"-_")
    except ValueError:
        raise SampleError("corrupt base64 in an embedded file") from None


def _path_variants(name: str) -> list[str]:
    """Returns the paths to try: as written, then with other separators and Unicode forms.

    Windows writes backslashes, and macOS stores accents as separate characters.
    """
    cleaned = os.path.expanduser(name.strip().replace("\\", "/"))  # noqa: PTH111 (never raises)
    if cleaned.isascii():
        return [name] if cleaned == name else [name, cleaned]
    folder, slash, file = cleaned.rpartition("/")
    forms = [
        unicodedata.normalize(folder_form, folder) + slash + unicodedata.normalize(file_form, file)
        for folder_form in ("NFC", "NFD")
        for file_form in ("NFC", "NFD")
    ]
    return list(dict.fromkeys([name, cleaned, *forms]))
