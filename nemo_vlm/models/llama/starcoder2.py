"""Describes StarCoder2's decoder, which is a Llama with LayerNorm and an MLP that is not gated.

That is the decoder of `model=perceiver_tiny` and the default for one that is trained from scratch,
so their exports use this architecture.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nemo_vlm.models.architecture import PartWriter, Settings, within
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import ACTIVATIONS
from nemo_vlm.models.llama.architecture import LLAMA, hf_value, write_decoder

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig


def _read(config: HFConfig, processor: HFConfig) -> Settings:
    """Converts a config that `_write` returned to `model.decoder` settings."""
    as_llama = {"hidden_act": "silu", "rms_norm_eps": config.get("norm_epsilon")}
    settings = LLAMA.read(replace(config, values=config.values | as_llama), processor)
    settings["model"]["decoder"] |= {
        "normalization": "LayerNorm",
        "activation": config.with_defaults(hidden_act="gelu").choose("hidden_act", ACTIVATIONS),
        **dict.fromkeys(("bias", "qkv_bias"), config.get("use_bias")),
    }
    return settings


def _write(model: ModelConfig) -> dict[str, Any]:
    """Returns the config of transformers' `Starcoder2Model`."""
    decoder = model.decoder
    config = write_decoder(decoder, {})
    config["norm_epsilon"] = config.pop("rms_norm_eps")
    return config | {
        "model_type": "starcoder2",
        "head_dim": decoder.head_size,
        "hidden_act": hf_value(decoder.activation, ACTIVATIONS),
        "use_bias": decoder.bias,
    }


STARCODER2 = replace(
    LLAMA,
    model_types=("starcoder2",),
    read=_read,
    names=LLAMA.names
    | within("decoder.layers.*.mlp", "{text}layers.*.mlp", {"up": "c_fc", "down": "c_proj"}),
    part_writer=PartWriter(config=_write),
)
