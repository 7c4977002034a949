"""Encodes a pack's images a few at a time, which on a CPU takes less memory and no more time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nemo_vlm.data.batching.pack import Ints, Pack
from nemo_vlm.models.native.vision.encoder import VisionEncoder
from nemo_vlm.models.native.vision.patches import cut_patches

_BATCH_PATCHES = 1024  # enough rows for a CPU's matmuls to reach their full speed


def encode_in_batches(encoder: VisionEncoder, pack: Pack) -> list[Tensor]:
    """Returns the features and taps of the pack's vision inputs, `[patches, width]` each.

    This rank must hold the whole encoder and the whole images.
    """
    outputs = []
    for rows, grids in _batches(pack.grids):
        features, taps = encoder(
            cut_patches(pack, rows, encoder.vision, encoder.setup.device), grids
        )
        outputs.append([features, *taps])
    return [torch.cat(tensors) for tensors in zip(*outputs, strict=True)]


def _batches(grids: Ints) -> Iterator[tuple[range, Ints]]:
    """Yields the patch rows and the grids of each run of inputs that reaches `_BATCH_PATCHES`."""
    first_input = first_row = 0
    for end_input, end_row in enumerate(grids.prod(axis=1).cumsum().tolist(), start=1):
        if end_row - first_row >= _BATCH_PATCHES or end_input == len(grids):
            yield range(first_row, end_row), grids[first_input:end_input]
            first_input, first_row = end_input, end_row
