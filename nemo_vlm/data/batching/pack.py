"""Defines the pack: a micro-batch of samples that are concatenated without padding.

A pack lists its label rows and the source of each visual token, so the model never shifts labels or
searches for placeholders. Its arrays are NumPy, so every rank can read them without a GPU sync. A
row is an index into a pack's tokens, or into its patches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Boundaries:
    """The attention pattern of a pack: query segment i attends to key segment i.

    A segment has more keys than queries when it also attends to a shared prefix. A causal mask then
    aligns the last query with the last key.
    """

    cu_seqlens_q: Ints  # [segments + 1]: cumulative lengths, from 0
    cu_seqlens_k: Ints  # [segments + 1]
    key_rows: Ints | None = None  # [cu_seqlens_k[-1]]: the row of each key; None if key i is row i

    @classmethod
    def of(
        cls, queries: ArrayLike, keys: ArrayLike | None = None, key_rows: Ints | None = None
    ) -> Self:
        """Builds boundaries from each segment's lengths. `keys` defaults to `queries`."""
        keys = queries if keys is None else keys
        return cls(_offsets(queries), _offsets(keys), key_rows)

    @cached_property
    def query_lengths(self) -> Ints:
        return np.diff(self.cu_seqlens_q)

    @cached_property
    def key_lengths(self) -> Ints:
        return np.diff(self.cu_seqlens_k)


def _offsets(lengths: ArrayLike) -> Ints:
    """Returns the cumulative sums of the lengths, starting with 0."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


@dataclass(frozen=True, eq=False)
class PackedSample:
    """Says where one sample is in a pack."""

    index: int  # in its dataset
    rows: Ints  # [sample tokens]: the row of each in the pack, a shared prefix included
    answers: Sequence[Ints] = ()  # the sample's targets, split by answer
    fields: dict[str, Any] = field(default_factory=dict)  # the record's fields for the objective
    copy: int = 0  # which rollout of the record this is, if each has tokens of its own


@dataclass(frozen=True, eq=False)
class Picture:
    """An image, a tile or a video's temporal slice, resized but not yet cut into patches."""

    row: int  # the row of its first patch in this rank's shard; negative if it starts before that
    # [frames, height, width, channels]. A single frame or a single (grey) channel is broadcast.
    values: NDArray[np.uint8]
    digest: bytes = b""  # a hash of `values`, if the feature cache needs one


@dataclass(frozen=True, eq=False)
class MediaInputs:
    """What a transformers processor made of one sample's images and videos."""

    rows: range  # their tokens in the pack
    arrays: dict[str, Any]  # the model's arguments, such as `pixel_values`
    # Arguments with a value for each token: the one before `rows`, theirs, and the one after.
    per_token: dict[str, np.ndarray]
    digest: bytes  # a hash of `arrays`


@dataclass(frozen=True, eq=False)
class Pack:
    """One micro-batch, with everything that the forward pass and the loss need."""

    samples: tuple[PackedSample, ...]
    tokens: Ints  # [tokens]
    positions: Ints  # [3, tokens]: time, height, width
    boundaries: Boundaries
    visual_sources: Ints  # [tokens]: the row of the connector's output that goes here, or -1

    # A vision input is what the vision encoder takes as one input: an image, a tile or a video.
    grids: Ints  # [inputs, 3]: temporal slices, rows and columns of patches
    grid_samples: Ints  # [inputs]: the first sample that uses each, as an index into `samples`

    label_rows: Ints  # [labels]: the rows that predict a token; shared rows may repeat
    targets: Ints  # [labels]: the token that each label row predicts
    label_samples: Ints  # [labels]: an index into `samples`

    # Only the first pipeline stage decodes media. Patches run over all inputs in natural order
    # (slice, row, column), and each rank holds `shard_rows` of them.
    pixels: NDArray[np.uint8] | None = None  # [patches, channel * frame * row * column]
    decoded: NDArray[np.bool_] | None = None  # [samples]: False if its media failed on this rank
    pictures: tuple[Picture, ...] | None = None  # in place of `pixels`; the GPU cuts the patches
    media: tuple[MediaInputs, ...] = ()  # in place of both, for the transformers backend

    @property
    def patches(self) -> int:
        """The number of vision patches in the whole pack, before sharding."""
        return int(self.grids.prod(axis=1).sum())


_EMPTY = np.zeros(0, dtype=np.int64)

# For a rank with no samples, and to round up a virtual pipeline's micro-batches.
DUMMY_PACK = Pack(
    samples=(),
    tokens=np.zeros(1, dtype=np.int64),
    positions=np.zeros((3, 1), dtype=np.int64),
    boundaries=Boundaries.of([1]),
    visual_sources=np.full(1, -1),
    grids=_EMPTY.reshape(0, 3),
    grid_samples=_EMPTY,
    label_rows=_EMPTY,
    targets=_EMPTY,
    label_samples=_EMPTY,
)


def shard_rows(rows: int, rank: int, num_shards: int) -> range:
    """Returns a rank's contiguous shard of the rows. The last shards may be short or empty."""
    size = -(-rows // num_shards)
    return range(min(rank * size, rows), min((rank + 1) * size, rows))
