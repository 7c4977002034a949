"""Multiplies fp32 matrices with oneDNN on AMD's CPUs, where it is twice as fast as torch's MKL.

Both libraries are part of torch, but MKL uses AVX-512 only on Intel's processors.
"""

import os
import resource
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


if is_faster():
    # oneDNN and torch each keep the kernels of 1,024 shapes, which take 650 MB. Packs differ in
    # length, so only the current pack's are used again.
    for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(_variable, "64")


def is_enabled() -> bool:
    """Returns whether this process uses oneDNN for large products.

    It does not under `ulimit -d` or `-v`: oneDNN can crash if it has no memory for a new kernel,
    where MKL raises an error from which training recovers.
    """
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return (
        is_faster()
        and bool(torch.backends.mkldnn.enabled)
        and all(limit == resource.RLIM_INFINITY for limit in limits)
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
        and is_enabled()
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear`, with oneDNN if that suits it and autograd is not recording."""
    if torch.is_grad_enabled() or not suits(rows, weight):
        return F.linear(rows, weight, bias)
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
