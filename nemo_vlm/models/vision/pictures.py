"""Takes a pack's pictures to the device as bytes, and cuts them into patches there."""

import torch
from torch import Tensor

from nemo_vlm.config.model import VisionConfig
from nemo_vlm.data.pack import Pack
from nemo_vlm.parallel.mappings import to_device


def cut_patches(pack: Pack, rows: range, vision: VisionConfig, device: torch.device) -> Tensor:
    """Returns `rows` of this rank's patches as in `Pack.pixels`, zero where no picture lies."""
    side, frames = vision.patch_size, vision.temporal_patch_size
    patches = torch.zeros(len(rows), vision.patch_values, dtype=torch.uint8, device=device)
    if pack.pixels is not None:
        given = pack.pixels[rows.start : rows.stop]
        patches[: len(given)] = to_device(given, device)
        return patches
    assert pack.pictures is not None
    for picture in pack.pictures:
        first, count = picture.row - rows.start, picture.values[0, ..., 0].size // side**2
        if first < len(rows) and first + count > 0:
            values = to_device(picture.values, device)
            squares = values.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 3, 0, 4, 5)
            own = squares.flatten(0, 1)[max(-first, 0) : len(rows) - first]
            # The copy broadcasts a single frame or a single channel.
            patches.view(-1, 3, frames, side, side)[max(first, 0) : first + count] = own
    return patches
