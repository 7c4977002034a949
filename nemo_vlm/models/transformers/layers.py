"""Gives a transformers model's layers LoRA, quantization, recompute and fused accumulation.

Only their `forward` is replaced, so every weight keeps its name.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_vlm.models.transformers.attention import attention_implementations
from nemo_vlm.models.transformers.structure import Slot, is_plain_linear
from nemo_vlm.nn.embedding import Lookup
from nemo_vlm.nn.lora import AdapterSettings
from nemo_vlm.nn.matmul import has_main_grad, linear
from nemo_vlm.nn.quantized import QuantizedLinear, dequantized_values, quantized
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.planning.shapes import FROZEN, TRAINED


class Adapter(nn.Module):
    """A LoRA adapter for a `[outputs, inputs]` weight, or for a stack of them."""

    def __init__(self, shape: torch.Size, settings: AdapterSettings, setup: ModelSetup) -> None:
        super().__init__()
        (*experts, outputs, inputs), self.settings = shape, settings
        self.lora_a = settings.parameter(setup, *experts, settings.rank, inputs)
        self.lora_b = settings.parameter(setup, *experts, outputs, settings.rank)
        self.drops_out = False  # the transformers model is always in evaluation mode

    def forward(self, rows: Tensor, result: Tensor) -> Tensor:
        """Adds the update for `[rows, inputs]` to the layer's `result`."""
        rows = F.dropout(rows, self.settings.dropout, self.drops_out)
        down = F.linear(rows.to(self.lora_a.dtype), self.lora_a).to(result.dtype)
        return result.addmm(down, self.lora_b.T.to(result.dtype), alpha=self.settings.scale)

    def merged(self, stacked: Tensor) -> Tensor:
        """Returns the experts' weights with their updates."""
        return stacked.baddbmm(self.lora_b, self.lora_a, alpha=self.settings.scale)


def adapter_slot(weight: Slot, kind: str) -> Slot:
    """Returns where a weight's `TRAINED` or `FROZEN` adapter is kept, as a sibling module."""
    name = "adapter" if kind == TRAINED else "frozen_adapter"
    return Slot(
        weight.module, name if weight.attribute == "weight" else f"{weight.attribute}_{name}"
    )


def _adapters(weight: Slot) -> list[Adapter]:
    slots = (adapter_slot(weight, kind) for kind in (FROZEN, TRAINED))
    return [adapter for slot in slots if (adapter := getattr(*slot, None))]


def take_over_layers(model: nn.Module, stacked: list[Slot]) -> None:
    """Replaces the forward pass of each linear layer, embedding and module of `stacked` experts."""
    for module in model.modules():
        if is_plain_linear(module):
            vars(module)["forward"] = partial(_linear, module)
        elif isinstance(module, nn.Embedding) and not module.max_norm:
            # A subclass that scales its rows then reaches ours through `super()`.
            bases = (_Embedding,) if type(module) is nn.Embedding else (type(module), _Embedding)
            module.__class__ = type(type(module).__name__, bases, {})
    for module in dict.fromkeys(slot.module for slot in stacked):
        weights = [slot for slot in stacked if slot.module is module]
        vars(module)["forward"] = partial(_experts, module.forward, weights)


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if stored := quantized(layer.weight):
        result = QuantizedLinear.apply(rows, stored, layer.bias)
    else:
        result = linear(rows, layer.weight, layer.bias)
    for adapter in _adapters(Slot(layer, "weight")):
        result = adapter(rows, result)
    return result.view(*inputs.shape[:-1], result.shape[-1])


def _experts(forward: Callable, weights: list[Slot], *args: Any, **kwargs: Any) -> Any:
    """Runs a module of experts on its dequantized weights, with their adapters merged in."""
    changed = [slot for slot in weights if quantized(slot.tensor) or _adapters(slot)]

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            for slot in changed:
                values = dequantized_values(slot.tensor)
                for adapter in _adapters(slot):
                    values = adapter.merged(values)
                vars(slot.module)[slot.attribute] = values  # hides the parameter
            return forward(*args, **kwargs)
        finally:
            for slot in changed:
                vars(slot.module).pop(slot.attribute, None)

    if changed and torch.is_grad_enabled():  # so that only one layer's merged weights exist at once
        return checkpoint(run, *args, use_reentrant=False, **kwargs)
    return run(*args, **kwargs)


class _Embedding(nn.Embedding):
    """Adds its gradient to DDP's buffer. Otherwise each segment's would be table-sized."""

    def forward(self, ids: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and has_main_grad(self.weight)):
            return super().forward(ids)
        rows = Lookup.apply(self.weight, ids.flatten()).view(*ids.shape, -1)
        if self.padding_idx is None:
            return rows
        return rows.where(ids[..., None] != self.padding_idx, rows.detach())


def recompute(layer: nn.Module, config: Any) -> None:
    """Turns on gradient checkpointing for a layer. `config` is that of the text decoder."""
    if getattr(layer, "is_recomputed", False):
        return
    forward = layer.forward

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        attention = [(config, config._attn_implementation)]

        def run(*args: Any) -> Any:
            with attention_implementations(attention):  # the backward pass runs outside the pack's
                return forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    vars(layer).update(forward=checkpointed, is_recomputed=True)


class WithGradients(torch.autograd.Function):
    """Returns a tensor unchanged, and makes its backward pass reach other tensors too.

    Every rank must finish the same gradients, but a text-only pack never runs the vision encoder.
    With `as_zeros` the others get a gradient of zeros, and otherwise only their hooks run.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, as_zeros: bool, *others: Tensor) -> Tensor:
        ctx.zeros = [
            other.new_zeros(()).expand(other.shape) if as_zeros else None for other in others
        ]
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, *ctx.zeros
