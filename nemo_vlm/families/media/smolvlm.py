"""Defines SmolVLM's media rules: Idefics3's tiles, then the whole image as one more tile."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import isqrt

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.run import DataConfig
from nemo_vlm.families.media.layout import Layout, Size, VisionTransform
from nemo_vlm.families.media.rules import MediaRules

AROUND, WHOLE = "<fake_token_around_image>", "<global-img>"


def longest_side(model: ModelConfig, data: DataConfig) -> int:
    """Returns an image's longest side before tiling: the processor's `size.longest_edge`."""
    tile = model.vision.image_size
    longest = model.tiled_image_size or tile
    return min(longest, isqrt(data.max_pixels) // tile * tile) if data.max_pixels else longest


def _tile_tag(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


class SmolVLMRules(MediaRules):
    required_tokens = (AROUND, MediaRules.image_token)
    optional_tokens = (WHOLE, *(_tile_tag(*place) for place in product(range(6), repeat=2)))

    def check_settings(self) -> None:
        self.refuse("min_pixels", "video_max_pixels")
        tile, pixels = self.vision.image_size, self.data.max_pixels
        if not tile:
            raise UserError("SmolVLM cuts images into tiles. Set model.vision.image_size.")
        if pixels is not None and pixels < tile**2:
            raise UserError(
                f"data.max_pixels={pixels} is less than one of this model's tiles. "
                f"Set it to {tile**2} or more."
            )

    def image(self, size: Size) -> Layout:
        tile = self.vision.image_size
        sizes = self._sizes(size, longest_side(self.model, self.data))
        if not self.model.do_image_splitting:
            sizes = sizes[0], (tile, tile)
        columns, rows = (side // tile for side in sizes[-1])
        if rows == columns == 1:
            return self._layout(self._whole, [self.transform(sizes)])
        whole = self.transform((*sizes, (tile, tile)))
        text, transforms = "", []
        for row in range(rows):
            for column in range(columns):
                text += AROUND + _tile_tag(row, column) + self.image_token
                left, top = column * tile, row * tile
                transforms.append(
                    replace(whole, sizes=sizes, crop=(left, top, left + tile, top + tile))
                )
            text += "\n"
        return self._layout(f"{text}\n{self._whole}", [*transforms, whole])

    def frame_sizes(self, size: Size, count: int, budget: int) -> tuple[Size, ...]:
        return self._sizes(size, self.vision.image_size)

    def write_video(
        self,
        sizes: tuple[Size, ...],
        frames: tuple[int, ...],
        times: Sequence[float],
        seconds_per_slice: float,
    ) -> Layout:
        transforms = [self.transform(sizes, frames=(frame,)) for frame in frames]
        return self._layout(self._whole * len(transforms), transforms)

    @property
    def _whole(self) -> str:
        return AROUND + WHOLE + self.image_token + AROUND

    def _layout(self, text: str, transforms: list[VisionTransform]) -> Layout:
        return Layout(
            text, tuple(self.run(transform.grid) for transform in transforms), tuple(transforms)
        )

    def _sizes(self, size: Size, longest: int) -> tuple[Size, Size]:
        """Returns the size scaled to the longest side, and that size stretched to whole tiles."""
        width, height = _scaled(size, longest)
        if width >= height:
            scaled = width, max(1, height + height % 2)
        else:
            scaled = max(1, width + width % 2), height
        width, height = _scaled(scaled, self._whole_tiles(max(scaled)))
        return scaled, (self._whole_tiles(width), self._whole_tiles(height))

    def _whole_tiles(self, side: int) -> int:
        return max(1, -(-side // self.vision.image_size)) * self.vision.image_size


def _scaled(size: Size, longest: int) -> Size:
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)
