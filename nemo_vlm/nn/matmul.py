"""Runs a linear layer's matmuls on one rank, and accumulates weight gradients in DDP's buffer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_vlm.nn.opaque import define_operator, resolve
from nemo_vlm.parallel.device import onednn
from nemo_vlm.parallel.device.kernels import add_matmul

_FEW_ROWS = 8


def linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None = None, layer: Tensor | None = None
) -> Tensor:
    """Computes `F.linear`, with faster paths for training and for decoding on a CPU.

    With few rows, a CPU's fp32 BLAS spends its time repacking the weight, or uses only one thread.
    Putting the weight on the left, in one block for each thread, avoids both.

    Args:
        rows: `[rows, inputs]`.
        weight: `[outputs, inputs]`. If it has a `main_grad`, its gradient is accumulated there.
        bias: `[outputs]`, or None.
        layer: A handle to the module that holds `weight`. Only a compiled graph needs it.
    """
    if torch.compiler.is_compiling():
        accumulates = rows.requires_grad and weight.requires_grad and hasattr(weight, "main_grad")
        if accumulates and torch.is_grad_enabled():
            return _AccumulatingInGraph.apply(rows, weight, bias, layer)
        return F.linear(rows, weight, bias)
    if torch.is_grad_enabled():
        is_custom = has_main_grad(weight) or onednn.suits(rows, weight)
        return _Linear.apply(rows, weight, bias) if is_custom else F.linear(rows, weight, bias)
    if rows.is_cuda or rows.dtype != torch.float32 or not 0 < len(rows) <= _FEW_ROWS:
        return onednn.linear(rows, weight, bias)
    blocks = math.gcd(torch.get_num_threads(), len(weight))
    columns = torch.bmm(weight.unflatten(0, (blocks, -1)), rows.T.expand(blocks, -1, -1))
    result = columns.flatten(0, 1).T.clone(memory_format=torch.contiguous_format)
    return result if bias is None else result.add_(bias)


def has_main_grad(weight: Tensor) -> bool:
    """Returns whether the gradient can go straight to DDP's buffer. That would skip any hooks."""
    return hasattr(weight, "main_grad") and not weight._backward_hooks


def weight_gradient(weight: Tensor, gradient: Tensor, inputs: Tensor) -> Tensor | None:
    """Computes a linear layer's weight gradient, for an autograd function's backward pass.

    Args:
        weight: `[outputs, inputs]`.
        gradient: `[rows, n]`, the gradient of the first `n` outputs. The others are padding.
        inputs: The layer's `[rows, inputs]`.

    Returns:
        The gradient, or None if it was accumulated into `weight.main_grad`.
    """
    if not has_main_grad(weight):
        product = onednn.linear(gradient.T, inputs.T)
        return F.pad(product, (0, 0, 0, len(weight) - gradient.shape[1]))
    add_matmul(vars(weight)["main_grad"][: gradient.shape[1]], gradient.T, inputs)
    return None


class _Linear(torch.autograd.Function):
    """A linear layer that may use oneDNN, and accumulates its weight gradient into DDP's buffer.

    Unlike megatron-core's version, it adds the bias inside the matmul.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Saving the weight makes autograd reject a change to it before the backward pass.
        checked = None if has_main_grad(weight) else weight
        ctx.save_for_backward(rows if weight.requires_grad else None, checked)
        ctx.weight = weight  # a saved-tensor hook would return it without `main_grad`
        return onednn.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, _), (needs_input, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            onednn.linear(gradient, ctx.weight.T) if needs_input else None,
            weight_gradient(ctx.weight, gradient, rows) if needs_weight else None,
            gradient.sum(dim=0) if needs_bias else None,
        )


class _AccumulatingInGraph(torch.autograd.Function):
    """Accumulates the weight gradient as `_Linear` does, inside a compiled graph.

    DDP's buffers are views of one tensor, which a graph cannot mutate. So a custom operator adds
    the weight's gradient. It also returns the input's gradient, so that the compiler cannot remove
    the call as dead code.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, layer: Tensor) -> Any:
        ctx.save_for_backward(rows, layer)
        ctx.has_bias = bias is not None
        return F.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grad_input = torch.ops.nemo_vlm.linear_backward(gradient, *ctx.saved_tensors)
        return grad_input, None, gradient.sum(dim=0) if ctx.has_bias else None, None


def _linear_backward(gradient: Tensor, rows: Tensor, layer: Tensor) -> Tensor:
    """Returns the input gradient, and adds the weight gradient to `main_grad`."""
    weight = resolve(layer).weight
    add_matmul(weight.main_grad, gradient.T, rows)
    return torch.mm(gradient, weight)


define_operator(
    "linear_backward(Tensor gradient, Tensor rows, Tensor layer) -> Tensor",
    _linear_backward,
    lambda gradient, rows, layer: rows.new_empty(rows.shape),
)
