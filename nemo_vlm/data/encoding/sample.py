"""Defines a sample: one conversation encoded for the model, without its pixels."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.data.conversation import Media
from nemo_vlm.models.media.placement import VisionTransform


@dataclass(frozen=True)
class VisionInput:
    """One input of the vision encoder: an image, a tile or a video.

    Two vision inputs that compare equal have the same pixels.
    """

    media: Media
    place: int  # the index of `media` in `Conversation.media`; a branch's media count on from those
    transform: VisionTransform


@dataclass(frozen=True, eq=False)
class Sample:
    """An encoded conversation. A row is an index into `tokens`.

    A sample may have branches: several answers to one prompt, as in DPO and GRPO. `tokens` then
    holds the prompt once, followed by each answer. A branch attends to the prompt and to itself.
    It may hold vision inputs and rows without a label, such as a tool's results.
    """

    tokens: Ints  # [tokens]
    positions: Ints  # [3, tokens]: time, height, width
    vision_inputs: tuple[VisionInput, ...]
    vision_rows: tuple[Ints, ...]  # the rows of each vision input's visual tokens
    label_rows: Ints  # [labels]: the rows that predict a token
    targets: Ints  # [labels]: the token that each predicts; a prompt has one, which is a dummy
    ground_truth: str | None = None  # for a prompt, the ground truth answer
    fields: dict[str, Any] = field(default_factory=dict)  # the record's fields for the objective
    branches: tuple[tuple[int, int], ...] = ()  # each branch's numbers of rows and of labels

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def prompt_length(self) -> int:
        """Returns the number of tokens before the branches: all tokens, if there are none."""
        return len(self) - sum(rows for rows, _ in self.branches)

    @property
    def shown_inputs(self) -> list[VisionInput]:
        """The vision inputs, with those that hold several images or videos taken apart."""
        return [part for item in self.vision_inputs for part in item.transform.members or [item]]

    @property
    def transforms(self) -> tuple[VisionTransform, ...]:
        """The transform of each vision input, in order."""
        return tuple(vision_input.transform for vision_input in self.vision_inputs)

    @property
    def first_transforms(self) -> list[VisionTransform]:
        """Returns the transforms of the first image or video, which may have several tiles."""
        return [item.transform for item in self.vision_inputs if item.place == 0]

    @property
    def answers(self) -> list[Ints]:
        """Returns the targets of each answer: each branch, or each run of supervised tokens."""
        if self.branches:
            return np.split(
                self.targets, np.cumsum([num_labels for _, num_labels in self.branches])[:-1]
            )
        return np.split(self.targets, np.flatnonzero(np.diff(self.label_rows) > 1) + 1)
