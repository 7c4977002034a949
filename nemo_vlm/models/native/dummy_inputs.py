"""Adds a dummy image that adds nothing to the loss, so that all ranks run the same collectives."""

from dataclasses import replace

import numpy as np

from nemo_vlm.config.model import ModelConfig
from nemo_vlm.data.batching.pack import Pack, shard_rows


def with_dummy_image(pack: Pack, model: ModelConfig, pixel_shard: tuple[int, int] | None) -> Pack:
    """Adds a tiny dummy image to a text-only pack, so that every weight gets a gradient.

    No token refers to the image, so the loss does not change.

    Args:
        pack: The micro-batch. It is returned unchanged if it has an image or video.
        model: The model's config.
        pixel_shard: Which shard of the patches this rank reads, or None if it reads none.
    """
    if len(pack.grids):
        return pack
    vision = model.vision
    side = model.connector.dummy_grid_side(vision)
    rows = len(shard_rows(side * side, *pixel_shard)) if pixel_shard else 0
    pixels = np.zeros((rows, vision.patch_values), dtype=np.uint8)
    return replace(
        pack, grids=np.array([[1, side, side]]), grid_samples=np.full(1, -1), pixels=pixels
    )
