"""Describes the vision inputs and tokens of an image or a video, computed from its size alone."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from nemo_vlm.config.connectors import (
    Grid,
)

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class VisionTransform:
    """Describes how to make one input of the vision encoder from an image or video file."""

    grid: Grid  # in patches: temporal slices, rows, columns
    tokens: int  # visual tokens after the connector
    sizes: tuple[Size, ...]  # resized to each in turn, since one resize gives other pixels than two
    crop: tuple[int, int, int, int] | None = None  # after resizing: left, top, right, bottom
    frames: tuple[int, ...] = ()  # a video's frame indexes, padded to whole temporal slices
    # For a transformers processor, which takes all of a sample's media at once: a `VisionInput` of
    # each, at its full size.
    members: tuple[Any, ...] = ()

    @property
    def patches(self) -> int:
        return prod(self.grid)


@dataclass(frozen=True)
class VisualTokenRun:
    """Describes consecutive visual tokens, which replace one placeholder token in the text."""

    tokens: int
    grid: Grid | None = None  # the grid of their M-RoPE positions; None numbers them like text
    time_step: float = 1.0  # time positions from one slice to the next


@dataclass(frozen=True)
class MediaPlacement:
    """Describes how one image or video appears in a sample: its text, tokens and vision inputs."""

    text: str  # with one placeholder token for each run
    runs: tuple[VisualTokenRun, ...]  # together they hold the transforms' tokens, in order
    transforms: tuple[VisionTransform, ...]

    @cached_property
    def tokens(self) -> int:
        return sum(transform.tokens for transform in self.transforms)

    @cached_property
    def patches(self) -> int:
        return sum(transform.patches for transform in self.transforms)
