"""Replaces tags such as `<image>` and `<bbox>` in a record's text with its media and boxes."""

import re
from collections.abc import Sequence
from typing import Any

from nemo_vlm.data.conversation import Box, BoxLabel, Image, Media, Pages, SampleError, Video
from nemo_vlm.data.encoding.boxes import OVERHANG, describe_extent
from nemo_vlm.data.formats.key_tracker import KeyTracker
from nemo_vlm.data.formats.values import RecordFields, as_numbers, as_text, is_empty, parse_if_json

Part = str | Media | Box | BoxLabel
# A turn's parts, changed in place as its tags are replaced. One tag takes all of a file's pages.
Draft = list[Part | Pages]

NUMBERED_IMAGE_TAG = re.compile(r"<image ?([1-9]\d{0,3})>")


def count(drafts: Sequence[Draft], tag: str) -> int:
    """Returns how often `tag` occurs in the text parts."""
    total = 0
    for parts in drafts:  # this runs for every record, and a generator is twice as slow
        for part in parts:
            if isinstance(part, str):
                total += part.count(tag)
    return total


def fill(drafts: Sequence[Draft], tag: str, values: Sequence[Part | Pages], noun: str) -> None:
    """Replaces each `tag` with the next of `values`, in place, and keeps the text around it.

    If their numbers differ, it raises a `SampleError` that calls the values `noun`.
    """
    if (tags := count(drafts, tag)) != len(values):
        raise SampleError(f"{tags} {tag} tag(s) for {len(values)} {noun}(s)")
    remaining = iter(values)
    for parts in drafts:
        filled: Draft = []
        for part in parts:
            if isinstance(part, str) and tag in part:
                first, *others = part.split(tag)
                filled.append(first)
                for text in others:
                    filled += (next(remaining), text)
            else:
                filled.append(part)
        parts[:] = filled


def without_media_tags(text: str) -> str:
    return re.sub(r"<(?:image|video)>", "", text)


def place_media(
    drafts: Sequence[Draft],
    first_user: Draft,
    images: Sequence[Pages | Media],
    videos: Sequence[Pages | Video],
) -> None:
    """Inserts the images and videos at their tags, in place.

    If there are no tags, the media go at the start of `first_user`, the first user turn. A tag
    stays ordinary text in a record that has no media of its kind.
    """
    image_tags = count(drafts, "<image>")
    video_tags = count(drafts, "<video>") if videos else 0
    if videos and not images and image_tags and not video_tags:
        fill(drafts, "<image>", videos, "video")  # LLaVA's video data tags videos as <image>
    elif not video_tags and not image_tags:
        first_user[:0] = [*_place_numbered(drafts, images), *videos]
    else:
        if images:
            fill(drafts, "<image>", images, "image")
        if videos:
            fill(drafts, "<video>", videos, "video")


def flatten(parts: Draft) -> list[Part]:
    """Returns the parts with each page as a part of its own."""
    return [each for part in parts for each in (part if isinstance(part, tuple) else (part,))]


def _place_numbered(
    drafts: Sequence[Draft], images: Sequence[Pages | Media]
) -> list[Pages | Media]:
    """Puts image N at the first `<imageN>` tag, and returns the images that have no tag."""
    unplaced = dict(enumerate(images, start=1))
    for parts in drafts if images else ():
        filled: Draft = []
        for part in parts:
            if not isinstance(part, str) or "<image" not in part:
                filled.append(part)
                continue
            position = 0
            for tag in NUMBERED_IMAGE_TAG.finditer(part):
                if int(tag[1]) > len(images):
                    raise SampleError(f"{tag[0]} in a record of {len(images)} image(s)")
                if int(tag[1]) in unplaced:
                    filled += (part[position : tag.start()], unplaced.pop(int(tag[1])))
                    position = tag.end()
            filled.append(part[position:])
        parts[:] = filled
    return list(unplaced.values())


def fill_objects(drafts: Sequence[Draft], record: RecordFields, tracker: KeyTracker) -> None:
    """Replaces ms-swift's `<bbox>` and `<ref-object>` tags with the record's `objects`.

    Without such tags, `objects` stays in the record and is reported as unread.
    """
    if not count(drafts, "<bbox>") and not count(drafts, "<ref-object>"):
        return
    if is_empty(record.get("objects")):
        if count(drafts, "</bbox>") or count(drafts, "</ref-object>"):
            return  # tags that close are ordinary text, with the numbers written inside them
        raise tracker.missing_error("a <bbox> or <ref-object> tag, but the record has no objects")
    objects = tracker.open(
        parse_if_json(record.pop("objects"), tracker.max_nesting), "objects.", "objects"
    )
    names, boxes = objects.pop("ref", []), objects.pop("bbox", [])
    if not isinstance(names, list) or not isinstance(boxes, list):
        raise SampleError("objects.ref and objects.bbox should be lists")
    images = [part for parts in drafts for part in flatten(parts) if isinstance(part, Image)]
    image_ids = as_numbers(objects.pop("image_id", None) or [0] * len(boxes), "objects.image_id")
    if len(image_ids) != len(boxes) or not all(0 <= i < len(images) for i in image_ids):
        raise SampleError(
            f"each box needs one of the record's {len(images)} image(s) as its image_id"
        )
    unit = objects.pop("bbox_type", "real")
    if unit not in ("real", "norm1"):
        raise SampleError(f"objects.bbox_type should be real or norm1, not {unit!r:.40}")
    placed = [_box(box, images[int(i)], unit) for box, i in zip(boxes, image_ids, strict=True)]
    fill(drafts, "<bbox>", placed, "box")
    fill(drafts, "<ref-object>", [BoxLabel(as_text(name)) for name in names], "ref")


def _box(raw: Any, image: Image, unit: str) -> Box:
    """Validates a box or a point, and converts it to pixels of `image`."""
    numbers = as_numbers(raw, "a box")
    if len(numbers) not in (2, 4):
        raise SampleError(f"a box should be [x1, y1, x2, y2] or a point [x, y], not {raw!r:.60}")
    if len(numbers) == 4 and (numbers[2] < numbers[0] or numbers[3] < numbers[1]):
        raise SampleError(f"box {raw!r:.60} ends before it starts; use [x1, y1, x2, y2]")
    sides = ((image.width, image.height) * 2)[: len(numbers)]
    extent = (1, 1) if unit == "norm1" else image.extent
    fractions = [number / side for number, side in zip(numbers, extent * 2, strict=False)]
    if min(fractions) < -OVERHANG or max(fractions) > 1 + OVERHANG:
        units = "points from the top left" if image.points else "its pixels"
        units = "fractions from 0 to 1 (bbox_type is norm1)" if unit == "norm1" else units
        raise SampleError(
            f"box {raw!r:.60} lies far outside its {describe_extent(image)}; give it in {units}"
        )
    if unit == "norm1" or image.points:
        numbers = tuple(part * side for part, side in zip(fractions, sides, strict=True))
    return Box(image, numbers)
