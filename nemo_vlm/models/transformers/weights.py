"""Allocates a transformers model's weights and adapters, and describes them to the framework."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from nemo_vlm.config.run import RunConfig
from nemo_vlm.models.transformers.fsdp import Sharded
from nemo_vlm.models.transformers.layers import Adapter, adapter_slot, take_over_layers
from nemo_vlm.models.transformers.new_tokens import add_new_rows
from nemo_vlm.models.transformers.structure import (
    Slot,
    buffer_slots,
    parameter_slots,
)
from nemo_vlm.nn.lora import AdapterSettings
from nemo_vlm.nn.quantized import quantize
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.sharding import ShardedParameter
from nemo_vlm.planning.shapes import FROZEN, TRAINED, adapter_shapes, model_weights


class Weights:
    """Freezes, adapts, quantizes and shards a model's weights, in that order.

    Args:
        model: transformers' model, with its parameters on the meta device. It is changed in place.
        config: The run's config.
        setup: The dtype and the device.

    Attributes:
        sharded: With `strategy.fsdp` on several ranks, the sharded model.
    """

    def __init__(self, model: Any, config: RunConfig, setup: ModelSetup) -> None:
        self._setup, self._buffers = setup, buffer_slots(model)
        slots, described = parameter_slots(model), model_weights(config.model)
        self._adaptable = {name: slots[name] for name in slots if described[name].is_linear}
        for name, slot in slots.items():
            is_trained = _part(name) in config.trained_in_full and not described[name].is_constant
            slot.tensor.requires_grad_(is_trained)
        take_over_layers(model, [s for s in self._adaptable.values() if s.attribute != "weight"])
        if lora := config.peft:
            for name in adapter_shapes(config.model, lora):
                if name.endswith("_a"):
                    layer = name.rpartition(".")[0]
                    slots |= self._add_adapter(layer, AdapterSettings.trained(lora))
        slots |= add_new_rows(model, slots, config.new_rows, setup)
        timeout = timedelta(minutes=config.strategy.timeout_minutes)
        self.sharded = Sharded(model, setup.device, timeout) if config.is_fully_sharded else None
        if not self.sharded:
            self._allocate(model, slots, config)
        self._parameters = dict(self._describe(slots, self.sharded))

    def _add_adapter(self, layer: str, settings: AdapterSettings) -> dict[str, Slot]:
        """Gives a layer an adapter, and returns where its two matrices are by name."""
        weight = self._adaptable[f"{layer}.weight"]
        adapter = Adapter(weight.tensor.shape, settings, self._setup)
        setattr(*adapter_slot(weight, settings.kind), adapter)
        return {f"{layer}.{settings.kind}_{end}": Slot(adapter, f"lora_{end}") for end in "ab"}

    def _allocate(self, model: Any, slots: dict[str, Slot], config: RunConfig) -> None:
        """Gives each meta parameter memory on the device. Tied ones stay one object."""
        setup = self._setup
        in_float32 = model._get_dtype_plan(setup.dtype)
        allocated = {}
        for name, slot in slots.items():
            if not (meta := slot.tensor).is_meta:
                continue
            kind = config.quantized_parts.get(_part(name)) if name in self._adaptable else None
            keeps_float32 = not kind and any(f".{key}." in f"{name}." for key in in_float32)
            dtype = torch.float32 if keeps_float32 else meta.dtype
            weight = allocated[meta] = nn.Parameter(
                torch.empty(meta.shape, dtype=dtype, device=setup.device), meta.requires_grad
            )
            quantize(weight, kind)
            if kind:  # a model that reads the parameter itself must not silently get zeros
                weight.data = weight.new_full((), torch.nan).expand(weight.shape)
        for module in model.modules():
            module._parameters.update(
                {k: allocated.get(v, v) for k, v in module._parameters.items()}
            )
        model.to(setup.device)

    def _describe(
        self, slots: dict[str, Slot], sharded: Sharded | None
    ) -> Iterator[tuple[str, ShardedParameter]]:
        """Yields this rank's share of each parameter, unless it has none."""
        for name, slot in slots.items():
            weight, settings = slot.tensor, getattr(slot.module, "settings", None)
            is_adapter = isinstance(slot.module, Adapter)
            std = settings.std(weight.shape[-1]) if is_adapter and name.endswith("_a") else None  # type: ignore[union-attr]
            if sharded:
                local = sharded.local_parameter(weight)
                described = ShardedParameter.split(
                    local, {name: len(weight)}, 0, sharded.group, std
                )
            else:
                described = ShardedParameter.replicated(name, weight, std)
            vars(described.parameter).update(
                part=_part(name),
                is_adapter=name.endswith((f".{TRAINED}_a", f".{TRAINED}_b")),
                shared_embedding=False,
                shared=False,
            )
            if described.blocks:
                yield name, described

    def set_frozen_adapter(self, layer: str, rank: int) -> None:
        """Gives a layer a frozen adapter of zeros, on every rank. Rank 0 removes it."""
        for end in "ab":
            self._parameters.pop(f"{layer}.{FROZEN}_{end}", None)
        setattr(*adapter_slot(self._adaptable[f"{layer}.weight"], FROZEN), None)
        if rank:
            self._parameters |= self._describe(
                self._add_adapter(layer, AdapterSettings(rank)), None
            )

    @property
    def adaptable_layers(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self._adaptable]

    @property
    def parameters(self) -> list[ShardedParameter]:
        return list(self._parameters.values())

    def buffers(self) -> Iterator[ShardedParameter]:
        """Yields the persistent buffers, as they are now."""
        for name, slot in self._buffers.items():
            vars(slot.tensor).update(part=_part(name), shared=False)
            yield ShardedParameter.replicated(name, slot.tensor)


def _part(name: str) -> Any:
    return name.partition(".")[0]
