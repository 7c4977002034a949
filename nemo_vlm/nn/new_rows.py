"""Defines the trainable rows that stand in for a few tokens' rows in a frozen table."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.device.kernels import add_matmul
from nemo_vlm.parallel.sharding import Block, ShardedParameter
from nemo_vlm.planning.shapes import NEW_ROWS


class LocalRows(NamedTuple):
    """The new rows that lie in one rank's shard of the vocabulary. There may be none."""

    ids: Tensor  # [count]: their positions in the shard
    weight: Tensor  # [count, width]

    def replace_logits(self, logits: Tensor, hidden: Tensor) -> Tensor:
        """Overwrites the new tokens' columns of `[labels, vocabulary]`, and returns it."""
        return logits.index_copy_(1, self.ids, hidden @ self.weight.T)

    def backward(self, grad_logits: Tensor, hidden: Tensor, grad_weight: Tensor) -> Tensor:
        """Takes the new tokens' columns out of `grad_logits`, leaving zeros for the frozen table.

        Args:
            grad_logits: `[labels, vocabulary]`, which is changed in place.
            hidden: The output layer's `[labels, width]` input.
            grad_weight: `[count, width]` in fp32, to which the rows' gradient is added.

        Returns:
            The new rows' share of the gradient of `hidden`.
        """
        columns = grad_logits.index_select(1, self.ids)
        grad_logits.index_fill_(1, self.ids, 0)
        if len(self.ids):
            add_matmul(grad_weight, columns.T, hidden)
        return columns @ self.weight


class NewRows(nn.Module):
    """Holds this rank's new rows of one table, so that only they get gradients and optimizer state.

    Each row lies on the tensor-parallel rank that holds its token. A rank with none holds a row
    of padding, as DDP and the optimizer need every parameter to have values.

    Args:
        ids: The new tokens' ids, in ascending order.
        shard: The ids in this rank's shard of the table.
        width: The length of a row.
        setup: The run's process groups, dtype and device.
    """

    ids: Tensor  # [rows]: each row's position in the shard, or -1 for padding

    def __init__(self, ids: Sequence[int], shard: range, width: int, setup: ModelSetup) -> None:
        super().__init__()
        local_ids = [id_ - shard.start for id_ in ids if id_ in shard]
        self.total, self.count = len(ids), len(local_ids)
        self.first = sum(id_ < shard.start for id_ in ids)
        self.is_sharded = setup.groups.tensor.size() > 1
        positions = torch.tensor(local_ids or [-1], device=setup.device)
        self.register_buffer("ids", positions, persistent=False)
        self.weight = nn.Parameter(torch.zeros(len(positions), width, **setup.factory))

    @property
    def local(self) -> LocalRows:
        """The rows without any padding."""
        return LocalRows(self.ids[: self.count], self.weight[: self.count])

    def find(self, local_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a row of `weight` for each of `[tokens]`, and whether it is that token's."""
        slots = torch.searchsorted(self.ids, local_ids.contiguous()).clamp(max=len(self.ids) - 1)
        return slots, self.ids[slots] == local_ids

    def describe(self, table: str, std: float) -> ShardedParameter:
        """Describes `weight` as a shard of the `[len(ids), width]` weight `<table>.new_rows`."""
        name, width = f"{table}.{NEW_ROWS}", self.weight.shape[1]
        block = Block(name, (self.total, width), (self.first, 0), (0, 0), (self.count, width))
        blocks = (block,) if self.count else ()
        return ShardedParameter(self.weight, blocks, self.is_sharded, std, names=(name,))


def is_new_rows(sharded: ShardedParameter) -> bool:
    """Returns whether this is the weight of a `NewRows`."""
    return any(name.endswith(f".{NEW_ROWS}") for name in sharded.names)
