"""Formats bounding boxes as a model writes them, and finds and rescales boxes typed in text.

A typed box is four numbers in a record's text, such as `[10, 20, 30, 40]`, as opposed to a `Box`
part.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from nemo_vlm.data.conversation import Box, BoxLabel, Conversation, Image, SampleError, Turn
from nemo_vlm.data.encoding.media_overrides import rules_with_overrides
from nemo_vlm.models.media.placement import Size
from nemo_vlm.models.media.rules import MediaRules

Corners = tuple[float, ...]  # x1, y1, x2, y2

OVERHANG = 0.1  # how far past its image a box may go, as a fraction; labelling tools allow a little
_DIGITS = r"-?\d{1,6}(?:\.\d+)?"
_PAIR = rf"\s*{_DIGITS}\s*,\s*{_DIGITS}\s*"
_TYPED_BOX = re.compile(rf"\[{_PAIR},{_PAIR}\]|\({_PAIR}(?:,|\)\s*,\s*\(){_PAIR}\)")
_BOX_KEY = re.compile(r'(?i)box[^"]{0,12}"\s*:[\s\["]*\Z')
_OTHER_KEY = re.compile(r'"\s*:[\s\["]*\Z')
_NAMES_BOXES = re.compile(r"(?i)\b(?:box(?:es)?(?![ -](?:plot|and))|bounding)\b|bbox|框")
_ASKS_FOR_A_PLACE = re.compile(
    r"(?i)\b(?:locat\w+|where(?= (?:is|are|in|on|does|do|can)\b|\W*\Z)|coordinates?"
    r"|detect\w*|ground(?:ing)?|regions?|positions?|find|show me|identify|mark|outline"
    r"|point (?:to|out|at))\b|坐标|位置|定位|检测"
)
_ASKS_FOR_VALUES = re.compile(
    r"(?i)\b(?:values|numbers|years|ages|counts|scores|heights|prices|amounts|how many|how much)\b"
)


class TypedBox(NamedTuple):
    """Four numbers that may be a box, and where they are in the text."""

    corners: Corners
    match: re.Match[str]


def box_format(rules: MediaRules) -> str | None:
    """Returns `data.box_format`, or else the model's default: "json", "markup" or None."""
    return rules.data.box_format or rules.box_format


def write(part: Box | BoxLabel, rules: MediaRules, in_string: bool = False) -> str:
    """Formats a box, a point or a box's label in the model's notation and coordinates.

    `in_string` says that the part is inside a JSON string, so a label must be escaped.
    """
    is_json = box_format(rules) == "json"
    if not box_format(rules) and not getattr(part, "notation", None):
        raise SampleError(
            "this model has no known notation for boxes; set data.box_format to json or markup, "
            "for coordinates from 0 to 1000, or type the boxes in its own notation"
        )
    if isinstance(part, BoxLabel):
        if not is_json:
            return rules.format_object_name(part.text)
        return json.dumps(part.text, ensure_ascii=False)[1:-1] if in_string else part.text
    rules, size = (
        rules_with_overrides(rules, part.image.settings),
        (part.image.width, part.image.height),
    )
    if not (is_json or part.notation):
        return rules.format_box(part.coordinates, size)
    scaled = zip(part.coordinates, size * 2, rules.box_extent(size) * 2, strict=False)
    numbers = [round(number / side * extent) for number, side, extent in scaled]
    return part.notation.format(*numbers) if part.notation else json.dumps(numbers)


def typed_boxes(text: str) -> list[TypedBox]:
    """Returns the groups of four numbers in `text` that may be boxes, in any model's notation.

    If some are under a JSON key that contains "box", those under other keys are left out.
    """
    candidates = []
    for match in _TYPED_BOX.finditer(text) if "," in text else ():
        corners = tuple(map(float, re.findall(_DIGITS, match[0])))
        if corners[0] < corners[2] and corners[1] < corners[3]:
            candidates.append(
                (TypedBox(corners, match), text[max(match.start() - 40, 0) : match.start()])
            )
    if any(_BOX_KEY.search(before) for _, before in candidates):
        return [
            box for box, key in candidates if _BOX_KEY.search(key) or not _OTHER_KEY.search(key)
        ]
    return [box for box, _ in candidates]


def _asks_for_values(question: Turn | None, answer: Turn | None) -> bool:
    """Returns whether the question asks for plain numbers, so that its answer is not a box."""
    text = _text(question)
    is_about_boxes = _NAMES_BOXES.search(text + _text(answer)) or _ASKS_FOR_A_PLACE.search(text)
    return bool(_ASKS_FOR_VALUES.search(text)) and not is_about_boxes


def turns_with_boxes(conversation: Conversation) -> set[int]:
    """Returns the indexes of the turns whose numbers may be boxes. -1 stands for the solution."""
    indexes, question = set(), None
    for index, turn in enumerate(conversation.turns):
        question = turn if turn.role == "user" else question
        if not _asks_for_values(question, turn):
            indexes.add(index)
    if not _asks_for_values(conversation.last_question, conversation.solution):
        indexes.add(-1)
    return indexes


def is_grounding(conversation: Conversation) -> bool:
    """Returns whether four numbers in the ground truth should be read as a box.

    They are if the answer mentions a box, the record has box units, or the question asks for a box
    or a location.
    """
    question, answer = conversation.last_question, conversation.true_answer
    if answer and any(isinstance(part, Box) or "box" in str(part).lower() for part in answer.parts):
        return True
    if conversation.has_box_units:
        return not _asks_for_values(question, answer)
    return bool(_NAMES_BOXES.search(_text(question)) or _ASKS_FOR_A_PLACE.search(_text(question)))


def _text(turn: Turn | None) -> str:
    """Returns a turn's text parts joined by spaces, or "" if there is no turn."""
    return " ".join(part for part in turn.parts if isinstance(part, str)) if turn else ""


def describe_extent(image: Image) -> str:
    """Returns an image's size for a message, in the units of a record's boxes."""
    if image.points:
        return "PDF page of {:.0f}x{:.0f} points".format(*image.points)
    return f"{image.width}x{image.height} image"


def with_units(turn: Turn, images: list[Image], units: str) -> Turn:
    """Converts the boxes typed in a turn to `Box` parts, which are later rescaled for the model.

    Args:
        turn: The turn to convert.
        images: The images that a box may refer to. They must all have the same size and settings.
        units: `data.box_units`: "pixels", or "norm1" for fractions of the image's sides.
    """

    def split_at_boxes(text: str) -> Iterator[Any]:
        """Splits the text into plain strings and the boxes that are typed in it."""
        done = 0
        for corners, match in typed_boxes(text):
            if len({(image.extent, image.settings) for image in images}) > 1:
                raise SampleError(
                    "a typed box could be in any of several images; "
                    "write <bbox> in the text, and list the boxes in objects"
                )
            size = (images[0].width, images[0].height) * 2
            extent = (1, 1) if units == "norm1" else images[0].extent
            fractions = [n / side for n, side in zip(corners, extent * 2, strict=True)]
            if min(fractions) < -OVERHANG or max(fractions) > 1 + OVERHANG:
                raise SampleError(
                    f"the box {match[0]} lies far outside its {describe_extent(images[0])}, "
                    f"with data.box_units={units}"
                )
            pixels = tuple(fraction * side for fraction, side in zip(fractions, size, strict=True))
            yield text[done : match.start()]
            yield Box(images[0], pixels, re.sub(_DIGITS, "{}", match[0]))
            done = match.end()
        yield text[done:]

    parts = (
        piece for p in turn.parts for piece in (split_at_boxes(p) if isinstance(p, str) else [p])
    )
    return replace(turn, parts=tuple(part for part in parts if part != ""))


def typed_corners(conversation: Conversation) -> set[Size]:
    """Returns the bottom right corner of each typed box, except boxes in fractions of a side."""
    turns = [*conversation.turns, conversation.solution]
    if not any(typed_boxes(_text(turn)) for turn in turns):
        return set()
    texts = (_text(turns[index]) for index in turns_with_boxes(conversation))
    corners = (box.corners for text in texts for box in typed_boxes(text))
    return {(int(right), int(bottom)) for _, _, right, bottom in corners if right >= 2}


def may_be_pixels(corners: set[Size], image: Image, resized: Size, rules: MediaRules) -> bool:
    """Returns whether typed boxes may be in the image's pixels while the model uses other units.

    Args:
        corners: The bottom right corner of each typed box.
        image: The image. On a PDF's page, points take the place of pixels.
        resized: The width and height at which the model sees the image.
        rules: The model's media rules, which give its box coordinates.
    """
    size, extent = image.extent, rules.box_extent((image.width, image.height))
    inside = [(x, y) for x, y in corners if x <= size[0] and y <= size[1]]
    if (
        extent != resized
    ):  # The model counts in thousandths, so only a larger number must be pixels.
        return any(x > extent[0] or y > extent[1] for x, y in inside)
    is_only_rounded = (
        max(abs(size[0] - resized[0]), abs(size[1] - resized[1])) < rules.size_multiple
    )
    return bool(inside) and not is_only_rounded
