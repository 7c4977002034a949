"""Formats boxes as a model writes them, and detects boxes that a user has typed."""

import json
import re

from nemo_vlm.data.conversation import Box, Conversation, Reference
from nemo_vlm.data.own_settings import own_rules
from nemo_vlm.families.media.layout import Size
from nemo_vlm.families.media.rules import MediaRules

_CORNER = r" ?(\d{1,6})(?:\.\d+)?, ?(\d{1,6})(?:\.\d+)? ?"
_TYPED = re.compile(rf"[\[(]{_CORNER}(?:,|\), ?\(){_CORNER}[\])]")


def box_format(rules: MediaRules) -> str:
    return rules.data.box_format or rules.box_format


def write(part: Box | Reference, rules: MediaRules, in_string: bool = False) -> str:
    """Formats a box or a reference. `in_string` says that it stands inside a JSON string."""
    is_json = box_format(rules) == "json"
    if isinstance(part, Reference):
        if not is_json:
            return rules.reference(part.text)
        return json.dumps(part.text, ensure_ascii=False)[1:-1] if in_string else part.text
    rules, size = own_rules(rules, part.image.settings), (part.image.width, part.image.height)
    if not is_json:
        return rules.box(part.coordinates, size)
    scaled = zip(part.coordinates, size * 2, rules.box_extent(size) * 2, strict=False)
    return json.dumps([round(number / side * extent) for number, side, extent in scaled])


def typed_corners(conversation: Conversation) -> set[Size]:
    """Returns the bottom right corner of each box typed in numbers, unless they are fractions."""
    corners = set()
    for turn in conversation.turns:
        for part in turn.parts:
            for box in _TYPED.finditer(part) if isinstance(part, str) and "," in part else ():
                left, top, right, bottom = map(int, box.groups())
                if left < right and top < bottom and right > 1:
                    corners.add((right, bottom))
    return corners


def may_be_stale(corners: set[Size], size: Size, shown: Size, rules: MediaRules) -> bool:
    """Returns whether a corner may be in the pixels of a `size` image that is shrunk to `shown`."""
    if max(size[0] - shown[0], size[1] - shown[1]) < rules.multiple:
        return False  # it is only rounded, if that
    extent = rules.box_extent(size)
    # Where the model's coordinates are thousandths, only a larger number must be in pixels.
    return any(
        x <= size[0] and y <= size[1] and (extent == shown or x > extent[0] or y > extent[1])
        for x, y in corners
    )
