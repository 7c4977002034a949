"""Measures the device's speed and peak memory."""

import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from nemo_vlm.parallel.device import onednn
from nemo_vlm.parallel.device.backend import HAS_GPU, current_device


def synchronize() -> None:
    """Waits for the work that a GPU has queued."""
    torch.get_device_module(current_device()).synchronize()


def peak_memory_gb() -> float:
    """Returns this process's peak memory in GB: tensors on a GPU, or resident size on a CPU."""
    if HAS_GPU:
        return torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def memory_budget(local_ranks: int) -> tuple[float, float]:
    """Returns the total bytes that this process may use, and the bytes that it uses now.

    Args:
        local_ranks: The number of ranks on this node. On a CPU they share its memory equally.
    """
    if HAS_GPU:
        used = torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved(), used
    usage = psutil.Process().memory_info()
    limits = [usage.rss + psutil.virtual_memory().available / local_ranks]
    with suppress(OSError, ValueError):  # a container's limit, which may be "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) / local_ranks)
    for kind, field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(usage.rss + limit - getattr(usage, field, usage.rss))
    return min(limits), usage.rss


@torch.no_grad()
def matmul_flops(dtype: torch.dtype, seconds: float = 0.05) -> float:
    """Returns the best FLOP/s that this process reaches on square matmuls within `seconds`."""
    # CPUs without half-precision units emulate them a hundred times more slowly.
    side = 8192 if HAS_GPU else 768 if dtype == torch.float32 else 192
    matrix = torch.ones(side, side, dtype=dtype, device=current_device())
    product = onednn.linear(matrix, matrix)
    best, deadline = float("inf"), time.perf_counter() + seconds
    while best == float("inf") or time.perf_counter() < deadline:
        product[0, 0].item()  # waits for a GPU
        start = time.perf_counter()
        onednn.linear(matrix, matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best
