"""Describes the MLP, which is the default feed-forward."""

from math import ceil
from typing import TYPE_CHECKING

from nemo_vlm.config.layers import (
    FeedForwardSpec,
    LayerInput,
    MemoryUsage,
    Weight,
    Weights,
    linear,
    norm,
)
from nemo_vlm.config.parts import StackConfig
from nemo_vlm.nn.linear_spec import linear_spec

if TYPE_CHECKING:
    from torch import nn

    from nemo_vlm.nn.setup import ModelSetup
    from nemo_vlm.planning.layers import ActivationSizer


class MLPSpec(FeedForwardSpec):
    """Describes the weights and activation memory of `MLP`. Keep it in step with `module.py`."""

    can_compile = True
    lora_modules = ("gate", "up", "down")

    def build(self, setup: "ModelSetup") -> "nn.Module":
        from nemo_vlm.nn.mlp.module import MLP

        return MLP(self.stack, setup)

    def weights(self, outputs: int | None = None) -> Weights:
        """Returns the MLP's weights. `outputs` overrides the output width, for a connector."""
        stack, width, inner = self.stack, self.stack.hidden_size, self.stack.ffn_size
        weights = linear("gate", width, inner, stack.bias, partition_dim=0) if stack.gated else {}
        weights |= linear("up", width, inner, stack.bias, partition_dim=0)
        if stack.transformer_block_type == "normformer":
            weights |= norm("inner_norm", inner, stack.normalization, partition_dim=0)
        weights |= linear("down", inner, outputs or width, stack.bias, partition_dim=1)
        if stack.transformer_block_type == "sandwich":
            weights |= norm("output_norm", width, stack.normalization)
        if stack.layer_scale:
            weights["output_scale"] = Weight((width,))
        return weights | linear_spec(stack).extra_weights(weights)

    def activations(self, sizes: "ActivationSizer", pack: LayerInput) -> MemoryUsage:
        stack, rows, linears = self.stack, pack.rows, linear_spec(self.stack)
        names = ("gate", "up") if stack.gated else ("up",)
        hidden, inner = (
            sizes.replicated(rows, stack.hidden_size),
            sizes.sharded(rows, stack.ffn_size),
        )
        up_outputs = len(names) * inner
        saved = activation_saves(stack) * inner + sizes.mask(inner, stack.ffn_dropout)
        if stack.transformer_block_type == "normformer":
            saved += inner * (2 * 4 / sizes.element_size + 1)
        before, product = sizes.linear(names, hidden, rows), sizes.linear(["down"], inner, rows)
        # The backward pass goes through the down layer, the activation and the up layer.
        before += linears.extra_saved_bytes(sizes, len(names), hidden, up_outputs)
        product += linears.extra_saved_bytes(sizes, 1, inner, hidden)
        gradient = sizes.weight_gradient(stack.hidden_size, stack.ffn_size)
        peak = max(
            saved + inner + max(product + gradient, up_outputs), up_outputs + len(names) * gradient
        )
        kept = up_outputs if stack.recompute_granularity == "selective" else saved + product
        kept += hidden * (stack.transformer_block_type == "sandwich")
        kept += hidden * (stack.layer_scale and sizes.weights_trained)
        return MemoryUsage(before + kept, before + peak)

    def inference_bytes(self, sizes: "ActivationSizer", pack: LayerInput) -> float:
        return (4 if self.stack.gated else 2) * sizes.sharded(pack.rows, self.stack.ffn_size)

    def fp8_widths(self, tp_size: int) -> dict[str, float]:
        return {"ffn_hidden_size": ceil(self.stack.ffn_size / tp_size)}


def activation_saves(stack: StackConfig) -> int:
    """Counts the tensors of the inner width that the activation saves, its input included."""
    return {"quick_gelu": 2, "swiglu": 2}.get(stack.activation, 3 if stack.gated else 1)
