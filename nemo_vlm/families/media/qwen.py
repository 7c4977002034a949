"""Qwen2-VL's media rules, and what Qwen2.5-VL and Qwen3-VL change."""

from collections.abc import Sequence

import numpy as np

from nemo_vlm.config.errors import UserError
from nemo_vlm.families.media.layout import Layout, Size
from nemo_vlm.families.media.rules import MediaRules


class Qwen2Rules(MediaRules):
    image_token, video_token = "<|image_pad|>", "<|video_pad|>"
    opening, closing = "<|vision_start|>", "<|vision_end|>"
    required_tokens = (opening, closing, image_token, video_token)

    def box(self, coordinates: Sequence[float], size: Size) -> str:
        return f"<|box_start|>{super().box(coordinates, size)}<|box_end|>"

    def reference(self, name: str) -> str:
        return f"<|object_ref_start|>{name}<|object_ref_end|>"


class Qwen25Rules(Qwen2Rules):
    """Time positions follow the clock, and boxes are in the resized image's pixels."""

    def check_settings(self) -> None:
        super().check_settings()
        if self.model.tokens_per_second is None:
            raise UserError("Qwen2.5-VL needs model.tokens_per_second. Its checkpoints have 2.")

    def time_step(self, seconds_per_slice: float) -> float:
        # In fp32, as transformers has it: the multiples are floored, so the last bit can matter.
        return float(np.float32(self.model.tokens_per_second) * np.float32(seconds_per_slice))

    def box_extent(self, size: Size) -> Size:
        return self.image(size).cuts[0].sizes[-1]


class Qwen3Rules(Qwen2Rules):
    """Each slice of a video is written as an image, after its time."""

    @property
    def slots(self) -> tuple[str, ...]:
        return self.opening + self.video_token + self.closing, *super().slots

    def write_video(
        self,
        sizes: tuple[Size, ...],
        frames: tuple[int, ...],
        times: Sequence[float],
        seconds_per_slice: float,
    ) -> Layout:
        cut, depth = self.cut(sizes, frames=frames), self.vision.temporal_patch_size
        slices, rows, columns = cut.grid
        text = "".join(
            f"<{(first + last) / 2:.1f} seconds>{self.opening}{self.video_token}{self.closing}"
            for first, last in zip(times[::depth], times[depth - 1 :: depth], strict=True)
        )
        return Layout(text, (self.run((1, rows, columns)),) * slices, (cut,))
