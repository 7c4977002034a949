"""Builds LayerNorm and RMSNorm layers."""

import weakref
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_vlm.config.parts import Normalization, StackConfig
from nemo_vlm.data.batching.pack import shard_rows
from nemo_vlm.nn import fused
from nemo_vlm.nn.opaque import make_handle, opaque
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.device.kernels import Kernels, kernels
from nemo_vlm.parallel.sharding import ShardedParameter


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Computes RMSNorm with torch's fused kernel on a GPU, and with `fused.RMSNorm` on a CPU."""
    return (fused.RMSNorm.formula if x.is_cuda else fused.RMSNorm.of)(x, weight, epsilon)


def unweighted_norm(x: Tensor, epsilon: float) -> Tensor:
    """Computes RMSNorm without a learned weight."""
    return rms_norm(x, x.new_ones(x.shape[-1]), epsilon)


class RMSNorm(nn.RMSNorm):
    """torch's RMSNorm module, with a faster implementation on a CPU."""

    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class ZeroCenteredRMSNorm(RMSNorm):
    """RMSNorm that scales by `1 + weight`, in fp32, as half precision would lose small weights."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.float(), 1 + self.weight.float(), self.eps).to(x.dtype)


def stack_norm(stack: StackConfig, setup: ModelSetup, width: int | None = None) -> nn.Module:
    """Builds a norm of the stack's type. The width defaults to the stack's hidden size."""
    width = width or stack.hidden_size
    return build_norm(width, stack.normalization, stack.layernorm_epsilon, setup)


def layer_scale(stack: StackConfig, setup: ModelSetup) -> nn.Parameter | None:
    """Builds the learned scale of a sublayer's output, or returns None if the stack has none."""
    if not stack.layer_scale:
        return None
    return nn.Parameter(torch.ones(stack.hidden_size, **setup.factory))


def build_norm(width: int, kind: Normalization, epsilon: float, setup: ModelSetup) -> nn.Module:
    """Builds a norm. It uses Apex's kernel if that is installed and the layer is not compiled."""
    if kind == "ZeroCenteredRMSNorm":
        return ZeroCenteredRMSNorm(width, eps=epsilon, **setup.factory)
    available = Kernels() if setup.use_compile else kernels()  # the compiler cannot trace Apex
    norm = available.layer_norm if kind == "LayerNorm" else available.rms_norm
    return (RMSNorm if norm is nn.RMSNorm else norm)(width, eps=epsilon).to(**setup.factory)


class TensorParallelNorm(nn.Module):
    """Normalizes over columns that are sharded among tensor-parallel ranks, and perhaps padded."""

    def __init__(self, width: int, kind: Normalization, epsilon: float, setup: ModelSetup) -> None:
        super().__init__()
        self.width, self.epsilon, self.group = width, epsilon, setup.groups.tensor
        self.is_split, self.handle = self.group.size() > 1, make_handle(weakref.ref(self))
        self.local_width = len(shard_rows(width, self.group.rank(), self.group.size()))
        padded = -(-width // self.group.size())
        self.weight = nn.Parameter((torch.arange(padded) < self.local_width).to(**setup.factory))
        self.bias = nn.Parameter(torch.zeros_like(self.weight)) if kind == "LayerNorm" else None

    def forward(self, columns: Tensor) -> Tensor:
        real = columns[:, : self.local_width].float()
        if self.bias is not None:
            real = real - self._mean(real)
        real = real * torch.rsqrt(self._mean(real.square()) + self.epsilon)
        scaled = (
            F.pad(real.to(columns.dtype), (0, columns.shape[1] - self.local_width)) * self.weight
        )
        return scaled if self.bias is None else scaled + self.bias

    def _mean(self, values: Tensor) -> Tensor:
        """Returns each row's mean over the columns of all ranks, as `[rows, 1]`."""
        total = values.sum(dim=1, keepdim=True)
        return (self._summed_over_ranks(total) if self.is_split else total) / self.width

    @opaque(lambda self, total: total.shape)
    def _summed_over_ranks(self, total: Tensor) -> Tensor:
        """Sums the values in the forward pass, and their gradients in the backward pass."""
        total = tensor_parallel.reduce_from_tensor_model_parallel_region(total, self.group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(total, self.group)

    def sharded_parameters(self, path: str) -> Iterator[ShardedParameter]:
        for name, parameter in self.named_parameters():
            yield ShardedParameter.split(parameter, {f"{path}.{name}": self.width}, 0, self.group)
