"""Defines the feed-forward layer, plain or gated."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import CheckpointWithoutOutput
from torch import Tensor, nn

from nemo_vlm.config.parts import Activation, StackConfig
from nemo_vlm.nn.dropout import TensorParallelDropout
from nemo_vlm.nn.fused import SwiGLU
from nemo_vlm.nn.linear_spec import linear_spec
from nemo_vlm.nn.norms import TensorParallelNorm, layer_scale, stack_norm
from nemo_vlm.nn.recompute import selectively_recomputed
from nemo_vlm.nn.setup import ModelSetup


def _gated(activation: Callable[[Tensor], Tensor], fused: Tensor) -> Tensor:
    """Splits `fused` into gate and up halves, and returns `activation(gate) * up`."""
    gate, up = fused.chunk(2, dim=1)
    return activation(gate) * up


# Each maps 0 to 0, so the padding columns of a sharded width stay zero.
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "squared_relu": lambda x: F.relu(x).square(),
    "geglu": partial(_gated, F.gelu),
    "geglu_tanh": partial(_gated, partial(F.gelu, approximate="tanh")),
    "reglu": partial(_gated, F.relu),
    "swiglu": SwiGLU.of,
}


def apply_activation(projected: Tensor, activation: Activation) -> Tensor:
    """Applies an activation to `[rows, inner]`. A gated one takes `[rows, gate | up]`."""
    return _ACTIVATIONS[activation](projected)


class MLP(nn.Module):
    """An up projection, an activation and a down projection, sharded by tensor parallelism.

    `outputs` is the output width, which defaults to the stack's hidden size.
    """

    def __init__(self, stack: StackConfig, setup: ModelSetup, outputs: int | None = None) -> None:
        super().__init__()
        self.stack = stack
        width, inner, linears = stack.hidden_size, stack.ffn_size, linear_spec(stack)
        names = dict.fromkeys(("gate", "up") if stack.gated else ("up",), inner)
        self.up = linears.build_column(stack, width, names, stack.bias, setup)
        self.dropout = TensorParallelDropout(stack.ffn_dropout, setup.groups)
        self.inner_norm = (
            TensorParallelNorm(inner, stack.normalization, stack.layernorm_epsilon, setup)
            if stack.transformer_block_type == "normformer"
            else None
        )
        self.down = linears.build_row(stack, "down", inner, outputs or width, setup)
        is_sandwich = stack.transformer_block_type == "sandwich"
        self.output_norm = stack_norm(stack, setup) if is_sandwich else None
        self.output_scale = layer_scale(stack, setup)

    def forward(self, rows: Tensor) -> Tensor:
        """Maps `[rows, width]` to `[rows, outputs]`."""
        projected = self.up(rows)
        is_selective = self.stack.recompute_granularity == "selective" and projected.requires_grad
        if not is_selective or torch.compiler.is_compiling():
            output = self.down(selectively_recomputed(self.stack, self._activate, projected))
        else:  # also frees the activation's output, as a compiled graph does by itself
            activation = CheckpointWithoutOutput(fp8=None)
            output = self.down(activation.checkpoint(self._activate, projected))
            activation.discard_output_and_register_recompute(output)
        output = self.output_norm(output) if self.output_norm else output
        return output if self.output_scale is None else output * self.output_scale

    def _activate(self, projected: Tensor) -> Tensor:
        """Applies the activation, then any dropout and inner norm."""
        inner = apply_activation(projected, self.stack.activation)
        inner = self.dropout(inner) if self.stack.ffn_dropout else inner
        return self.inner_norm(inner) if self.inner_norm else inner
