"""Defines LoRA adapters for the tensor-parallel linear layers."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_vlm.config.run import LoraConfig
from nemo_vlm.nn.dropout import TensorParallelDropout
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.nn.tensor_region import TensorParallelRegion
from nemo_vlm.parallel.groups import ALONE
from nemo_vlm.parallel.sharding import ShardedParameter
from nemo_vlm.planning.shapes import FROZEN, TRAINED


class AdapterSettings(NamedTuple):
    """Describes an adapter, which adds `scale * B A x` to a layer's output."""

    rank: int
    scale: float = 1.0
    dropout: float = 0.0
    kind: str = FROZEN

    @classmethod
    def trained(cls, lora: LoraConfig) -> Self:
        """Returns the settings of the adapter that this run trains."""
        return cls(lora.rank, lora.alpha / lora.rank, lora.dropout, TRAINED)

    def parameter(self, setup: ModelSetup, *shape: int) -> nn.Parameter:
        """Returns a zeroed A or B matrix, which requires a gradient unless it is frozen."""
        is_trained = self.kind == TRAINED
        parameter = nn.Parameter(torch.zeros(shape, **setup.factory), requires_grad=is_trained)
        parameter.is_adapter = is_trained  # type: ignore[attr-defined]
        return parameter

    def std(self, in_features: int) -> float | None:
        """Returns the standard deviation of a new A, as in peft, or None if it is frozen."""
        return 1 / math.sqrt(3 * in_features) if self.kind == TRAINED else None


def is_adapted(name: str, setup: ModelSetup) -> bool:
    """Returns whether the linear layer `name` gets a trainable adapter."""
    return setup.lora is not None and name in (setup.lora.modules or (name,))


def is_adapter(sharded: ShardedParameter) -> bool:
    """Returns whether this is a weight of an adapter that the run trains."""
    return getattr(sharded.parameter, "is_adapter", False)


def is_frozen_adapter(sharded: ShardedParameter) -> bool:
    """Returns whether this is a weight of an earlier run's adapter."""
    return any(name.endswith((f".{FROZEN}_a", f".{FROZEN}_b")) for name in sharded.names)


class ColumnAdapter(nn.Module):
    """Adds LoRA to the layers `names` of a `ColumnLinear`, with a separate A and B for each.

    The A matrices are stacked in one replicated weight. The B matrices are stacked in another,
    which is sharded like the layer's weight and has unused rows for the layers that are not
    adapted.
    """

    owners: Tensor  # [local outputs, adapters, 1]: one-hot, the adapter of each output column

    def __init__(
        self,
        inputs: int,
        outputs: dict[str, int],
        names: list[str],
        settings: AdapterSettings,
        setup: ModelSetup,
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.names, self.settings = inputs, outputs, names, settings
        self.region = TensorParallelRegion(setup.groups)
        self.in_place = not setup.tp_comm_overlap  # the overlapped matmul returns a view
        tp_size, device = setup.groups.tensor.size(), setup.device
        owners = [
            torch.full((-(-width // tp_size),), names.index(name) if name in names else -1)
            for name, width in outputs.items()
        ]
        one_hot = torch.cat(owners).to(device)[:, None] == torch.arange(len(names), device=device)
        self.register_buffer("owners", one_hot[:, :, None], persistent=False)
        self.lora_a = settings.parameter(setup, len(names) * settings.rank, inputs)
        self.lora_b = settings.parameter(setup, len(one_hot), settings.rank)

    def forward(self, rows: Tensor, result: Tensor) -> Tensor:
        """Adds the update for `[rows, inputs]` to the layer's `result`, perhaps in place."""
        rank, scale, dropout, _ = self.settings
        if dropout and self.training:  # each adapter draws its own mask, as in peft
            down_parts = [F.linear(F.dropout(rows, dropout), a) for a in self.lora_a.split(rank)]
            down = torch.cat(down_parts, dim=1)
        else:
            down = F.linear(rows, self.lora_a)
        block_diagonal = (self.lora_b[:, None] * self.owners).flatten(1)
        return _add_product(result, self.region.enter(down), block_diagonal, scale, self.in_place)

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        """Yields the A and B matrices. `path` names the parent module of the fused layers."""
        settings, group = self.settings, self.region.groups.tensor
        a_widths = {f"{path}.{name}.{settings.kind}_a": settings.rank for name in self.names}
        yield ShardedParameter.split(self.lora_a, a_widths, 0, ALONE, settings.std(self.inputs))
        b_names = {name: f"{path}.{name}.{settings.kind}_b" for name in self.outputs}
        widths = {b_names[name]: width for name, width in self.outputs.items()}
        adapted = [b_names[name] for name in self.names]
        yield ShardedParameter.split(self.lora_b, widths, 0, group).only(adapted)


class RowAdapter(nn.Module):
    """Adapts a row-parallel layer: A is sharded by columns, and B is replicated."""

    def __init__(
        self, inputs: int, outputs: int, settings: AdapterSettings, setup: ModelSetup
    ) -> None:
        super().__init__()
        self.inputs, self.settings = inputs, settings
        self.region = TensorParallelRegion(setup.groups)
        self.dropout = TensorParallelDropout(settings.dropout, setup.groups)
        local_inputs = -(-inputs // setup.groups.tensor.size())
        self.lora_a = settings.parameter(setup, settings.rank, local_inputs)
        self.lora_b = settings.parameter(setup, outputs, settings.rank)

    def forward(self, columns: Tensor, result: Tensor) -> Tensor:
        """Returns the layer's `result` plus the update for this rank's `columns`."""
        columns = self.dropout(columns) if self.settings.dropout else columns
        down = self.region.leave(F.linear(columns, self.lora_a))
        return _add_product(result, down, self.lora_b, self.settings.scale, in_place=False)

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        name, std = f"{path}.{self.settings.kind}", self.settings.std(self.inputs)
        group = self.region.groups.tensor
        yield ShardedParameter.split(self.lora_a, {f"{name}_a": self.inputs}, 1, group, std)
        yield ShardedParameter.replicated(f"{name}_b", self.lora_b)


def _add_product(result: Tensor, down: Tensor, up: Tensor, scale: float, in_place: bool) -> Tensor:
    """Returns `result + scale * down @ up.T`."""
    if torch.compiler.is_compiling():  # scaling the wide product would take an extra kernel
        return result + F.linear(down * scale, up)
    return (result.addmm_ if in_place else result.addmm)(down, up.T, alpha=scale)
