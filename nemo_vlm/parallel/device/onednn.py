"""Multiplies fp32 matrices with oneDNN on AMD's CPUs, where it is twice as fast as torch's MKL.

Both libraries are part of torch, but MKL uses AVX-512 only on Intel's processors.
"""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN generates a kernel for each new shape, which a small product does not repay.
_MIN_WEIGHT_SIZE = 2**16 + 1
_MIN_ROWS = 9


@cache
def is_faster() -> bool:
    """Returns whether this is an AMD processor with AVX-512, and torch has oneDNN."""
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    )


def suits(rows: Tensor, weight: Tensor) -> bool:
    """Returns whether oneDNN should compute `rows @ weight.T`."""
    return (
        rows.is_cpu
        and not torch.compiler.is_compiling()
        and rows.dtype == weight.dtype == torch.float32
        and len(rows) >= _MIN_ROWS
        and weight.numel() >= _MIN_WEIGHT_SIZE
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and not torch.is_autocast_enabled("cpu")
        and is_faster()
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear`, with oneDNN if that suits it and autograd is not recording."""
    if torch.is_grad_enabled() or not suits(rows, weight):
        return F.linear(rows, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
