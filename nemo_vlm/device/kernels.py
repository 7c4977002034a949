"""The optimizer and norms to build: Apex's fused ones where they work, torch's own otherwise."""

from dataclasses import dataclass
from functools import cache

import torch

from nemo_vlm.device.backend import current_device


@dataclass(frozen=True)
class Kernels:
    adam: type[torch.optim.Optimizer] = torch.optim.AdamW
    layer_norm: type[torch.nn.Module] = torch.nn.LayerNorm
    rms_norm: type[torch.nn.Module] = torch.nn.RMSNorm
    note: str | None = None  # why an installed Apex is not used


@cache
def kernels() -> Kernels:
    try:
        from apex.normalization import FusedLayerNorm, FusedRMSNorm
        from apex.optimizers import FusedAdam
    except ImportError:
        return Kernels()
    try:  # Apex also imports with no GPU, or without its compiled extensions
        FusedAdam(FusedLayerNorm(1).to(current_device()).parameters())
    except (ImportError, RuntimeError, TypeError) as error:
        return Kernels(note=f"Apex is installed but does not work here: {error}".splitlines()[0])
    return Kernels(FusedAdam, FusedLayerNorm, FusedRMSNorm)
