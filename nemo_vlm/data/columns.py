"""Gives a record's columns to users' code, with its images decoded."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import PIL.Image

from nemo_vlm.data.conversation import Box, Conversation, Image
from nemo_vlm.data.formats.values import is_empty, normalize_key
from nemo_vlm.data.media.decode import read_image


@dataclass(frozen=True)
class RecordColumns:
    """A record's values, as rewards and environments receive them.

    Attributes:
        conversation: The parsed record.
        ground_truth: The ground-truth answer as the model would write it, if the record has one.
    """

    conversation: Conversation
    ground_truth: str | None

    @cached_property
    def images(self) -> list[PIL.Image.Image]:
        """The prompt's images, decoded at their original size."""
        return [read_image(media) for media in self.conversation.media if isinstance(media, Image)]

    def column(self, name: str) -> Any:
        """Returns the record's value for `name`, ignoring case. Image columns are decoded."""
        record, key = self.conversation.record, normalize_key(name)
        value = record.get(
            name, next((v for k, v in record.items() if normalize_key(k) == key), None)
        )
        image_keys = self.conversation.image_keys
        if key in image_keys or (key in ("image", "images") and value is None):
            images = self.images
            if key in image_keys and len(image_keys) > 1 and len(image_keys) == len(images):
                images = [images[image_keys.index(key)]]
            is_list = isinstance(value, list) or key == "images" or len(images) > 1
            return list(images) if is_list else next(iter(images), None)
        truth = self.conversation.true_answer
        has_rescaled_boxes = truth is not None and any(isinstance(p, Box) for p in truth.parts)
        if key == "solution" and (is_empty(value) or has_rescaled_boxes):
            return self.ground_truth
        return value
