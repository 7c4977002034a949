"""Chooses fused kernels: Apex's normalization layers if they work, and otherwise torch's."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor

from nemo_vlm.parallel.device import onednn
from nemo_vlm.parallel.device.backend import current_device

_MAX_TEMPORARY = 2**24  # values; oneDNN returns its product, where MKL can add it in place


@dataclass(frozen=True)
class Kernels:
    """The normalization layer classes to build the model with."""

    layer_norm: type[torch.nn.Module] = torch.nn.LayerNorm
    rms_norm: type[torch.nn.Module] = torch.nn.RMSNorm
    note: str | None = None  # why an installed Apex is not used


@cache
def kernels() -> Kernels:
    """Returns Apex's layers if Apex is installed and runs on this device, or else torch's."""
    try:
        from apex.normalization import FusedLayerNorm, FusedRMSNorm
    except ImportError:
        return Kernels()
    try:  # Apex also imports with no GPU, or without its compiled extensions
        FusedLayerNorm(1).to(current_device())(torch.ones(1, 1, device=current_device()))
    except (ImportError, RuntimeError, TypeError) as error:
        return Kernels(note=f"Apex is installed but does not work here: {error}".splitlines()[0])
    return Kernels(FusedLayerNorm, FusedRMSNorm)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Computes `total += left @ right` in place, for an fp32 `total`.

    On a GPU, the product of half-precision inputs is neither stored nor rounded.
    """
    if onednn.suits(left, right.T) and total.numel() <= _MAX_TEMPORARY:
        total.add_(onednn.linear(left, right.T))
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)


def patch_gradient_accumulation_fusion() -> None:
    """Makes megatron-core's `gradient_accumulation_fusion` use `add_matmul` instead of Apex."""
    from megatron.core.tensor_parallel import layers

    def accumulate(inputs: Tensor, gradient: Tensor, total: Tensor) -> None:
        """Adds a linear layer's weight gradient to `total`, in place."""
        add_matmul(total, gradient.T, inputs)

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
