"""Defines low-rank adapters for the tensor-parallel linear layers."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_vlm.nn.dropout import tensor_parallel_dropout
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.mappings import enter_tensor_region, leave_tensor_region
from nemo_vlm.parallel.sharding import ShardedParameter


def is_adapted(name: str, setup: ModelSetup) -> bool:
    return setup.lora is not None and name in (setup.lora.modules or (name,))


def mark_as_adapter(*parameters: nn.Parameter) -> None:
    for parameter in parameters:
        parameter.is_adapter = True  # type: ignore[attr-defined]


def is_adapter(sharded: ShardedParameter) -> bool:
    return getattr(sharded.parameter, "is_adapter", False)


class _Adapter(nn.Module):
    """Adds `alpha / rank * B A x`. B starts at zero, and A with peft's standard deviation."""

    def __init__(self, inputs: int, own_inputs: int, own_outputs: int, setup: ModelSetup) -> None:
        super().__init__()
        assert setup.lora is not None
        self.groups, self.dropout = setup.groups, setup.lora.dropout
        self.scale = setup.lora.alpha / setup.lora.rank
        self.std = 1 / math.sqrt(3 * inputs)
        self.lora_a = nn.Parameter(torch.zeros(setup.lora.rank, own_inputs, **setup.factory))
        self.lora_b = nn.Parameter(torch.zeros(own_outputs, setup.lora.rank, **setup.factory))
        mark_as_adapter(self.lora_a, self.lora_b)


class ColumnAdapter(_Adapter):
    """Adapts a column-parallel layer: A is replicated, and B is sharded by rows."""

    def __init__(self, inputs: int, outputs: int, setup: ModelSetup) -> None:
        super().__init__(inputs, inputs, -(-outputs // setup.groups.tensor.size()), setup)
        self.outputs = outputs

    def forward(self, rows: Tensor, result: Tensor) -> Tensor:
        low = enter_tensor_region(self.low(rows), self.groups)
        return result.addmm(low, self.lora_b.T, alpha=self.scale)

    def low(self, rows: Tensor) -> Tensor:
        """Returns `A x` for this rank's rows."""
        return F.linear(F.dropout(rows, self.dropout, self.training), self.lora_a)

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        yield ShardedParameter.replicated(f"{path}.lora_a", self.lora_a, self.std)
        yield ShardedParameter.split(
            self.lora_b, {f"{path}.lora_b": self.outputs}, 0, self.groups.tensor
        )


class RowAdapter(_Adapter):
    """Adapts a row-parallel layer: A is sharded by columns, and B is replicated."""

    def __init__(self, inputs: int, outputs: int, setup: ModelSetup) -> None:
        super().__init__(inputs, -(-inputs // setup.groups.tensor.size()), outputs, setup)
        self.inputs = inputs

    def forward(self, columns: Tensor, result: Tensor) -> Tensor:
        columns = tensor_parallel_dropout(columns, self.dropout, self.training, self.groups)
        low = leave_tensor_region(F.linear(columns, self.lora_a), self.groups)
        return result.addmm(low, self.lora_b.T, alpha=self.scale)

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        lengths = {f"{path}.lora_a": self.inputs}
        yield ShardedParameter.split(self.lora_a, lengths, 1, self.groups.tensor, self.std)
        yield ShardedParameter.replicated(f"{path}.lora_b", self.lora_b)
