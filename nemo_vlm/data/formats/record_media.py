"""Finds the images and videos that a record refers to, and reads their headers.

A "source" is how a record refers to one image or video: a path, a URI, the file's bytes, a dict
with `bytes` and `path`, or for a video a list of such frames.
"""

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath
from typing import Any

from nemo_vlm.data.conversation import Pages, SampleError, Video
from nemo_vlm.data.formats import flat
from nemo_vlm.data.formats.key_tracker import KeyTracker
from nemo_vlm.data.formats.messages import MediaPart, Message, read_source
from nemo_vlm.data.formats.settings import WINDOW_KEYS, with_overrides
from nemo_vlm.data.formats.values import (
    RecordFields,
    as_list,
    as_number,
    as_numbers,
    is_empty,
    normalize_key,
    parse_if_json,
)
from nemo_vlm.data.media.files import IMAGE_SUFFIXES, JPEG_PNG_MAGIC, VIDEO_SUFFIXES, MediaFiles
from nemo_vlm.data.media.headers import video_from_frames
from nemo_vlm.data.media.pages import PageSelection, split_fragment

TarMembers = dict[str, bytes]  # the media files stored with a record in a tar, by name

_PAGE_KEYS = ("page", "pages")
_FRAME_TIMING_KEYS = ("sample_fps", "fps", "timestamps")  # of a video that is a list of frames


class MediaOpener:
    """Turns sources into `Pages` and `Video`s. Relative paths start at the folder `root`."""

    def __init__(self, files: MediaFiles, root: str) -> None:
        self._files = files
        self._root = root
        self._default_fps = files.data.fps
        self._max_nesting = files.data.limits.nesting

    def open_images(self, sources: list, record: RecordFields) -> list[Pages]:
        """Opens the record's images, and pops its `page` or `pages` if one is a document."""
        fields = record.copy()
        return [self._open_pages(source, fields, record) for source in sources]

    def open_videos(self, sources: list, record: RecordFields) -> list[Video]:
        """Opens the record's videos, and pops its timing keys, such as `fps` and `video_start`.

        A timing key holds either one value for all the videos, or a list with an entry for each.
        """
        if not sources:
            return []
        has_frames = any(isinstance(source, list) for source in sources)
        keys = (*WINDOW_KEYS, *_FRAME_TIMING_KEYS) if has_frames else WINDOW_KEYS
        timing = {k: parse_if_json(record.pop(k), self._max_nesting) for k in keys if k in record}
        videos = []
        for index, source in enumerate(sources):
            fields = {key: _value_for_video(key, value, index) for key, value in timing.items()}
            video = self._open_video(source, fields)
            videos.append(with_overrides(video, {key: fields.get(key) for key in WINDOW_KEYS}))
        return videos

    def open_part(
        self, defaults: RecordFields, record: RecordFields, part: MediaPart
    ) -> Pages | Video:
        """Opens the image, document or video that a content part names.

        Args:
            defaults: A copy of the record's fields, whose pages and frame timing apply to a part
                that has none.
            record: The record's unread fields. The keys of `defaults` that are used are popped.
            part: The content part.
        """
        if part.kind == "image" and _page_key(part.fields):
            return self._open_pages(part.source, part.fields, part.fields)
        if part.kind == "image":
            return self._open_pages(part.source, defaults, record)
        if isinstance(part.source, list):
            for key in _FRAME_TIMING_KEYS:
                if part.fields.setdefault(key, defaults.get(key)) is defaults.get(key):
                    record.pop(key, None)
        return self._open_video(part.source, part.fields)

    def _open_pages(self, source: Any, fields: RecordFields, unread: RecordFields) -> Pages:
        """Opens the pages that `fields` names, and pops that key from `unread` if it applied."""
        if not (key := _page_key(fields)):
            return self._files.pages(source, self._root)
        text = str(fields[key])
        selection = PageSelection(text, may_be_count=key == "pages" and "[" not in text)
        pages = self._files.pages(source, self._root, selection)
        if pages[0].page:
            unread.pop(key, None)
        return pages

    def _open_video(self, source: Any, fields: RecordFields) -> Video:
        """Opens a video file, or a list of frames whose timing keys it pops from `fields`."""
        if not isinstance(source, list):
            return self._files.video(source, self._root)
        rates = [fields.pop("sample_fps", None), fields.pop("fps", None), self._default_fps]
        fps = as_number(next(rate for rate in rates if not is_empty(rate)), "fps")
        if fps < 1e-6:
            raise SampleError(f"fps should be above 0, not {fps:g}")
        times = parse_if_json(fields.pop("timestamps", None), self._max_nesting)
        frames = [self._files.image(frame, self._root) for frame in source]
        return video_from_frames(
            frames, fps, None if is_empty(times) else as_numbers(times, "timestamps")
        )


def _page_key(fields: RecordFields) -> str | None:
    return next((key for key in _PAGE_KEYS if not is_empty(fields.get(key))), None)


def column_sources(
    record: RecordFields,
    configured: Sequence[str] | None,
    default_keys: Sequence[str],
    tracker: KeyTracker,
) -> tuple[list[str], list]:
    """Finds the record's image columns or its video columns, without popping them.

    Args:
        record: The record's fields.
        configured: The columns in `data.columns.image` or `data.columns.video`.
        default_keys: The keys to try otherwise. The first that is not empty is read, and a later
            one with the same value counts as read too.
        tracker: Tracks the unread keys of sources that are dicts.

    Returns:
        The keys that were read, and the sources in them.
    """
    if configured and (keys := [key for key in map(normalize_key, configured) if key in record]):
        return keys, [source for key in keys for source in _sources_in(record, key, tracker)]
    keys = []
    sources: list = []
    for key in default_keys:
        if key in record and (not sources or record[key] == record[keys[-1]]):
            keys.append(key)
            sources = _sources_in(record, key, tracker)
    return keys, sources


def pop_file_column(
    record: RecordFields, is_flat: bool, names: Collection[str], tracker: KeyTracker
) -> tuple[list, list]:
    """Pops a column such as `file_name`, and returns its source as (images, videos)."""
    # Caption datasets from the web, such as LAION, have only a URL.
    for key in (*flat.FILE_KEYS, "url") if is_flat and "caption" in names else flat.FILE_KEYS:
        name, _ = split_fragment(normalize_key(str(record.get(key, ""))))
        if name.endswith(VIDEO_SUFFIXES):
            return [], [record.pop(key)]
        if not is_empty(record.get(key)) and (is_flat or name.endswith(IMAGE_SUFFIXES)):
            return [read_source(record.pop(key), f"{key}.", tracker)], []
    return [], []


def parts_with_source(messages: list[Message]) -> list[MediaPart]:
    """Returns the content parts that name or embed their image or video."""
    return [p for m in messages for p in m.content if isinstance(p, MediaPart) and p.source]


def is_frame(source: Any) -> bool:
    """Returns whether a source in a video column is a still image, and so one frame of a video."""
    name = (source.get("bytes") or source.get("path")) if isinstance(source, dict) else source
    if isinstance(name, bytes) and name.startswith(JPEG_PNG_MAGIC):
        return True
    name = source.get("path") if isinstance(source, dict) else source
    if not isinstance(name, str):
        return False
    # Several GIFs are several videos.
    is_still = normalize_key(name[-8:]).endswith(IMAGE_SUFFIXES) and not name.lower().endswith(
        ".gif"
    )
    return is_still or name.startswith("data:image/")


def resolve_tar_members(
    members: TarMembers, images: list, videos: list, messages: list[Message], tracker: KeyTracker
) -> tuple[list, list]:
    """Replaces the file names in a tar's record with the contents of the matching members.

    The content parts of `messages` are changed in place. Unused members are reported as unread.

    Returns:
        The sources of the images and of the videos. A record that names none gets all the members.
    """
    by_name = {PurePosixPath(name).name: contents for name, contents in members.items()}
    by_name |= {name.partition(".")[2]: contents for name, contents in by_name.items()}

    def look_up(source: Any) -> Any:
        """Replaces a file name, or each one in a list, with the tar member of that name, if any."""
        if isinstance(source, list):
            return [look_up(frame) for frame in source]
        is_name = isinstance(source, str)
        return by_name.get(PurePosixPath(source).name, source) if is_name else source

    def resolve(sources: list, files: list[bytes]) -> list:
        """Matches by name, or by position if the files were all renamed when the tar was made."""
        sources = look_up(sources)
        is_renamed = len(sources) == len(files) and all(isinstance(s, str) for s in sources)
        return files if is_renamed else sources

    parts = parts_with_source(messages)
    image_files = [data for name, data in members.items() if name.lower().endswith(IMAGE_SUFFIXES)]
    video_files = [data for name, data in members.items() if name.lower().endswith(VIDEO_SUFFIXES)]
    if not (images or videos or parts):
        return image_files, video_files
    for kind, files in ("image", image_files), ("video", video_files):
        of_kind = [part for part in parts if part.kind == kind]
        for part, source in zip(of_kind, resolve([p.source for p in of_kind], files), strict=True):
            part.source = source
    images, videos = resolve(images, image_files), resolve(videos, video_files)
    sources = (*images, *videos, *(part.source for part in parts))
    used = {id(file) for s in sources for file in (s if isinstance(s, list) else [s])}
    unused = [name for name, data in members.items() if id(data) not in used]
    tracker.open({PurePosixPath(name).name.partition(".")[2]: name for name in unused}, "", "a tar")
    return images, videos


def _sources_in(record: RecordFields, key: str, tracker: KeyTracker) -> list:
    """Returns the sources in a column, which holds one, a list, or a list stored as text."""
    value = record[key]
    if isinstance(value, str):
        if (items := as_list(value, tracker.max_nesting)) is None:
            return [] if is_empty(value) else [value]
        value = items
    items = value if isinstance(value, list) else [value]
    return [read_source(item, f"{key}.", tracker) for item in items if not is_empty(item)]


def _value_for_video(key: str, value: Any, index: int) -> Any:
    """Returns video `index`'s entry of a timing key, or the whole value if it applies to all."""
    if not isinstance(value, list) or index >= len(value):
        return value
    is_flat_timestamps = key == "timestamps" and not isinstance(value[index], list | None)
    return value if is_flat_timestamps else value[index]
