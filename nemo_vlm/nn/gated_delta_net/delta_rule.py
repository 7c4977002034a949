"""Computes the gated delta rule over a pack, in plain torch or with flash-linear-attention.

Each value head has a state `S` of shape `[key size, value size]`. For each token, `S` is multiplied
by `exp(log_decay)`, then `S += rate * outer(k, v - k @ S)`, and the output is `q @ S`. Queries and
keys are L2-normalized first.
"""

import logging
from functools import cache, lru_cache
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_vlm.config.errors import first_line
from nemo_vlm.data.batching.pack import Boundaries
from nemo_vlm.nn.attention.backends import TOLERANCE, largest_error
from nemo_vlm.nn.gated_delta_net.segments import Segments, plan_segments
from nemo_vlm.parallel.mappings import to_device


class Tokens(NamedTuple):
    """The delta rule's inputs for each token."""

    query: Tensor  # [rows, key heads, key size]
    key: Tensor
    value: Tensor  # [rows, value heads, value size]
    log_decay: Tensor  # [rows, value heads], in fp32
    rate: Tensor  # [rows, value heads]: the update rate, which the paper calls beta


def chunked_rule(
    tokens: Tokens, segments: Segments, return_states: bool = False, initial: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Computes the delta rule in plain torch, with the tokens of each chunk in parallel.

    Args:
        tokens: The inputs for the whole pack.
        segments: The pack's chunks, from `plan_segments`.
        return_states: Whether to return the final states, to prefill a cache.
        initial: Each segment's `[value heads, key size, value size]` first state, if not zero.

    Returns:
        The outputs, with the shape of `tokens.value`, and if asked each segment's final
        `[value heads, key size, value size]` state in fp32.
    """
    heads, (num_chunks, size) = tokens.key.shape[1], segments.chunk_rows.shape

    def chunked(tensor: Tensor) -> Tensor:
        """Returns `[chunks, key heads, value heads per key head or 1, rows, width]`."""
        rows = tensor.index_select(0, segments.chunk_rows.flatten()).float()
        return rows.view(num_chunks, size, heads, tensor.shape[1] // heads, -1).movedim(1, 3)

    query, key, value, log_decay, rate = map(chunked, tokens)
    query, key = _l2_normalize(query, key.shape[-1] ** -0.5), _l2_normalize(key, 1)
    # Padding must leave the state as it is.
    is_real = segments.is_real.view(num_chunks, 1, 1, size, 1)
    # Sum in fp64: fast decays add up to thousands, where fp32 would lose the small differences
    # between neighbouring tokens.
    rate, decayed = rate * is_real, (log_decay * is_real).cumsum(dim=-2, dtype=torch.float64)
    is_future = torch.ones(size, size, dtype=torch.bool, device=key.device).triu(1)
    between = (decayed - decayed.mT).float().masked_fill_(is_future, -torch.inf).exp_()
    system, scores = key @ key.mT * between * rate, query @ key.mT * between
    from_start, to_end = decayed.float().exp(), between[..., -1:, :].mT

    counts = [level.chunks for level in segments.levels]
    tensors = query, key, value, rate, from_start, to_end, system, scores
    outputs, final_states = [], []
    states = None if initial is None else initial.unflatten(1, (heads, -1))
    for level, *level_tensors in zip(
        segments.levels, *(t.split(counts) for t in tensors), strict=True
    ):
        query, key, value, rate, from_start, to_end, system, scores = level_tensors
        if states is not None:
            states = states[: level.chunks] if level.parents is None else states[level.parents]
            value = value.addcmul(from_start, key @ states, value=-1)
        updates = torch.linalg.solve_triangular(
            system, rate * value, upper=False, unitriangular=True
        )
        output = scores @ updates
        outputs.append(output if states is None else output.addcmul(from_start, query @ states))
        if needed := level.chunks if return_states else level.continued:
            added = key[:needed].mT @ (updates[:needed] * to_end[:needed])
            chunk_decay = from_start[:needed, ..., -1:, :]
            states = added if states is None else added.addcmul(states[:needed], chunk_decay)
            final_states += list(states) if return_states else []
    rows = torch.cat([part.movedim(3, 1) for part in outputs]).flatten(0, 1).flatten(1, 2)
    kept = (
        [final_states[chunk].flatten(0, 1) for chunk in segments.last_chunks]
        if return_states
        else []
    )
    return rows.index_select(0, segments.places).to(tokens.value.dtype), kept


def recurrent_step(tokens: Tokens, states: Tensor) -> tuple[Tensor, Tensor]:
    """Advances `[rows, value heads, key size, value size]` states by one token, in place.

    Returns:
        The `[rows, value heads, value size]` outputs, and the states.
    """
    query, key, value, log_decay, rate = (tensor.float() for tensor in tokens)
    query, key = (
        _l2_normalize(vectors, length).repeat_interleave(value.shape[1] // key.shape[1], dim=1)[
            :, :, None
        ]
        for vectors, length in ((query, key.shape[-1] ** -0.5), (key, 1))
    )
    states *= log_decay.exp()[..., None, None]
    states.addcmul_(key.mT, (value[:, :, None] - key @ states) * rate[..., None, None])
    return (query @ states)[:, :, 0].to(tokens.value.dtype), states


def _l2_normalize(vectors: Tensor, length: float) -> Tensor:
    """Scales each vector to an L2 norm of `length`."""
    squares = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square()
    return vectors.contiguous() * (torch.rsqrt(squares + 1e-6) * length)


def fused_rule(tokens: Tokens, boundaries: Boundaries) -> Tensor:
    """Computes the delta rule with flash-linear-attention's kernel.

    The kernel cannot share states, so a shared prefix is recomputed for each sample that uses it.
    """
    device, values_per_key = tokens.key.device, tokens.value.shape[1] // tokens.key.shape[1]
    if (key_rows := boundaries.key_rows) is not None:
        tokens = Tokens(*(tensor[to_device(key_rows, device)] for tensor in tokens))
    query, key, value, log_decay, rate = (tensor[None] for tensor in tokens)
    offsets, on_host = _offsets(boundaries, device)
    (output,), _ = resolve_name("fla.ops.gated_delta_rule:chunk_gated_delta_rule")(
        query.repeat_interleave(values_per_key, dim=2),
        key.repeat_interleave(values_per_key, dim=2),
        value.contiguous(),
        g=log_decay.contiguous(),
        beta=rate.contiguous(),
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=offsets,
        cu_seqlens_cpu=on_host,  # avoids a device synchronization to read them
    )
    if key_rows is None:
        return output
    prefix_rows = (boundaries.cu_seqlens_k - boundaries.cu_seqlens_q)[1:]
    query_rows = np.arange(boundaries.cu_seqlens_q[-1]) + prefix_rows.repeat(
        boundaries.query_lengths
    )
    return output[to_device(query_rows, device)]


@lru_cache(maxsize=8)
def _offsets(boundaries: Boundaries, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the same tensors for every layer, as the library caches its chunks by identity."""
    offsets = boundaries.cu_seqlens_k
    return to_device(offsets, device), torch.from_numpy(offsets)


@cache
def can_fuse(key_size: int, value_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Returns whether flash-linear-attention is installed and matches `chunked_rule`.

    The check is needed because its gradients are wrong with some versions of Triton.
    """
    if device.type != "cuda" or dtype == torch.float32 or not find_spec("fla"):
        return False
    try:
        if (error := kernel_error(key_size, value_size, dtype, device)) < TOLERANCE:
            return True
        problem = f"it differs from the plain form by {error:.0%}"
    except Exception as failure:  # Triton and the library raise many exception types
        problem = first_line(failure)
    logging.getLogger(__name__).warning(
        "flash-linear-attention is not used (%s), so Gated DeltaNet is slower. On Hopper it needs "
        "Triton 3.7.1 or later.",
        problem,
    )
    return False


def kernel_error(key_size: int, value_size: int, dtype: torch.dtype, device: torch.device) -> float:
    """Returns the largest relative error of the kernel's outputs and gradients."""
    key_rows = np.r_[:70, :200, :70, 200:201, 201:300]  # two samples share 70 rows; one is alone
    boundaries = Boundaries.of([70, 130, 1, 99], [70, 200, 71, 99], key_rows)
    random = torch.Generator(device).manual_seed(0)
    sizes = (2, key_size), (2, key_size), (4, value_size), (4,), (4,), (4, value_size)
    *drawn, decay, rate, grad_output = (
        torch.randn(300, *size, generator=random, device=device).to(dtype) for size in sizes
    )
    inputs = *drawn, -F.softplus(decay.float()) / 8, rate.sigmoid()
    tokens = Tokens(*(tensor.requires_grad_() for tensor in inputs))
    with torch.enable_grad():
        plain = chunked_rule(tokens, plan_segments(boundaries, 0, device))[0]
        expected, actual = (
            [output.detach(), *torch.autograd.grad(output, tokens, grad_output)]
            for output in (plain, fused_rule(tokens, boundaries))
        )
    return largest_error(actual, expected)
