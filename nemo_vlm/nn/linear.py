"""megatron-core's tensor-parallel linear layers, for any width, with names and adapters.

A width that does not divide among the ranks is padded with zeros, which get no gradient.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from nemo_vlm.nn.lora import ColumnAdapter, RowAdapter, is_adapted
from nemo_vlm.nn.product import product
from nemo_vlm.nn.setup import Setup
from nemo_vlm.parallel.pieces import Placement


class ColumnLinear(ColumnParallelLinear):
    """Several named layers on one input, in one product. Each rank has its share of each."""

    def __init__(
        self, inputs: int, outputs: dict[str, int], bias: bool, std: float, setup: Setup
    ) -> None:
        group = setup.groups.tensor
        widths = [-(-width // group.size()) for width in outputs.values()]
        super().__init__(
            inputs,
            sum(widths) * group.size(),
            config=setup.linear_config,
            init_method=None,
            bias=bias,
            skip_bias_add=True,  # it would copy the product to add it
            tp_group=group,
        )
        _zero(self)
        self.outputs, self.widths, self.std, self.group = outputs, widths, std, group
        self.adapters = nn.ModuleDict(
            {
                name: ColumnAdapter(inputs, width, setup)
                for name, width in outputs.items()
                if is_adapted(name, setup)
            }
        )

    def forward(self, rows: Tensor) -> Tensor:
        """`[rows, inputs]` to this rank's columns of each output, side by side."""
        if _is_plain(self):
            fused = product(rows, self.weight, self.bias)
        else:
            fused, bias = super().forward(rows)
            fused = fused if bias is None else fused.add_(bias)
        if not self.adapters:
            return fused
        results = [
            self.adapters[name](rows, result) if name in self.adapters else result
            for name, result in zip(self.outputs, self.split(fused), strict=True)
        ]
        return torch.cat(results, dim=1)

    def split(self, fused: Tensor) -> tuple[Tensor, ...]:
        return fused.split(self.widths, dim=1)

    def place(self, path: str) -> Iterator[Placement]:
        parent = path.rpartition(".")[0]
        for kind, parameter in self.named_parameters(recurse=False):
            lengths = {f"{parent}.{name}.{kind}": width for name, width in self.outputs.items()}
            std = self.std if kind == "weight" else None
            yield Placement.shared(parameter, lengths, 0, self.group, std)
        for name, adapter in self.adapters.items():
            yield from adapter.place(f"{parent}.{name}")  # type: ignore[operator]


class RowLinear(RowParallelLinear):
    """Takes each rank's share of the columns, as a `ColumnLinear` leaves them."""

    def __init__(
        self, name: str, inputs: int, outputs: int, bias: bool, std: float, setup: Setup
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
        _zero(self)
        self.inputs, self.std, self.group = inputs, std, group
        self.adapter = RowAdapter(inputs, outputs, setup) if is_adapted(name, setup) else None

    def forward(self, columns: Tensor) -> Tensor:
        """`[rows, inputs / ranks]` to `[rows, outputs]`."""
        result = (
            product(columns, self.weight, self.bias)
            if _is_plain(self)
            else super().forward(columns)[0]
        )
        return self.adapter(columns, result) if self.adapter else result

    def place(self, path: str) -> Iterator[Placement]:
        yield Placement.shared(
            self.weight, {f"{path}.weight": self.inputs}, 1, self.group, self.std
        )
        if self.adapter:
            yield from self.adapter.place(path)


def _is_plain(layer: ColumnLinear | RowLinear) -> bool:
    """megatron-core's forward pass needs a process group, which a part used on its own lacks. And
    for inference on one rank it adds nothing to the product but time.
    """
    infers = not (layer.training or torch.is_grad_enabled())
    return layer.group.size() == 1 and (infers or not dist.is_initialized())


def _zero(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
