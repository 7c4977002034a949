"""Chooses the augmentation of each image of a training sample, and moves the sample's boxes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.augment.function import augment, check_function
from nemo_vlm.data.augment.presets import PRESETS
from nemo_vlm.data.conversation import Augmentation, Box, Conversation, Image, Turn
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.data.media.images import DEFAULT_MAX_PIXELS

_HEADROOM = 2  # images are augmented at up to this multiple of the pixels that the model sees
_NUMBER = r"-?(?:\d{1,6}(?:\.\d+)?|\.\d+)"
_COORDINATES = re.compile(
    rf"""[\[(]\s*{_NUMBER}\s*,\s*{_NUMBER}\s*(?:[\])]|,\s*{_NUMBER}\s*,\s*{_NUMBER})  # (3, 4)
    | (?<![\d.,]){_NUMBER},\s+{_NUMBER},\s+{_NUMBER},\s+\d  # 1, 2, 3, 4
    | (?<![\d.,:/-]){_NUMBER}(?:\ +{_NUMBER}){{3}}  # 1 2 3 4
    | (?<![\d.,])(?!\d+(?:,\d{{3}}){{3}}){_NUMBER}(?:,{_NUMBER}){{3}}  # 1,2,3,4, but not an amount
    | bbox\w{{0,9}}\W{{1,9}}\d
    | (?<![a-z])(?:c?y\d?|y_?min|top)\\?["']?\s*[=:]\s*\\?["']?-?\.?\d  # x=3, y=4
    | <\|?(?:loc|point|b?box|quad|[xy]_?\d|\d+><\d)  # <loc0012>, <point>""",
    re.IGNORECASE | re.VERBOSE,
)


class Augmenter:
    """Applies `data.augment` to conversations, as a function of the seed, epoch and sample."""

    def __init__(self, data: DataConfig, seed: int) -> None:
        """Raises `UserError` if `data.augment` names no usable preset or function."""
        assert data.augment
        check_function(data.augment)
        self._name, self._seed = data.augment, seed % 2**64
        self._max_pixels = _HEADROOM * (data.max_pixels or DEFAULT_MAX_PIXELS)
        self._has_rewards = data.holds == "prompts"

    def __call__(self, conversation: Conversation, epoch: int, sample: int) -> Conversation:
        """Returns the conversation with its boxes moved, and images that decode as augmented.

        Only an image that has boxes is decoded here. Both sides of a pair get the same images.

        Args:
            conversation: A training sample.
            epoch: The epoch, from 0.
            sample: The sample's index in the training set.

        Raises:
            SampleError: If an image with boxes cannot be decoded, or the function fails on it.
        """
        parts = dict.fromkeys(part for turn in _turns(conversation) for part in turn.parts)
        boxes = [part for part in parts if isinstance(part, Box)]
        images = [part for part in parts if isinstance(part, Image)]
        # A typed box is attached to the first image, but may be on any of them.
        is_pinned = len(images) > 1 and any(box.notation for box in boxes)
        is_pinned |= self._has_coordinates_as_text(conversation, has_boxes=bool(boxes))
        if is_pinned and self._name not in PRESETS:  # nothing says that it moves nothing
            return conversation
        changes: dict[Any, Any] = {}
        for place, image in enumerate(images):
            own = [] if is_pinned else [box for box in boxes if box.image == image]
            corners = None if is_pinned else tuple((box.coordinates * 2)[:4] for box in own)
            seed = (self._seed, epoch, sample, place)
            changes |= _changes(
                image, own, Augmentation(self._name, seed, self._max_pixels, corners)
            )
        for box in boxes if is_pinned else ():
            changes[box] = replace(box, image=changes[box.image])
        return _replace_parts(conversation, changes)

    def _has_coordinates_as_text(self, conversation: Conversation, has_boxes: bool) -> bool:
        """Returns whether the sample may name a place in a way that cannot be moved."""
        texts = [*conversation.references]
        for turn in _turns(conversation):
            texts += [part for part in turn.parts if isinstance(part, str)]
            texts += [turn.reasoning, str(turn.tool_calls)]
        if self._has_rewards and not has_boxes:  # a reward may read any column
            texts.append(str(conversation.fields))
        return any(map(_COORDINATES.search, texts))


def _changes(image: Image, boxes: list[Box], augmentation: Augmentation) -> dict[Any, Any]:
    """Maps an image and its boxes to augmented ones, or maps nothing if a box leaves the image."""
    augmented = replace(image, augmentation=augmentation)
    changes: dict[Any, Any] = {image: augmented}
    if boxes:
        _, moved = augment(read_image(image), augmentation)
        size = np.array([image.width, image.height])
        if (moved[:, :2] > size).any() or (moved[:, 2:] < 0).any():
            return {}
        for box, corners in zip(boxes, moved.clip(0, np.tile(size, 2)).tolist(), strict=True):
            coordinates = tuple(corners[: len(box.coordinates)])
            changes[box] = replace(box, image=augmented, coordinates=coordinates)
    return changes


def _turns(conversation: Conversation) -> Iterator[Turn]:
    """Yields a sample's turns, its solution, and the turns of its rejected side."""
    yield from conversation.turns
    if conversation.solution:
        yield conversation.solution
    if conversation.rejected:
        yield from _turns(conversation.rejected)


def _replace_parts(conversation: Conversation, changes: dict[Any, Any]) -> Conversation:
    def changed(turn: Turn) -> Turn:
        return replace(turn, parts=tuple(changes.get(part, part) for part in turn.parts))

    return replace(
        conversation,
        turns=tuple(map(changed, conversation.turns)),
        solution=conversation.solution and changed(conversation.solution),
        rejected=conversation.rejected and _replace_parts(conversation.rejected, changes),
    )
