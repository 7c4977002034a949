"""Puts a record's media and boxes where its tags and parts say."""

import re
from collections.abc import Sequence
from typing import Any

from nemo_vlm.data.conversation import BadSample, Box, Image, Media, Reference
from nemo_vlm.data.formats.values import as_numbers, as_text, unpacked, with_plain_keys

Part = str | Media | Box | Reference
Draft = list[Part]  # a turn's parts, while they are being filled in


def count(drafts: Sequence[Draft], tag: str) -> int:
    found = 0
    for parts in drafts:  # every record comes through here, and a generator is twice as slow
        for part in parts:
            if isinstance(part, str):
                found += part.count(tag)
    return found


def fill(drafts: Sequence[Draft], tag: str, values: Sequence[Part], what: str) -> None:
    """Replaces each tag with the next value. The text around it is kept as typed."""
    if (tags := count(drafts, tag)) != len(values):
        raise BadSample(f"{tags} {tag} tag(s) for {len(values)} {what}(s)")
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
    drafts: Sequence[Draft], first_user: Draft, images: Sequence[Media], videos: Sequence[Media]
) -> None:
    """A tag is ordinary text in a record that has none of its kind of media."""
    image_tags = count(drafts, "<image>")
    video_tags = count(drafts, "<video>") if videos else 0
    if videos and not images and image_tags and not video_tags:
        fill(drafts, "<image>", videos, "video")  # as LLaVA's video data has it
    elif not video_tags and not image_tags:
        first_user[:0] = [*images, *videos]
    else:
        if images:
            fill(drafts, "<image>", images, "image")
        if videos:
            fill(drafts, "<video>", videos, "video")


def place_objects(drafts: Sequence[Draft], objects: Any, nesting: int) -> None:
    """ms-swift's grounding data. Other data sets use the key `objects` too, with no tags."""
    if not count(drafts, "<bbox>") and not count(drafts, "<ref-object>"):
        return
    objects = with_plain_keys(unpacked(objects, nesting), "objects")
    names, boxes = objects.get("ref", []), objects.get("bbox", [])
    if not isinstance(names, list) or not isinstance(boxes, list):
        raise BadSample("objects.ref and objects.bbox should be lists")
    images = [part for parts in drafts for part in parts if isinstance(part, Image)]
    image_ids = as_numbers(objects.get("image_id") or [0] * len(boxes), "objects.image_id")
    if len(image_ids) != len(boxes) or not all(0 <= i < len(images) for i in image_ids):
        raise BadSample(
            f"each box needs one of the record's {len(images)} image(s) as its image_id"
        )
    unit = objects.get("bbox_type", "real")
    if unit not in ("real", "norm1"):
        raise BadSample(f"objects.bbox_type should be real or norm1, not {unit!r:.40}")
    placed = [_box(box, images[int(i)], unit) for box, i in zip(boxes, image_ids, strict=True)]
    fill(drafts, "<bbox>", placed, "box")
    fill(drafts, "<ref-object>", [Reference(as_text(name)) for name in names], "ref")


def _box(raw: Any, image: Image, unit: str) -> Box:
    numbers = as_numbers(raw, "a box")
    if len(numbers) not in (2, 4):
        raise BadSample(f"a box should be [x1, y1, x2, y2] or a point [x, y], not {raw!r:.60}")
    if len(numbers) == 4 and (numbers[2] < numbers[0] or numbers[3] < numbers[1]):
        raise BadSample(f"box {raw!r:.60} ends before it starts; use [x1, y1, x2, y2]")
    if unit == "norm1":
        sides = (image.width, image.height) * 2
        numbers = tuple(number * side for number, side in zip(numbers, sides, strict=False))
    return Box(image, numbers)
