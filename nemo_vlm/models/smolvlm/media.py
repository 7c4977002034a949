"""Defines SmolVLM's media rules: Idefics3's tiles, then the whole image as one more tile.

SmolVLM2 adds video: a sentence about the clip, then each frame as a tile after its time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from itertools import product
from math import isqrt
from typing import TYPE_CHECKING

import numpy as np

from nemo_vlm.config.errors import UserError
from nemo_vlm.models.media.placement import MediaPlacement, Size, VisionTransform
from nemo_vlm.models.media.rules import MediaRules

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig
    from nemo_vlm.config.run import DataConfig

AROUND, WHOLE = "<fake_token_around_image>", "<global-img>"

_SKIPPED_SECONDS = 1  # at each end of a long video, as transformers' processor has it
_CONTEXT_SHARE = 0.9  # of data.seq_length, for a video when data.video_max_tokens is unset
_STAMP_TOKENS = 13  # around a frame: "\nFrame from 00:00:" and three special tokens
_UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen"),
    *("eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


def longest_side(model: ModelConfig, data: DataConfig) -> int:
    """Returns an image's longest side before tiling: the processor's `size.longest_edge`."""
    tile = model.vision.image_size
    longest = model.tiled_image_size or tile
    return min(longest, isqrt(data.max_pixels) // tile * tile) if data.max_pixels else longest


def _tile_tag(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


class SmolVLMRules(MediaRules):
    """Cuts an image into square tiles and adds a downscaled copy, as Idefics3's processor does."""

    required_tokens = (AROUND, MediaRules.image_token)
    optional_tokens = (WHOLE, *(_tile_tag(*place) for place in product(range(6), repeat=2)))

    def check_settings(self) -> None:
        self.require_unset("min_pixels", "video_max_pixels")
        tile, pixels = self.vision.image_size, self.data.max_pixels
        if not tile:
            raise UserError("SmolVLM cuts images into tiles. Set model.vision.image_size.")
        if pixels is not None and pixels < tile**2:
            raise UserError(
                f"data.max_pixels={pixels} is less than one of this model's tiles. "
                f"Set it to {tile**2} or more."
            )

    def place_image(self, size: Size) -> MediaPlacement:
        tile = self.vision.image_size
        sizes = self._sizes(size, longest_side(self.model, self.data))
        if not self.model.do_image_splitting:
            sizes = sizes[0], (tile, tile)
        columns, rows = (side // tile for side in sizes[-1])
        if rows == columns == 1:
            return self._placement(self._global_image_text, [self.vision_transform(sizes)])
        whole = self.vision_transform((*sizes, (tile, tile)))
        text, transforms = "", []
        for row in range(rows):
            for column in range(columns):
                text += AROUND + _tile_tag(row, column) + self.image_token
                crop = self._crop(column * tile, row * tile)
                transforms.append(replace(whole, sizes=sizes, crop=crop))
            text += "\n"
        return self._placement(f"{text}\n{self._global_image_text}", [*transforms, whole])

    def frame_sizes(self, size: Size, num_frames: int, budget: int) -> tuple[Size, ...]:
        return self._sizes(size, self.vision.image_size)

    def video_placement(
        self,
        sizes: tuple[Size, ...],
        frames: tuple[int, ...],
        times: Sequence[float],
        seconds_per_slice: float,
    ) -> MediaPlacement:
        transforms = [self.vision_transform(sizes, frames=(frame,)) for frame in frames]
        return self._placement(self._global_image_text * len(transforms), transforms)

    def _crop(self, left: int, top: int) -> tuple[int, int, int, int]:
        """Returns the left, top, right and bottom of the tile with this corner, in pixels."""
        return left, top, left + self.visible_side, top + self.visible_side

    @property
    def _global_image_text(self) -> str:
        return AROUND + WHOLE + self.image_token + AROUND

    def _placement(self, text: str, transforms: list[VisionTransform]) -> MediaPlacement:
        """Returns a placement with one run of visual tokens for each tile or frame."""
        return MediaPlacement(
            text,
            tuple(self.token_run(transform.grid) for transform in transforms),
            tuple(transforms),
        )

    def _sizes(self, size: Size, longest: int) -> tuple[Size, Size]:
        """Returns the size scaled to the longest side, and that size stretched to whole tiles."""
        width, height = _scaled(size, longest)
        if width >= height:
            scaled = width, max(1, height + height % 2)
        else:
            scaled = max(1, width + width % 2), height
        width, height = _scaled(scaled, self._round_up_to_tiles(max(scaled)))
        return scaled, (self._round_up_to_tiles(width), self._round_up_to_tiles(height))

    def _round_up_to_tiles(self, side: int) -> int:
        return max(1, -(-side // self.vision.image_size)) * self.vision.image_size


class SmolVLM2Rules(SmolVLMRules):
    """Adds SmolVLM2's video format: an opening sentence, then each frame after its timestamp."""

    has_video_processor = video_is_text = True

    @cached_property
    def max_frames(self) -> int:
        """The most frames of a video. The processor has no token budget, only this limit."""
        data, frame_tokens = self.data, self._frame_tokens
        if data.video_max_tokens:
            frames_that_fit = data.video_max_tokens // frame_tokens
        else:
            frames_that_fit = int(data.seq_length * _CONTEXT_SHARE) // (
                frame_tokens + _STAMP_TOKENS
            )
        return max(min(data.max_frames, frames_that_fit), 1)

    def place_video(
        self,
        size: Size,
        times: Sequence[float],
        duration: float,
        budget: int,
        *,
        is_file: bool = False,
    ) -> MediaPlacement:
        if self.data.video_sampling != "processor":
            return super().place_video(size, times, duration, budget, is_file=is_file)
        max_frames = max(min(self.max_frames, budget // self._frame_tokens), 1)
        frames = _sample_frames(len(times), duration, self.data.fps, max_frames)
        sizes = self.frame_sizes(size, len(frames), budget)
        return self.video_placement(
            sizes, frames, [times[n] for n in frames], duration / len(frames)
        )

    def frame_sizes(self, size: Size, num_frames: int, budget: int) -> tuple[Size, ...]:
        tile = self.vision.image_size
        return self._sizes(size, longest_side(self.model, self.data))[0], (tile, tile)

    def video_placement(
        self,
        sizes: tuple[Size, ...],
        frames: tuple[int, ...],
        times: Sequence[float],
        seconds_per_slice: float,
    ) -> MediaPlacement:
        length = timedelta(seconds=_whole_seconds(seconds_per_slice * len(frames)))
        text = (
            f"You are provided the following series of {in_words(len(frames))} frames "
            f"from a {length} [H:MM:SS] video.\n"
        )
        for time in times:
            minutes, seconds = divmod(_whole_seconds(time), 60)
            text += f"\nFrame from {minutes:02}:{seconds:02}:{self._global_image_text}"
        placement = super().video_placement(sizes, frames, times, seconds_per_slice)
        return replace(placement, text=text + "\n\n")

    @property
    def _frame_tokens(self) -> int:
        """The number of visual tokens in one video frame."""
        return self._video_tokens((self.visible_side, self.visible_side), 1)


def _sample_frames(available: int, duration: float, fps: float, max_frames: int) -> tuple[int, ...]:
    """Returns the indexes of the frames that transformers' video processor takes."""
    first, last = 0, available - 1
    if duration - 2 * _SKIPPED_SECONDS > max_frames * fps:
        skipped = _SKIPPED_SECONDS * round(available / duration, 2)  # durations come rounded
        if (start := int(skipped)) < (stop := min(int(available - skipped), last)):
            first, last = start, stop
    num_frames = max(min(round(fps * duration), max_frames), 1)
    return tuple(np.unique(np.linspace(first, last, num_frames, dtype=int)).tolist())


def _whole_seconds(seconds: float) -> int:
    return int(seconds + 1e-6)  # 49 frames of 1 / 49 seconds are a little less than one


def in_words(number: int) -> str:
    """Spells a number below a million, as the processor does with num2words."""
    if number < 20:
        return _UNITS[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return _TENS[tens - 2] + (f"-{_UNITS[rest]}" if rest else "")
    size, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    multiples, rest = divmod(number, size)
    after = f"{' and' if rest < 100 else ','} {in_words(rest)}" if rest else ""
    return f"{in_words(multiples)} {name}{after}"


def _scaled(size: Size, longest: int) -> Size:
    """Scales a size so that its longest side is `longest`, rounding the other side down."""
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)
