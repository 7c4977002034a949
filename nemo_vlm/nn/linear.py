"""Extends megatron-core's tensor-parallel linear layers to any width, with names and adapters.

A width that does not divide among the ranks is padded with zeros, which get no gradient.
"""

from collections.abc import Iterator
from typing import cast

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from nemo_vlm.nn.fp8 import FP8Linear
from nemo_vlm.nn.lora import ColumnAdapter, RowAdapter, is_adapted
from nemo_vlm.nn.matmul import linear
from nemo_vlm.nn.overlap import GatherAndMultiply, MultiplyAndScatter
from nemo_vlm.nn.quantized import QuantizedLinear, quantize, quantized
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.mappings import enter_tensor_region, leave_tensor_region
from nemo_vlm.parallel.sharding import ShardedParameter


class ColumnLinear(ColumnParallelLinear):
    """Fuses named layers that share an input. Each rank holds some columns of every one."""

    def __init__(
        self, inputs: int, outputs: dict[str, int], bias: bool, std: float, setup: ModelSetup
    ) -> None:
        group = setup.groups.tensor
        widths = [-(-width // group.size()) for width in outputs.values()]
        super().__init__(
            inputs,
            sum(widths) * group.size(),
            config=setup.linear_config,
            init_method=None,
            bias=bias,
            skip_bias_add=True,  # it would copy the output to add the bias
            tp_group=group,
        )
        _clear(self, setup)
        self.outputs, self.widths, self.std = outputs, widths, std
        self.group, self.setup = group, setup
        self.adapters = nn.ModuleDict(
            {
                name: ColumnAdapter(inputs, width, setup)
                for name, width in outputs.items()
                if is_adapted(name, setup)
            }
        )

    def forward(self, rows: Tensor) -> Tensor:
        """Maps `[rows, inputs]` to this rank's columns of each output, side by side."""
        setup = self.setup
        if self.group.size() == 1 or _has_own_matmul(self):
            fused = _local_linear(self, enter_tensor_region(rows, setup.groups), self.bias)
        elif setup.tp_comm_overlap:
            fused = _plus(GatherAndMultiply.apply(rows, self.weight, self.group), self.bias)
        else:
            fused, bias = super().forward(rows)
            fused = fused if bias is None else fused.add_(bias)
        if not self.adapters:
            return fused
        # One matmul serves all adapters, added in place: each B is a block of its weight.
        lows: list[Tensor] = []
        blocks: list[Tensor] = []
        for name, width in zip(self.outputs, self.widths, strict=True):
            if name in self.adapters:
                adapter = cast(ColumnAdapter, self.adapters[name])
                lows.append(adapter.low(rows))
                blocks.append(adapter.lora_b)
            else:
                blocks.append(fused.new_zeros(width, 0))
        low = enter_tensor_region(torch.cat(lows, dim=1), setup.groups)
        add = fused.addmm if setup.tp_comm_overlap else fused.addmm_  # its output is a view
        return add(low, torch.block_diag(*blocks).T, alpha=adapter.scale)

    def split(self, fused: Tensor) -> tuple[Tensor, ...]:
        return fused.split(self.widths, dim=1)

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        parent = path.rpartition(".")[0]
        for kind, parameter in self.named_parameters(recurse=False):
            lengths = {f"{parent}.{name}.{kind}": width for name, width in self.outputs.items()}
            std = self.std if kind == "weight" else None
            yield ShardedParameter.split(parameter, lengths, 0, self.group, std)
        for name, adapter in self.adapters.items():
            yield from adapter.sharded_parameters(f"{parent}.{name}")  # type: ignore[operator]


class RowLinear(RowParallelLinear):
    """Takes each rank's shard of the columns, as a `ColumnLinear` leaves them."""

    def __init__(
        self, name: str, inputs: int, outputs: int, bias: bool, std: float, setup: ModelSetup
    ) -> None:
        group = setup.groups.tensor
        super().__init__(
            -(-inputs // group.size()) * group.size(),
            outputs,
            config=setup.linear_config,
            init_method=None,
            bias=bias,
            input_is_parallel=True,
            skip_bias_add=False,
            tp_group=group,
        )
        _clear(self, setup)
        self.inputs, self.std, self.group, self.setup = inputs, std, group, setup
        self.adapter = RowAdapter(inputs, outputs, setup) if is_adapted(name, setup) else None

    def forward(self, columns: Tensor) -> Tensor:
        """Maps `[rows, inputs / ranks]` to `[rows, outputs]`."""
        setup = self.setup
        if self.group.size() == 1:
            result = _local_linear(self, columns, self.bias)
        elif _has_own_matmul(self):
            summed = leave_tensor_region(_local_linear(self, columns), setup.groups)
            result = _plus(summed, self.bias)
        elif setup.tp_comm_overlap:
            result = _plus(MultiplyAndScatter.apply(columns, self.weight, self.group), self.bias)
        else:
            result = super().forward(columns)[0]
        return self.adapter(columns, result) if self.adapter else result

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        yield ShardedParameter.split(
            self.weight, {f"{path}.weight": self.inputs}, 1, self.group, self.std
        )
        if self.adapter:
            yield from self.adapter.sharded_parameters(path)


def replicated_linear(
    name: str, inputs: int, outputs: int, std: float, setup: ModelSetup, bias: bool = False
) -> ColumnLinear:
    """Builds a linear layer that every tensor-parallel rank holds whole."""
    return ColumnLinear(inputs, {name: outputs}, bias, std, setup.replicated())


def _is_fp8(layer: ColumnLinear | RowLinear) -> bool:
    """Returns whether to use FP8: only in training, so that evaluation matches an export."""
    return layer.setup.fp8 and layer.training


def _has_own_matmul(layer: ColumnLinear | RowLinear) -> bool:
    """Returns whether the layer multiplies in a way that megatron-core's cannot."""
    return _is_fp8(layer) or bool(quantized(layer.weight))


def _local_linear(
    layer: ColumnLinear | RowLinear, rows: Tensor, bias: Tensor | None = None
) -> Tensor:
    if _is_fp8(layer):
        return _plus(FP8Linear.apply(rows, layer.weight, layer.setup.compiles), bias)
    if weight := quantized(layer.weight):
        return QuantizedLinear.apply(rows, weight, bias)
    return linear(rows, layer.weight, bias)


def _plus(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result + bias


def _clear(layer: ColumnLinear | RowLinear, setup: ModelSetup) -> None:
    quantize(layer.weight, setup.quantize)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
