"""Reads a record's overrides for one image or video. The keys are those of qwen-vl-utils."""

from dataclasses import replace
from typing import TypeVar

from nemo_vlm.data.conversation import Image, MediaOverrides, Pages, SampleError, Video
from nemo_vlm.data.formats.values import RecordFields, as_number, is_empty

_Media = TypeVar("_Media", Image, Video)

WINDOW_KEYS = ("video_start", "video_end")
_IMAGE_KEYS = ("min_pixels", "max_pixels")
_VIDEO_KEYS = (*_IMAGE_KEYS, *WINDOW_KEYS, "max_frames")
_SAMPLING_KEYS = ("nframes", "fps", "sample_fps")  # only the first that is set is read


def file_with_overrides(file: Pages | Video, fields: RecordFields) -> Pages | Video:
    """Applies `with_overrides` to a video, or to every page of an image file."""
    if isinstance(file, Video):
        return with_overrides(file, fields)
    settings = with_overrides(file[0], fields).settings
    return tuple(replace(page, settings=settings) for page in file) if settings else file


def with_overrides(media: _Media, fields: RecordFields) -> _Media:
    """Pops override keys such as `max_pixels` from `fields`, and returns `media` with them."""
    if not fields:
        return media
    keys: tuple[str, ...] = _IMAGE_KEYS if isinstance(media, Image) else _VIDEO_KEYS
    if not isinstance(media, Image):
        keys += tuple(key for key in _SAMPLING_KEYS if not is_empty(fields.get(key)))[:1]
    overrides: RecordFields = {}
    for key in keys:
        if not is_empty(value := fields.pop(key, None)):
            number = as_number(value, key)
            name = key.removeprefix("sample_")
            overrides[name] = number if name in ("fps", *WINDOW_KEYS) else round(number)
            if overrides[name] <= 0 and key not in WINDOW_KEYS:
                raise SampleError(f"{key} should be above 0, not {number:g}")
    if not overrides:
        return media
    media = replace(media, settings=replace(media.settings or MediaOverrides(), **overrides))
    if not isinstance(media, Image) and not media.window:
        raise SampleError(
            f"no frame lies from video_start to video_end in a video of {media.duration:g} seconds"
        )
    return media
