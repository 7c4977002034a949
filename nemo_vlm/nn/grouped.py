"""Defines a linear layer for each of a rank's experts, which all run as one grouped product."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_vlm.device.kernels import add_matmul
from nemo_vlm.nn.lora import is_adapted, mark_as_adapter
from nemo_vlm.nn.matmul import has_main_grad
from nemo_vlm.nn.quantized import quantize, values_of
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.mappings import to_device
from nemo_vlm.parallel.sharding import ShardedParameter

_ALIGNED = 8  # the grouped kernel's rows must start at multiples of 16 bytes


class GroupedLinear(nn.Module):
    """Holds `[experts, outputs, inputs]` of one expert-parallel rank, and perhaps an adapter."""

    def __init__(self, name: str, shape: tuple[int, ...], std: float, setup: ModelSetup) -> None:
        super().__init__()
        self.experts, outputs, inputs = shape
        self.group = setup.groups.expert

        def zeros(*sizes: int) -> nn.Parameter:
            own = self.experts // self.group.size()
            return nn.Parameter(torch.zeros(own, *sizes, **setup.factory))

        self.weight, self.stds = zeros(outputs, inputs), {"weight": std}
        quantize(self.weight, setup.quantize)
        self.lora = setup.lora if is_adapted(name, setup) else None
        if self.lora:
            self.lora_a, self.lora_b = zeros(self.lora.rank, inputs), zeros(outputs, self.lora.rank)
            self.stds["lora_a"] = 1 / math.sqrt(3 * inputs)
            mark_as_adapter(self.lora_a, self.lora_b)

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Maps `[rows, inputs]` to `[rows, outputs]`. Each expert takes the next `counts` rows."""
        result = _Grouped.apply(rows, self.weight, counts)
        if not self.lora:
            return result
        low = _Grouped.apply(F.dropout(rows, self.lora.dropout, self.training), self.lora_a, counts)
        update = _Grouped.apply(low, self.lora_b, counts)
        return result.add(update, alpha=self.lora.alpha / self.lora.rank)

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        for name, parameter in self.named_parameters():
            lengths = {f"{path}.{name}": self.experts}
            blocks = ShardedParameter.split(parameter, lengths, 0, self.group).blocks
            yield ShardedParameter(parameter, blocks, std=self.stds.get(name), expert_parallel=True)


class _Grouped(torch.autograd.Function):
    """Gives the weight a gradient even with no rows, as DDP waits for one."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.weight, ctx.counts = weight, counts
        return _multiply(rows, values_of(weight).mT, counts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), weight, counts = ctx.saved_tensors, ctx.weight, ctx.counts
        for_rows = ctx.needs_input_grad[0]
        grad_input = _multiply(gradient, values_of(weight), counts) if for_rows else None
        if rows is None:
            return grad_input, None, None
        total = weight.main_grad if has_main_grad(weight) else torch.zeros_like(weight)
        _add_weight_gradients(total, gradient, rows, counts)
        return grad_input, None if has_main_grad(weight) else total, None


def has_grouped_kernel(rows: Tensor) -> bool:
    """Returns whether to use `grouped_mm`. On a CPU, a matmul for each expert is as fast."""
    return rows.is_cuda


def _multiply(rows: Tensor, matrices: Tensor, counts: list[int]) -> Tensor:
    """Multiplies each group of `[rows, inputs]` by its own of `[groups, inputs, outputs]`."""
    _, inputs, outputs = matrices.shape
    if has_grouped_kernel(rows) and len(rows):
        if inputs % _ALIGNED or outputs % _ALIGNED:
            matrices = F.pad(matrices, (0, -outputs % _ALIGNED, 0, -inputs % _ALIGNED))
        result = F.grouped_mm(_aligned(rows), matrices, offs=_ends(counts, rows.device))
        return result[:, :outputs].contiguous()
    result = rows.new_empty(len(rows), outputs)
    for own, matrix, out in zip(rows.split(counts), matrices, result.split(counts), strict=True):
        torch.mm(own, matrix, out=out)
    return result


def _add_weight_gradients(total: Tensor, gradient: Tensor, rows: Tensor, counts: list[int]) -> None:
    if has_grouped_kernel(rows) and len(rows):
        each = F.grouped_mm(_aligned(gradient).T, _aligned(rows), offs=_ends(counts, rows.device))
        idle = to_device(np.flatnonzero(np.equal(counts, 0)), rows.device)
        each.index_fill_(0, idle, 0)  # the kernel may leave an empty group's result unwritten
        total.add_(each[:, : total.shape[1], : total.shape[2]])
        return
    for own, left, right in zip(total, gradient.split(counts), rows.split(counts), strict=True):
        if len(left):
            add_matmul(own, left.T, right)


def _aligned(rows: Tensor) -> Tensor:
    missing = -rows.shape[1] % _ALIGNED
    return F.pad(rows, (0, missing)) if missing else rows.contiguous()


def _ends(counts: list[int], device: torch.device) -> Tensor:
    return to_device(np.cumsum(counts, dtype=np.int32), device)
