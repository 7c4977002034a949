"""Reads an embedding or output layer with more rows than were stored, or with some replaced."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_vlm.checkpoint.hf.safetensors_io import Region
from nemo_vlm.planning.shapes import Shapes, is_token_table


class TokenRows(NamedTuple):
    """Some tokens' rows of a table."""

    ids: Sequence[int]
    values: Tensor  # [len(ids), width]


def grown(shapes: Shapes, vocab_size: int) -> Shapes:
    """Returns the shapes with at least `vocab_size` rows in every table of tokens."""
    return {
        name: (max(shape[0], vocab_size), *shape[1:]) if is_token_table(name) else shape
        for name, shape in shapes.items()
    }


def read_padded(
    read: Callable[[str, Region | None], Tensor],
    stored: Shapes,
    wanted: Shapes,
    name: str,
    region: Region | None = None,
) -> Tensor:
    """Returns a weight or a region of it, with zeros in any rows that its source lacks.

    Args:
        read: Reads from the source.
        stored: The shapes in the source.
        wanted: The shapes in the model.
        name: The weight.
        region: The region of the model's weight, or None for all of it.
    """
    if not is_token_table(name) or (available := stored[name][0]) >= wanted[name][0]:
        return read(name, region)
    rows, columns = region or tuple(slice(0, size) for size in wanted[name])
    start, stop = min(rows.start, available), min(rows.stop, available)
    values = read(name, (slice(start, stop) if start < stop else slice(0, 1), columns))
    return F.pad(values[: stop - start], (0, 0, 0, rows.stop - rows.start - (stop - start)))


def replace_rows(table: Tensor, new: TokenRows | None, region: Region | None = None) -> Tensor:
    """Returns a copy of a table's region with the new rows that fall in it, or else `table`.

    The copy's dtype holds both the old and the new values exactly.
    """
    if new is None:
        return table
    rows, columns = region or (slice(0, len(table)), slice(None))
    ids = torch.tensor(new.ids) - rows.start
    if not (inside := (ids >= 0) & (ids < len(table))).any():
        return table
    result = table.to(torch.promote_types(table.dtype, new.values.dtype), copy=True)
    return result.index_copy_(0, ids[inside], new.values[inside, columns].to(result.dtype))
