"""Cuts images into patches, and computes each patch's position and attention window."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from nemo_vlm.config.connectors import Grid
from nemo_vlm.config.parts import VisionConfig
from nemo_vlm.data.batching.pack import Boundaries, Ints, Pack
from nemo_vlm.nn.grids import slice_sizes
from nemo_vlm.parallel.mappings import to_device


@dataclass(frozen=True, eq=False)
class PatchGeometry:
    """Describes the rows inside the layers.

    Each image's prefix tokens come before its patches, and each window's patches are contiguous.
    """

    # [rows]: a patch's row-major index, or -1 for a prefix token. None if row i is patch i.
    order: Ints | None
    places: Ints  # [rows, 2]: each patch's row and column in its image; 0 for a prefix token
    slices: Boundaries  # for full attention: one sequence for each image or temporal slice
    windows: Boundaries  # for windowed attention: one sequence for each window

    @cached_property
    def patch_rows(self) -> Ints:
        """The row of each patch, in row-major order. It inverts `order`."""
        assert self.order is not None
        return np.argsort(self.order)[(self.order < 0).sum() :]


@lru_cache(maxsize=16)
def patch_geometry(grids: tuple[Grid, ...], window: int | None, prefix: int = 0) -> PatchGeometry:
    """Returns the geometry of these grids' patches.

    Args:
        grids: The temporal slices, rows and columns of each image or video.
        window: A window's side in patches, or None for full attention.
        prefix: The number of class and register tokens of each slice. It must be 0 with windows.
    """
    orders, patch_coordinates, slices, windows = [], [], [], []
    first_patch = 0
    for rows, columns in slice_sizes(np.array(grids)).tolist():
        order, lengths = _window_order(rows, columns, window or max(rows, columns))
        orders += [np.full(prefix, -1), order + first_patch]
        patch_coordinates.append(np.stack(np.divmod(np.pad(order, (prefix, 0)), columns), axis=1))
        slices.append(prefix + rows * columns)
        windows.append(prefix + lengths)
        first_patch += rows * columns
    return PatchGeometry(
        order=np.concatenate(orders) if window or prefix else None,
        places=np.concatenate(patch_coordinates),
        slices=Boundaries.of(slices),
        windows=Boundaries.of(np.concatenate(windows)),
    )


@lru_cache(maxsize=256)
def _window_order(rows: int, columns: int, side: int) -> tuple[Ints, Ints]:
    """Returns the patches in window order and the windows' lengths, with windows sorted by size."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    window = row // side * columns + column // side
    lengths = np.bincount(window)
    return np.lexsort((window, lengths[window])), np.sort(lengths[lengths > 0])


def cut_patches(pack: Pack, rows: range, vision: VisionConfig, device: torch.device) -> Tensor:
    """Returns `rows` of this rank's patches as uint8 `[rows, values]`, with zeros as padding."""
    side, frames = vision.patch_size, vision.temporal_patch_size
    patches = torch.zeros(len(rows), vision.patch_values, dtype=torch.uint8, device=device)
    if pack.pixels is not None:
        pixels = pack.pixels[rows.start : rows.stop]
        patches[: len(pixels)] = to_device(pixels, device)
        return patches
    assert pack.pictures is not None
    for picture in pack.pictures:
        first, num_patches = picture.row - rows.start, picture.values[0, ..., 0].size // side**2
        if first < len(rows) and first + num_patches > 0:
            values = to_device(picture.values, device)
            squares = values.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 3, 0, 4, 5)
            in_range = squares.flatten(0, 1)[max(-first, 0) : len(rows) - first]
            # The copy broadcasts a single frame or a single channel.
            patches.view(-1, 3, frames, side, side)[max(first, 0) : first + num_patches] = in_range
    return patches
