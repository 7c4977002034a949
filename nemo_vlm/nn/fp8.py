"""Runs a linear layer's three matmuls with FP8 operands.

Each tensor has one scale, a power of two. That changes only exponents, so a value rounds the same
way whatever else is in its pack or on its rank, unless it is too small for the format.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_vlm.nn.compiled import maybe_compile

FORWARD, BACKWARD = torch.float8_e4m3fn, torch.float8_e5m2  # more precision, and more range
MULTIPLE = 16  # of every dimension, for the GPU's kernel


class Rounded(NamedTuple):
    """Holds an FP8 tensor and its transpose, as the kernel reads both operands along their rows."""

    values: Tensor
    transposed: Tensor
    scale: Tensor  # times the values gives the tensor


def rounded(tensor: Tensor, dtype: torch.dtype) -> Rounded:
    largest = tensor.abs().amax().float().clamp(min=1e-30)
    scale = (largest / torch.finfo(dtype).max).log2().ceil().exp2()
    values = (tensor.float() / scale).to(dtype)
    return Rounded(values, values.T.contiguous(), scale)


def scaled_matmul(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """Returns `left @ right.T`, scaled. A CPU multiplies the same rounded values in fp32."""
    if left.is_cuda:
        return torch._scaled_mm(left, right.T, left_scale, right_scale, out_dtype=dtype)
    return (left.float() @ right.float().T).mul_(left_scale * right_scale).to(dtype)


class FP8Linear(torch.autograd.Function):
    """Computes `rows @ weight.T` and its gradients in FP8."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, compiles: bool) -> Tensor:
        ctx.round = maybe_compile(rounded, compiles)
        inputs = ctx.round(_padded(rows), FORWARD)
        # Detached, because the compiler treats a parameter's shape as static.
        weights = ctx.round(weight.detach(), FORWARD)
        kept = inputs.transposed if weight.requires_grad else None
        ctx.save_for_backward(kept, inputs.scale, weight)
        result = scaled_matmul(
            inputs.values, weights.values, inputs.scale, weights.scale, rows.dtype
        )
        return result if len(result) == len(rows) else result[: len(rows)].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, inputs_scale, weight = ctx.saved_tensors
        outputs = ctx.round(_padded(gradient), BACKWARD)
        weights = ctx.round(weight.detach(), FORWARD)
        of_rows = scaled_matmul(
            outputs.values, weights.transposed, outputs.scale, weights.scale, gradient.dtype
        )
        of_weight = None
        if inputs is not None:
            of_weight = scaled_matmul(
                outputs.transposed, inputs, outputs.scale, inputs_scale, weight.dtype
            )
        return of_rows[: len(gradient)], of_weight, None


def _padded(rows: Tensor) -> Tensor:
    missing = -len(rows) % MULTIPLE if len(rows) else MULTIPLE
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows.detach().contiguous()
