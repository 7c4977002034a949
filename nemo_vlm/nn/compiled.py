"""Compiles the regions of elementwise work between one matmul and the next.

The matmuls stay outside. They add to gradient buffers and communicate with other ranks, which a
graph cannot hold, and compiling would not speed them up.
"""

import os
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from nemo_vlm.config.errors import UserError
from nemo_vlm.device import cpu
from nemo_vlm.device.backend import HAS_GPU

P = ParamSpec("P")
T = TypeVar("T")

# Kernels are tuned for this many rows, whichever pack comes first. So a resumed run rounds as the
# first did, and finds its code in the cache.
_USUAL_ROWS = 8192
# Each stack has its own graphs: for frozen weights and trained ones, and with no gradient at all.
_MOST_GRAPHS = 128


def prepare_compiler(cache_dir: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(cache_dir, "compiled").absolute())
    if not HAS_GPU:
        cpu.sum_any_length_with_one_kernel()


def maybe_compile(function: Callable[P, T], compiles: bool) -> Callable[P, T]:
    """Returns `function`, compiled if `compiles`. Its tensors must be arguments, rows first.

    A layer passed as an argument supplies its weights, so all layers of a stack share a graph.
    """
    return _compiled(function) if compiles else function


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Without this option, the reductions of a norm's gradient compile again for short packs.
    options: dict[str, Any] = {"triton.mix_order_reduction_non_strict_mode": True}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    @wraps(function)
    def run(*arguments: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if any(len(tensor) < 2 for tensor in tensors):  # torch would give each its own graph
            return function(*arguments)
        for tensor in tensors:
            hint = max(_USUAL_ROWS, 1 << (len(tensor) - 1).bit_length())  # may need 64-bit indexes
            torch._dynamo.mark_dynamic(tensor, 0, hint_override=hint)
        # Set here, as each thread has its own settings and a GPU recomputes on autograd's.
        if torch._dynamo.config.recompile_limit < _MOST_GRAPHS:
            torch._dynamo.config.recompile_limit = _MOST_GRAPHS
        try:
            return compiled(*arguments)
        except (torch._dynamo.exc.TorchDynamoException, OSError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"The layers could not be compiled ({cause}). That takes a C++ compiler, Python's "
                "headers and a writable cache_dir. Set model.compile=false to do without it."
            ) from None

    return run
