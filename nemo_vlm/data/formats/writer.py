"""Converts a `Conversation` to a record that `RecordReader` reads back unchanged."""

import base64
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nemo_vlm.data.conversation import (
    Box,
    BoxLabel,
    Conversation,
    File,
    Image,
    MediaOverrides,
)
from nemo_vlm.data.formats.tags import Part
from nemo_vlm.data.formats.values import RecordFields

# Keys that nemo-vlm-generate adds to the records that it writes.
CUT_OFF = "cut_off"  # the answer reached the token limit
SOURCE_LINE = "source_line"  # the question's line, if an earlier record has the same id
CONFIDENCE, FIELD_CONFIDENCE = "confidence", "field_confidence"


def as_record(conversation: Conversation, root: Path) -> RecordFields:
    """Returns the conversation as OpenAI-style `messages`, with paths relative to `root`.

    Media outside the folder `root` keep their full paths.
    """
    messages = []
    for turn in conversation.turns:
        content: Any = [_content_part(part, pages, root) for part, pages in _join_pages(turn.parts)]
        if turn.role != "user" and all(part["type"] == "text" for part in content):
            content = "".join(part["text"] for part in content)
        message = {"role": turn.role, "content": content}
        message |= _non_empty(reasoning_content=turn.reasoning, tool_calls=turn.tool_calls)
        if turn.role == "assistant" and not turn.supervised:
            message["loss"] = False
        messages.append(message)
    rest = _non_empty(tools=conversation.tools, objects=_objects(conversation))
    return {"id": conversation.id, "messages": messages, **rest}


def _non_empty(**values: Any) -> RecordFields:
    """Returns the keyword arguments as a dict, without the empty ones."""
    return {key: value for key, value in values.items() if value}


def _join_pages(parts: Sequence[Part]) -> list[tuple[Part, list[int]]]:
    """Pairs each part with its page numbers. A document's adjacent pages become one part."""
    joined: list[tuple[Part, list[int]]] = []
    last = None
    for part in parts:
        page = part if isinstance(part, Image) and part.page else None
        if not (page and last and (page.file, page.settings) == (last.file, last.settings)):
            joined.append((part, []))
        if last := page:
            joined[-1][1].append(last.page or 1)
    return joined


def _content_part(part: Part, pages: list[int], root: Path) -> RecordFields:
    """Converts one part of a turn to an entry of a message's `content` list."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Box | BoxLabel):
        return {"type": "text", "text": "<bbox>" if isinstance(part, Box) else "<ref-object>"}
    overrides = {
        k: v for k, v in asdict(part.settings or MediaOverrides()).items() if v is not None
    }
    if isinstance(part.file, tuple):
        assert not isinstance(part, Image)
        frames = [_path_or_data_uri(frame, "image", root) for frame in part.file]
        return {"type": "video", "video": frames, "timestamps": part.times, **overrides}
    kind = "image" if isinstance(part, Image) else "video"
    source = _path_or_data_uri(part.file, kind, root)
    return {"type": kind, kind: source, **_non_empty(pages=pages), **overrides}


def _path_or_data_uri(file: File, kind: str, root: Path) -> str:
    if isinstance(file, bytes):
        return f"data:{kind}/*;base64,{base64.b64encode(file).decode()}"
    return str(file.relative_to(root) if file.is_relative_to(root) else file)


def _objects(conversation: Conversation) -> RecordFields:
    """Returns the conversation's boxes and their labels as ms-swift's `objects`."""
    parts = [part for turn in conversation.turns for part in turn.parts]
    images = [part for part in parts if isinstance(part, Image)]
    boxes = [part for part in parts if isinstance(part, Box)]
    return _non_empty(
        ref=[part.text for part in parts if isinstance(part, BoxLabel)],
        bbox=[_in_record_units(box) for box in boxes],
        image_id=[images.index(box.image) for box in boxes],
    )


def _in_record_units(box: Box) -> tuple[float, ...]:
    """Returns a box's coordinates in pixels, or on a PDF's page in points."""
    if not (points := box.image.points):
        return box.coordinates
    scales = (points[0] / box.image.width, points[1] / box.image.height) * 2
    return tuple(round(n * scale, 3) for n, scale in zip(box.coordinates, scales, strict=False))
