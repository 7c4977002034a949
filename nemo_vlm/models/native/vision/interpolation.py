"""Plans the interpolation of a square position table to grids of patches, as weighted sums."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from nemo_vlm.config.parts import Interpolation
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.nn.grids import slice_sizes

WeightedRows = tuple[Ints, NDArray[np.float32]]  # indexes, and their weights in the same shape


def interpolation_rows(grids: Ints, side: int, mode: Interpolation) -> WeightedRows:
    """Returns the `[patches, terms]` rows of the table that add up to each patch's position.

    Args:
        grids: `[inputs, 3]` temporal slices, rows and columns of patches.
        side: The table has `side * side` rows.
        mode: The filter.
    """
    plans = [_for_grid(rows, columns, side, mode) for rows, columns in slice_sizes(grids).tolist()]
    terms = max(index.shape[1] for index, _ in plans)  # an antialiasing filter's width varies

    def widened(array: NDArray) -> NDArray:
        missing = terms - array.shape[1]
        return np.pad(array, ((0, 0), (0, missing))) if missing else array

    index, weight = (np.concatenate(list(map(widened, each))) for each in zip(*plans, strict=True))
    return index, weight


@lru_cache(maxsize=64)
def _for_grid(rows: int, columns: int, side: int, mode: Interpolation) -> WeightedRows:
    """Computes `interpolation_rows` for one image of `rows` x `columns` patches."""
    row, row_weight = _along_axis(rows, side, mode)
    column, column_weight = _along_axis(columns, side, mode)
    index = row[:, None, :, None] * side + column[None, :, None, :]
    weight = row_weight[:, None, :, None] * column_weight[None, :, None, :]
    return index.reshape(rows * columns, -1), weight.reshape(rows * columns, -1).astype(np.float32)


def _along_axis(length: int, side: int, mode: Interpolation) -> tuple[Ints, NDArray]:
    """Returns the `[length, terms]` table indexes and weights of the patches along one axis."""
    if mode == "bilinear_aligned":
        position = np.linspace(0, side - 1, length)
        low = position.astype(np.int64)
        neighbours = np.stack([low, np.minimum(low + 1, side - 1)], axis=1)
        return neighbours, np.stack([1 - (position - low), position - low], axis=1)
    if length == side:
        return np.arange(side)[:, None], np.ones((side, 1))
    # Interpolation is linear, so applying it to the identity matrix gives its weights.
    kind, _, antialias = mode.partition("_")
    identity = torch.eye(side, dtype=torch.float64, device="cpu")[None, None]
    matrix = F.interpolate(identity, (length, side), mode=kind, antialias=bool(antialias))
    weights = matrix[0, 0].numpy()
    is_zero = np.abs(weights) < 1e-12
    index = np.argsort(is_zero, axis=1, kind="stable")[:, : (~is_zero).sum(axis=1).max()]
    return index, np.take_along_axis(weights, index, axis=1)
