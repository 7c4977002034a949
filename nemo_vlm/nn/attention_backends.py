"""Chooses the attention kernel, and checks it against plain attention before a run relies on it."""

from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import AttentionBackend, StackConfig
from nemo_vlm.data.pack import Boundaries
from nemo_vlm.device.backend import is_ampere_or_later
from nemo_vlm.nn.cudnn_attention import LONG
from nemo_vlm.nn.packed_attention import attend

TOLERANCE = 0.02  # relative to a tensor's norm; bf16's rounding takes about 0.004


class _Kernel(NamedTuple):
    module: str
    package: str
    generations: tuple[int, ...]  # of GPUs that it is the better choice for, by compute capability
    torch_name: str | None = None  # the name under which torch swaps it for FlashAttention 2


# The fastest first.
_OPTIONAL: dict[AttentionBackend, _Kernel] = {
    "flash4": _Kernel("flash_attn.cute", "flash-attn-4", (10,), "FA4"),
    "flash3": _Kernel("flash_attn_interface", "FlashAttention 3", (9,), "FA3"),
    "cudnn": _Kernel("cudnn", "nvidia-cudnn-frontend", (9, 10)),
}


def choose_backend(
    wanted: AttentionBackend,
    stacks: Iterable[StackConfig],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[AttentionBackend, str]:
    """Returns the backend, and a note on it for the overview that a run prints at its start."""
    if wanted == "sdpa" or (obstacle := _obstacle(dtype, device)):
        if wanted not in ("auto", "sdpa"):
            raise _refusal(wanted, obstacle)
        return "sdpa", "Attention is torch's SDPA."
    heads = {(s.num_attention_heads // s.kv_heads, s.head_size) for s in stacks}
    passed_over = ""
    for backend in _candidates() if wanted == "auto" else [wanted]:
        if not (fault := _fault(backend, heads, dtype, device)):
            note = f"Attention is {backend}, which agrees with plain attention.{passed_over}"
            return backend, note
        if wanted != "auto":
            raise _refusal(wanted, fault)
        passed_over += f" Not {backend}: {fault}."
    return "sdpa", f"Attention is torch's SDPA.{passed_over}"


def _refusal(backend: AttentionBackend, cause: str | None) -> UserError:
    return UserError(f"model.attention_backend={backend} cannot be used: {cause}. Set it to auto.")


def _obstacle(dtype: torch.dtype, device: torch.device) -> str | None:
    """Returns the reason why no kernel but SDPA can be used, or None."""
    if device.type != "cuda" or not is_ampere_or_later():
        return "it needs a GPU, Ampere or later"
    if dtype == torch.float32:
        return "it needs half precision"
    if torch.are_deterministic_algorithms_enabled():
        return "it is not repeatable, as trainer.deterministic asks"
    return None


def _candidates() -> list[AttentionBackend]:
    generation = torch.cuda.get_device_capability()[0]
    fitting = [name for name, kernel in _OPTIONAL.items() if generation in kernel.generations]
    return [*filter(_is_installed, fitting), "flash2"]


def _is_installed(backend: AttentionBackend) -> bool:
    with suppress(ImportError):  # the module's parent package is missing or broken
        return backend not in _OPTIONAL or find_spec(_OPTIONAL[backend].module) is not None
    return False


def _fault(
    backend: AttentionBackend, heads: set[tuple[int, int]], dtype: torch.dtype, device: torch.device
) -> str | None:
    """Tests a kernel and returns its fault, or returns None and leaves it ready for use."""
    if not _is_installed(backend):
        return f"{_OPTIONAL[backend].package} is not installed"
    swapped = backend in _OPTIONAL and _OPTIONAL[backend].torch_name
    try:
        if swapped:
            torch_attention.activate_flash_attention_impl(swapped)
        error = max(_error(backend, *shape, dtype, device) for shape in heads)
        fault = None if error < TOLERANCE else f"it differs from plain attention by {error:.0%}"
    except Exception as failure:  # each library has errors of its own
        fault = f"{type(failure).__name__}: {str(failure).strip()}".partition("\n")[0].rstrip(".")
    if fault and swapped:
        torch_attention.restore_flash_attention_impl(_raise_warn=False)
    return fault


def _error(
    backend: AttentionBackend, served: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> float:
    """Returns the largest relative error in outputs and gradients, over each attention pattern."""
    lengths = [LONG + 200, 1, 77]
    own, after_prefixes = Boundaries.of(lengths), Boundaries.of(lengths, [LONG + 250, 40, 77])
    random, errors = torch.Generator(device).manual_seed(0), []
    for boundaries, causal, window in (
        (own, False, None),
        (own, True, None),
        (after_prefixes, True, 50),
    ):
        queries, keys = int(boundaries.cu_seqlens_q[-1]), int(boundaries.cu_seqlens_k[-1])
        direction, *inputs = (
            torch.randn(*size, head_size, generator=random, device=device).to(dtype)
            for size in ((queries, 2 * served), (queries, 2 * served), (keys, 2), (keys, 2))
        )
        results: list[list[Tensor]] = []
        for kernel, precision in (backend, dtype), ("sdpa", torch.float32):
            leaves = [tensor.detach().to(precision).requires_grad_() for tensor in inputs]
            with torch.enable_grad():
                attended = attend(*leaves, boundaries, causal=causal, window=window, backend=kernel)  # type: ignore[arg-type, misc]
            gradients = torch.autograd.grad(attended, leaves, direction.to(precision))
            results.append([attended.detach(), *gradients])
        errors += [(a - b).norm() / b.norm() for a, b in zip(*results, strict=True)]
    return float(torch.stack(errors).nan_to_num(nan=1.0).max())
