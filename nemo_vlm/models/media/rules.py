"""Defines the media rules of a composed model, which the published families subclass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import lcm
from typing import TYPE_CHECKING

from nemo_vlm.config.connectors import CountTokens, Grid
from nemo_vlm.config.errors import UserError
from nemo_vlm.models.media.placement import MediaPlacement, Size, VisionTransform, VisualTokenRun
from nemo_vlm.models.media.sampling import (
    cap_area,
    count_frames,
    cover_square,
    fill_area,
    fit_size,
    pick_frames,
)

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig
    from nemo_vlm.config.run import DataConfig

# Published processors reject thinner images, so beyond this there is no token count to match.
MAX_ASPECT_RATIO = 200


class MediaRules:
    """Decides how images and videos are resized, and which text and tokens stand for them.

    This base class turns each image or video into one vision input and one run of visual tokens. A
    family subclasses it to match its transformers processor. All sizes are `(width, height)` in
    pixels, and no method reads any pixels.

    Args:
        model: The model's config.
        data: The run's data settings, which hold the pixel and frame budgets.
        count_tokens: Maps a grid of patches to its token count. By default, the connector's.
    """

    image_token = video_token = "<image>"  # the placeholders
    opening = closing = ""  # the tokens that chat templates put around a placeholder
    required_tokens: tuple[str, ...] = ()  # a tokenizer without these is not this family's
    optional_tokens: tuple[str, ...] = ()  # ordinary text where the tokenizer lacks them
    box_format: str | None = "markup"  # what the family was trained on, as `data.box_format`
    has_video_processor = False  # whether transformers has one, which `data.video_sampling` follows
    video_is_text = False  # a video's text begins with words, so templates must treat it as text

    def __init__(
        self, model: ModelConfig, data: DataConfig, count_tokens: CountTokens | None = None
    ) -> None:
        self.model, self.vision, self.data = model, model.vision, data
        self._count_tokens = count_tokens  # None asks the connector on first use
        self.size_multiple = self.vision.patch_size * lcm(
            self.vision.spatial_merge_size, model.merge_size
        )
        if self.visible_side % self.size_multiple:
            raise UserError(
                f"model.vision.image_size={self.vision.image_size} does not divide into merged "
                f"patches of {self.size_multiple} pixels. Change it, or the connector's merge_size."
            )
        if data.video_sampling and not self.has_video_processor:
            raise UserError(
                "data.video_sampling has no effect on this model, which has no video processor to "
                "follow. Set data.video_sampling=null."
            )
        self.check_settings()

    @property
    def visible_side(self) -> int:
        """The side, in pixels, of the part of a square image that the vision encoder reads."""
        return self.vision.image_size - self.vision.image_size % self.vision.patch_size

    def check_settings(self) -> None:
        """Raises a `UserError` for data settings that this model cannot follow."""
        if self.vision.image_size:
            self.require_unset("min_pixels", "max_pixels", "video_max_pixels")
        elif self.vision.naflex and self.data.min_pixels:
            raise UserError(
                "data.min_pixels has no effect on this model, which scales every image to "
                "data.max_pixels. Set data.min_pixels=null."
            )
        for key in ("max_pixels", "video_max_pixels"):
            if (pixels := getattr(self.data, key)) and pixels < self.size_multiple**2:
                raise UserError(
                    f"data.{key}={pixels} is less than this model's smallest image. "
                    f"Set it to {self.size_multiple**2} or more."
                )

    def require_unset(self, *keys: str) -> None:
        """Raises a `UserError` if any of these `data` keys is set, as they would have no effect."""
        for key in keys:
            if getattr(self.data, key) is not None:
                raise UserError(
                    f"data.{key} has no effect on this model, whose vision encoder takes squares "
                    f"of {self.vision.image_size} pixels. Set data.{key}=null."
                )

    @property
    def placeholders(self) -> tuple[str, ...]:
        """The strings in a rendered conversation that a `MediaPlacement`'s text replaces."""
        return self.image_token, self.video_token

    def place_image(self, size: Size) -> MediaPlacement:
        """Returns the placement of an image whose original size is `size`."""
        fitted = self.resized_size(size, self.data.max_pixels)
        if self.data.max_pixels and max(size) > MAX_ASPECT_RATIO * min(size):
            fitted = cap_area(fitted, self.size_multiple, self.data.max_pixels)
        transform = self.vision_transform((fitted,))
        return MediaPlacement(self.image_token, (self.token_run(transform.grid),), (transform,))

    def place_video(
        self,
        size: Size,
        times: Sequence[float],
        duration: float,
        budget: int,
        *,
        is_file: bool = False,
    ) -> MediaPlacement:
        """Returns a video's placement. To fit the budget, it shrinks frames and then drops some.

        Args:
            size: The original size of a frame.
            times: The time of each available frame, in seconds.
            duration: The video's length in seconds.
            budget: The most visual tokens to use. The smallest possible video may exceed it.
            is_file: True for a video file, False for a list of frames that was already sampled.
        """
        depth = self.vision.temporal_patch_size
        smallest = self.vision.image_size or self.size_multiple
        num_frames = self.frame_count(len(times), duration, is_file)
        while (
            num_frames > max(2, depth)
            and self._video_tokens((smallest, smallest), num_frames) > budget
        ):
            num_frames -= 1
        picked = pick_frames(times, num_frames)
        frames = (*picked, *picked[-1:] * (-num_frames % depth))
        return self.video_placement(
            self.frame_sizes(size, num_frames, budget),
            frames,
            times=[times[frame] for frame in frames],
            seconds_per_slice=depth * duration / num_frames,
        )

    def frame_count(self, available: int, duration: float, is_file: bool) -> int:
        """Returns how many of the `available` frames to sample, before the token budget applies."""
        return count_frames(available, duration, self.data.fps, self.data.max_frames)

    def frame_sizes(self, size: Size, num_frames: int, budget: int) -> tuple[Size, ...]:
        """Returns the successive resizes that fit `num_frames` frames in `budget` tokens."""
        if self.vision.image_size:
            return (self.resized_size(size, None),)
        pixels = self.data.video_max_pixels or self.data.max_pixels
        while True:
            fitted = self.resized_size(size, pixels)
            if pixels:
                fitted = cap_area(fitted, self.size_multiple, pixels)
            area, tokens = fitted[0] * fitted[1], self._video_tokens(fitted, num_frames)
            if tokens <= budget or area == self.size_multiple**2:
                return (fitted,)
            pixels = max(area * budget // tokens, self.size_multiple**2)

    def video_placement(
        self,
        sizes: tuple[Size, ...],
        frames: tuple[int, ...],
        times: Sequence[float],
        seconds_per_slice: float,
    ) -> MediaPlacement:
        """Returns the placement of a video whose frames and sizes have been chosen.

        Args:
            sizes: The sizes that each frame is resized to, in turn.
            frames: The indexes of the chosen frames.
            times: The time of each chosen frame, in seconds.
            seconds_per_slice: The time that one temporal slice of patches covers.
        """
        transform = self.vision_transform(sizes, frames=frames)
        run = self.token_run(transform.grid, self.time_step(seconds_per_slice))
        return MediaPlacement(self.video_token, (run,), (transform,))

    def time_step(self, seconds_per_slice: float) -> float:
        """Returns how far the M-RoPE time position advances from one temporal slice to the next."""
        return 1.0

    def format_box(self, coordinates: Sequence[float], size: Size) -> str:
        """Formats a box or a point, given in pixels of the original image of size `size`."""
        (width, height), (across, down) = size, self.box_extent(size)
        return ",".join(
            f"({round(x / width * across)},{round(y / height * down)})"
            for x, y in zip(coordinates[::2], coordinates[1::2], strict=True)
        )

    def box_extent(self, size: Size) -> Size:
        """Returns the box coordinates of an image's bottom right corner."""
        return 1000, 1000

    def format_object_name(self, name: str) -> str:
        """Formats the name of the object that a box refers to."""
        return name

    def resized_size(self, size: Size, max_pixels: int | None) -> Size:
        """Returns the size that an image or frame is resized to."""
        vision = self.vision
        if (side := vision.image_size) and vision.center_crop:
            return cover_square(size, vision.side_before_crop, MAX_ASPECT_RATIO)
        if side:
            return side, side
        if vision.naflex:
            return fill_area(size, self.size_multiple, max_pixels or vision.table_pixels)
        min_pixels = self.data.min_pixels or 0
        return fit_size(
            size, self.size_multiple, min(min_pixels, max_pixels or min_pixels), max_pixels
        )

    def vision_transform(
        self, sizes: tuple[Size, ...], frames: tuple[int, ...] = ()
    ) -> VisionTransform:
        """Returns the vision input that results from resizing to each of `sizes` in turn."""
        size, crop, visible = sizes[-1], None, self.visible_side
        if visible and size != (visible, visible):
            left, top = ((length - self.vision.image_size) // 2 for length in size)
            size, crop = (visible, visible), (left, top, left + visible, top + visible)
        grid = self._patch_grid(size, len(frames) or 1)
        return VisionTransform(grid, self.count_tokens(grid), sizes, crop, frames)

    def token_run(self, grid: Grid, time_step: float = 1.0) -> VisualTokenRun:
        """Returns the run of visual tokens for a grid of patches."""
        merged = self._merged_grid(grid) if self._has_grid_positions else None
        return VisualTokenRun(self.count_tokens(grid), merged, time_step)

    def count_tokens(self, grid: Grid) -> int:
        """Returns how many tokens the connector produces for one vision input."""
        if self._count_tokens is None:  # not sooner, as a custom connector's counter imports torch
            self._count_tokens = self.model.token_counter()
        return self._count_tokens(grid)

    def server_video_flags(self) -> dict[str, list[str]]:
        """Returns the flags that make each server sample video by these rules, by server name."""
        return {}

    @cached_property
    def _has_grid_positions(self) -> bool:
        return self.model.connector.keeps_grid and self.model.decoder.mrope_section is not None

    def _merged_grid(self, grid: Grid) -> Grid:
        """Returns a patch grid's size after the connector merges neighbouring patches."""
        return grid[0], grid[1] // self.model.merge_size, grid[2] // self.model.merge_size

    def _patch_grid(self, size: Size, frames: int) -> Grid:
        """Returns the temporal slices, rows and columns of patches for frames of this size."""
        patch = self.vision.patch_size
        return -(-frames // self.vision.temporal_patch_size), size[1] // patch, size[0] // patch

    def _video_tokens(self, size: Size, frames: int) -> int:
        """Returns the number of visual tokens for `frames` frames of this size."""
        return self.count_tokens(self._patch_grid(size, frames))
