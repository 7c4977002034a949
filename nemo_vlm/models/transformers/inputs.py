"""Cuts a pack into the sequences and segments that a transformers model is called on."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from nemo_vlm.config.errors import require
from nemo_vlm.data.batching.pack import Boundaries, Ints, Pack
from nemo_vlm.parallel.mappings import to_device

NO_LATER_IMAGES = (
    "This model cannot take images after it has begun to answer, as its forward pass needs all of "
    "them at once. Use tools that return only text."
)


@dataclass(frozen=True, eq=False)
class Segment:
    """Some rows of a pack, and the segment that they continue, if any."""

    rows: Ints
    parent: "Segment | None" = None

    @property
    def chain(self) -> list["Segment"]:
        """The segments of its sequence, from the first up to this one."""
        return [*self.parent.chain, self] if self.parent else [self]

    @property
    def whole(self) -> "Segment":
        """Its sequence so far, as one segment."""
        return Segment(np.concatenate([segment.rows for segment in self.chain]))


def segments_of(pack: Pack, cuts: Iterable[int] = ()) -> list[Segment]:
    """Returns a pack's segments, each after its parent. None has more than one vision input.

    Args:
        pack: The pack, with its `media`.
        cuts: Further rows at which to start a new segment.
    """
    bounds, starts = pack.boundaries, [media.rows.start for media in pack.media]
    by_last_row: dict[int, Segment] = {}
    for number, (start, stop) in enumerate(pairwise(bounds.cu_seqlens_q.tolist())):
        parent = None
        if bounds.key_rows is not None and bounds.key_lengths[number] > stop - start:
            last_shared = bounds.cu_seqlens_k[number + 1] - (stop - start) - 1
            parent = by_last_row[bounds.key_rows[last_shared]]
        later_media = [row for row in starts if start <= row < stop][1:]
        edges = sorted({start, stop, *later_media, *(row for row in cuts if start < row < stop)})
        for first, end in pairwise(edges):
            parent = by_last_row[end - 1] = Segment(np.arange(first, end), parent)
    return list(by_last_row.values())


def last_segments(segments: Sequence[Segment]) -> list[Segment]:
    """Returns the segments that no other continues. Each ends one of the pack's sequences."""
    parents = {segment.parent for segment in segments}
    return [segment for segment in segments if segment not in parents]


def boundaries_of(segments: Sequence[Segment]) -> Boundaries:
    """Returns the attention pattern of the segments when they are placed end to end."""
    lengths = [len(segment.rows) for segment in segments]
    if not any(segment.parent for segment in segments):
        return Boundaries.of(lengths)
    rows = dict(zip(segments, np.split(np.arange(sum(lengths)), np.cumsum(lengths)), strict=False))
    keys = [np.concatenate([rows[each] for each in segment.chain]) for segment in segments]
    return Boundaries.of(lengths, list(map(len, keys)), np.concatenate(keys))


def media_in(pack: Pack, rows: Ints) -> int | None:
    """Returns the index in `pack.media` of the vision input among these rows, if there is one."""
    found = [number for number, media in enumerate(pack.media) if media.rows.start in rows]
    require(len(found) <= 1, NO_LATER_IMAGES)
    return found[0] if found else None


def model_inputs(
    pack: Pack, rows: Ints, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """Returns the arguments of the model's forward pass on these rows, as a batch of one."""

    def to_tensors(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(to_tensors, value))
        if not isinstance(value, np.ndarray):
            return value
        tensor = to_device(value, device)
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.ndim > 1 else tensor

    arrays = {"input_ids": pack.tokens[rows][None], "attention_mask": np.ones((1, len(rows)), int)}
    if (number := media_in(pack, rows)) is not None:
        media = pack.media[number]
        offsets = np.arange(len(rows)) - rows.tolist().index(media.rows.start)
        entries = offsets.clip(-1, len(media.rows)) + 1
        arrays |= {name: values[entries][None] for name, values in media.per_token.items()}
        arrays |= media.arrays
    return {name: to_tensors(value) for name, value in arrays.items()}


def digest_of(value: Any) -> bytes:
    """Hashes a processor's outputs, to name their features in the cache."""
    if isinstance(value, np.ndarray):
        digest = hashlib.sha256(repr((value.shape, value.dtype)).encode())
        digest.update(np.ascontiguousarray(value).data)
        return digest.digest()
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        value = [(key, digest_of(item)) for key, item in items]
    return hashlib.sha256(repr(value).encode()).digest()
