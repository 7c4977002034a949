"""Plans how a recurrent layer processes a pack: each segment's initial state, and its chunks.

A segment starts from a zero state, or continues from a shared prefix in the same pack or from a
state in the KV cache.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_vlm.data.batching.pack import Boundaries, Ints
from nemo_vlm.nn.gated_delta_net.spec import CHUNK
from nemo_vlm.parallel.mappings import to_device


class Level(NamedTuple):
    """The chunks that have the same number of predecessors, and so can run as one batch."""

    chunks: int
    # [chunks]: the index of each initial state among the previous level's states. None if they are
    # already in order. For the first level, it is the index of each chunk's segment.
    parents: Tensor | None
    # The first `continued` chunks have a successor, which needs their final state.
    continued: int


@dataclass(frozen=True, eq=False)
class Segments:
    """The indexes with which the convolution and the chunked delta rule read a pack."""

    by_end: dict[int, int]  # maps a segment's last row to the segment's index

    # The convolution's input: each segment, preceded by its `history` earlier rows. These index the
    # pack's rows with one row of zeros appended, or with each segment's cached rows.
    windows: Tensor
    tails: Tensor  # [segments, history]: the rows that a later segment's convolution needs
    convolved: Tensor  # [rows]: where each row is in the convolution's output

    levels: list[Level]
    chunk_rows: Tensor  # [chunks, length], level by level. Padding repeats a row.
    is_real: Tensor  # [chunks, length]: False for padding
    places: Tensor  # [rows]: where each row is among the chunks' rows
    last_chunks: list[int]  # the index of each segment's last chunk


@lru_cache(maxsize=8)
def plan_segments(
    boundaries: Boundaries, history: int, device: torch.device, has_past: bool = False
) -> Segments:
    """Plans a pack once for all layers.

    Args:
        boundaries: The pack's segments.
        history: The convolution's kernel size minus 1.
        device: Where to put the indexes.
        has_past: Whether every segment continues from the KV cache.
    """
    lengths, starts = boundaries.query_lengths, boundaries.cu_seqlens_q
    rows, stops = int(starts[-1]), boundaries.cu_seqlens_k[1:]
    keys = np.arange(rows) if boundaries.key_rows is None else boundaries.key_rows
    ends = keys[stops - 1].tolist()
    before = np.where(boundaries.key_lengths > lengths, keys[stops - lengths - 1], -1).tolist()
    by_end = {end: segment for segment, end in enumerate(ends)}
    parents = [by_end.get(row) for row in before]

    windows: list[Ints] = []
    for segment, parent in enumerate(parents):
        earlier = rows + has_past * (segment * history + np.arange(history))
        earlier = earlier if parent is None else windows[parent][len(windows[parent]) - history :]
        windows.append(np.concatenate([earlier, np.arange(starts[segment], starts[segment + 1])]))
    tails = np.stack([window[len(window) - history :] for window in windows])
    convolved = np.arange(rows) + history * np.arange(len(ends)).repeat(lengths)
    return Segments(
        by_end,
        to_device(np.concatenate(windows), device),
        to_device(tails, device),
        to_device(convolved, device),
        *_chunks(boundaries, parents, device),
    )


def _chunks(
    boundaries: Boundaries, parents: list[int | None], device: torch.device
) -> tuple[list[Level], Tensor, Tensor, Tensor, list[int]]:
    """Splits each segment into chunks, and sorts the chunks by their number of predecessors."""
    lengths, starts = boundaries.query_lengths, boundaries.cu_seqlens_q
    size = min(CHUNK, int(lengths.max()))
    chunks: list[tuple[int, int, int, int]] = []  # level, previous chunk, start row, stop row
    last: list[int] = []
    for segment, parent in enumerate(parents):
        previous = -1 if parent is None else last[parent]
        for start in range(starts[segment], starts[segment + 1], size):
            level = 0 if previous < 0 else chunks[previous][0] + 1
            chunks.append((level, previous, start, min(start + size, starts[segment + 1])))
            previous = len(chunks) - 1
        last.append(previous)
    depth, predecessor, first, stop = np.array(chunks).T
    is_continued = np.isin(np.arange(len(chunks)), predecessor)
    order = np.lexsort((~is_continued, depth))
    sorted_index = np.argsort(order)

    levels, offset = [], 0
    for level in range(depth.max() + 1):
        members = order[depth[order] == level]
        states = sorted_index[predecessor[members]] - offset
        if not level:
            states = starts.searchsorted(first[members])
        is_in_order = np.array_equal(states, np.arange(len(members)))
        parent_states = None if is_in_order else to_device(states, device)
        levels.append(Level(len(members), parent_states, int(is_continued[members].sum())))
        offset = sorted_index[members[0]]
    rows = first[order, None] + np.arange(size)
    is_real = rows < stop[order, None]
    places = np.flatnonzero(is_real)[np.argsort(rows[is_real])]
    arrays = np.minimum(rows, stop[order, None] - 1), is_real, places
    chunk_rows, real, row_places = (to_device(array, device) for array in arrays)
    return levels, chunk_rows, real, row_places, sorted_index[last].tolist()
