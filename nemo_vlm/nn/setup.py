"""Defines the settings of a run that layers need in order to be built."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from megatron.core.transformer import TransformerConfig

from nemo_vlm.config.model import AttentionBackend, Quantization
from nemo_vlm.config.parts import Part
from nemo_vlm.config.run import LoraConfig, RunConfig
from nemo_vlm.parallel.device.compat import NO_CUDA_GRAPHS
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.planning.activations import has_gradient


@dataclass(frozen=True)
class ModelSetup:
    """The arguments that every layer is built with. By default: one process, fp32, no adapters."""

    groups: ProcessGroups = field(default_factory=ProcessGroups)
    dtype: torch.dtype = torch.float32
    device: torch.device = field(default_factory=torch.get_default_device)
    lora: LoraConfig | None = None
    use_compile: bool = False
    has_gradient: bool = True  # whether training's backward pass goes through the layer
    attention_backend: AttentionBackend = "flash2"  # unsupported calls fall back to SDPA
    fp8: bool = False
    tp_comm_overlap: bool = False
    seed: int | None = None  # for a layer's random initial values; None uses torch's seed
    quantize: Quantization | None = None
    new_rows: tuple[int, ...] = ()  # token ids that get trainable rows beside a frozen table

    @property
    def factory(self) -> dict[str, Any]:
        """Returns keyword arguments for torch's tensor factories and modules."""
        return {"dtype": self.dtype, "device": self.device}

    def for_part(self, part: Part, config: RunConfig) -> Self:
        """Returns a copy with one model part's LoRA, quantization, FP8 and gradient settings."""
        stack, lora = config.model.stacks.get(part), config.peft
        return replace(
            self,
            lora=lora if lora and part in lora.parts else None,
            quantize=config.quantized_parts.get(part),
            new_rows=config.new_rows if part == "decoder" else (),
            fp8=getattr(stack, "fp8", False),
            has_gradient=has_gradient(config.trained_parts, part),
        )

    def replicated(self) -> Self:
        """Returns the setup for a layer that is replicated across tensor-parallel ranks."""
        return replace(self, groups=ProcessGroups(), tp_comm_overlap=False)

    def megatron_config(self, **overrides: Any) -> TransformerConfig:
        """Returns a megatron-core config for this setup. `overrides` sets further fields."""
        tp_size = self.groups.tensor.size()
        defaults = {"num_layers": 1, "hidden_size": tp_size, "num_attention_heads": tp_size}
        return TransformerConfig(
            **(defaults | overrides),
            tensor_model_parallel_size=tp_size,
            sequence_parallel=self.groups.sequence_parallel,
            params_dtype=self.dtype,
            use_cpu_initialization=True,  # despite its name, builds on torch's default device
            perform_initialization=False,  # see nn.weights.initialize
            gradient_accumulation_fusion=False,
            **NO_CUDA_GRAPHS,
        )

    @cached_property
    def linear_config(self) -> TransformerConfig:
        """The megatron-core config that all linear layers and embeddings share."""
        return self.megatron_config()
